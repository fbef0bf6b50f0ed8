from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import jensenshannon

import daskhoals as dh
from daskhoals.kernels.hashing import hash_indices
from daskhoals.meta import features

POST_FUNCTIONS = ("mean", "sd", "skew")
KINDS = {"ui": (0, 1), "uc": (0, 2), "ic": (1, 2)}


def hash_words(*words, seed=0):
    def mix_bits(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    state = mix_bits(seed)
    for word in words:
        state = mix_bits(state ^ int(word))
    return state


def compute_statistics(values):
    values = np.asarray(values, float)
    n, mean = len(values), values.mean() if len(values) else 0
    if not n or values.std() <= 1e-12 * max(1, abs(mean)):
        return {"mean": mean, "sd": 0, "var": 0, "skew": 0, "kurt": 0}
    z = (values - mean) / values.std()
    return {
        "mean": mean,
        "sd": values.std(ddof=1),
        "var": values.var(ddof=1),
        "skew": (z**3).mean() if n > 2 else 0,
        "kurt": (z**4).mean() - 3,
    }


def compute_entropy(symbols):
    probabilities = np.unique(symbols, return_counts=True)[1] / len(symbols)
    return -(probabilities * np.log(probabilities)).sum()


def drop_missing(vector):
    return vector[~np.isnan(vector)]


def compute_correlation(a, b):
    a, b = np.nan_to_num(a), np.nan_to_num(b)
    return np.corrcoef(a, b)[0, 1] if np.ptp(a) and np.ptp(b) else 0


def compute_reference_metafeatures(dense, max_slices, max_vectors):
    """Compute the metafeatures by definition from a dense array with NaN for missing cells."""
    metafeatures = {}
    levels = np.unique(drop_missing(dense))

    def bin_values(values):
        if len(levels) <= 32:
            return values
        width = np.ptp(levels) / 32
        return levels[0] + (np.minimum(np.floor((values - levels[0]) / width), 31) + 0.5) * width

    def add_post_functions(name, values):
        metafeatures.update(
            {f"{name}.{key}": compute_statistics(values)[key] for key in POST_FUNCTIONS}
        )

    def sample_indices(array, mode, limit):
        nonempty = [index for index, part in enumerate(array) if drop_missing(part).size]
        return sorted(nonempty, key=lambda index: hash_words(mode, index))[:limit]

    def compute_mutual_information(a, b):
        a, b = (np.nan_to_num(bin_values(vector), nan=-999) for vector in (a, b))
        return compute_entropy(a) + compute_entropy(b) - compute_entropy(a + 1j * b)

    def compute_divergence(a, b):
        a, b = bin_values(drop_missing(a)), bin_values(drop_missing(b))
        counts = [(vector[:, None] == np.union1d(a, b)).sum(axis=0) for vector in (a, b)]
        return jensenshannon(*counts) ** 2

    vectors_by_mode = {}
    for kind, (rows, columns) in KINDS.items():
        third = 3 - rows - columns
        vector_statistics = []
        for vector in dense.transpose(rows, columns, third).reshape(-1, dense.shape[third]):
            if (values := drop_missing(vector)).size:
                symbols, counts = np.unique(bin_values(values), return_counts=True)
                quantiles = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
                vector_statistics.append(
                    compute_statistics(values)
                    | dict(zip(["min", "q1", "median", "q3", "max"], quantiles))
                    | {"size": values.size, "sparsity": np.isnan(vector).mean()}
                    | {
                        "mode": symbols[counts.argmax()],
                        "entropy": compute_entropy(bin_values(values)),
                    }
                )
        for function, values in pd.DataFrame(vector_statistics).items():
            add_post_functions(f"vec.{kind}.{function}", values)

        matrices = dense.transpose(third, rows, columns)
        nonempty = [matrix for matrix in matrices if drop_missing(matrix).size]
        add_post_functions(
            f"mat.{kind}.nratings", [drop_missing(matrix).size for matrix in nonempty]
        )
        add_post_functions(f"mat.{kind}.sparsity", [np.isnan(matrix).mean() for matrix in nonempty])
        add_post_functions(
            f"mat.{kind}.norm", [np.linalg.norm(drop_missing(matrix)) for matrix in nonempty]
        )

        inner = {name: [] for name in ("row_corr", "row_mi", "col_corr", "col_mi", "jsd")}
        for index in sample_indices(matrices, third, max_slices):
            sides = {}
            for mode, matrix in ((rows, matrices[index]), (columns, matrices[index].T)):
                sides[mode] = {
                    frozenset([(third, index), (mode, position)]): matrix[position]
                    for position in sample_indices(matrix, mode, max_vectors)
                }
                vectors_by_mode.setdefault((kind, rows + columns - mode), []).append(sides[mode])
            pairs = {
                "row": list(combinations(sides[rows].values(), 2)),
                "col": list(combinations(sides[columns].values(), 2)),
            }
            for side in filter(pairs.get, pairs):
                inner[f"{side}_corr"].append(
                    compute_statistics([compute_correlation(*p) for p in pairs[side]])
                )
                inner[f"{side}_mi"].append(
                    compute_statistics([compute_mutual_information(*p) for p in pairs[side]])
                )
            crossing = product(sides[rows].values(), sides[columns].values())
            inner["jsd"].append(
                compute_statistics([compute_divergence(*pair) for pair in crossing])
            )
        for (function, results), key in product(inner.items(), POST_FUNCTIONS):
            add_post_functions(
                f"vpair.{kind}.{function}.{key}", [result[key] for result in results]
            )

    for pair, mode in {
        "ui_ui": 0,
        "uc_uc": 0,
        "ic_ic": 1,
        "ui_uc": 0,
        "ui_ic": 1,
        "uc_ic": 2,
    }.items():
        left, right = (vectors_by_mode[kind, mode] for kind in pair.split("_"))
        correlations = [
            [compute_correlation(a[i], b[j]) for i, j in product(a, b) if i != j]
            for a, b in (combinations(left, 2) if left is right else product(left, right))
        ]
        add_post_functions(
            f"mpair.{pair}.maxcorr", [max(values) for values in correlations if values]
        )
    return pd.Series(metafeatures)


def make_random_frame(seed, values, shape=(9, 7, 4), density=0.35):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(np.argwhere(rng.random(shape) < density), columns=["user", "item", "c"])
    return frame.assign(stars=rng.choice(values, len(frame)).astype(np.float32))


def compute_metafeatures(frame, context=("c",), npartitions=None, **options):
    tensor = dh.from_dataframe(frame, context=context, rating="stars", npartitions=npartitions)
    return dh.meta.metafeatures(tensor, **options)


def test_small_tensor_matches_reference_values():
    frame = pd.DataFrame(
        {
            "user": [0, 0, 0, 1, 1, 1, 2, 2],
            "item": [0, 1, 0, 0, 1, 2, 1, 3],
            "c": [0, 0, 1, 0, 0, 1, 0, 1],
            "stars": [5, 3, 4, 4, 2, 2, 1, 5],
        }
    )
    expected = {
        "vec.ui.size.skew": 2.041241,
        "vec.uc.mode.mean": 2.833333,
        "vec.uc.q1.sd": 1.449138,
        "vec.ic.kurt.mean": -0.7,
        "vec.ic.entropy.mean": 0.358352,
        "mat.ic.norm.sd": 1.200483,
        "vpair.ui.row_corr.mean.mean": 0.073530,
        "vpair.ui.col_mi.mean.sd": 0.653505,
        "vpair.ic.jsd.sd.mean": 0.292972,
        "tensor.norm": 10.0,
        "mpair.ui_ui.maxcorr.mean": 0.866025,
        "mpair.ui_ic.maxcorr.sd": 0.531126,
    }

    actual = compute_metafeatures(frame)

    assert actual[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)
    groups = actual.groupby(actual.index.str.split(".").str[0], sort=False)
    assert groups.size().tolist() == [126, 36, 135, 9, 18]
    sums = [118.510803, 58.759005, 23.547201, 31.916667, 4.800415]
    assert groups.sum().tolist() == pytest.approx(sums, abs=1e-6)


def test_hash_matches_splitmix64():
    assert hash_words() == 0xE220A8397B1DCDAF
    assert hash_words(1, 2, 3) == 0x1467336EDB962514
    assert hash_indices(2, np.arange(3), 5).tolist() == [hash_words(2, i, seed=5) for i in range(3)]


@pytest.mark.parametrize(
    ("values", "max_slices", "max_vectors"),
    [([-2, 0, 1, 3.5], None, None), (np.sin(np.arange(200)) * 9, 4, 3), ([1], 5, 2)],
    ids=["negative and zero ratings", "over 32 values, sampled", "all ones, sampled"],
)
def test_metafeatures_match_dense_reference(values, max_slices, max_vectors):
    frame = make_random_frame(0, values)
    dense = np.full((9, 7, 4), np.nan)
    dense[frame.user, frame.item, frame.c] = frame.stars

    actual = compute_metafeatures(
        frame, npartitions=3, max_slices=max_slices, max_vectors=max_vectors
    )

    expected = compute_reference_metafeatures(dense, max_slices, max_vectors)
    assert len(expected) == 324 - 18  # The rest are sizes, checked by the worked example.
    pd.testing.assert_series_equal(actual[expected.index], expected, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("npartitions", [3, 16])
def test_result_is_independent_of_partitions_and_row_order(npartitions, monkeypatch):
    frame = make_random_frame(1, np.arange(50), shape=(150, 120, 3), density=0.05)
    expected = compute_metafeatures(frame, npartitions=1)
    monkeypatch.setattr(features, "CELLS_PER_ITEM_GROUP", 500)

    split = compute_metafeatures(frame.sample(frac=1, random_state=0), npartitions=npartitions)

    pd.testing.assert_series_equal(split, expected, atol=1e-9, rtol=1e-9)


def test_cluster_result_matches_local_result(request):
    frame = make_random_frame(2, [1, 2, 3])
    local = compute_metafeatures(frame)
    request.getfixturevalue("client")
    pd.testing.assert_series_equal(
        compute_metafeatures(frame, npartitions=3), local, atol=1e-9, rtol=1e-9
    )


def test_combinations_of_several_modes_are_contexts():
    frame = make_random_frame(3, [1, 2, 3], shape=(9, 7, 5))
    split = frame.assign(a=frame.c // 2, b=frame.c % 2)  # One of the six never occurs.
    pd.testing.assert_series_equal(
        compute_metafeatures(split, context=["a", "b"]), compute_metafeatures(frame)
    )


def test_a_matrix_has_one_context():
    frame = make_random_frame(4, [1, 2, 3], shape=(9, 7, 1))
    pd.testing.assert_series_equal(
        compute_metafeatures(frame, context=()), compute_metafeatures(frame)
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 1), (5, 1, 2), (3, 3, 2)])
@pytest.mark.parametrize("value", [0, 1, 1e30])
def test_degenerate_tensors_are_finite(shape, value):
    actual = compute_metafeatures(make_random_frame(0, [value], shape, density=1), npartitions=2)
    assert np.isfinite(actual).all()
    assert actual["vec.ui.mean.mean"] == pytest.approx(value)


def test_shape_product_may_exceed_64_bits():
    frame = pd.DataFrame({name: np.arange(70_000) for name in ("user", "item", "a", "b")})
    actual = compute_metafeatures(frame.assign(stars=1), context=["a", "b"])
    assert actual["tensor.ncontexts"] == actual["tensor.nratings"] == 70_000
    assert 0 < 1 - actual["tensor.sparsity"] < 1e-9


def test_invalid_input_raises_input_error():
    frame = make_random_frame(0, [1])
    with pytest.raises(dh.InputError, match="from_dataframe"):
        dh.meta.metafeatures(frame)
    with pytest.raises(dh.InputError, match="max_vectors"):
        compute_metafeatures(frame, max_vectors=0)
