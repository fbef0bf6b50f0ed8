"""Tests that each plot draws the values passed to it."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh

Figure = pytest.importorskip("matplotlib.figure").Figure
plots = dh.evaluation


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()  # Labels are parsed only now.


@pytest.fixture(scope="module")
def tensor():
    log = dh.shop_log(60, 40, 15).compute().replace({"action": {"cart": r"$\cart{$"}})
    return dh.from_dataframe(log, context="action", npartitions=2)


@pytest.fixture(scope="module")
def model(tensor):
    return dh.HOALS((4, 4, 2), method="parallel", n_iter=3, tol=0).fit(tensor)


def get_tick_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_convergence_plot_draws_loss_history(model, ax):
    plots.plot_convergence({"one": model, "two": model}, "seconds", ax)
    history = model.history_
    np.testing.assert_allclose(ax.lines[1].get_data(), [history.seconds.cumsum(), history.loss])
    assert [text.get_text() for text in ax.get_legend().texts] == ["one", "two"]


def test_comparison_puts_the_best_on_top(ax):
    columns = {"rmse": [0.8, 1.0], "rmse_low": [0.7, 0.9], "rmse_high": [0.85, 1.2]}
    plots.plot_comparison(pd.DataFrame(columns, ["good", "bad"]), ax=ax)
    assert get_tick_labels(ax) == ["bad", "good"]
    np.testing.assert_allclose(ax.collections[0].get_segments()[1], [[0.7, 1], [0.85, 1]])


def test_context_plot_draws_factor_with_escaped_labels(model, ax):
    plots.plot_contexts(model, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), model.factors_["action"])
    assert get_tick_labels(ax) == [r"\$\cart{\$", "buy", "view"]


def test_task_graph_plot_labels_unfoldings(model, tensor, ax):
    graph = model.task_graph(tensor)
    plots.plot_task_graph(graph, ax)
    assert all(f"{dim}-unfolding" in " ".join(get_tick_labels(ax)) for dim in tensor.dims)
    assert len(ax.collections[0].get_offsets()) == len(graph)
    starts, ends, _ = ax.lines[0].get_xdata().reshape(-1, 3).T
    assert len(starts) == sum(map(len, graph.values())) and (starts < ends).all()


def test_invalid_plot_arguments_raise_input_error(model, tensor):
    for plot_function, arguments in [
        (plots.plot_convergence, [dh.HOALS()]),
        (plots.plot_convergence, [dh.MostPopular().fit(tensor)]),
        (plots.plot_contexts, [dh.MostPopular().fit(tensor)]),
        (plots.plot_contexts, [model, "weekday"]),
        (plots.plot_comparison, [pd.DataFrame({"ndcg": [0.1]}), "rmse"]),
        (plots.plot_task_graph, [model]),
    ]:
        with pytest.raises(dh.InputError):
            plot_function(*arguments)
