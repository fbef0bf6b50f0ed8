"""The study's figures. They need the ``plot`` extra."""

import pandas as pd
from matplotlib.figure import Figure
from scikit_posthocs import critical_difference_diagram, posthoc_nemenyi_friedman

from daskhoals.meta.report import KNN_RANKERS, N_IMPORTANT, StudyResults
from daskhoals.meta.validation import RANKERS, compare_rankers

PROTOCOLS = {"family": "Unseen families", "tensor": "The paper's folds"}
COLORS = dict(zip(RANKERS, ["0.45", "C0", "C1", "C2"]))


def create_figures(results: StudyResults) -> dict[str, Figure]:
    """Return the study's figures by file name."""
    return {
        "tau": _plot_tau(results.compute_mean_tau()),
        "impact": _plot_impact(results.impact[list(RANKERS)]),
        "critical_difference": _plot_critical_difference(results.tau[list(RANKERS)]),
        "importance": _plot_importance(results.importance["share"]),
    }


def _plot_tau(tau: pd.DataFrame) -> Figure:
    """Plot the mean Kendall's tau of each ranker, and of kNN as a function of k."""
    figure = Figure((10, 6), layout="constrained")
    for (top, bottom), held_out in zip(figure.subplots(2, 2, sharey=True).T, PROTOCOLS):
        table = tau.loc[held_out]
        table[list(RANKERS)].plot.bar(ax=top, color=COLORS, rot=0, legend=False)
        top.set(title=PROTOCOLS[held_out], xlabel="", ylabel="Kendall's tau")
        for index, (metric, row) in enumerate(table.iterrows(), start=3):
            neighbor_counts = [ranker.k for ranker in KNN_RANKERS.values()]
            bottom.plot(
                neighbor_counts, row[list(KNN_RANKERS)], "o-", color=f"C{index}", label=metric
            )
            bottom.axhline(row["average"], color=f"C{index}", linestyle=":")
        bottom.set(xlabel="neighbors (dotted: the average ranking)", ylabel="Kendall's tau of kNN")
    figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    bottom.legend(ncols=4, loc="lower center")
    return figure


def _plot_impact(impact: pd.DataFrame) -> Figure:
    """Plot the best score as a function of the number of algorithms tried."""
    figure = Figure((10, 6), layout="constrained")
    for row, metric in zip(figure.subplots(2, 2, sharex=True, sharey="row"), ["ndcg", "auc"]):
        for axes, held_out in zip(row, PROTOCOLS):
            curves = impact.loc[held_out].loc[metric]
            curves.plot(ax=axes, color=COLORS, marker="o", legend=False, xticks=curves.index)
            axes.axhline(curves.iloc[-1, 0], color="black", linestyle=":", label="oracle")
            axes.set(title=PROTOCOLS[held_out], xlabel="algorithms tried")
            axes.set_ylabel(f"best {metric.upper()}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def _plot_critical_difference(tau: pd.DataFrame) -> Figure:
    """Plot a critical difference diagram of the rankers for each protocol."""
    figure = Figure((8, 4.5), layout="constrained")
    for axes, held_out in zip(figure.subplots(2), PROTOCOLS):
        blocks = tau.loc[held_out].round(6).reset_index(drop=True)
        comparison = compare_rankers(blocks)
        ranks, critical = comparison.mean_ranks, comparison.critical
        p_values = posthoc_nemenyi_friedman(blocks)
        critical_difference_diagram(ranks, p_values, ax=axes, color_palette=COLORS)
        axes.set_title(f"{PROTOCOLS[held_out]}: mean rank (critical difference {critical:.2f})")
    return figure


def _plot_importance(split_fractions: pd.Series) -> Figure:
    """Plot the metafeatures that the ranking trees use most."""
    figure = Figure((7, 6), layout="constrained")
    axes = split_fractions.head(N_IMPORTANT).iloc[::-1].plot.barh(ax=figure.subplots())
    axes.set_xlabel("share of the splits in four ranking trees")
    axes.locator_params(axis="x", integer=True)
    return figure
