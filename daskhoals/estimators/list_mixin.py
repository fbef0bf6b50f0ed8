"""The methods of every fitted estimator that rank items for users, or users for items."""

from typing import TYPE_CHECKING

import pandas as pd

from daskhoals.data import Tensor
from daskhoals.estimators.fitted_state import FittedStateMixin, retry_on_new_model
from daskhoals.estimators.parameter_docs import document_parameters
from daskhoals.model.type_aliases import (
    BoostSpec,
    ContextSpec,
    ExcludeSpec,
    FloorSpec,
    Ids,
    LimitSpec,
    Records,
    Table,
    WhereSpec,
)
from daskhoals.serving import (
    audience,
    fold_in,
    recommend,
)
from daskhoals.serving.filters import Filters

if TYPE_CHECKING:
    import dask.dataframe as dd


class ListMixin(FittedStateMixin):
    """Recommendation lists and audiences."""

    @retry_on_new_model
    @document_parameters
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
        *,
        only: ExcludeSpec = None,
        where_not: WhereSpec = None,
        boost: BoostSpec = None,
        temperature: float | None = None,
        seed: int | None = 0,
    ) -> pd.DataFrame:
        """Recommend the highest-scoring items to each user.

        Parameters
        ----------
        users : scalar, array-like or DataFrame
            User IDs, or a DataFrame with one request per row, whose context columns override
            `context`. An unknown user receives the most popular items in the context.
        $n $context $exclude $banned $items $floor $where $max_per $diversity
        $only $where_not $boost $temperature $seed

        Returns
        -------
        pandas.DataFrame
            One row per recommendation, in request order, with the request's columns, the item
            column, ``score``, ``rank`` (starting at 1) and ``cold``. ``cold`` is True for a user
            who is unknown or has no positive feedback. `temperature` adds ``propensity``.

        Raises
        ------
        InputError
            If the estimator is not fitted, an argument is invalid, a context level is unknown, or
            the model was fitted with ``keep_history=False`` and `exclude` or `only` is not None.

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
        model = self._model
        filters = Filters.from_arguments(
            model,
            exclude,
            banned,
            items,
            floor,
            where,
            max_per,
            diversity,
            only,
            where_not,
            boost,
            temperature,
            seed,
        )
        return recommend.recommend(model, users, n, context, filters)

    @document_parameters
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
        *,
        only: ExcludeSpec = None,
        where_not: WhereSpec = None,
        boost: BoostSpec = None,
        temperature: float | None = None,
        seed: int | None = 0,
    ) -> "dd.DataFrame":
        """Recommend items to every user, as a lazy Dask DataFrame.

        Each task ranks the items for one partition of the users. Later changes to the estimator do
        not affect the result.

        Parameters
        ----------
        $n $context $exclude $banned $items $floor $where $max_per $diversity
        $only $where_not $boost $temperature $seed

        Returns
        -------
        dask.dataframe.DataFrame
            One row per recommendation, with the same columns as the result of `recommend`.

        Raises
        ------
        InputError
            If the estimator is not fitted, an argument is invalid, a context level is unknown, or
            the model was fitted with ``keep_history=False`` and `exclude` or `only` is not None.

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
            Filters.from_arguments(
                model,
                exclude,
                banned,
                items,
                floor,
                where,
                max_per,
                diversity,
                only,
                where_not,
                boost,
                temperature,
                seed,
            ),
        )

    @retry_on_new_model
    @document_parameters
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
        *,
        only: ExcludeSpec = None,
        where_not: WhereSpec = None,
        boost: BoostSpec = None,
        temperature: float | None = None,
        seed: int | None = 0,
    ) -> pd.DataFrame:
        """Recommend items from events that are not in the model, without changing it.

        The user factors are solved from the events with all other factors fixed (fold-in).

        Parameters
        ----------
        events : DataFrame, Tensor, dict, list of dict or array-like
            Events with the columns of the training data: a table, a dict for each event, or a dict
            of columns. Events without the user column, or a list of item IDs, describe one
            anonymous user. Unknown items are ignored.
        $n $context $exclude $banned $items $floor
        join : bool, default True
            Whether to add the stored history of a known user to `events`.
        $where $max_per $diversity
        $only $where_not $boost $temperature $seed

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
        model = self._model
        filters = Filters.from_arguments(
            model,
            exclude,
            banned,
            items,
            floor,
            where,
            max_per,
            diversity,
            only,
            where_not,
            boost,
            temperature,
            seed,
        )
        return fold_in.recommend_from(model, events, n, context, filters, join)

    @retry_on_new_model
    @document_parameters
    def likeliest_users(
        self,
        items: Ids,
        n: int = 10,
        context: ContextSpec = None,
        exclude: ExcludeSpec = "context",
        among: Ids | None = None,
        favor_active: bool = True,
        *,
        max_per_user: int | None = None,
    ) -> pd.DataFrame:
        """Find the users who are most likely to act on each item.

        Parameters
        ----------
        items : scalar or array-like
            Item IDs to query.
        n : int, default 10
            Maximum number of users per item.
        $context
        exclude : {"context", "all"}, dict or None, default "context"
            Exclude the users who have seen the item in the requested context, in any context, or in
            given levels such as ``{"action": "buy"}``. None excludes no user.
        among : array-like, optional
            Candidate user IDs. Defaults to all users with interactions.
        favor_active : bool, default True
            Whether to raise the scores of users with many recent events, and lower those of users
            who have left. It applies if the model keeps a history with times. With False, the
            scores are those of `predict`.
        max_per_user : int, optional
            Maximum number of `items` for which one user is listed. Pairs are accepted in
            descending order of score, and an item gets its next best user instead of one who is
            at the limit.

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
            self._model, items, n, context, exclude, among, favor_active, max_per_user
        )
