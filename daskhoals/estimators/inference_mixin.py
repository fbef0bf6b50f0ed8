"""The inference methods of every fitted estimator."""

from collections.abc import Hashable
from typing import Any, Self

import pandas as pd

from daskhoals.estimators.fitted_state import retry_on_new_model
from daskhoals.estimators.list_mixin import ListMixin
from daskhoals.estimators.neighbor_mixin import NeighborMixin
from daskhoals.estimators.parameter_docs import document_parameters
from daskhoals.execution.allocators import release_free_memory
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.model.type_aliases import ContextSpec, Ids, Table
from daskhoals.serving import embeddings, explain, recommend, warm_up


class InferenceMixin(ListMixin, NeighborMixin):
    """Adds single scores, their explanations and vectors, and the warm-up of all methods."""

    @retry_on_new_model
    @document_parameters
    def predict(self, frame: Table, context: ContextSpec = None) -> pd.Series:
        """Predict the score of each user-item pair in a table.

        An unknown user or item is scored by the biases or by popularity.

        Parameters
        ----------
        frame : DataFrame
            One row per pair, with the user and item columns of the training data. Context columns,
            or the time column from which they are derived, override `context` for their row.
        $context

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
        return recommend.predict(self._model, frame, context)

    @retry_on_new_model
    @document_parameters
    def explain(self, user: Hashable, item: Hashable, context: ContextSpec = None) -> pd.DataFrame:
        """Decompose one score into the contributions of its signals and of the user's cells.

        Parameters
        ----------
        user : scalar
            User ID.
        item : scalar
            Item ID.
        $context

        Returns
        -------
        pandas.DataFrame
            One row per observed entry of the user, in descending order of ``contribution``, with
            its item, context, time and value, and the ``source`` ``"event"``. Each other signal has
            further rows with its name as the source, such as ``"history"``, ``"neighbors"``,
            ``"trend"`` or ``"bias"``. The ``contribution`` column sums to the score.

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
        return explain.explain_score(self._model, user, item, context)

    @retry_on_new_model
    @document_parameters
    def query_vectors(self, users: Ids | None = None, context: ContextSpec = None) -> pd.DataFrame:
        """Return user vectors whose inner products with `item_vectors` are the scores.

        Parameters
        ----------
        users : scalar or array-like, optional
            User IDs. Defaults to all users with interactions.
        $context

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

        The inner product of an item vector and a row of `query_vectors` is the score, without the
        signals that are not inner products: a user's own items and their neighbors.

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
        model = self._model
        if not model.combination_counts.any():
            return self  # Every user has been erased, so there is no sample request.
        event = warm_up.make_sample_event(model)
        user, item = (event[mode].tolist()[0] for mode in model.dims[:2])
        session = event.drop(columns=model.schema.user)
        has_history = model.keeps_history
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
