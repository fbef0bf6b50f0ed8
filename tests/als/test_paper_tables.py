"""The scripts that repeat the paper's tables, on the best model of Table 1."""

from pathlib import Path

import pandas as pd
import pytest

from benchmarks.als import paper_ablation, paper_protocol, paper_tables


def test_implicit_tucker_without_caps_matches_the_paper(shared_data):
    published = pd.read_csv(Path(paper_tables.__file__).with_name("paper_figures.csv"), comment="#")
    assert published.groupby("table").size().tolist() == [30, 30]
    assert set(published.model) == set(paper_protocol.MODELS)
    expected = published.query("table == 1 and model == 'imp Tucker-HOALS'").set_index("level")

    result = paper_tables.cross_validate_model(
        shared_data, "shop, without caps", paper_ablation.MODEL
    )

    assert result.by()["rank"].to_dict() == pytest.approx(expected["paper"].to_dict(), abs=0.75)
