"""The metric arithmetic, against enumeration of tie orders and two outside implementations."""

import itertools

import numpy as np
import pytest
from scipy.stats import rankdata
from sklearn.metrics import ndcg_score, roc_auc_score

from daskhoals.evaluation import rank_kernels


def find_positions(scores, relevant):
    indptr = np.r_[0, relevant.sum(axis=1).cumsum()]
    items = relevant.nonzero()[1].astype(np.int32)
    return rank_kernels.find_ranks_in_scores(scores.astype(np.float32), indptr, items)


def compute_metrics_at_k(scores, relevant, k):
    return dict(
        zip(
            rank_kernels.CUTOFF_METRICS,
            rank_kernels.compute_cutoff_metrics(find_positions(scores, relevant)[0], k).T,
        )
    )


def make_random_relevance(rng, shape, density):
    relevant = rng.random(shape) < density
    relevant[:, 0], relevant[:, 1] = True, False
    return relevant


def compute_reference_metrics(hits, n_relevant, k):
    positions = [position for position, hit in enumerate(hits[:k], 1) if hit]
    best = min(n_relevant, k)
    return [
        bool(positions),
        len(positions) / k,
        len(positions) / n_relevant,
        sum(1 / np.log2(p + 1) for p in positions) / sum(1 / np.log2(np.arange(best) + 2)),
        sum(count / p for count, p in enumerate(positions, 1)) / best,
        1 / positions[0] if positions else 0,
    ]


@pytest.mark.parametrize("relevant", range(4))
def test_four_tied_candidates_give_expected_metrics(relevant):
    metrics = compute_metrics_at_k(np.ones((1, 4)), np.arange(4)[None] == relevant, k=2)
    assert metrics["precision"] == pytest.approx(0.25)
    assert metrics["recall"] == pytest.approx(0.5)
    assert metrics["ndcg"] == pytest.approx(0.407732, abs=1e-6)


@pytest.mark.parametrize("k", [1, 2, 4, 9])
def test_ties_give_the_mean_over_every_order(k):
    rng = np.random.default_rng(k)
    scores = rng.choice([-np.inf, 0, 1, 1, 2], size=(25, 6))
    relevant = make_random_relevance(rng, scores.shape, 0.4)

    metrics = rank_kernels.compute_cutoff_metrics(find_positions(scores, relevant)[0], k)

    for row, is_relevant, actual in zip(scores, relevant, metrics):
        ties = [itertools.permutations(is_relevant[row == score]) for score in (2, 1, 0)]
        orders = [sum(parts, ()) for parts in itertools.product(*ties)]
        expected = np.mean(
            [compute_reference_metrics(order, is_relevant.sum(), k) for order in orders], axis=0
        )
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_distinct_scores_match_trec_eval():
    pytrec_eval = pytest.importorskip("pytrec_eval")
    rng = np.random.default_rng(0)
    scores = rng.permuted(np.tile(np.arange(40.0), (60, 1)), axis=1)
    relevant = make_random_relevance(rng, scores.shape, 0.15)
    relevance = {str(q): {str(i): 1 for i in row.nonzero()[0]} for q, row in enumerate(relevant)}
    top = {str(q): {str(i): row[i] for i in np.argsort(-row)[:5]} for q, row in enumerate(scores)}
    names = ["success_5", "P_5", "recall_5", "ndcg_cut_5", "map_cut_5", "recip_rank"]
    trec = pytrec_eval.RelevanceEvaluator(relevance, set(names)).evaluate(top)

    metrics = compute_metrics_at_k(scores, relevant, 5)

    counts = relevant.sum(axis=1)
    metrics["map"] *= np.minimum(counts, 5) / counts  # trec_eval divides by all relevant items.
    for name, trec_name in zip(rank_kernels.CUTOFF_METRICS, names):
        np.testing.assert_allclose(
            metrics[name], [trec[q][trec_name] for q in relevance], atol=1e-9
        )


@pytest.mark.parametrize("density", [0.02, 0.5], ids=["counted", "sorted"])
def test_tied_scores_match_scikit_learn_and_scipy(density):
    rng = np.random.default_rng(1)
    scores = rng.integers(-20, 20, size=(12, 300)).astype(float)
    relevant = make_random_relevance(rng, scores.shape, density)

    positions, n_candidates = find_positions(scores, relevant)

    ndcg = compute_metrics_at_k(scores, relevant, 20)["ndcg"].mean()
    assert ndcg == pytest.approx(ndcg_score(relevant, scores, k=20))
    expected = [roc_auc_score(*pair) for pair in zip(relevant, scores)]
    np.testing.assert_allclose(rank_kernels.compute_auc(positions, n_candidates), expected)
    expected = (rankdata(-scores, axis=1)[relevant] - 1) / 299
    np.testing.assert_allclose(rank_kernels.compute_percentiles(positions, n_candidates), expected)


def test_unranked_item_has_last_percentile():
    scores = np.array([[3, 2, -np.inf, 1]], np.float32)
    positions, n_candidates = rank_kernels.find_ranks_in_scores(
        scores, np.array([0, 2]), np.int32([-1, 0])
    )
    assert n_candidates == [3]
    assert rank_kernels.compute_auc(positions, n_candidates) == [0.5]
    assert list(rank_kernels.compute_percentiles(positions, n_candidates)) == [1, 0]


def test_positions_in_lists_match_positions_in_scores():
    rng = np.random.default_rng(2)
    scores = rng.choice([-np.inf, 0, 1, 2, 3], size=(30, 8)).astype(np.float32)
    relevant = make_random_relevance(rng, scores.shape, 0.3)
    order = np.argsort(-scores, axis=1)
    best_first = np.take_along_axis(scores, order, axis=1)
    top_items = np.where(np.isinf(best_first), -1, order).astype(np.int32)
    positions, _ = find_positions(scores, relevant)

    items = relevant.nonzero()[1].astype(np.int32)
    above, tied = rank_kernels.find_ranks_in_lists(
        top_items, best_first, positions.indptr, items, 8
    )

    np.testing.assert_array_equal([above, tied], [positions.above, positions.tied])


def test_paper_percentile_gives_ties_the_best_position():
    groups, scores = np.array([1, 0, 1, 1, 1, 0]), np.array([5.0, 1, 9, 5, 2, 1])
    best, averaged = rank_kernels.compute_group_percentiles(groups, scores)
    assert list(best) == [0.25, 0, 0, 0.25, 0.75, 0]
    assert list(averaged) == [0.375, 0.25, 0, 0.375, 0.75, 0.25]
