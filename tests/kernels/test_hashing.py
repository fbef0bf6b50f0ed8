"""Hashed draws keep the values on which seeded splits depend."""

import numpy as np
import pandas as pd
from scipy.stats import kstest

from daskhoals.kernels.hashing import draw_uniform, hash_integers


def test_hash_integers_matches_pandas():
    values = np.random.default_rng(0).integers(0, 2**62, 100)
    np.testing.assert_array_equal(hash_integers(values), pd.util.hash_array(values))


def test_draws_are_uniform_and_independent_of_the_partitioning():
    codes = np.arange(10_000)
    draws = draw_uniform(3, codes, codes % 7)
    assert kstest(draws, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(draws, draw_uniform(4, codes, codes % 7))[0, 1]) < 0.05
    np.testing.assert_array_equal(draws[500:], draw_uniform(3, codes[500:], codes[500:] % 7))
