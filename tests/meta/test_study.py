import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

import daskhoals as dh
from daskhoals.meta import study
from daskhoals.meta.__main__ import COLUMNS, main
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


def measure_fits(ratings_directory, **settings):
    source = study.find_sources(ratings_directory, COLUMNS, {})[0]
    settings = study.StudySettings(bins=[3], rank=2, effort=0.01, **settings)
    [(_, fits)] = study.measure_source(
        source, settings, ResultCache(ratings_directory.parent / "journal")
    )
    return pd.DataFrame(fits)


def test_an_interrupted_study_resumes_and_reports(ratings_directory, tmp_path, monkeypatch, capsys):
    output_directory, score, calls = tmp_path / "out", study._fit_and_score, []

    def interrupt_once(*args):
        calls.append(args)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return score(*args)

    monkeypatch.setattr(study, "_fit_and_score", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        main([str(ratings_directory), "--out", str(output_directory), *FAST_OPTIONS])
    main([str(ratings_directory), "--out", str(output_directory), *FAST_OPTIONS])

    fits = pd.read_csv(output_directory / "fits.csv")
    assert len(fits) == 3 * 2 * 6 == len(calls) - 1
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
