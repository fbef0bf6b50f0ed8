"""Parallel-HOALS against Spark MLlib's ALS on the same three unfoldings and the same cores.

Spark gets each unfolding ready-made and cached in a warm session, and fits no core. daskhoals
starts from the DataFrame and fits the core too. Both minimize ALS-WR's implicit loss: a row's
penalty is ``regularization * its cells``.

Needs the ``benchmark`` and ``spark`` extras, Java 17 and, as Spark's docs advise, a system BLAS
(Debian: ``libopenblas0``). Without it Spark says that it failed to load one, and is much slower.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"

import tempfile
from functools import partial

import numpy as np
import pandas as pd
from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession

from benchmarks.als.fit import GENERATED_LOGS, LOSS_TOLERANCE, REAL_LOGS, fit_hoals, read_log
from benchmarks.als.peers import ALPHA, THREADS, build_unfoldings, compute_loss
from benchmarks.common import MarkdownTable, create_parser, describe_hardware, measure_time

REGULARIZATION = 0.1


def start_spark_session(directory):
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "6g",
        "spark.local.dir": directory,
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": THREADS,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    spark = SparkSession.builder.master(f"local[{THREADS}]").config(map=settings).getOrCreate()
    spark.sparkContext.setCheckpointDir(directory)
    return spark


def cache_unfolding(spark, matrix, directory):
    cells, path = matrix.tocoo(), f"{tempfile.mkdtemp(dir=directory)}/cells.parquet"
    pd.DataFrame({"user": cells.row, "item": cells.col, "rating": cells.data}).to_parquet(path)
    table = spark.read.parquet(path).repartition(THREADS).cache()
    table.count()
    return table


def fit_spark(tables, rank, sweeps):
    """With a block for each core, the least shuffling. ``fit`` computes both factors."""
    blocks = {"numUserBlocks": THREADS, "numItemBlocks": THREADS}
    same_loss = {"implicitPrefs": True, "alpha": ALPHA, "regParam": REGULARIZATION}
    return [
        ALS(rank=k, maxIter=sweeps, seed=0, **blocks, **same_loss).fit(table)
        for table, k in zip(tables, (rank, rank, 2))
    ]


def collect_row_factor(model):
    return np.array([row.features for row in sorted(model.userFactors.collect())])


def fit_daskhoals(frame, rank, sweeps):
    same_loss = {"alpha": ALPHA, "regularization": REGULARIZATION, "reg_exponent": 1, "tol": 0}
    ranks = (rank, rank, 2)
    return fit_hoals(frame, ["action"], rank=ranks, method="parallel", n_iter=sweeps, **same_loss)


def sum_losses(matrices, factors):
    return sum(
        compute_loss(m, f, penalty=REGULARIZATION, exponent=1) for m, f in zip(matrices, factors)
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--log", choices=[*REAL_LOGS, *GENERATED_LOGS], default="small shop")
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 200])
    parser.add_argument("--sweeps", type=int, default=10)
    args = parser.parse_args()
    frame = read_log(args.log, args.data)
    matrices = list(build_unfoldings(frame))
    print(f"{describe_hardware('numba', 'pyspark')}; {args.sweeps} sweeps")
    with tempfile.TemporaryDirectory() as directory, start_spark_session(directory) as spark:
        tables = [cache_unfolding(spark, matrix, directory) for matrix in matrices]
        fit_spark(tables, 8, 2)
        fit_daskhoals(frame, 32, 2)
        seconds = "daskhoals (s)", "Spark (s)"
        table = MarkdownTable("log", "cells", "rank", *seconds, "speedup", "loss / Spark's")
        for rank in args.ranks:
            spark_timing = measure_time(partial(fit_spark, tables, rank, args.sweeps), repeats=1)
            spark_loss = sum_losses(matrices, map(collect_row_factor, spark_timing.result))
            # daskhoals makes the fewest sweeps that reach Spark's loss.
            for sweep_count in range(2, 2 * args.sweeps + 1):
                daskhoals_timing = measure_time(partial(fit_daskhoals, frame, rank, sweep_count))
                factors = daskhoals_timing.result.factors_.values()
                if (quality := sum_losses(matrices, factors) / spark_loss) <= 1 + LOSS_TOLERANCE:
                    break
            times = (
                daskhoals_timing.seconds,
                spark_timing.seconds,
                spark_timing.seconds / daskhoals_timing.seconds,
            )
            table.add_row(args.log, matrices[0].nnz, rank, *times, f"{quality:.4f}")


if __name__ == "__main__":
    main()
