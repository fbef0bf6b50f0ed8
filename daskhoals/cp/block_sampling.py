"""Randomized block sampling: Gauss-Newton steps on subtensors, with a decaying trust radius."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import numpy as np
from scipy.linalg import norm

from daskhoals.cp.convergence import ConvergenceMonitor
from daskhoals.cp.gauss_newton import Dogleg
from daskhoals.cp.problem import CPProblem
from daskhoals.cp.subtensors import extract_subtensors, merge_subtensors
from daskhoals.execution.map_reduce import PartitionMapper

# One pass extracts up to this many blocks, to amortize its scheduling overhead, and scans about
# this many entries at most, to bound its memory.
MAX_BLOCKS_PER_PASS, MAX_ENTRIES_PER_PASS = 64, 4_000_000
MIN_RECORD_INTERVAL = 10  # Over fewer iterations, sampling noise dominates the change of the loss.
# The trust radius starts at this fraction of the norm of the block's rows, so that early steps can
# leave the initial point. It decays geometrically by the total factor, to average out the noise.
INITIAL_RADIUS_FRACTION, TOTAL_RADIUS_DECAY = 0.8, 3e-3
BLOCK_CG_TOLERANCE = 0.1  # A block's system is a noisy sample, so a precise step gains nothing.
MIN_ENTRIES_PER_PARAMETER = 3  # Keeps the least-squares problem of a block overdetermined.
# The candidate ratios of a mode's size to the block's side, from the cheapest block upward.
MODE_DIVISORS = (48, 32, 24, 16, 12, 8, 6, 4, 3, 2)


def choose_block_shape(shape: Sequence[int], rank: int, nnz: int) -> list[int]:
    """Return the smallest block shape whose expected entries determine its factor rows.

    Blocks grow up to about half of each mode. On a sparse tensor, blocks of a fixed size would be
    almost all empty, and would shrink the model to zero.
    """
    for divisor in MODE_DIVISORS:
        block_shape = [min(size, max(size // divisor, min(2 * rank, rank + 10))) for size in shape]
        min_entry_count = MIN_ENTRIES_PER_PARAMETER * rank * sum(block_shape)
        if nnz * math.prod(block_shape) >= min_entry_count * math.prod(shape):
            break
    return block_shape


def run_block_sampling(
    problem: CPProblem, point: np.ndarray, monitor: ConvergenceMonitor, seed: int
) -> np.ndarray:
    """Update the rows of one random block per iteration, and return the stacked factors.

    The trust radius is halved whenever the full loss stalls, and the fit has converged when it
    stalls at the final radius. The radius also decays so that it is final after ``n_iter``.
    """
    point, n_iter = point.copy(), monitor.n_iter
    block_shape = choose_block_shape(problem.shape, point.shape[1], problem.mapper.nnz)
    blocks_per_epoch = max(-(-size // side) for size, side in zip(problem.shape, block_shape))
    # The full loss costs a pass over the tensor, as does an epoch of blocks.
    record_interval = max(blocks_per_epoch, MIN_RECORD_INTERVAL)
    decay = 1.0
    for index, (rows, block) in enumerate(_generate_blocks(problem, block_shape, n_iter, seed)):
        decay = min(decay, TOTAL_RADIUS_DECAY ** (index / n_iter))
        if block is not None:
            point[rows] = _update_block(block, point[rows], INITIAL_RADIUS_FRACTION * decay)
        if (index + 1) % record_interval == 0 or index + 1 == n_iter:
            loss = problem.compute_loss(point)
            has_stalled = monitor.is_reduction_negligible(loss)
            monitor.record_loss(loss, index + 1 - monitor.iteration)
            if has_stalled:
                decay /= 2
                if decay < TOTAL_RADIUS_DECAY:
                    break
    return point


def _update_block(block: CPProblem, point: np.ndarray, radius_fraction: float) -> np.ndarray:
    """Return the block's rows `point` after one dogleg step, if that lowers the block's loss."""
    loss, gradient = block.compute_loss_and_gradient(point)
    dogleg = Dogleg(block.build_linearization(point, gradient), BLOCK_CG_TOLERANCE)
    step, predicted_reduction = dogleg.compute_step(radius_fraction * norm(point.ravel()))
    is_accepted = predicted_reduction > 0 and block.compute_loss(point + step) < loss
    return point + step if is_accepted else point


def _generate_blocks(
    problem: CPProblem, shape: Sequence[int], n_iter: int, seed: int
) -> Iterator[tuple[np.ndarray, CPProblem | None]]:
    """Yield each block's row indices in the stacked factors, and its problem.

    The problem is None if its loss has no entries. Blocks do not depend on the factors, so one
    pass extracts the blocks of many iterations.
    """
    rng = np.random.default_rng(seed)
    samples = zip(*(_sample_indices(size, side, rng) for size, side in zip(problem.shape, shape)))
    offsets = np.array(list(accumulate(shape, initial=0)))
    first_rows = np.array(problem.offsets)
    # A row's penalty is scaled by the expected fraction of its entries that is in the block.
    fractions = np.divide(shape, problem.shape)
    penalties = problem.penalties * fractions.prod() / fractions
    batch_size = int(
        np.clip(MAX_ENTRIES_PER_PASS / (fractions[0] * problem.mapper.nnz), 1, MAX_BLOCKS_PER_PASS)
    )
    for iteration in range(0, n_iter, batch_size):
        batch = islice(samples, min(batch_size, n_iter - iteration))
        sampled_rows = np.array([np.concatenate(sample) for sample in batch])
        sampled_rows += np.repeat(first_rows[:-1], shape)
        layout = problem.combinations, first_rows, offsets
        extracts = problem.mapper.map(extract_subtensors, [], sampled_rows, *layout)
        for rows, (cells, levels) in zip(
            sampled_rows, merge_subtensors(extracts, len(sampled_rows), shape[0])
        ):
            centered = np.subtract(cells.values, problem.mean, dtype=np.float64)
            block = None
            if len(centered) or problem.includes_missing_entries:
                squared_norm = centered @ centered
                mapper = PartitionMapper.from_cells(cells)
                block = type(problem)(mapper, shape, levels, problem.mean, squared_norm, penalties)
            yield rows, block


def _sample_indices(size: int, side: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield sorted samples of `side` indices below `size`, disjoint within each permutation."""
    while True:
        yield from np.sort(rng.permutation(size)[: size - size % side].reshape(-1, side), axis=1)
