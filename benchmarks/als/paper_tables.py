"""Tables 1 and 2 of Warlop, Lazaric and Mary (2017), repeated under the authors' protocol.

Lower is better. The paper's results are in parentheses.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory

import daskhoals as dh
from benchmarks.als.paper_ablation import VARIANTS, measure_variant
from benchmarks.als.paper_protocol import (
    BASELINES,
    create_estimator,
    make_folds,
    read_listens,
    read_shop,
)
from benchmarks.common import MarkdownTable, create_parser

# For each log, the number of the paper's table and the function that reads it from --data.
LOGS = {
    "shop, with caps": (1, partial(read_shop, is_capped=True)),
    "shop, without caps": (1, partial(read_shop, is_capped=False)),
    "Last.fm": (2, partial(read_listens, name="lastfm_1k")),
    "30Music": (2, partial(read_listens, name="thirty_music")),
}
# The ranks of Table 2 exceed the 50 users of the Last.fm sample, so lower ones are also measured.
LOW_RANK_MODELS = {1: [], 2: ["Tucker-HOALS 10/10", "HOSVD v0 10/10"]}


def cross_validate_model(directory, log_name, model_name):
    _, read_log = LOGS[log_name]
    folds = make_folds(read_log(directory))
    return dh.cross_validate(create_estimator(model_name), folds, protocol="paper")


def format_difference(evaluation, reference):
    """Format the paired difference over all levels with ties averaged, and its 95% interval."""
    difference = evaluation.intervals(relative_to=reference).loc["rank_averaged"]
    return f"{difference.value:+.2f} ({difference.low:+.2f} to {difference.high:+.2f})"


def print_table(published, model_names, evaluate_model):
    """Print a row per model. `published` has the paper's results by model and level."""
    best_name, levels = published.index[0], published.columns
    popularity, best = evaluate_model("popularity"), evaluate_model(best_name)
    table = MarkdownTable("model and ranks", *levels, "minus popularity", f"minus {best_name}")
    errors = []
    for name in model_names:
        evaluation = evaluate_model(name)
        measured, paper = evaluation.by()["rank"][levels], published.reindex([name]).iloc[0]
        errors += (measured - paper).dropna().tolist()
        cells = [
            f"{ours:.2f}" if np.isnan(theirs) else f"{ours:.2f} ({theirs:.2f})"
            for ours, theirs in zip(measured, paper)
        ]
        differences = [format_difference(evaluation, other) for other in (popularity, best)]
        table.add_row(name, *cells, *differences)
    print(f"\nMedian absolute difference from the paper: {np.median(np.abs(errors)):.2f}")


def print_ablation(directory, memory):
    actions = ["click", "cart", "buy"]
    table = MarkdownTable("change", *actions, "best single fold of each")
    for name, options in VARIANTS.items():
        result = memory.cache(measure_variant)(directory, **options).loc[actions]
        cells = result.map("{:.2f}".format)
        table.add_row(name, *cells["pooled"], ", ".join(cells["best fold"]))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--tables", type=int, nargs="+", choices=[1, 2], default=[1, 2])
    parser.add_argument("--cache", type=Path, help="a directory of results to resume from")
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data is required: the directory with hoals_ecommerce.parquet and shops/")
    memory = Memory(args.cache, verbose=0)
    figures = pd.read_csv(Path(__file__).with_name("paper_figures.csv"), comment="#")
    figures["name"] = figures["model"] + " " + figures["ranks"]
    for log_name, (table_number, read_log) in LOGS.items():
        if table_number not in args.tables:
            continue
        tensor, rows = read_log(args.data), figures[figures["table"] == table_number]
        print(f"\nTable {table_number}, {log_name}: {tensor.shape}, {tensor.nnz:,} cells")
        published = rows.pivot_table("paper", "name", "level", sort=False)
        print_table(
            published,
            [*BASELINES, *published.index, *LOW_RANK_MODELS[table_number]],
            partial(memory.cache(cross_validate_model), args.data, log_name),
        )
    if 1 in args.tables:
        print("\nTable 1's best model, with one change at a time")
        print_ablation(args.data, memory)


if __name__ == "__main__":
    main()
