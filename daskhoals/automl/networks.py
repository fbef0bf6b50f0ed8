"""The blend's networks, each validated on queries that it was not trained on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskhoals.automl.blend import build_queries, list_target_actions, set_heads
from daskhoals.automl.folds import FOLD_COUNT, ValidationFold
from daskhoals.automl.scoring import is_significant, score_queries
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.deadline import check_deadline, get_remaining_seconds, set_deadline
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import build_from_pairs, look_up_values
from daskhoals.kernels.histories import order_histories
from daskhoals.kernels.item_lists import take_users
from daskhoals.model.actions import Head, Heads
from daskhoals.model.fitted_model import FittedModel
from daskhoals.ranking.candidates import Queries, select_candidates
from daskhoals.ranking.network_fitting import compute_likelihood_gains, fit_network
from daskhoals.ranking.sequence_training import initialize_sequence_model, train_sequence_model
from daskhoals.ranking.softmax import CandidateLists, concatenate_lists
from daskhoals.serving.retrieval import Ranker
from daskhoals.signals.network import Network, NetworkSignal, add_networks
from daskhoals.signals.network_inputs import NextItemModel, SequenceFeatures
from daskhoals.signals.sequence_model import recode_histories

MIN_LIST_COUNT = 100  # An action with fewer usable lists gets no network.
QUERIES_PER_TASK = 512
# The linear networks that screen for a gain are fitted on at most this many queries.
SCREENING_QUERY_COUNT = 2100
TRAINING_TIME_FRACTION = 0.6  # Of the time left, at most. Validation needs the rest.
# A request scores every item of the next-item model, so it covers only those with most cells.
MAX_NEXT_ITEM_COUNT = 20_000
# The epochs and the learning rate of that model's fit on the validation data, and of its
# continuation on all events. The continuation is short so that the networks remain valid.
EPOCH_COUNT, LEARNING_RATE = 10, 6e-3
FINAL_EPOCH_COUNT, FINAL_LEARNING_RATE = 2, 3e-3

# With an output directory, the samples that the client holds have at most about this many cells.
MAX_CLIENT_CELL_COUNT = 1_000_000

# For each action, the network that was trained without each part of the queries.
type Ensembles = dict[int, list[Network]]


def fit_next_item_model(
    model: FittedModel, seed: int, initial: NextItemModel | None = None
) -> NextItemModel:
    """Train a next-item model on the cells of `model`, or continue `initial`, by the deadline."""
    schedule = FINAL_EPOCH_COUNT, FINAL_LEARNING_RATE, seed + 1
    if initial is None:
        codes = np.sort(np.argsort(-model.item_counts, kind="stable")[:MAX_NEXT_ITEM_COUNT])
        parameters = initialize_sequence_model(model.item_counts[codes], seed)
        initial = NextItemModel(model.item_ids.labels.take(codes), parameters)
        schedule = EPOCH_COUNT, LEARNING_RATE, seed
    item_rows = SequenceFeatures.from_model(initial, model).item_rows
    histories = recode_histories(order_histories(_sample_cells(model)), item_rows)
    parameters = train_sequence_model(initial.parameters, histories, *schedule)
    return initial._replace(parameters=parameters)


def _sample_cells(model: FittedModel) -> Cells:
    """Return all cells of `model` or, if it is sharded, those of evenly spaced users."""
    store = model.user_store.merged
    if not store.first.is_sharded:
        return model.require_history("A blend")
    step = model.combination_counts.sum() // MAX_CLIENT_CELL_COUNT + 1
    cells = store.gather_users(np.arange(0, model.n_users, step)).cells
    assert cells is not None
    return cells


def set_networks(model: FittedModel, ensembles: Ensembles) -> FittedModel:
    """Let the `NetworkSignal` of `model` add the mean of each action's networks."""
    old = model.get_signal(NetworkSignal)
    assert old is not None
    new = replace(old, networks=tuple(n for group in ensembles.values() for n in group))
    actions = np.repeat(list(ensembles), list(map(len, ensembles.values())))
    heads: Heads = {
        ("period", model.action_index.get_key(action)): Head(
            {new.name: (actions == action) / np.float32(len(group))}
        )
        for action, group in ensembles.items()
    }
    signals = tuple(new if signal is old else signal for signal in model.signals)
    return set_heads(model.replace_weights(signals=signals), heads)


def train_networks(
    models: Sequence[FittedModel], folds: Sequence[ValidationFold], seed: int
) -> tuple[Ensembles, list[np.ndarray]] | None:
    """Return the networks and the values of `score_queries`, or None if none is worth training.

    With enough folds, each fold is a part, so that no network is validated on a period whose trends
    it has learned. Otherwise the parts are groups of users.
    """
    parts = [
        np.full(len(fold.users), index % FOLD_COUNT)
        if len(folds) >= FOLD_COUNT
        else fold.users % FOLD_COUNT
        for index, fold in enumerate(folds)
    ]
    ensembles: Ensembles = {}
    with limit_blas_threads():
        for action in list_target_actions(models[-1], folds[-1]):
            lists = _build_training_lists(models, folds, parts, action, seed)
            if lists is not None:
                with set_deadline(TRAINING_TIME_FRACTION * get_remaining_seconds()):
                    ensembles[action] = _fit_ensemble(lists, seed)
    if not ensembles:
        return None
    values = [np.zeros((len(fold.users), 3)) for fold in folds]
    for model, fold, fold_parts, fold_values in zip(models, folds, parts, values):
        for part in np.unique(fold_parts).tolist():
            member = set_networks(model, {a: [group[part]] for a, group in ensembles.items()})
            rows = np.flatnonzero(fold_parts == part)
            fold_values[rows] = score_queries(member, fold, rows)
    return ensembles, values


def _fit_ensemble(lists: list[CandidateLists], seed: int, is_linear: bool = False) -> list[Network]:
    networks = []
    for part, validation in enumerate(lists):
        training = concatenate_lists(lists[:part] + lists[part + 1 :])
        with set_deadline(get_remaining_seconds() / (len(lists) - part)):
            networks.append(fit_network(training, None if is_linear else validation, seed + part))
    return networks


def _build_training_lists(
    models: Sequence[FittedModel],
    folds: Sequence[ValidationFold],
    parts: Sequence[np.ndarray],
    action: int,
    seed: int,
) -> list[CandidateLists] | None:
    """Return the lists of each part, or None if there are too few or a sample shows no gain.

    A network promotes items that the linear blend ranks low, and it must be trained on those. So
    the linear networks of that sample take part in selecting the candidates.
    """
    queries, tasks = [build_queries(model, fold) for model, fold in zip(models, folds)], []
    for index, (model, fold) in enumerate(zip(models, folds)):
        is_action = model.action_index.combination_actions[fold.future.contexts] == action
        rows = np.unique(fold.future.compute_row_indices()[is_action])
        for part in range(FOLD_COUNT):
            selected = rows[parts[index][rows] == part]
            chunks = np.split(selected, range(QUERIES_PER_TASK, len(selected), QUERIES_PER_TASK))
            tasks += [(index, part, chunk) for chunk in chunks if len(chunk)]

    def build_task_lists(task: tuple, selectors: Sequence[FittedModel]) -> CandidateLists:
        index, _, rows = task
        chunk = Queries(
            queries[index].users.take_users(rows), take_users(queries[index].future, rows)
        )
        return build_lists(models[index], selectors[index], folds[index], chunk, action)

    def run_tasks(tasks: list, selectors: Sequence[FittedModel]) -> list[CandidateLists] | None:
        groups = []
        for part in range(FOLD_COUNT):
            check_deadline()  # Other threads do not see the deadline.
            part_tasks = [task for task in tasks if task[1] == part]
            chunks = LocalExecutor().map(build_task_lists, part_tasks, selectors)
            if not (chunks := [chunk for chunk in chunks if len(chunk.sizes)]):
                return None
            groups.append(concatenate_lists(chunks))
        return groups if sum(len(lists.sizes) for lists in groups) >= MIN_LIST_COUNT else None

    step = sum(len(rows) for *_, rows in tasks) // SCREENING_QUERY_COUNT + 1
    if not (sample := run_tasks([(*task[:2], task[2][::step]) for task in tasks], models)):
        return None
    screens = _fit_ensemble(sample, seed, is_linear=True)
    if not is_significant(np.concatenate([*map(compute_likelihood_gains, screens, sample)])):
        return None
    screen = {action: [add_networks(screens, [1 / len(screens)] * len(screens))]}
    return run_tasks(tasks, [set_networks(model, screen) for model in models])


def build_lists(
    model: FittedModel, selector: FittedModel, fold: ValidationFold, queries: Queries, action: int
) -> CandidateLists:
    """Describe the top items of `selector` by the network's inputs and the scores of `model`."""
    ranker = Ranker.from_model(model, fold.context, fold.exclude, cold=False)
    is_excluded, signal = ranker.excluded_combinations, model.get_signal(NetworkSignal)
    own_items = is_excluded is None or not is_excluded.all()
    users, pairs = select_candidates(selector, queries, action).select_lists(own_items)
    assert signal is not None and users.cells is not None
    excluded = ranker.get_excluded_items(users, np.arange(pairs.n_rows))
    is_kept = ~np.isin(pairs.compute_keys(), excluded.compute_keys())
    rows = pairs.get_row_indices()
    is_kept &= np.bincount(rows, pairs.values * is_kept)[rows] > 0
    rows, items = rows[is_kept], pairs.indices[is_kept]

    candidates, features, _ = signal.get_source(model).compute_candidates(users.cells)
    numbered = candidates._replace(values=np.arange(1, len(features) + 1))
    entries = look_up_values(numbered, rows, items).astype(np.int64)
    scorer = model.get_scorer(model.action_index.get_context(action))
    sizes = np.diff(build_from_pairs(rows, items, pairs.n_rows).indptr)
    return CandidateLists(
        sizes[sizes > 0],
        np.pad(features, ((1, 0), (0, 0)))[entries],  # The network adds 0 to any other item.
        pairs.values[is_kept].astype(np.float32),
        scorer.score_pairs(users, rows, items),
    )
