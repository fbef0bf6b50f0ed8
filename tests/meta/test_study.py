from itertools import combinations

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream
from scipy.stats import kendalltau
from sklearn.metrics import ndcg_score, roc_auc_score

import daskhoals as dh
from daskhoals.meta import study
from daskhoals.meta.__main__ import COLUMNS, main, make_parser, read_sources
from daskhoals.meta.report import compute_stability
from daskhoals.meta.result_cache import ResultCache

FAST_OPTIONS = ["--bins", "2", "3", "--folds", "1", "--effort", "0.01", "--rank", "2"]


def make_ratings(seed, n=600):
    rng = np.random.default_rng(seed)
    limits = {"user": 25, "item": 40, "value": 5, "time": 10**6}
    return pd.DataFrame({name: rng.integers(1, limit + 1, n) for name, limit in limits.items()})


@pytest.fixture
def ratings_directory(tmp_path):
    ratings_directory = tmp_path / "ratings"
    ratings_directory.mkdir()
    make_ratings(0).to_parquet(ratings_directory / "shop_a.parquet")
    make_ratings(1).to_csv(ratings_directory / "shop_b.csv.gz", index=False)
    make_ratings(2).to_csv(ratings_directory / "films.csv", index=False)
    (ratings_directory / "README.md").write_text("Not ratings.")
    return ratings_directory


def measure_fits(ratings_directory, cache_name="journal", **settings):
    sources = study.find_sources(ratings_directory, COLUMNS, {})[:1]
    settings = study.StudySettings(**{"bins": [3], "rank": 2, "effort": 0.01} | settings)
    cache = ResultCache(ratings_directory.parent / cache_name)
    return study.measure_sources(sources, settings, cache)[1]


def test_an_interrupted_study_resumes_and_reports(ratings_directory, tmp_path, monkeypatch, capsys):
    output_directory, fit_and_score, calls = tmp_path / "out", study._fit_and_score, []

    def interrupt_once(*args):
        calls.append(args)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return fit_and_score(*args)

    monkeypatch.setattr(study, "_fit_and_score", interrupt_once)
    with dask.config.set(scheduler="sync"):
        with pytest.raises(KeyboardInterrupt):
            main([str(ratings_directory), "--out", str(output_directory), *FAST_OPTIONS])
        main([str(ratings_directory), "--out", str(output_directory), *FAST_OPTIONS])

    fits = pd.read_csv(output_directory / "fits.csv")
    assert len(fits) == 3 * 2 * 6
    assert len(calls) - len(fits) <= study.BATCH_TASKS_PER_THREAD  # One batch is repeated.
    assert fits["failure"].isna().all()
    assert fits.groupby("source")["family"].first().tolist() == ["films", "shop", "shop"]
    assert pd.read_csv(output_directory / "metafeatures.csv").shape == (6, 3 + 324)
    report = (output_directory / "report.md").read_text()
    assert report in capsys.readouterr().out
    assert all(f"| {held_out} | auc |" in report for held_out in ("family", "source", "tensor"))
    figures = {path.stem for path in output_directory.glob("*.png")}
    assert figures == {"tau", "impact", "critical_difference", "importance"}


def test_scores_follow_the_papers_protocol(ratings_directory):
    tensor = study.find_sources(ratings_directory, COLUMNS, {})[0].read_tensor(3)
    train, test = next(dh.data.k_folds(tensor, 10, "cell"))
    model = dh.CPD(2, absent="zero", n_iter=5).fit(train)
    users, items, bins = (model.factors_[dim] for dim in tensor.dims)
    seen, ndcg, auc = train.to_pandas(), [], []
    for (user, level), cells in test.to_pandas().groupby(["user", "bin"]):
        rated = seen["item"][(seen["user"] == user) & (seen["bin"] == level)]
        others = tensor.labels["item"].difference(rated)
        scores = items.loc[others].values @ (users.loc[user].values * bins.loc[level].values)
        ndcg.append(ndcg_score([others.isin(cells["item"])], [scores], k=10))
        auc.append(roc_auc_score(others.isin(cells["item"]), scores))

    [row] = measure_fits(ratings_directory, folds=1, algorithms=["cpd_als"]).itertuples()

    assert (row.ndcg, row.auc) == pytest.approx((np.mean(ndcg), np.mean(auc)), abs=1e-6)


def test_threads_and_cluster_give_the_same_scores(ratings_directory, request):
    settings = {"folds": 2, "algorithms": ["cpd_als", "most_popular"]}
    with dask.config.set(num_workers=2):
        expected = measure_fits(ratings_directory, "threads", **settings)
    client = request.getfixturevalue("client")
    with get_task_stream(client) as stream:
        actual = measure_fits(ratings_directory, "cluster", **settings)

    assert sum("call_locally" in str(task["key"]) for task in stream.data) == 1 + len(actual)
    pd.testing.assert_frame_equal(
        *(fits.drop(columns="cpu_seconds") for fits in (actual, expected))
    )


def test_every_solver_converges_with_default_settings(ratings_directory):
    settings = {"folds": 1, "algorithms": list(study.SOLVERS)}
    assert not measure_fits(ratings_directory, effort=0.002, **settings)["converged"].any()
    effort = study.StudySettings().effort
    assert measure_fits(ratings_directory, effort=effort, **settings)["converged"].all()


def test_max_sources_keeps_the_smallest(ratings_directory):
    make_ratings(4, n=200).to_csv(ratings_directory / "toys.csv", index=False)
    make_ratings(5, n=100).to_csv(ratings_directory / "wines.csv", index=False)
    options = make_parser().parse_args([str(ratings_directory), "--max-sources", "2"])
    assert [source.name for source in read_sources(options)] == ["wines", "toys"]


def test_stability_matches_scipy():
    scores = np.random.default_rng(0).random((4, 5))
    fits = pd.DataFrame(
        {"source": "a", "family": "a", "bins": 2, "fold": fold, "algorithm": algorithm}
        | dict.fromkeys(study.METRICS, score)
        for (fold, algorithm), score in np.ndenumerate(scores)
    )
    even, odd = scores[0] + scores[2], scores[1] + scores[3]
    expected = [
        np.mean([kendalltau(*pair).statistic for pair in combinations(scores, 2)]),
        kendalltau(even, odd).statistic,
        even.argmax() == odd.argmax(),
    ]
    np.testing.assert_allclose(compute_stability(fits).to_numpy(float), [expected] * 4, atol=1e-12)


def test_a_changed_file_is_measured_again(ratings_directory):
    before = measure_fits(ratings_directory, folds=1, algorithms=["most_popular"])
    make_ratings(3).to_csv(ratings_directory / "films.csv", index=False)
    assert (
        measure_fits(ratings_directory, folds=1, algorithms=["most_popular"])["auc"][0]
        != before["auc"][0]
    )


@pytest.mark.parametrize(("test_cells", "n_folds"), [(0, 1), (150, 3), (10**6, 10)])
def test_small_tensors_get_more_folds(ratings_directory, test_cells, n_folds):
    fits = measure_fits(
        ratings_directory, folds=1, test_cells=test_cells, algorithms=["most_popular"]
    )
    assert fits["fold"].tolist() == list(range(n_folds))


def test_failed_fit_is_reported_and_scores_zero(ratings_directory, monkeypatch):
    def raise_input_error(self, tensor):
        raise dh.InputError("Too large.")

    monkeypatch.setattr(dh.CPD, "fit", raise_input_error)
    [row] = measure_fits(ratings_directory, folds=1, algorithms=["cpd"]).itertuples()
    assert (row.ndcg, row.auc, row.failure) == (0, 0, "Too large.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--family", "*=all"], "needs two"),
        (["--family", "books*=shop"], "matches none"),
        (["--family", "shop"], "PATTERN=FAMILY"),
        (["--rating", "stars"], "stars"),
        (["--effort", "0"], "--effort"),
        (["--tol", "-1"], "--tol"),
        (["--max-sources", "1"], "--max-sources"),
        (["--bins", "0"], "--bins"),
        (["--algorithms", "cpd"], "two algorithms"),
    ],
)
def test_invalid_options_exit_before_writing_output(
    ratings_directory, tmp_path, capsys, arguments, message
):
    with pytest.raises(SystemExit, match="2"):
        main([str(ratings_directory), "--out", str(tmp_path / "out"), *arguments])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_non_sqlite_cache_file_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "notes").write_text("Something else. " * 20)
    with pytest.raises(dh.InputError, match="another output directory"):
        ResultCache(tmp_path / "notes").get_or_compute("key", int)
    assert (tmp_path / "notes").read_text() == "Something else. " * 20
