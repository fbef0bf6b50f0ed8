"""The next-item model of ``horizon="next"``, by item ID."""

import numpy as np

from daskhoals.kernels.histories import order_histories
from daskhoals.model.fitted_model import FittedModel
from daskhoals.ranking.sequence_training import initialize_sequence_model, train_sequence_model
from daskhoals.signals.network_inputs import NextItemModel, SequenceFeatures
from daskhoals.signals.sequence_model import recode_histories

# A request scores every item of the model, so it covers only this many, those with most cells.
MAX_ITEM_COUNT = 20_000
# The epochs and the learning rate of the fit on the validation data, and of its continuation on
# all events. The continuation is short so that the networks' weights remain valid.
EPOCH_COUNT, LEARNING_RATE = 10, 6e-3
FINAL_EPOCH_COUNT, FINAL_LEARNING_RATE = 2, 3e-3


def fit_next_item_model(model: FittedModel, seed: int) -> NextItemModel:
    """Train a next-item model on the cells of `model`, within the caller's deadline."""
    counts = model.item_counts
    codes = np.sort(np.argsort(-counts, kind="stable")[:MAX_ITEM_COUNT])
    initial = NextItemModel(
        model.item_ids.labels.take(codes), initialize_sequence_model(counts[codes], seed)
    )
    return _train_on_cells(initial, model, EPOCH_COUNT, LEARNING_RATE, seed)


def refit_next_item_model(validated: NextItemModel, model: FittedModel, seed: int) -> NextItemModel:
    """Continue the training of `validated` on the cells of the final `model`."""
    return _train_on_cells(validated, model, FINAL_EPOCH_COUNT, FINAL_LEARNING_RATE, seed + 1)


def _train_on_cells(
    initial: NextItemModel, model: FittedModel, epoch_count: int, rate: float, seed: int
) -> NextItemModel:
    item_rows = SequenceFeatures.from_model(initial, model).item_rows
    histories = recode_histories(order_histories(model.require_history("A blend")), item_rows)
    parameters = train_sequence_model(initial.parameters, histories, epoch_count, rate, seed)
    return initial._replace(parameters=parameters)
