"""Map-reduce over a tensor's partitions, for solvers that keep their factors in the client.

Every pass starts from concrete arrays, so a lost worker costs only that pass.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import (
    SPLIT_EVERY,
    Handle,
    PerPartition,
    TaskNode,
    Tree,
    add_terms,
    get_item,
    map_partitions,
)
from daskhoals.execution.transfer import is_large
from daskhoals.kernels.cells import Cells


class PartitionMapper(NamedTuple):
    """One handle per range of users. Without an ``executor``, functions are called directly."""

    partitions: Sequence[Handle]
    divisions: Sequence[int]
    nnz: int
    executor: Executor | None = None

    @classmethod
    def from_cells(cls, cells: Cells) -> PartitionMapper:
        """Create a mapper over one partition in this process."""
        return cls([cells], [0, cells.n_users], len(cells.items))

    def split_by_user(self, *arrays: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """Return, for each partition, its users' rows of ``arrays``."""
        ranges = pairwise(self.divisions)
        return [tuple(array[start:stop] for array in arrays) for start, stop in ranges]

    def map(
        self, function: Callable[..., object], partition_args: Sequence[tuple], *args: object
    ) -> list[Any]:
        """Compute ``function(partition, *its partition_args, *args)`` for each partition.

        ``partition_args`` has one tuple per partition, or is empty.
        """
        return self._compute_pass(function, partition_args, args, lambda nodes: nodes)

    def map_reduce(
        self, function: Callable[..., tuple], partition_args: Sequence[tuple], *args: object
    ) -> tuple:
        """As ``map``, for tuples: concatenate the first elements (user rows) and sum the others."""
        executor = self.executor
        if executor is None or len(self.partitions) <= SPLIT_EVERY:  # The tree is a single sum.
            results = self.map(function, partition_args, *args)
            if len(results) == 1:
                return results[0]
            rows = [result[0] for result in results]
            return np.concatenate(rows), *add_terms(*(result[1:] for result in results))

        def select_outputs(nodes: list[TaskNode]) -> Tree:
            terms = [get_item(node, slice(1, None)) for node in nodes]
            return [[get_item(node, 0) for node in nodes], executor.tree_sum("sum", terms)]

        rows, sums = self._compute_pass(function, partition_args, args, select_outputs)
        return np.concatenate(rows), *sums

    def map_and_persist(self, function: Callable[..., object], *args: object) -> PartitionMapper:
        """Return a mapper over ``function(partition, *args)``, which stays on the workers."""
        if self.executor is None:
            return self._replace(partitions=[function(value, *args) for value in self.partitions])
        nodes = map_partitions(function.__name__, function, self.partitions, *args)
        return self._replace(partitions=self.executor.persist(nodes))

    def _compute_pass(
        self,
        function: Callable[..., object],
        partition_args: Sequence[tuple],
        args: tuple,
        select_outputs: Callable[[list[TaskNode]], Tree],
    ) -> Tree:
        tuples, executor = list(partition_args) or [()] * len(self.partitions), self.executor
        if executor is None:
            return [
                _apply_function(value, function, x, args)
                for value, x in zip(self.partitions, tuples)
            ]

        def compute_once() -> Tree:
            # The executor measures each argument alone, but these can be large only together.
            is_scattered = executor.is_distributed and is_large(tuples)
            handles = PerPartition(executor.scatter(tuples) if is_scattered else tuples)
            name = function.__name__
            nodes = map_partitions(name, _apply_function, self.partitions, function, handles, args)
            return executor.compute(select_outputs(nodes))

        return executor.run_with_retries(compute_once)


def _apply_function(
    partition: object, function: Callable[..., object], partition_args: tuple, args: tuple
) -> object:
    return function(partition, *partition_args, *args)
