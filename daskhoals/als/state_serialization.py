"""Transfer of a fit's state between the workers and a zip archive, a few blocks at a time."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from daskhoals.als.kernels.context_updates import ContextParameters
from daskhoals.als.kernels.factors import FactorBlock, make_factor_block
from daskhoals.execution.executor import Executor
from daskhoals.execution.scheduler import get_local_thread_count
from daskhoals.execution.task_graph import Handle
from daskhoals.execution.threads import map_stream
from daskhoals.execution.transfer import split_into_batches

# Each factor's name maps to a list of block handles, and "model" to a ContextParameters handle.
type State = dict[str, Handle]
# Each factor's name maps to the row indices that delimit its blocks.
type Bounds = dict[str, np.ndarray]
# One row per sweep, with the keys "loss", "seconds" and "stage".
type History = list[dict[str, Any]]


def write_state(
    file: IO[bytes], executor: Executor, state: State, bounds: Bounds, metadata: dict[str, object]
) -> None:
    """Write ``state`` and ``metadata`` as a zip archive, in which every array has a checksum."""
    factors = [name for name in state if name != "model"]
    values = executor.gather_in_batches(
        [*(block for name in factors for block in state[name]), state.get("model")]
    )
    with ZipFile(file, "w") as archive:

        def write_arrays(prefix: str, arrays: dict[str, Any]) -> None:
            for name, array in arrays.items():
                if array is not None:
                    with archive.open(f"{prefix}/{name}", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)

        for name in factors:
            for index, block in enumerate(islice(values, len(state[name]))):
                write_arrays(f"{name}/{index}", block._asdict())
        if model := next(values):
            write_arrays(
                "model",
                {"core": model.core}
                | {str(mode): factor for mode, factor in enumerate(model.contexts)},
            )
        layout = {name: bounds[name].tolist() for name in factors}
        metadata = metadata | {"bounds": layout, "members": archive.namelist()}
        archive.writestr("notes", json.dumps(metadata))


def read_metadata(archive: ZipFile) -> dict[str, Any]:
    """Return the JSON metadata, including the saved block bounds and the list of members."""
    return json.loads(archive.read("notes"))


def read_state(archive: ZipFile, executor: Executor, bounds: Bounds) -> State:
    """Scatter the saved state to the workers, repartitioned to the blocks of ``bounds``."""
    members: dict[str, list[str]] = {}
    for prefix, _, name in (path.rpartition("/") for path in archive.namelist()):
        members.setdefault(prefix, []).append(name)

    def read_arrays(prefix: str) -> dict[str, Any]:
        paths = {name: f"{prefix}/{name}" for name in members[prefix]}
        return {
            name: np.lib.format.read_array(archive.open(path))[()] for name, path in paths.items()
        }

    def read_blocks(name: str, saved_bounds: list[int]) -> Iterator[FactorBlock]:
        read_saved_block = lru_cache(1)(lambda index: FactorBlock(**read_arrays(f"{name}/{index}")))
        for index, (start, stop) in enumerate(pairwise(bounds[name].tolist())):
            if saved_bounds[index : index + 2] == [start, stop]:
                yield read_saved_block(index)
                continue
            chunks = [
                read_saved_block(saved_index)
                ._replace(
                    rows=read_saved_block(saved_index).rows[
                        max(start - saved_start, 0) : stop - saved_start
                    ]
                )
                .change_basis()
                for saved_index, (saved_start, saved_stop) in enumerate(pairwise(saved_bounds))
                if saved_start <= stop and saved_stop >= start
            ]
            yield make_factor_block(np.concatenate(chunks))

    layout = read_metadata(archive)["bounds"]
    state: State = {name: [] for name in layout}
    if "model" in members:
        arrays = read_arrays("model")
        state["model"] = ContextParameters(arrays.pop("core", None), tuple(arrays.values()))
    if len(list(split_into_batches([member.file_size for member in archive.infolist()]))) == 1:
        return executor.scatter(
            state
            | {name: list(read_blocks(name, saved_bounds)) for name, saved_bounds in layout.items()}
        )
    state = executor.scatter(state)
    for name, saved_bounds in layout.items():
        state[name] = [
            executor.scatter(block, partition_index)
            for partition_index, block in enumerate(read_blocks(name, saved_bounds))
        ]
    return state


def gather_factor(executor: Executor, blocks: Sequence[Handle]) -> np.ndarray:
    """Concatenate a factor in the client, which holds only one batch of blocks beside it."""
    handles = executor.persist(list(blocks))
    shapes = executor.gather(executor.map(_get_block_shape, handles))
    row_counts, ranks = zip(*shapes)
    factor = np.empty((sum(row_counts), ranks[0]), np.float32)
    outputs = np.split(factor, np.cumsum(row_counts[:-1], dtype=int))
    pairs = zip(executor.gather_in_batches(handles), outputs)
    map_stream(lambda pair: _copy_rows(*pair), pairs, get_local_thread_count())
    return factor


def _get_block_shape(block: FactorBlock) -> tuple[int, int]:
    return len(block.rows), len(block.gram)


def _copy_rows(block: FactorBlock, out: np.ndarray) -> None:
    """Write the rows of ``block`` to ``out`` in the model's basis, without a temporary array."""
    if block.basis is None:
        out[:] = block.rows
    else:
        block.change_basis(out=out)
