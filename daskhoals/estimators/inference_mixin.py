"""The inference methods of every fitted estimator."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import sklearn.exceptions

from daskhoals.data import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.allocators import release_free_memory
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.serving import (
    audience,
    embeddings,
    explain,
    fold_in,
    recommend,
    related,
    similarity,
    warm_up,
)
from daskhoals.serving.attributes import match_items
from daskhoals.serving.filters import Filters
from daskhoals.serving.model import FittedModel
from daskhoals.serving.type_aliases import (
    ContextSpec,
    ExcludeSpec,
    FloorSpec,
    Ids,
    LimitSpec,
    Records,
    Table,
    WhereSpec,
)

if TYPE_CHECKING:
    import dask.dataframe as dd


class NotFittedError(InputError, sklearn.exceptions.NotFittedError):
    """Raised when an estimator is used before ``fit``."""


class InferenceMixin:
    """The methods that read ``model_``. Each reads it once, so a concurrent update is safe."""

    @property
    def model_(self) -> FittedModel:
        """The immutable fitted state, with all updates merged into its arrays."""
        return self._model

    @model_.setter
    def model_(self, model: FittedModel) -> None:
        vars(self)["model_"] = model

    @property
    def _model(self) -> FittedModel:
        return self._serving_model.to_compact_model()

    @property
    def _serving_model(self) -> FittedModel:
        """The fitted state as ``update`` left it, whose users only ``get_users`` can read."""
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return vars(self)["model_"]

    def predict(self, frame: Table, context: ContextSpec = None) -> pd.Series:
        """Predict the score of each user-item pair in a table.

        An unknown user or item is scored by the biases or by popularity.

        Parameters
        ----------
        frame : DataFrame
            One row per pair, with the user and item columns of the training data. Context columns,
            or the time column from which they are derived, set the context of each row.
        context : dict, optional
            For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
            weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
            averaged over its levels, weighted by their frequencies.
            It applies to the modes for which `frame` gives no level.

        Returns
        -------
        pandas.Series
            The float32 scores, named ``score``, with the index of `frame`.

        Raises
        ------
        InputError
            If the estimator is not fitted, the user or item column is missing, or a context level
            is unknown.

        Examples
        --------
        >>> import pandas as pd
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> pairs = pd.DataFrame({"user": [0, 1], "item": [16, 18], "action": ["buy", "view"]})
        >>> model.predict(pairs).shape
        (2,)
        """
        return recommend.predict(self._serving_model, frame, context)

    def recommend(
        self,
        users: Ids,
        n: int = 10,
        context: ContextSpec = None,
        exclude: ExcludeSpec = "context",
        banned: Ids | Table | None = None,
        items: Ids | Table | None = None,
        floor: FloorSpec = None,
        where: WhereSpec = None,
        max_per: LimitSpec = None,
        diversity: float = 0,
    ) -> pd.DataFrame:
        """Recommend the highest-scoring items to each user.

        Parameters
        ----------
        users : scalar, array-like or DataFrame
            User IDs, or a DataFrame with one request per row, whose context columns override
            `context`. An unknown user receives the most popular items in the context.
        n : int, default 10
            Maximum number of items per user. A list is shorter if there are fewer candidates.
        context : dict, optional
            For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
            weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
            averaged over its levels, weighted by their frequencies.
        exclude : {"context", "all"}, dict or None, default "context"
            Which of a user's seen items to exclude: those seen in the requested context, those seen
            in any context, those seen in given levels such as ``{"action": "buy"}``, or none.
        banned : scalar, array-like or DataFrame, optional
            Item IDs to exclude for all users, or a DataFrame of user-item pairs to exclude.
        items : array-like or DataFrame, optional
            Candidate item IDs, or a DataFrame of user-item pairs with the candidates of each user,
            in which case a user without a pair gets no list. Defaults to all items.
        floor : dict, optional
            Minimum score that a candidate must have in other levels, as in ``{"aspect":
            {"decoration": 7}}``.
        where : dict, optional
            A condition for each item attribute: a value, a list of values (None matches a missing
            one), or a ``slice`` that includes both bounds, as in ``{"in_stock": True, "price":
            slice(10, 50)}``. A list of tags matches if any tag does.
        max_per : dict, optional
            Maximum number of items in a list that share a value or a tag of each attribute, as in
            ``{"brand": 2}``. Items without a value are not limited.
        diversity : float, default 0
            From 0 to 1, the weight of a penalty on an item's similarity to the items above it in
            the list. It changes the selection and the order of the items, but not their scores.

        Returns
        -------
        pandas.DataFrame
            One row per recommendation, in request order, with the request's columns, the item
            column, ``score``, ``rank`` (starting at 1) and ``cold``. ``cold`` is True for a user
            who is unknown or has no positive feedback.

        Raises
        ------
        InputError
            If the estimator is not fitted, an argument is invalid, a context level is unknown, or
            `exclude` is not None and the model was fitted with ``keep_history=False``.

        See Also
        --------
        recommend_all : Recommend to every user, lazily and in parallel.
        recommend_from : Recommend from events that are not in the model.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> result = model.recommend([0, 1], n=2, context={"action": "buy"})
        >>> result.columns.tolist()
        ['user', 'item', 'score', 'rank', 'cold']
        >>> result["rank"].tolist()
        [1, 2, 1, 2]
        """
        model = self._serving_model
        filters = Filters.from_arguments(
            model, exclude, banned, items, floor, where, max_per, diversity
        )
        return recommend.recommend(model, users, n, context, filters)

    def recommend_all(
        self,
        n: int = 10,
        context: ContextSpec = None,
        exclude: ExcludeSpec = "context",
        banned: Ids | Table | None = None,
        items: Ids | Table | None = None,
        floor: FloorSpec = None,
        where: WhereSpec = None,
        max_per: LimitSpec = None,
        diversity: float = 0,
    ) -> "dd.DataFrame":
        """Recommend items to every user, as a lazy Dask DataFrame.

        Each task ranks the items for one partition of the users. Later changes to the estimator do
        not affect the result.

        Parameters
        ----------
        n : int, default 10
            Maximum number of items per user. A list is shorter if there are fewer candidates.
        context : dict, optional
            For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
            weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
            averaged over its levels, weighted by their frequencies.
        exclude : {"context", "all"}, dict or None, default "context"
            Which of a user's seen items to exclude: those seen in the requested context, those seen
            in any context, those seen in given levels such as ``{"action": "buy"}``, or none.
        banned : scalar, array-like or DataFrame, optional
            Item IDs to exclude for all users, or a DataFrame of user-item pairs to exclude.
        items : array-like or DataFrame, optional
            Candidate item IDs, or a DataFrame of user-item pairs with the candidates of each user,
            in which case a user without a pair gets no list. Defaults to all items.
        floor : dict, optional
            Minimum score that a candidate must have in other levels, as in ``{"aspect":
            {"decoration": 7}}``.
        where : dict, optional
            A condition for each item attribute: a value, a list of values (None matches a missing
            one), or a ``slice`` that includes both bounds, as in ``{"in_stock": True, "price":
            slice(10, 50)}``. A list of tags matches if any tag does.
        max_per : dict, optional
            Maximum number of items in a list that share a value or a tag of each attribute, as in
            ``{"brand": 2}``. Items without a value are not limited.
        diversity : float, default 0
            From 0 to 1, the weight of a penalty on an item's similarity to the items above it in
            the list. It changes the selection and the order of the items, but not their scores.

        Returns
        -------
        dask.dataframe.DataFrame
            One row per recommendation, with the same columns as the result of `recommend`.

        Raises
        ------
        InputError
            If the estimator is not fitted, an argument is invalid, a context level is unknown, or
            `exclude` is not None and the model was fitted with ``keep_history=False``.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.recommend_all(n=2, context={"action": "buy"}).compute().shape
        (120, 5)
        """
        from daskhoals.serving import batch_inference  # dask.dataframe is slow to import.

        model = self._model
        return batch_inference.recommend_all(
            model,
            n,
            context,
            Filters.from_arguments(model, exclude, banned, items, floor, where, max_per, diversity),
        )

    def recommend_from(
        self,
        events: Table | Tensor | Records | Ids,
        n: int = 10,
        context: ContextSpec = None,
        exclude: ExcludeSpec = "context",
        banned: Ids | Table | None = None,
        items: Ids | Table | None = None,
        floor: FloorSpec = None,
        join: bool = True,
        where: WhereSpec = None,
        max_per: LimitSpec = None,
        diversity: float = 0,
    ) -> pd.DataFrame:
        """Recommend items from events that are not in the model, without changing it.

        The user factors are solved from the events with all other factors fixed (fold-in).

        Parameters
        ----------
        events : DataFrame, Tensor, dict, list of dict or array-like
            Events with the columns of the training data: a table, a dict for each event, or a dict
            of columns. Events without the user column, or a list of item IDs, describe one
            anonymous user. Unknown items are ignored.
        n : int, default 10
            Maximum number of items per user. A list is shorter if there are fewer candidates.
        context : dict, optional
            For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
            weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
            averaged over its levels, weighted by their frequencies.
        exclude : {"context", "all"}, dict or None, default "context"
            Which of a user's seen items to exclude: those seen in the requested context, those seen
            in any context, those seen in given levels such as ``{"action": "buy"}``, or none.
        banned : scalar, array-like or DataFrame, optional
            Item IDs to exclude for all users, or a DataFrame of user-item pairs to exclude.
        items : array-like or DataFrame, optional
            Candidate item IDs, or a DataFrame of user-item pairs with the candidates of each user,
            in which case a user without a pair gets no list. Defaults to all items.
        floor : dict, optional
            Minimum score that a candidate must have in other levels, as in ``{"aspect":
            {"decoration": 7}}``.
        join : bool, default True
            Whether to add the stored history of a known user to `events`.
        where : dict, optional
            A condition for each item attribute: a value, a list of values (None matches a missing
            one), or a ``slice`` that includes both bounds, as in ``{"in_stock": True, "price":
            slice(10, 50)}``. A list of tags matches if any tag does.
        max_per : dict, optional
            Maximum number of items in a list that share a value or a tag of each attribute, as in
            ``{"brand": 2}``. Items without a value are not limited.
        diversity : float, default 0
            From 0 to 1, the weight of a penalty on an item's similarity to the items above it in
            the list. It changes the selection and the order of the items, but not their scores.

        Returns
        -------
        pandas.DataFrame
            One row per recommendation, with the same columns as the result of `recommend`. The user
            column is omitted for an anonymous user.

        Raises
        ------
        InputError
            If the estimator is not fitted, an argument is invalid, `events` lacks a required
            column, or a context level is unknown.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> session = [{"item": 16, "action": "view"}, {"item": 18, "action": "cart"}]
        >>> model.recommend_from(session, n=3, context={"action": "buy"}).columns.tolist()
        ['item', 'score', 'rank', 'cold']
        """
        model = self._serving_model
        filters = Filters.from_arguments(
            model, exclude, banned, items, floor, where, max_per, diversity
        )
        return fold_in.recommend_from(model, events, n, context, filters, join)

    def likeliest_users(
        self,
        items: Ids,
        n: int = 10,
        context: ContextSpec = None,
        exclude: ExcludeSpec = "context",
        among: Ids | None = None,
        favor_active: bool = True,
    ) -> pd.DataFrame:
        """Find the users who are most likely to act on each item.

        Parameters
        ----------
        items : scalar or array-like
            Item IDs to query.
        n : int, default 10
            Maximum number of users per item.
        context : dict, optional
            For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
            weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
            averaged over its levels, weighted by their frequencies.
        exclude : {"context", "all"}, dict or None, default "context"
            Exclude the users who have seen the item in the requested context, in any context, or in
            given levels such as ``{"action": "buy"}``. None excludes no user.
        among : array-like, optional
            Candidate user IDs. Defaults to all users with interactions.
        favor_active : bool, default True
            Whether to raise the scores of users with many recent events, and lower those of users
            who have left. It applies if the model keeps a history with times. With False, the
            scores are those of `predict`.

        Returns
        -------
        pandas.DataFrame
            One row per pair, with the item column, the user column, ``score`` and ``rank``
            (starting at 1).

        Raises
        ------
        InputError
            If the estimator is not fitted, an argument is invalid, a context level is unknown, or
            `exclude` is not None and the model was fitted with ``keep_history=False``.
            Also if an ID in `items` is unknown.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.likeliest_users(16, n=3, context={"action": "buy"}).columns.tolist()
        ['item', 'user', 'score', 'rank']
        """
        return audience.find_likeliest_users(
            self._model, items, n, context, exclude, among, favor_active
        )

    def similar_items(
        self,
        items: Ids,
        n: int = 10,
        among: Ids | None = None,
        *,
        shrink: bool = True,
        where: WhereSpec = None,
    ) -> pd.DataFrame:
        """Find the most similar items, which are substitutes, by the cosine of the item factors.

        Parameters
        ----------
        items : scalar or array-like
            Item IDs to query. An unknown ID gets no rows.
        n : int, default 10
            Maximum number of neighbors per item. The query item is excluded.
        among : array-like, optional
            Candidate item IDs. Defaults to all items with interactions.
        shrink : bool, default True
            Whether to shrink a cosine toward 0 if the neighbor has few users, or few in common with
            the query item. Plain cosines often rank items with one or two users first.
        where : dict, optional
            Conditions on the attributes of the listed items, as in `recommend`.

        Returns
        -------
        pandas.DataFrame
            One row per neighbor, with the item column, ``similar`` (the neighbor's ID), ``score``
            (in [-1, 1]) and ``rank`` (starting at 1).

        Raises
        ------
        InputError
            If every ID in `items` is unknown, or the model has no factors (``MostPopular``).

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.similar_items(16, n=3).columns.tolist()
        ['item', 'similar', 'score', 'rank']
        """
        model = self._model
        return similarity.find_similar_items(
            model, items, n, among, shrink, match_items(model, where)
        )

    def related_items(
        self,
        items: Ids,
        n: int = 10,
        context: ContextSpec = None,
        among: Ids | None = None,
        where: WhereSpec = None,
    ) -> pd.DataFrame:
        """Find the items that go with each item, such as those that are bought together.

        The score counts the users who have both items in `context`. A user counts less if the two
        events are days apart, or if the user has many items. A pair that occurs mostly in other
        contexts counts less, and fills a short list. Items without a common user are not listed.

        Parameters
        ----------
        items : scalar or array-like
            Item IDs to query. An unknown ID gets no rows.
        n : int, default 10
            Maximum number of related items per item. The query item is excluded.
        context : mapping, optional
            Levels by context mode, such as ``{"action": ["cart", "buy"]}``. By default, events in
            all contexts count.
        among : array-like, optional
            Candidate item IDs. Defaults to all items.
        where : dict, optional
            Conditions on the attributes of the listed items, as in `recommend`.

        Returns
        -------
        pandas.DataFrame
            One row per pair, with the item column, ``related`` (the other item's ID), ``score`` and
            ``rank`` (starting at 1).

        Raises
        ------
        InputError
            If every ID in `items` is unknown, `context` is invalid, or the model was fitted with
            ``keep_history=False``.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.related_items(16, n=3, context={"action": "buy"}).columns.tolist()
        ['item', 'related', 'score', 'rank']
        """
        model = self._model
        return related.find_related_items(
            model, items, n, context, among, match_items(model, where)
        )

    def similar_users(self, users: Ids, n: int = 10, among: Ids | None = None) -> pd.DataFrame:
        """Find the most similar users by cosine similarity of the user factors.

        Parameters
        ----------
        users : scalar or array-like
            User IDs to query. An unknown ID gets no rows.
        n : int, default 10
            Maximum number of neighbors per user. The query user is excluded.
        among : array-like, optional
            Candidate user IDs. Defaults to all users with interactions.

        Returns
        -------
        pandas.DataFrame
            One row per neighbor, with the user column, ``similar`` (the neighbor's ID), ``score``
            (in [-1, 1]) and ``rank`` (starting at 1).

        Raises
        ------
        InputError
            If every ID in `users` is unknown, or the model has no factors (``MostPopular``).

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.similar_users(0, n=3).columns.tolist()
        ['user', 'similar', 'score', 'rank']
        """
        return similarity.find_similar_users(self._model, users, n, among)

    def similar_levels(self, mode: str, levels: Ids | None = None, n: int = 10) -> pd.DataFrame:
        """Find the most similar levels of a context mode.

        Two levels are compared by the cosine similarity of their user x item score matrices,
        without biases and averaged over the other context modes.

        Parameters
        ----------
        mode : str
            Name of the context mode.
        levels : scalar or array-like, optional
            Levels to query. Defaults to all levels with interactions.
        n : int, default 10
            Maximum number of neighbors per level. The query level is excluded.

        Returns
        -------
        pandas.DataFrame
            One row per neighbor, with a column named `mode`, ``similar`` (the neighboring level),
            ``score`` (in [-1, 1]) and ``rank`` (starting at 1).

        Raises
        ------
        InputError
            If `mode` or a level is unknown, or the model has no factors (``MostPopular``).

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> sorted(model.similar_levels("action", "buy")["similar"])
        ['cart', 'view']
        """
        return similarity.find_similar_levels(self._model, mode, levels, n)

    def explain(self, user: Hashable, item: Hashable, context: ContextSpec = None) -> pd.DataFrame:
        """Decompose one score into the contributions of the user's interactions.

        Parameters
        ----------
        user : scalar
            User ID.
        item : scalar
            Item ID.
        context : dict, optional
            For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
            weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
            averaged over its levels, weighted by their frequencies.

        Returns
        -------
        pandas.DataFrame
            One row per observed entry of the user, in descending order of ``contribution``, with
            its item, context, time and value, and the ``source`` ``"event"``. Further rows with the
            source ``"bias"``, ``"trend"``, ``"popularity"`` or ``"rest"`` account for the
            remainder, so the ``contribution`` column sums to the score.

        Raises
        ------
        InputError
            If `item` or a context level is unknown, several IDs are passed, or the model was fitted
            with ``keep_history=False``.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.explain(0, 18, context={"action": "buy"}).columns[-2:].tolist()
        ['source', 'contribution']
        """
        return explain.explain_score(self._serving_model, user, item, context)

    def query_vectors(self, users: Ids | None = None, context: ContextSpec = None) -> pd.DataFrame:
        """Return user vectors whose inner products with `item_vectors` are the scores.

        Parameters
        ----------
        users : scalar or array-like, optional
            User IDs. Defaults to all users with interactions.
        context : dict, optional
            For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
            weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
            averaged over its levels, weighted by their frequencies.

        Returns
        -------
        pandas.DataFrame
            One vector per row, indexed by user ID.

        Raises
        ------
        InputError
            If the estimator is not fitted, or a user or a context level is unknown.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> queries = model.query_vectors([0, 1], context={"action": "buy"})
        >>> (queries @ model.item_vectors().T).shape
        (2, 30)
        """
        return embeddings.build_query_vectors(self._model, users, context)

    def item_vectors(self, context: ContextSpec = None) -> pd.DataFrame:
        """Return item vectors for a maximum inner product search index.

        The inner product of an item vector and a row of `query_vectors` is the score.

        Parameters
        ----------
        context : dict, optional
            The context of the queries, as in `recommend`. Only a model whose scores include
            popularity requires it. For other models, the same vectors apply to every context.

        Returns
        -------
        pandas.DataFrame
            One vector per item with interactions, indexed by item ID.

        Raises
        ------
        InputError
            If the estimator is not fitted, or the model requires `context` and it is None.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.item_vectors().shape
        (30, 4)
        """
        return embeddings.build_item_vectors(self._model, context)

    def warm_up(self, item_neighbors: bool = False) -> Self:
        """Compile and build everything that a first request would.

        Call it after ``fit`` or ``load``, before a process takes traffic. It makes sample calls of
        ``recommend``, ``recommend_from``, ``predict``, ``explain`` and the item neighbor methods,
        and does not change any result. Later updates keep the model warm.

        Parameters
        ----------
        item_neighbors : bool, default False
            Whether to build the indexes of ``related_items`` and ``similar_items`` for a history of
            over 100,000 cells too. They are larger than the history, and are not shared between
            processes. Otherwise the first such call builds them.

        Returns
        -------
        Recommender
            This estimator.

        Raises
        ------
        InputError
            If the estimator is not fitted.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> dh.MostPopular().fit(tensor).save("model.zip")
        >>> dh.load("model.zip", mmap=True).warm_up()
        MostPopular()
        """
        model = self._serving_model
        if not model.combination_counts.any():
            return self  # Every user has been erased, so there is no sample request.
        event = warm_up.make_sample_event(model)
        user, item = (event[mode].tolist()[0] for mode in model.dims[:2])
        session = event.drop(columns=model.schema.user)
        has_history = model.cells is not None
        options: dict[str, Any] = {} if has_history else {"exclude": None}
        with limit_blas_threads():
            for context in warm_up.list_sample_contexts(model):
                self.recommend([user, warm_up.COLD_USER_ID], context=context, **options)
                self.recommend_from(session, context=context, **options)
            self.recommend([user], banned=[item], **options)
            warm_up.prepare_rules(model)
            self.predict(event)
            if has_history:
                self.recommend_from(event)
                self.explain(user, item)
            warm_up.prepare_updates(model)
            warm_up.prepare_item_neighbors(model, item, item_neighbors)
        release_free_memory()
        return self
