"""What the recent counts of each action say about an item's next events of another."""

from collections.abc import Sequence

import numpy as np

# Another action counts only if its coefficient exceeds this many standard errors.
MIN_STANDARD_ERRORS = 3.0
# A rare action's event never counts as more than this many of the most informative action.
MAX_WEIGHT = 20.0


def fit_action_weights(past: Sequence[np.ndarray], future: Sequence[np.ndarray]) -> np.ndarray:
    """Return for each requested action the weight of each action's counts.

    `past` and `future` have an (items, actions) matrix of counts for each period. The weights come
    from a nonnegative Poisson regression of the second on the first. Without evidence, an action
    has the weight 1 for itself and 0 for the others.
    """
    from scipy.optimize import nnls  # Slow to import, and serving does not need it.

    # Each period's total is scaled to 1, because the periods differ in length.
    inputs = np.concatenate([counts / max(counts.sum(), 1e-30) for counts in past])
    outputs = np.concatenate([counts / max(counts.sum(), 1e-30) for counts in future])
    inputs, outputs = inputs[inputs.any(axis=1)], outputs[inputs.any(axis=1)]
    weights, totals = np.eye(inputs.shape[1]), inputs.sum(axis=1)
    if len(inputs) <= len(weights):
        return weights
    roots = (totals + totals.mean()) ** -0.5  # The variance of a count is about its mean.
    design = inputs * roots[:, None]
    for action, output in enumerate(outputs.T * roots):
        coefficients = nnls(design, output)[0]
        influences = np.linalg.pinv(design) * (output - design @ coefficients)
        coefficients *= coefficients > MIN_STANDARD_ERRORS * np.linalg.norm(influences, axis=1)
        if coefficients.any():
            unit = coefficients[np.argmax(coefficients * inputs.sum(axis=0))]
            weights[action] = np.clip(coefficients / unit, weights[action], MAX_WEIGHT)
    return weights
