"""The generated catalog describes the items of the generated log."""

import pandas as pd
import pytest

import daskhoals as dh


@pytest.mark.parametrize(("n_items", "seed"), [(500, 0), (2500, 3)])
def test_categories_are_the_groups_that_users_prefer(n_items, seed):
    catalog = dh.shop_catalog(n_items, seed)
    log = dh.shop_log(200, n_items, 80, seed).compute().merge(catalog, validate="many_to_one")
    counts = pd.crosstab(log["user"], log["category"]).to_numpy(copy=True)
    counts.sort(axis=1)

    assert counts[:, -2:].sum() / counts.sum() > 0.75
    assert catalog["item"].tolist() == list(range(n_items))
    assert catalog.notna().all(axis=None)
    assert 0.8 < catalog["in_stock"].mean() < 0.9
    pd.testing.assert_frame_equal(catalog, dh.shop_catalog(n_items, seed))


def test_size_is_validated():
    assert len(dh.shop_catalog(1)) == 1
    with pytest.raises(dh.InputError, match="n_items is 0"):
        dh.shop_catalog(0)
