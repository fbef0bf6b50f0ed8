"""The executor on Dask: tasks, worker affinity, reductions, transfers, retries and progress."""
