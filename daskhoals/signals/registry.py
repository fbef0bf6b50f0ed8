"""The signals that a model file can name."""

from daskhoals.model.signal import Signal
from daskhoals.signals.activity import Activity
from daskhoals.signals.attributes import Attributes
from daskhoals.signals.baseline import WeightedHistory
from daskhoals.signals.counts import Counts
from daskhoals.signals.factors import Bias, Factors
from daskhoals.signals.history import History
from daskhoals.signals.neighbors import Neighbors
from daskhoals.signals.network import NetworkSignal
from daskhoals.signals.popularity import Popularity
from daskhoals.signals.recency import Recency
from daskhoals.signals.trend import Trend

SIGNALS: dict[str, type[Signal]] = {
    signal.name: signal
    for signal in (
        Activity,
        Attributes,
        Bias,
        Counts,
        Factors,
        History,
        Neighbors,
        NetworkSignal,
        Popularity,
        Recency,
        Trend,
        WeightedHistory,
    )
}
