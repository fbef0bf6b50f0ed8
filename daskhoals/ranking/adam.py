"""The Adam optimizer (Kingma and Ba, 2015), with decoupled weight decay."""

from collections.abc import Sequence

import numpy as np

from daskhoals.kernels.jit import compile_kernel

# The decay rates of the two moment estimates. The second is below the usual 0.999, because a fit
# has only hundreds or thousands of steps.
MEAN_DECAY, VARIANCE_DECAY = 0.9, 0.99
EPSILON = 1e-8  # Keeps the step finite where the gradient is 0.


class Adam:
    """Updates contiguous float32 `parameters` in place."""

    def __init__(self, parameters: Sequence[np.ndarray], weight_decay: float) -> None:
        self.parameters = [parameter.reshape(-1) for parameter in parameters]
        self.moments = [np.zeros((2, parameter.size), np.float32) for parameter in parameters]
        self.weight_decay = weight_decay
        self.step_count = 0

    def apply_gradients(self, gradients: Sequence[np.ndarray], learning_rate: float) -> None:
        """Take one step. `gradients` has a float32 array for each parameter."""
        self.step_count += 1
        correction = (1 - VARIANCE_DECAY**self.step_count) ** 0.5 / (
            1 - MEAN_DECAY**self.step_count
        )
        step_size = np.float32(learning_rate * correction)
        retention = np.float32(1 - learning_rate * self.weight_decay)
        for parameter, gradient, moments in zip(self.parameters, gradients, self.moments):
            _update_parameter(parameter, gradient.ravel(), *moments, step_size, retention)


@compile_kernel
def _update_parameter(
    parameter: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    step_size: np.float32,
    retention: np.float32,
) -> None:
    epsilon = np.float32(EPSILON)
    for index in range(len(parameter)):
        # The offset keeps the moments of an unused parameter from becoming slow denormals.
        value = gradient[index] + epsilon * epsilon
        means[index] += np.float32(1 - MEAN_DECAY) * (value - means[index])
        variances[index] += np.float32(1 - VARIANCE_DECAY) * (value * value - variances[index])
        step = step_size * means[index] / (np.sqrt(variances[index]) + epsilon)
        parameter[index] = retention * parameter[index] - step
