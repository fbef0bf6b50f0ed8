"""The budget holds on machines of any speed. Their time is simulated."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.estimators.base import Recommender
from daskhoals.execution.deadline import DeadlineExceededError, set_deadline
from daskhoals.execution.executor import Executor

BUY = {"action": "buy"}
TENSOR = dh.from_dataframe(dh.shop_log(400, 100, 20), context="action")


@pytest.fixture
def machine(monkeypatch):
    """Each graph takes ``get_seconds(tensor)`` seconds, and nothing else takes any."""
    machine = SimpleNamespace(now=0.0, get_seconds=None, fits=[])
    clock = SimpleNamespace(monotonic=lambda: machine.now, perf_counter=lambda: machine.now)
    for module in "execution.deadline", "als.training_loop", "automl.trials":
        monkeypatch.setattr(f"daskhoals.{module}.time", clock)
    fit, compute = Recommender.fit, Executor._execute_nodes

    def record_fit(self, tensor):
        machine.fits.append(tensor)
        return fit(self, tensor)

    def slow_compute(self, *args):
        machine.now += machine.get_seconds(machine.fits[-1])
        return compute(self, *args)

    monkeypatch.setattr(Recommender, "fit", record_fit)
    monkeypatch.setattr(Executor, "_execute_nodes", slow_compute)
    monkeypatch.setattr("daskhoals.automl.trials.Stopwatch._deduct_seconds", lambda *_: None)
    monkeypatch.setattr("daskhoals.automl.search.SMALL_TENSOR_NNZ", 500)
    return machine


def fit_within_budget(machine, get_seconds):
    machine.get_seconds = get_seconds
    model = dh.AutoRecommender(BUY, time_budget=100).fit(TENSOR)
    assert machine.now <= 100
    assert len(model.model_.cells.items) == TENSOR.nnz
    assert not model.recommend(TENSOR.labels["user"])["cold"].any()
    assert model.leaderboard_["chosen"].sum() == 1
    return model


def test_sweeps_stop_before_a_deadline_and_nothing_starts_after_it(machine):
    machine.get_seconds = lambda _: 1
    with set_deadline(12):
        assert 2 < len(dh.HOALS(rank=2, n_iter=50, tol=0).fit(TENSOR).history_) < 12
    assert machine.now <= 12
    with set_deadline(-1), pytest.raises(DeadlineExceededError):
        dh.HOALS(rank=2).fit(TENSOR)


def test_the_search_uses_its_time_and_reserves_the_final_fit(machine):
    model = fit_within_budget(machine, lambda tensor: 0.4 * tensor.nnz / TENSOR.nnz)
    assert machine.now > 70
    assert len(model.trials_.query("not blended")) > 8
    assert machine.fits[-1] is TENSOR


@pytest.mark.filterwarnings("ignore:The final fit")
def test_a_slow_machine_searches_on_a_sample(machine):
    model = fit_within_budget(machine, lambda tensor: 7 * tensor.nnz / TENSOR.nnz)
    assert min(tensor.shape[0] for tensor in machine.fits) < 150
    assert machine.fits[-1] is TENSOR
    scores = model.leaderboard_["score"]
    assert scores.iloc[0] >= scores["own_history"]


def test_a_large_tensor_is_sampled_from_the_start(machine, monkeypatch):
    monkeypatch.setattr("daskhoals.automl.search.CELLS_PER_THREAD_SECOND", 10)
    monkeypatch.setattr("daskhoals.automl.search.get_thread_count", lambda: 4)
    fit_within_budget(machine, lambda _: 0.5)
    assert [tensor.shape[0] < 300 for tensor in machine.fits[:-1]] == [True] * len(machine.fits[1:])
    assert machine.fits[-1] is TENSOR


def test_a_machine_that_gets_busy_at_the_end_serves_the_validated_model(machine):
    with pytest.warns(UserWarning, match="factors of its validation fit"):
        model = fit_within_budget(machine, lambda tensor: 5 if tensor is TENSOR else 0.5)
    assert model.leaderboard_.index[0] == "blend"


@pytest.fixture
def sampled_search(machine, monkeypatch):
    """The search uses a sample of the users."""
    monkeypatch.setattr("daskhoals.automl.search.CELLS_PER_THREAD_SECOND", 10)
    monkeypatch.setattr("daskhoals.automl.search.get_thread_count", lambda: 4)
    return machine


def test_fallback_prefers_history_baseline_to_popularity(sampled_search, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "daskhoals.automl.trials.MIN_RELATIVE_SCORE", 1.0
    )  # No blend over popularity.
    sampled_search.get_seconds = lambda tensor: 200 if tensor is TENSOR else 0.1
    with pytest.warns(UserWarning, match="The fallback is own_history") as caught:
        model = dh.AutoRecommender(BUY, time_budget=100, max_trials=0).fit(TENSOR)
    scores = model.leaderboard_["score"]
    assert scores.index[0] == "own_history"
    assert scores["own_history"] > scores["most_popular"]
    assert model.recommend(range(50), n=1)["item"].nunique() > 10
    assert model.fallback_ in str(caught[0].message)

    model.save(tmp_path / "auto.zip")
    html = dh.load(tmp_path / "auto.zip")._repr_html_()
    assert model.fallback_ in html
    assert "most_popular" in html


@pytest.mark.parametrize("keep_history", [True, False])
def test_fallback_after_a_sampled_search_solves_every_user(
    sampled_search, monkeypatch, keep_history
):
    rng = np.random.default_rng(0)
    ratings = 3 + rng.normal(size=(300, 2)) @ rng.normal(size=(2, 40))
    frame = pd.DataFrame(rng.permutation(np.argwhere(ratings)), columns=["user", "item"])
    frame["stars"] = ratings[frame["user"], frame["item"]]
    tensor = dh.from_dataframe(frame[:8000], rating="stars")

    def fail_final_fit(fitted_tensor):
        if fitted_tensor is tensor:
            raise MemoryError("<script>")
        return 0.0

    sampled_search.get_seconds = fail_final_fit
    model = dh.AutoRecommender(time_budget=100, max_trials=0, keep_history=keep_history)
    with pytest.warns(UserWarning, match="MemoryError.*factors of its validation fit"):
        model.fit(tensor)
    assert sampled_search.fits[0].shape[0] < 150
    assert dh.evaluate(model, frame[8000:])["rmse"] < 0.4 * ratings.std()
    assert "<script>" not in model._repr_html_()
    assert "&lt;script&gt;" in model._repr_html_()


def test_complete_fit_reports_no_fallback(machine):
    machine.get_seconds = lambda _: 0
    model = dh.AutoRecommender(BUY, max_trials=0)
    assert "not fitted" in model._repr_html_()
    html = model.fit(TENSOR)._repr_html_()
    assert model.fallback_ is None
    assert "Fallback" not in html
    assert "own_history" in html


def test_the_search_stops_once_nothing_is_gained(machine):
    machine.get_seconds = lambda _: 0
    tiny = dh.from_dataframe(dh.shop_log(30, 20, 10))
    assert 6 < len(dh.AutoRecommender().fit(tiny).trials_.query("not blended")) < 60


def test_a_budget_too_small_for_any_fit_still_gives_lists():
    tensor = dh.from_dataframe(dh.shop_log(1500, 100, 30), context="action")
    model = dh.AutoRecommender(BUY, time_budget=1e-6).fit(tensor)
    assert model.leaderboard_["score"].idxmax() == model.leaderboard_.index[0] == "own_history"
    assert len(model.recommend([0, 1])) == 20
    assert {"most_popular", "own_history", "flattened_als"} < set(model.leaderboard_.index)
