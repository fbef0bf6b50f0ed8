"""Access to the fitted state of an estimator."""

import sklearn.exceptions

from daskhoals.errors import InputError
from daskhoals.serving.model import FittedModel


class NotFittedError(InputError, sklearn.exceptions.NotFittedError):
    """Raised when an estimator is used before ``fit``."""


class FittedStateMixin:
    """Holds ``model_``. A method must read it only once, so that a concurrent update is safe."""

    @property
    def model_(self) -> FittedModel:
        """The immutable fitted state, with all updates merged into its arrays."""
        return self._model

    @model_.setter
    def model_(self, model: FittedModel) -> None:
        vars(self)["model_"] = model

    @property
    def _model(self) -> FittedModel:
        return self._serving_model.to_compact_model()

    @property
    def _serving_model(self) -> FittedModel:
        """The fitted state as ``update`` left it, whose users only ``get_users`` can read."""
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return vars(self)["model_"]
