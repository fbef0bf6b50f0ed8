"""The candidate filters of a recommendation request."""

import math
from collections.abc import Mapping
from functools import partial, reduce
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.data import Vocabulary
from daskhoals.data.ids import normalize_id
from daskhoals.errors import InputError
from daskhoals.kernels.csr import CsrMatrix, build_from_pairs
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import as_frame, build_id_mask, is_table
from daskhoals.model.type_aliases import (
    BoostSpec,
    ExcludeSpec,
    FloorSpec,
    IdArray,
    Ids,
    LimitSpec,
    Table,
    WhereSpec,
)
from daskhoals.serving.attributes import (
    Condition,
    get_cached_array,
    match_conditions,
    match_items,
    parse_where,
)
from daskhoals.serving.list_rules import ListRules, parse_list_rules
from daskhoals.serving.retrieval import MinimumScore, Ranker
from daskhoals.validation import reject_argument


class Filters(NamedTuple):
    """The arguments of ``recommend`` that determine which items a list can have.

    Attributes
    ----------
    exclude, floor
        As passed by the caller. They are validated for each context by `make_ranker`.
    allowed : numpy.ndarray or None
        Boolean mask of the candidate items, or None if all are candidates.
    banned_pairs, candidate_pairs : pandas.DataFrame or None
        The user-item pairs that `banned` and `items` hold.
    rules : ListRules or None
        The parsed `boost`, `temperature`, `max_per` and `diversity`.
    cache_key : tuple of Condition
        The conditions of `where` and `where_not` if they alone determine `allowed`, or else empty.
    inverts_exclusion : bool
        Whether `exclude` is the argument `only`, whose seen items are a user's only candidates.
    """

    exclude: ExcludeSpec
    allowed: np.ndarray | None
    banned_pairs: pd.DataFrame | None
    floor: FloorSpec
    candidate_pairs: pd.DataFrame | None = None
    rules: ListRules | None = None
    cache_key: tuple[Condition, ...] = ()
    inverts_exclusion: bool = False

    @classmethod
    def from_arguments(
        cls,
        model: FittedModel,
        exclude: ExcludeSpec,
        banned: Ids | Table | None,
        items: Ids | Table | None,
        floor: FloorSpec,
        where: WhereSpec = None,
        max_per: LimitSpec = None,
        diversity: float = 0,
        only: ExcludeSpec = None,
        where_not: WhereSpec = None,
        boost: BoostSpec = None,
        temperature: float | None = None,
        seed: int | None = 0,
    ) -> Filters:
        """Validate the arguments, and combine the item filters into a mask and tables of pairs."""
        if only is not None:
            if not (
                isinstance(only, Mapping) or (isinstance(only, str) and only in ("context", "all"))
            ):
                reject_argument(
                    "only",
                    only,
                    "'context', 'all' or levels such as {'action': 'buy'}. To restrict the lists "
                    "to given items, pass them as items=",
                )
            exclude = only
        masks, banned_pairs, candidate_pairs = [], None, None
        if is_table(items):
            candidate_pairs = as_frame(model, items, "items", model.dims[:2])
            masks.append(build_id_mask(model.item_ids, candidate_pairs[model.schema.item], "items"))
        elif items is not None:
            masks.append(build_id_mask(model.item_ids, items, "items"))
        if is_table(banned):
            banned_pairs = as_frame(model, banned, "banned", model.dims[:2])
        elif banned is not None:
            masks.append(~build_id_mask(model.item_ids, banned, "banned"))
        conditions = parse_where(model, where, where_not)
        cache_key = () if masks else conditions
        if conditions:
            masks.append(match_conditions(model, conditions))
        allowed = reduce(np.logical_and, masks) if masks else None
        rules = parse_list_rules(model, max_per, diversity, boost, temperature, seed)
        return cls(
            exclude,
            allowed,
            banned_pairs,
            floor,
            candidate_pairs,
            rules,
            cache_key,
            only is not None,
        )

    def make_ranker(self, model: FittedModel, context: Context, cold: bool) -> Ranker:
        """Build the ranker for `context`. `cold` says whether it must rank for cold users too."""
        floors = _parse_floors(model, self.floor, context)
        ranker = Ranker.from_model(model, context, self.exclude, self.allowed, floors, cold)
        if not self.cache_key and self.rules is None and not self.inverts_exclusion:
            return ranker
        tiled_biases = tuple(
            get_cached_array(
                model,
                (self.cache_key, context, kind),
                partial(ranker.compute_tiled_bias, scorers[0]),
            )
            for kind, scorers in enumerate(ranker.scorers)
            if scorers and self.cache_key
        )
        return ranker._replace(
            rules=self.rules, tiled_biases=tiled_biases, inverts_exclusion=self.inverts_exclusion
        )

    def get_banned_items(self, model: FittedModel, ids: IdArray | pd.Index) -> CsrMatrix | None:
        """Return one row of banned item codes for each user in `ids`, including unknown users."""
        return group_pairs(model, self.banned_pairs, ids, model.item_ids)

    def get_candidate_items(self, model: FittedModel, ids: IdArray | pd.Index) -> CsrMatrix | None:
        """Return one row of candidate item codes for each user in `ids`, if `items` holds pairs."""
        return group_pairs(model, self.candidate_pairs, ids, model.item_ids)


def mask_neighbor_items(
    model: FittedModel,
    among: Ids | None,
    banned: Ids | None,
    where: WhereSpec,
    where_not: WhereSpec,
) -> np.ndarray | None:
    """Return the mask of the items that a neighbor method may list, or None if it has no filter."""
    masks = [] if (matches := match_items(model, where, where_not)) is None else [matches]
    if among is not None:
        masks.append(build_id_mask(model.item_ids, among, "among"))
    if banned is not None:
        masks.append(~build_id_mask(model.item_ids, banned, "banned"))
    return reduce(np.logical_and, masks) if masks else None


def group_pairs(
    model: FittedModel, pairs: pd.DataFrame | None, ids: IdArray | pd.Index, item_ids: Vocabulary
) -> CsrMatrix | None:
    """Return the codes in `item_ids` of the items that `pairs` has for each user in `ids`."""
    if pairs is None:
        return None
    items = item_ids.get_codes(pairs[model.schema.item])
    user_ids, rows = factorize_ids(pairs[model.schema.user], model.user_store.first.new_ids.legacy)
    is_valid = (items >= 0) & (rows >= 0)
    return build_from_pairs(rows[is_valid], items[is_valid], len(user_ids)).take_rows(
        user_ids.get_codes(ids)
    )


def factorize_ids(ids: pd.Series, legacy: bool) -> tuple[Vocabulary, np.ndarray]:
    """Return a vocabulary of the distinct IDs in a column, and the code of each row."""
    distinct = pd.Index(ids.dropna().unique(), tupleize_cols=False)
    if distinct.dtype.kind not in "iu":
        normalized_ids = [normalize_id(label, legacy) for label in distinct.array]
        distinct = pd.Index(normalized_ids, dtype="str").dropna().unique()
    vocabulary = Vocabulary(distinct.sort_values(), legacy)
    return vocabulary, vocabulary.get_codes(ids)


def _parse_floors(model: FittedModel, floor: FloorSpec, context: Context) -> list[MinimumScore]:
    """Validate `floor`, and return its thresholds. Other modes take their levels from `context`."""
    if floor is None:
        return []
    if not (
        isinstance(floor, Mapping) and all(isinstance(levels, Mapping) for levels in floor.values())
    ):
        raise InputError(
            f"floor is {floor!r}. Pass the minimum score by mode and level, as in "
            "{'aspect': {'decoration': 7}}."
        )
    floors: list[MinimumScore] = []
    for mode, minimums in floor.items():
        for level, minimum in minimums.items():
            if not isinstance(minimum, Real) or math.isnan(minimum):
                raise InputError(f"The floor of {level!r} is {minimum!r}. Pass a number.")
            floors.append(
                MinimumScore(model.contexts.parse_context({mode: level}, context), float(minimum))
            )
    return floors
