from itertools import combinations, product

import numpy as np
import pytest
from scipy.stats import kendalltau, norm, rankdata, spearmanr, zscore
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor

import daskhoals as dh
from daskhoals.meta import (
    AverageRanker,
    KNeighborsRanker,
    NaiveBayesRanker,
    RankingTree,
    kendall_tau,
)

RANKERS = [AverageRanker(), KNeighborsRanker(), NaiveBayesRanker(), RankingTree()]


def make_samples(seed, n=24):
    """Rankings that follow the features, with ties and one ranking that is all tied."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(n, 4))
    ranks = rankdata(np.round(2 * features + rng.normal(size=(n, 4))), axis=1)
    ranks[0] = 2.5
    return features * [1, 1000, 0.01, 1], ranks


def compute_reference_tau(a, b):
    return kendalltau(a, b).statistic if np.ptp(a) and np.ptp(b) else 0


def test_kendall_tau_matches_scipy():
    ranks = make_samples(0)[1]
    assert kendall_tau([1, 2.5, 2.5, 4], [1, 2, 3, 4]) == pytest.approx(0.912871, abs=1e-6)
    assert kendall_tau(ranks, ranks[::-1]) == pytest.approx(
        list(map(compute_reference_tau, ranks, ranks[::-1]))
    )


def test_average_ranker_preserves_ties():
    ranker = AverageRanker().fit([[0], [1]], [[1, 2, 3], [2, 1, 3]])
    assert ranker.predict([[9]]).tolist() == [[1.5, 1.5, 3]]


@pytest.mark.parametrize("k", [1, 3, 50])
def test_neighbors_match_scikit_learn(k):
    (features, ranks), new_features = make_samples(0), make_samples(1)[0]
    regressor = KNeighborsRegressor(min(k, len(ranks))).fit(zscore(features), ranks)
    expected = regressor.predict((new_features - features.mean(axis=0)) / features.std(axis=0))
    actual = KNeighborsRanker(k).fit(features, ranks).predict(new_features)
    np.testing.assert_array_equal(actual, rankdata(expected.round(9), axis=1))


def test_naive_bayes_matches_its_definition():
    (features, ranks), new_features = make_samples(0), make_samples(1)[0]
    likelihoods = []
    for ranking in ranks:
        rho = [spearmanr(ranking, y)[0] if np.ptp(ranking) and np.ptp(y) else 0 for y in ranks]
        weights = (1 + np.array(rho)) / 2
        mean = np.average(features, 0, weights)
        sd = np.sqrt(np.average((features - mean) ** 2, 0, weights))
        likelihoods.append(np.log(weights.mean()) + norm.logpdf(new_features, mean, sd).sum(axis=1))
    actual = NaiveBayesRanker().fit(features, ranks).predict(new_features)
    np.testing.assert_array_equal(actual, ranks[np.argmax(likelihoods, axis=0)])


@pytest.mark.parametrize("seed", [0, 1])
def test_tree_matches_exhaustive_split_search(seed):
    (features, ranks), new_features = make_samples(seed), make_samples(9)[0]
    features[:, 3] = features[:, 3].round()  # Equal values cannot be split.
    taus = np.array([[compute_reference_tau(a, b) for a in ranks] for b in ranks])
    np.fill_diagonal(taus, 1)
    counts = np.zeros(4)

    def build_tree(rows):
        best, split = -np.inf, None
        for column in range(4):
            values = np.unique(features[rows, column])
            for threshold in (values[1:] + values[:-1]) / 2:
                goes_left = features[rows, column] < threshold
                sides = rows[goes_left], rows[~goes_left]
                quality = sum(taus[np.ix_(s, s)].mean() * len(s) for s in sides) / len(rows)
                if min(map(len, sides)) >= 2 and quality > best + 1e-12:
                    best, split = quality, (column, threshold, sides)
        if 0.98 * (1 + best) <= 1 + np.mean([taus[pair] for pair in combinations(rows, 2)]):
            return lambda row: rankdata(ranks[rows].mean(axis=0))
        column, threshold, sides = split
        counts[column] += 1
        left, right = map(build_tree, sides)
        return lambda row: left(row) if row[column] < threshold else right(row)

    expected = build_tree(np.arange(len(ranks)))
    tree = RankingTree().fit(features, ranks)
    np.testing.assert_array_equal(
        tree.predict(new_features), [expected(row) for row in new_features]
    )
    np.testing.assert_array_equal(tree.split_counts_, counts)


@pytest.mark.parametrize(("ranker", "n"), list(product(RANKERS, [1, 6])), ids=str)
def test_constant_features_give_the_shared_ranking(ranker, n):
    fitted = clone(ranker).fit(np.ones((n, 2)), [[2, 1, 3]] * n)
    assert fitted.predict([[5, 5]]).tolist() == [[2, 1, 3]]


@pytest.mark.parametrize("ranker", RANKERS[1:], ids=str)
def test_rankers_outperform_average_with_informative_features(ranker):
    train, test = make_samples(0, 150), make_samples(1, 60)
    assert clone(ranker).fit(*train).score(*test) > AverageRanker().fit(*train).score(*test) + 0.3


def test_scikit_learn_can_tune_a_ranker():
    search = GridSearchCV(KNeighborsRanker(), {"k": [3, 1000]}, cv=3).fit(*make_samples(0, 60))
    assert search.best_params_ == {"k": 3}


def test_invalid_input_raises_input_error():
    features, ranks = make_samples(0)
    with pytest.raises(dh.InputError, match="NaN"):
        RankingTree().fit(features * np.nan, ranks)
    with pytest.raises(dh.InputError, match="two labels"):
        RankingTree().fit(features, ranks[:, 0])
    with pytest.raises(dh.InputError, match="k"):
        KNeighborsRanker(0).fit(features, ranks)
    with pytest.raises(dh.InputError, match="features"):
        AverageRanker().fit(features, ranks).predict(features[:, :2])
