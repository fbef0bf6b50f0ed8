"""Access to the fitted state of an estimator."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, cast

import sklearn.exceptions

from daskhoals.errors import InputError
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.shard_file import MissingShardError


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


def retry_on_new_model[Method: Callable[..., Any]](method: Method) -> Method:
    """Repeat a request if another thread has replaced the model and deleted its old shards."""

    @wraps(method)
    def call_method(self: FittedStateMixin, *args: Any, **kwargs: Any) -> Any:
        while True:
            model = self._model
            try:
                return method(self, *args, **kwargs)
            except MissingShardError:
                is_consumed = any(
                    isinstance(value, Iterator) for value in (*args, *kwargs.values())
                )
                if self._model is model or is_consumed:
                    raise

    return cast(Method, call_method)
