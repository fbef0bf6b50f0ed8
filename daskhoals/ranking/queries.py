"""The queries of a validation period: for known users, for sessions and for unknown users."""

from collections.abc import Callable

import numpy as np

from daskhoals.kernels.block_construction import Events, filter_cells, sort_events_into_block
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import locate_rows
from daskhoals.kernels.item_lists import take_users
from daskhoals.model.actions import Task
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.updates import extend_history
from daskhoals.model.user_data import UserData
from daskhoals.ranking.candidates import Queries
from daskhoals.ranking.periods import Period

# A session has up to this many events, and predicts this many, the later ones with less weight.
MAX_SESSION_LENGTH, TARGET_COUNT = 6, 3
# An event this long after the previous one is half as likely to be drawn as the end of a session.
SESSION_GAP_SECONDS = 1800.0
SESSIONS_PER_QUERY = 2  # A session costs less than a user with a history, and has fewer targets.
JOINED_FRACTION = 0.1  # Of the sessions, which also have their user's history.

# From some users' cells to their factor rows.
type RowSolver = Callable[[Cells], np.ndarray]


def build_queries(
    model: FittedModel, period: Period, solve_rows: RowSolver, size: int, seed: int
) -> dict[Task, Queries]:
    """Return the queries of each task that has any. `size` is their number for each action."""

    def describe_users(cells: Cells) -> UserData:
        return UserData(solve_rows(cells), None, np.diff(cells.indptr), cells)

    past = extend_history(model, None, period.past)
    actions, future = model.action_index.combination_actions, period.future
    # Each action has its own sample of users.
    is_sampled = period.groups[future.compute_row_indices(), actions[future.contexts]]
    future = extend_history(model, None, filter_cells(future, is_sampled))
    assert future.visits is not None
    future = future._replace(values=future.visits[:, 0])
    known = np.flatnonzero(np.diff(future.indptr))
    sessions, targets = _draw_sessions(model, past, period.future, SESSIONS_PER_QUERY * size, seed)
    queries: dict[Task, Queries] = {
        "period": Queries(describe_users(take_users(past, known)), take_users(future, known)),
        "session": Queries(describe_users(sessions), targets),
        "cold": Queries(
            describe_users(take_users(past, np.array([-1]))), _list_counts(model, period.counts[1])
        ),
    }
    return {task: group for task, group in queries.items() if len(group.future.items)}


def _list_counts(model: FittedModel, counts: np.ndarray) -> Cells:
    """Return the (items, actions) `counts` as the cells of one user."""
    items, actions = np.nonzero(counts)
    combinations = np.zeros(counts.shape[1], np.int32)
    combinations[model.action_index.combination_actions] = np.arange(len(model.combinations))
    values = counts[items, actions].astype(np.float32)
    return Cells(
        0, np.array([0, len(items)]), combinations[actions], items.astype(np.int32), values
    )


def _draw_sessions(
    model: FittedModel, past: Cells, events: Cells, size: int, seed: int
) -> tuple[Cells, Cells]:
    """Return the cells of runs of consecutive `events`, and the events that follow each run."""
    assert events.times is not None
    rng, users = np.random.default_rng(seed), events.compute_row_indices()
    order = np.lexsort([rng.random(len(users)), events.times, users])
    contexts, items, values, times = (a[order] for a in (*events[2:5], events.times))
    # Weighted sampling without replacement, in which heavy users weigh less than in proportion.
    steps = np.arange(len(users)) - events.indptr[users]
    weights = (steps > 0) / (1 + np.abs(np.diff(times, prepend=0)) / SESSION_GAP_SECONDS)
    keys = weights / np.sqrt(np.diff(events.indptr))[users] / rng.exponential(size=len(users))
    actions, by_key = model.action_index.combination_actions[contexts], np.argsort(-keys)
    by_key = by_key[: np.count_nonzero(keys)]
    ends = np.concatenate(
        [by_key[actions[by_key] == a][:size] for a in range(model.action_index.count)]
    )

    def take_runs(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the run of each event in ``starts[run]:stops[run]``, and its index."""
        bounds = np.column_stack([starts, stops]).ravel()
        indptr, entries = locate_rows(bounds, 2 * np.arange(len(starts)))
        return np.arange(len(starts), dtype=np.int32).repeat(np.diff(indptr)), entries

    lengths = np.minimum(rng.integers(1, MAX_SESSION_LENGTH + 1, len(ends)), steps[ends])
    runs, entries = take_runs(ends - lengths, ends)
    batch = Events(runs, contexts[entries], items[entries], values[entries], None, times[entries])
    histories = take_users(past, np.where(rng.random(len(ends)) < JOINED_FRACTION, users[ends], -1))
    sessions = extend_history(model, histories, sort_events_into_block([batch], 0, len(ends)))
    runs, entries = take_runs(ends, np.minimum(ends + TARGET_COUNT, events.indptr[users[ends] + 1]))
    relevance = (1 / (1 + entries - ends[runs])).astype(np.float32)
    batch = Events(runs, contexts[entries], items[entries], relevance)
    return sessions, sort_events_into_block([batch], 0, len(ends))
