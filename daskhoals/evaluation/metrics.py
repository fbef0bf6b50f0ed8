"""The names of the metrics, and the parsing of the `metrics` and `k` arguments."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

from daskhoals.data.schema import as_list
from daskhoals.errors import InputError
from daskhoals.evaluation.rank_kernels import CUTOFF_METRICS
from daskhoals.validation import check_choice, check_integer

TOP_N_METRICS = (*CUTOFF_METRICS, "coverage")
LIST_METRICS = ("novelty", "diversity")
METRICS_WITH_CUTOFF = TOP_N_METRICS + LIST_METRICS
FULL_RANKING_METRICS = ("auc", "rank")
ERROR_METRICS = ("rmse", "mae")
PERCENTILE_METRICS = ("rank", "rank_averaged")
METRICS_BY_PROTOCOL = {
    "catalogue": TOP_N_METRICS + FULL_RANKING_METRICS + ERROR_METRICS + LIST_METRICS,
    "paper": PERCENTILE_METRICS + ERROR_METRICS,
}
LOWER_IS_BETTER = frozenset(PERCENTILE_METRICS + ERROR_METRICS)


class Metric(NamedTuple):
    """A requested metric."""

    name: str  # The key in the result, such as "ndcg" or "ndcg@20".
    kind: str  # The name without its cutoff.
    k: int  # The cutoff, or 0 if none applies.

    @property
    def upper_bound(self) -> float:
        """The largest possible value of the metric."""
        return (
            math.inf
            if self.kind in ERROR_METRICS or self.kind == "novelty"
            else 100
            if self.kind in PERCENTILE_METRICS
            else 1
        )


def parse_metrics(
    names: str | Sequence[str] | None, k: int | Sequence[int], implicit: bool, protocol: str
) -> tuple[Metric, ...]:
    """Return the distinct metrics that `names` and `k` request, or the default ones."""
    cutoffs = as_list(k) or [k]
    for cutoff in cutoffs:
        check_integer("k", cutoff, minimum=1)
    check_choice("protocol", protocol, list(METRICS_BY_PROTOCOL))
    allowed = METRICS_BY_PROTOCOL[protocol]
    if names is None:
        names = (
            PERCENTILE_METRICS
            if protocol == "paper"
            else TOP_N_METRICS
            if implicit
            else ERROR_METRICS
        )
    elif isinstance(names, str) and names == "all":
        names = [kind for kind in allowed if not (implicit and kind in ERROR_METRICS)]

    metrics = []
    for name in as_list(names) or [names]:
        kind, separator, cutoff_text = str(name).partition("@")
        if kind not in allowed:
            raise InputError(
                f"{name!r} is not a metric of protocol={protocol!r}. Choose from {list(allowed)}."
            )
        if separator and not (
            kind in METRICS_WITH_CUTOFF and cutoff_text.isdecimal() and int(cutoff_text) > 0
        ):
            raise InputError(
                f"{name!r} has an invalid cutoff. Write a positive integer, as in 'ndcg@20', "
                f"after any of {list(METRICS_WITH_CUTOFF)}."
            )
        if separator or kind not in METRICS_WITH_CUTOFF:
            metrics.append(Metric(name, kind, int(cutoff_text or 0)))
        elif isinstance(k, Integral):
            metrics.append(Metric(name, kind, int(k)))
        else:
            metrics += [Metric(f"{kind}@{cutoff}", kind, int(cutoff)) for cutoff in cutoffs]
    return tuple(dict.fromkeys(metrics))
