"""The script that rebuilds the paper's tables, on its leading row."""

from pathlib import Path

import pandas as pd

from benchmarks.als import paper_tables


def test_implicit_tucker_as_published_beats_popularity(shared_data, capsys):
    published = pd.read_csv(Path(paper_tables.__file__).with_name("paper_figures.csv"), comment="#")
    assert published.groupby("table").size().tolist() == [30, 30]
    assert set(published.model) == set(paper_tables.MODELS)

    leading = published[(published.table == 1) & (published.model == "imp Tucker-HOALS")]
    paper_tables.rebuild_table(paper_tables.read_shop(shared_data), leading, {})

    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    margins = [float(row[5]) for row in rows if row[1:2] == ["imp Tucker-HOALS 10/200"]]
    assert len(margins) == 3 and min(margins) >= 1
