"""The search serves a model wherever its deadline falls. The clock is simulated."""

import sys
import traceback
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import daskhoals as dh
from daskhoals.automl import fitting, search
from daskhoals.execution.deadline import DeadlineExceededError, set_deadline
from daskhoals.execution.executor import Executor

BUY = {"action": "buy"}
LOG = dh.shop_log(200, 40, 12).compute()
TENSOR = dh.from_dataframe(LOG, context="action")


class ExpiringClock:
    """Stands still until it is read from the call site `expiry_site`, and is then far ahead."""

    def __init__(self, expiry_site=None):
        self.expiry_site, self.sites, self.now = expiry_site, {}, 0.0

    def monotonic(self):
        frames = list(traceback.walk_stack(sys._getframe(1)))
        if frames[0][0].f_code.co_name == "get_remaining_seconds":
            lines = (line for frame, line in frames if frame.f_code.co_filename == search.__file__)
            site = frames[1][0].f_code.co_name == "check_deadline", *lines
            self.sites[site] = None
            self.now = 1e9 if site == self.expiry_site else self.now
        return self.now


def fit_with_clock(monkeypatch, clock, tensor, **parameters):
    monkeypatch.setattr("daskhoals.execution.deadline.time", clock)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = dh.AutoRecommender(time_budget=10_000, **parameters).fit(tensor)
    assert bool(caught) == bool(model.fallback_)
    return model


def test_deadline_at_each_check_serves_the_best_validated_model(monkeypatch):
    monkeypatch.setattr(search, "SMALL_TENSOR_NNZ", 500)
    monkeypatch.setattr("daskhoals.automl.networks.EPOCH_COUNT", 1)
    monkeypatch.setattr("daskhoals.automl.networks.is_significant", lambda _: True)
    monkeypatch.setattr("daskhoals.ranking.network_fitting.MAX_EPOCHS", 1)
    tensor, parameters = dh.from_dataframe(LOG, time="time"), {"horizon": "next", "max_trials": 1}
    complete = fit_with_clock(monkeypatch, clock := ExpiringClock(), tensor, **parameters)
    assert complete.trials_["network"].any()
    assert complete.fallback_ is None
    assert len(clock.sites) > 15
    for site in clock.sites:
        model = fit_with_clock(monkeypatch, ExpiringClock(site), tensor, **parameters)
        lists = model.recommend(tensor.labels["user"], n=3, exclude=None)
        assert len(lists) == 3 * tensor.shape[0]
        assert np.isfinite(lists["score"]).all()
        assert len(model.model_.cells.items) == tensor.nnz
        scores = model.leaderboard_["score"]
        assert model.trials_["chosen"].sum() == 1
        assert not scores.iloc[0] < scores["hoals"]
        assert model.model_.has_factors or model.fallback_ or scores.iloc[0] > scores["hoals"]


@pytest.fixture
def machine(monkeypatch):
    """Each graph takes ``get_seconds(tensor)`` seconds, and nothing else takes any."""
    machine = SimpleNamespace(now=0.0, get_seconds=None, tensors=[])
    clock = SimpleNamespace(monotonic=lambda: machine.now, perf_counter=lambda: machine.now)
    for module in "execution.deadline", "als.training_loop", "automl.fitting":
        monkeypatch.setattr(f"daskhoals.{module}.time", clock)
    factorize, execute = dh.HOALS._factorize, Executor._execute_nodes

    def record_fit(self, tensor):
        machine.tensors.append(tensor)
        return factorize(self, tensor)

    def execute_slowly(self, *args):
        machine.now += machine.get_seconds(machine.tensors[-1])
        return execute(self, *args)

    monkeypatch.setattr(dh.HOALS, "_factorize", record_fit)
    monkeypatch.setattr(Executor, "_execute_nodes", execute_slowly)
    monkeypatch.setattr(fitting.Stopwatch, "_deduct_seconds", lambda *_: None)
    monkeypatch.setattr(search, "SMALL_TENSOR_NNZ", 500)
    return machine


def test_sweeps_stop_before_a_deadline_and_nothing_starts_after_it(machine):
    machine.get_seconds = lambda _: 1
    with set_deadline(12):
        assert 2 < len(dh.HOALS(rank=2, n_iter=50, tol=0).fit(TENSOR).history_) < 12
    assert machine.now <= 12
    with set_deadline(-1), pytest.raises(DeadlineExceededError):
        dh.HOALS(rank=2).fit(TENSOR)


def test_slow_machine_validates_on_a_sample_within_the_budget(machine):
    machine.get_seconds = lambda tensor: tensor.nnz / TENSOR.nnz
    dh.HOALS().fit(TENSOR)
    budget, machine.now = 4 * machine.now, 0.0
    model = dh.AutoRecommender(BUY, time_budget=budget).fit(TENSOR)
    assert machine.now <= budget
    assert min(tensor.shape[0] for tensor in machine.tensors) < TENSOR.shape[0] / 2
    assert model.leaderboard_["score"].notna().iloc[0]
    assert not model.recommend(TENSOR.labels["user"])["cold"].any()


def test_search_stops_without_a_gain_long_before_the_budget(machine):
    machine.get_seconds = lambda _: 0.01
    model = dh.AutoRecommender(BUY, time_budget=1000).fit(TENSOR)
    assert machine.now < 10
    assert 6 < len(model.trials_.query("not blended")) < 20
    assert model.fallback_ is None
    assert "Fallback" not in model._repr_html_()


def test_failed_default_fit_serves_the_best_baseline(machine, tmp_path):
    def raise_memory_error(_):
        raise MemoryError("<script>")

    machine.get_seconds = raise_memory_error
    with pytest.warns(UserWarning, match="MemoryError.*The fallback is own_history") as caught:
        model = dh.AutoRecommender(BUY).fit(TENSOR)
    assert model.leaderboard_["score"].idxmax() == model.leaderboard_.index[0] == "own_history"
    assert model.fallback_ in str(caught[0].message)
    model.save(tmp_path / "auto.zip")
    html = dh.load(tmp_path / "auto.zip")._repr_html_()
    assert "<script>" not in html
    assert "&lt;script&gt;" in html


def test_budget_too_small_for_any_sweep_still_gives_lists():
    tensor = dh.from_dataframe(dh.shop_log(1500, 100, 30), context="action")
    with pytest.warns(UserWarning, match="did not fit in time_budget"):
        model = dh.AutoRecommender(BUY, time_budget=1e-6).fit(tensor)
    assert model.leaderboard_["score"].idxmax() == model.leaderboard_.index[0] == "own_history"
    assert len(model.recommend([0, 1])) == 20
    assert {"hoals", "most_popular", "flattened_als"} < set(model.leaderboard_.index)
