"""Matplotlib figures of fits and comparisons. Each function draws on ``ax`` and returns it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.evaluation.list_comparison import read_list_columns
from daskhoals.evaluation.metrics import LOWER_IS_BETTER
from daskhoals.evaluation.result import get_level_sort_keys
from daskhoals.model.type_aliases import Table
from daskhoals.validation import check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_TICK_LABELS = 40  # More than this many labels on an axis cannot be read.
MAX_TASKS = 2_000  # The markers of a larger graph overlap.

type TaskKey = tuple[str, int]


def plot_convergence(
    models: Recommender | Mapping[str, Recommender], x: str = "sweep", ax: "Axes | None" = None
) -> "Axes":
    """Plot the training loss of fitted models.

    Parameters
    ----------
    models : Recommender or mapping of str to Recommender
        One fitted estimator, or several by name.
    x : {"sweep", "seconds"}, default "sweep"
        The quantity on the horizontal axis.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. Defaults to the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If `x` is invalid, or a model is not fitted or has no loss.
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> model = dh.CPD(2, n_iter=3).fit(tensor)
    >>> dh.evaluation.plot_convergence(model).get_ylabel()
    'loss'
    """
    check_choice("x", x, ["sweep", "seconds"])
    models_by_name = models if isinstance(models, Mapping) else {type(models).__name__: models}
    histories = [_get_fitted_attribute(model, "history_") for model in models_by_name.values()]
    ax = ax or _create_axes(6, 3.5)
    lines = []
    for history in histories:
        steps = history["seconds"].cumsum() if x == "seconds" else np.arange(len(history)) + 1
        lines += ax.plot(steps, history["loss"], marker=".")
    losses = pd.concat([history["loss"] for history in histories])
    ax.set(xlabel=x, ylabel="loss")
    ax.set_yscale("log" if 0 < 10 * losses.min() < losses.max() else "linear")
    ax.xaxis.get_major_locator().set_params(integer=x == "sweep")  # type: ignore[call-arg]
    ax.legend(lines, _escape_labels(models_by_name), frameon=False)
    return ax


def plot_comparison(
    table: pd.DataFrame, metric: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot one metric of a comparison with its confidence intervals, best estimator on top.

    The table of ``compare(..., by_period=True)`` is drawn as one line per estimator.

    Parameters
    ----------
    table : pandas.DataFrame
        The result of :func:`~daskhoals.compare`.
    metric : str, optional
        The column to plot. Defaults to the first.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. Defaults to the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If `table` is not a DataFrame, or has no column `metric`.
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> table = dh.compare([dh.MostPopular()], tensor, cv=2)
    >>> dh.evaluation.plot_comparison(table, "ndcg").get_xlabel()
    'ndcg (higher is better)'
    """
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"Expected the table of dh.compare, not {type(table).__name__}.")
    metric = metric or table.columns[0]
    check_choice(
        "metric", metric, [column for column in table if not column.endswith(("_low", "_high"))]
    )
    lower_is_better = metric in LOWER_IS_BETTER | {"fit_seconds"}
    label = f"{metric} ({'lower' if lower_is_better else 'higher'} is better)"
    if "period" in table.index.names:
        return _plot_periods(table, metric, label, ax or _create_axes(7, 3.5))
    table = table.sort_values(metric, ascending=not lower_is_better)
    values = table[metric]
    error_bars = [(table.get(f"{metric}_{end}", values) - values).abs() for end in ("low", "high")]
    ax = ax or _create_axes(6, 1 + 0.4 * len(table))
    ax.errorbar(values, range(len(table)), xerr=error_bars, fmt="o", capsize=3)
    ax.set_yticks(range(len(table)), _escape_labels(table.index))
    ax.set(xlabel=label)
    ax.set_ylim(-0.5, len(table) - 0.5)
    ax.grid(axis="x", alpha=0.3)
    return ax


def _plot_periods(table: pd.DataFrame, metric: str, label: str, ax: "Axes") -> "Axes":
    names, lines = table.index.unique("estimator"), []
    for name in names:
        rows = table.xs(name, level="estimator")
        lines += ax.plot(rows.index, rows[metric], marker=".")
        bounds = [rows.get(f"{metric}_{end}", rows[metric]) for end in ("low", "high")]
        ax.fill_between(rows.index, *bounds, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    ax.set(xlabel="period", ylabel=label)
    ax.tick_params(axis="x", labelrotation=30)
    ax.legend(lines, _escape_labels(names), frameon=False)
    return ax


def plot_exposure(
    lists: Table | Mapping[str, Table], item: str = "item", ax: "Axes | None" = None
) -> "Axes":
    """Plot the share of all list entries that the most listed items receive.

    Parameters
    ----------
    lists : DataFrame or mapping of str to DataFrame
        One table of recommendations, or several by name.
    item : str, default "item"
        The name of the item column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. Defaults to the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If a table is empty or lacks the column `item`.
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> lists = dh.MostPopular().fit(tensor).recommend(range(60), n=3)
    >>> dh.evaluation.plot_exposure(lists).get_ylabel()
    'share of list entries'
    """
    tables = lists if isinstance(lists, Mapping) else {"lists": lists}
    items = [read_list_columns(table, name, [item])[item] for name, table in tables.items()]
    ax = ax or _create_axes(6, 3.5)
    lines = []
    for column in items:
        shares = column.astype(object).value_counts(normalize=True).cumsum()
        lines += ax.plot(np.arange(len(shares)) + 1, shares.to_numpy())
    ax.set(xlabel="most listed items", xscale="log", ylabel="share of list entries", ylim=(0, 1.02))
    ax.legend(lines, _escape_labels(tables), frameon=False)
    return ax


def plot_contexts(model: Recommender, mode: str | None = None, ax: "Axes | None" = None) -> "Axes":
    """Plot the factor of a context mode as a heat map of levels by components.

    Parameters
    ----------
    model : Recommender
        A fitted estimator with factors.
    mode : str, optional
        The context mode. Defaults to the first.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. Defaults to the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If `model` is not fitted, has no factors, or has no context mode `mode`.
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> dh.evaluation.plot_contexts(dh.HOSVD(2).fit(tensor)).get_ylabel()
    'action'
    """
    factors = _get_fitted_attribute(model, "factors_")
    modes = list(factors)[2:]
    if not modes:
        raise InputError("This model has no context mode. Read the events with context=.")
    mode = mode or modes[0]
    check_choice("mode", mode, modes)
    factor, levels = factors[mode].to_numpy(), factors[mode][mode].to_numpy()
    order = get_level_sort_keys(pd.Index(levels)).argsort()
    factor, levels = factor[order], levels[order]
    ax = ax or _create_axes(6, 1.5 + 0.25 * min(len(levels), MAX_TICK_LABELS))
    limit = np.abs(factor).max()
    image = ax.imshow(factor, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ticks = range(0, len(levels), -(-len(levels) // MAX_TICK_LABELS))
    ax.set_yticks(ticks, _escape_labels(levels[ticks]))
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
    ax.set(xlabel="component", ylabel=_escape_labels([mode])[0])
    ax.figure.colorbar(image, ax=ax)
    return ax


def plot_task_graph(graph: Mapping[TaskKey, Sequence[TaskKey]], ax: "Axes | None" = None) -> "Axes":
    """Plot a task graph, with a row for each task name and dependencies from left to right.

    Parameters
    ----------
    graph : mapping
        The dependencies of each task, as returned by ``HOALS(...).task_graph(tensor)``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. Defaults to the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If `graph` is not a mapping, is empty, or has more than 2,000 tasks.
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> graph = dh.HOALS(2, method="parallel").task_graph(tensor)
    >>> dh.evaluation.plot_task_graph(graph).get_xlabel()
    'step'
    """
    if not (isinstance(graph, Mapping) and 0 < len(graph) <= MAX_TASKS):
        raise InputError(
            f"Pass the result of HOALS(...).task_graph(tensor), with at most {MAX_TASKS:,} tasks. "
            "A tensor of fewer partitions has a smaller graph of the same shape."
        )
    depths: dict[TaskKey, int] = {}
    for key in TopologicalSorter(graph).static_order():
        depths[key] = 1 + max((depths[dependency] for dependency in graph.get(key, ())), default=-1)
    # Tasks are numbered as they were built, which keeps each unfolding's rows together.
    stacks = defaultdict(list)
    for key in sorted(depths, key=lambda key: key[1]):
        stacks[key[0], depths[key]].append(key)
    rows = {name: row for row, name in enumerate(dict.fromkeys(name for name, _ in stacks))}
    positions = {
        key: (depth, rows[name] + 0.8 * ((index + 0.5) / len(stack) - 0.5))
        for (name, depth), stack in stacks.items()
        for index, key in enumerate(stack)
    }

    ax = ax or _create_axes(9, 1 + 0.35 * len(rows))
    line_break = (np.nan, np.nan)
    edges = [
        end
        for key in graph
        for dependency in graph[key]
        for end in (positions[dependency], positions[key], line_break)
    ]
    ax.plot(*np.transpose(edges or [line_break]), color="0.75", linewidth=0.5, zorder=1)
    colors = [f"C{rows[name] % 10}" for name, _ in positions]
    steps, heights = zip(*positions.values())
    ax.scatter(steps, heights, c=colors, s=14, zorder=2)
    ax.set_yticks(range(len(rows)), _escape_labels(rows))
    ax.set(xlabel="step", ylim=(len(rows) - 0.5, -0.5))
    return ax


def _create_axes(width: float, height: float) -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: pip install 'daskhoals[plot]'.") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def _get_fitted_attribute(model: Recommender, attribute: str) -> Any:
    """Return `attribute` of `model`, which must be a fitted estimator with factors."""
    if not hasattr(model, "model_"):
        raise InputError(f"{model!r} is not a fitted estimator. Call its fit first.")
    if not model.model_.has_factors:
        raise InputError(f"{model!r} has neither factors nor a loss. Plot a model such as HOALS.")
    return getattr(model, attribute)


def _escape_labels(labels: Iterable[object]) -> list[str]:
    """Convert `labels` to strings that Matplotlib does not parse as formulas."""
    return [str(label).replace("$", r"\$") for label in labels]
