"""The methods of every fitted estimator that find similar or related entities."""

import pandas as pd

from daskhoals.estimators.fitted_state import FittedStateMixin
from daskhoals.estimators.parameter_docs import document_parameters
from daskhoals.model.type_aliases import ContextSpec, Ids, WhereSpec
from daskhoals.serving import related, similarity
from daskhoals.serving.filters import mask_neighbor_items


class NeighborMixin(FittedStateMixin):
    """The neighbors of items, users and context levels."""

    @document_parameters
    def similar_items(
        self,
        items: Ids,
        n: int = 10,
        among: Ids | None = None,
        *,
        shrink: bool = True,
        where: WhereSpec = None,
        where_not: WhereSpec = None,
        banned: Ids | None = None,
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
        $where $where_not
        banned : scalar or array-like, optional
            Item IDs that must not be listed.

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
        allowed = mask_neighbor_items(model, among, banned, where, where_not)
        return similarity.find_similar_items(model, items, n, allowed, shrink)

    @document_parameters
    def related_items(
        self,
        items: Ids,
        n: int = 10,
        context: ContextSpec = None,
        among: Ids | None = None,
        where: WhereSpec = None,
        *,
        where_not: WhereSpec = None,
        banned: Ids | None = None,
        min_users: int = 0,
    ) -> pd.DataFrame:
        """Find the items that go with each item, such as those that are bought together.

        The score counts the users who have both items in `context`, and a user counts less if the
        two events are days apart. An item that is in most baskets, such as a shopping bag, ranks
        low. Pairs that occur only in other contexts fill a short list, with the ``support`` 0.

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
        $where $where_not
        banned : scalar or array-like, optional
            Item IDs that must not be listed.
        min_users : int, default 0
            Minimum ``support`` of a listed pair. With 1, every pair has occurred in `context`.

        Returns
        -------
        pandas.DataFrame
            One row per pair, with the item column, ``related`` (the other item's ID), ``score``,
            ``rank`` (starting at 1) and ``support``, the number of users who have both items in
            `context`.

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
        ['item', 'related', 'score', 'rank', 'support']
        """
        model = self._model
        allowed = mask_neighbor_items(model, among, banned, where, where_not)
        return related.find_related_items(model, items, n, context, allowed, min_users)

    def similar_users(
        self, users: Ids, n: int = 10, among: Ids | None = None, *, banned: Ids | None = None
    ) -> pd.DataFrame:
        """Find the most similar users by cosine similarity of the user factors.

        Parameters
        ----------
        users : scalar or array-like
            User IDs to query. An unknown ID gets no rows.
        n : int, default 10
            Maximum number of neighbors per user. The query user is excluded.
        among : array-like, optional
            Candidate user IDs. Defaults to all users with interactions.
        banned : scalar or array-like, optional
            User IDs that must not be listed.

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
        return similarity.find_similar_users(self._model, users, n, among, banned)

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
