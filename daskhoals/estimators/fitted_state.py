"""Access to the fitted state of an estimator."""

import sklearn.exceptions

from daskhoals.errors import InputError
from daskhoals.model.fitted_model import FittedModel


class NotFittedError(InputError, sklearn.exceptions.NotFittedError):
    """Raised when an estimator is used before ``fit``."""


class FittedStateMixin:
    """Holds ``model_``. A method must read it only once, so that a concurrent update is safe."""

    model_: FittedModel

    @property
    def _model(self) -> FittedModel:
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self.model_
