"""Fit HOALS on a local Dask cluster, recommend, and compare it with simple baselines.

With no arguments, the script uses a generated shop log. To use your own log, run:

    python examples/quickstart.py events.csv --user customer --item sku \\
        --context action --target action=buy
"""

import argparse
import logging
import sys

from distributed import Client, LocalCluster

import daskhoals as dh


def parse_arguments():
    """Parse and validate the command-line arguments."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", nargs="?", help="a CSV or Parquet file, or a glob of them")
    parser.add_argument("--user", default="user", help="the column of user IDs (default: user)")
    parser.add_argument("--item", default="item", help="the column of item IDs (default: item)")
    parser.add_argument(
        "--context", nargs="+", default=[], help="context columns, such as action or time.weekday"
    )
    parser.add_argument(
        "--value", nargs="+", help="the column of amounts, or a column for each action"
    )
    parser.add_argument(
        "--rating", nargs="+", help="the column of ratings, or a column for each criterion"
    )
    parser.add_argument("--time", help="the column of timestamps")
    parser.add_argument("--sep", help="the CSV separator (default: detected from the header)")
    parser.add_argument(
        "--target", nargs="+", default=[], metavar="MODE=LEVEL", help="the context to recommend for"
    )
    parser.add_argument("-n", type=int, default=10, help="recommendations per user (default: 10)")
    arguments = parser.parse_args()
    if not all("=" in level for level in arguments.target):
        parser.error("--target must have the form MODE=LEVEL, such as action=buy")
    if arguments.n < 1:
        parser.error("-n must be at least 1")
    return arguments


def read_log(arguments):
    """Read the log, and return its tensor and the target context as ``{mode: level}``."""
    target = dict(level.split("=", 1) for level in arguments.target)
    if arguments.path is None:
        tensor = dh.from_dataframe(
            dh.shop_log(), context=arguments.context or "action", time="time"
        )
        return tensor, target if target or arguments.context else {"action": "buy"}
    column_options = {
        name: getattr(arguments, name) for name in ("user", "item", "context", "time")
    }
    for name in ("value", "rating"):
        if column_names := getattr(arguments, name):
            column_options[name] = column_names if len(column_names) > 1 else column_names[0]
    if arguments.path.lower().endswith((".parquet", ".pq")):
        return dh.read_parquet(arguments.path, **column_options), target
    return dh.read_csv(arguments.path, sep=arguments.sep, **column_options), target


def run_quickstart(arguments):
    """Fit HOALS, then print recommendations for three users and the held-out hit rates."""
    tensor, target = read_log(arguments)
    print(tensor)
    if tensor.time_range and tensor.time_range[0] < tensor.time_range[1]:
        split, tested = dh.data.split_by_time(tensor, test_size=0.1), "the latest 10% of the events"
    else:
        split = dh.data.leave_last_out(tensor, target, whole_pair=True)
        tested = "one held-out item of each user"

    model = dh.HOALS().fit(tensor)
    user_ids = tensor.labels[tensor.dims[0]][:3]
    print(f"\nRecommendations{f' for {target}' if target else ''}:")
    print(model.recommend(user_ids, n=arguments.n, context=target).to_string(index=False))

    metrics = ["hit_rate"] if tensor.implicit else ["hit_rate", "rmse"]
    comparison = dh.compare(
        {"HOALS": dh.HOALS()}, split, k=arguments.n, metrics=metrics, context=target, exclude="all"
    )
    print(f"\nHit rate at {arguments.n} on {tested}, new items only (95% interval):")
    for name, row in comparison.iterrows():
        interval = f"({row.hit_rate_low:.3f} to {row.hit_rate_high:.3f})"
        rmse_text = "" if tensor.implicit else f"  RMSE {row.rmse:.3f}"
        print(f"{name:<19}{row.hit_rate:.3f}  {interval}{rmse_text}")


def main():
    """Run the quickstart on a local cluster that listens on loopback only."""
    arguments = parse_arguments()
    cluster = LocalCluster(
        n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=logging.ERROR
    )
    with cluster, Client(cluster):
        try:
            run_quickstart(arguments)
        except dh.InputError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":  # The guard is needed because worker processes import this module.
    main()
