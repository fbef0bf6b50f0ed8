"""The loss that a fit minimizes: each entry's weight and target, and the regularization."""

from typing import Literal, NamedTuple

import numpy as np

# Rows per step of `add_prior`. This limits its temporary array to 1 MiB at rank 64.
PRIOR_CHUNK_ROWS = 4096


class Objective(NamedTuple):
    """The weighted least-squares problem that a model was fitted to.

    It is saved with the model, so that fold-in and ``update`` solve the same problem as the fit.

    Parameters
    ----------
    kind : {"implicit", "shares", "observed", "complete"}
        The targets and weights of observed and missing entries. Any biases are subtracted from the
        targets.

        ``"implicit"``
            An observed entry is a preference of 0 or 1 with confidence ``1 + alpha * abs(value)``.
            A missing entry is 0 with confidence 1.
        ``"shares"``
            Like ``"implicit"``, but every entry of a (user, context) pair also counts as a 0,
            weighted by the fraction of the user's observed entries in that context.
        ``"observed"``
            The target is the value. Missing entries are not part of the loss.
        ``"complete"``
            The target is the value. Missing entries are 0.
    alpha : float, default 0.0
        The confidence per unit of value, for ``"implicit"`` and ``"shares"``.
    regularization : float, default 0.0
        The L2 penalty of a factor row with ``n`` observed entries is ``regularization * max(n, 1)
        ** exponent``.
    exponent : float, default 0.0
        The exponent in that formula. With 0, all rows have the same penalty.
    log_scale : float, default 0.0
        If positive, the magnitude of a value becomes ``log2(1 + abs(value) / log_scale)``.
    level_weights : tuple of tuple of float, default ()
        For each context mode, the weight of the entries of each level. Empty if all are 1.
    bias_damping : tuple of float, default (0.0, 0.0)
        The L2 penalties of a user's bias and of an item's bias.
    per_pair : bool, default False
        Whether a user's entries of one item in several contexts count as one, because they are
        strongly correlated. Ratings then have a total weight of 1. For preferences, `log_scale`
        applies to the sum of the magnitudes, and the entries divide the result proportionally.
    prior : tuple of float, default ()
        A vector that is divided by ``sqrt(n)`` and added to each solved user row with ``n``
        observed entries. Empty for no prior.

    Examples
    --------
    >>> from daskhoals.kernels.objective import Objective
    >>> Objective("implicit", alpha=10.0, regularization=0.1).includes_missing_entries
    True
    >>> Objective("observed").includes_missing_entries
    False
    """

    kind: Literal["implicit", "shares", "observed", "complete"]
    alpha: float = 0.0
    regularization: float = 0.0
    exponent: float = 0.0
    log_scale: float = 0.0
    level_weights: tuple[tuple[float, ...], ...] = ()
    bias_damping: tuple[float, float] = (0.0, 0.0)
    per_pair: bool = False
    prior: tuple[float, ...] = ()

    @property
    def has_preferences(self) -> bool:
        """Whether the targets are binary preferences rather than the values."""
        return self.kind in ("implicit", "shares")

    @property
    def includes_missing_entries(self) -> bool:
        """Whether missing entries are part of the loss."""
        return self.kind != "observed"

    @property
    def baseline_weight(self) -> float:
        """The part of an observed entry's weight that the Gram matrix term already includes."""
        return float(self.kind in ("implicit", "complete"))

    @property
    def cg_step_count(self) -> int:
        """The number of conjugate gradient steps per row and sweep.

        Fewer steps suffice with missing entries in the loss, whose term is a good preconditioner.
        """
        return 2 if self.includes_missing_entries else 3

    def add_prior(self, rows: np.ndarray, counts: np.ndarray, sign: int = 1) -> None:
        """Add ``sign * prior / sqrt(count)`` in place to each row that has observed entries.

        Parameters
        ----------
        rows : numpy.ndarray of shape (n_rows, rank)
            The float32 user factor rows to modify.
        counts : numpy.ndarray of shape (n_rows,)
            The number of observed entries of each row.
        sign : int, default 1
            1 adds the prior, and -1 removes it.

        Examples
        --------
        >>> import numpy as np
        >>> from daskhoals.kernels.objective import Objective
        >>> rows = np.zeros((2, 2), np.float32)
        >>> Objective("implicit", prior=(1.0, 2.0)).add_prior(rows, np.array([4, 0]))
        >>> rows.tolist()
        [[0.5, 1.0], [0.0, 0.0]]
        """
        prior = np.array(self.prior, np.float32) * sign
        scales = ((counts > 0) / np.sqrt(np.maximum(counts, 1))).astype(np.float32)[:, None]
        for start in range(0, len(rows) if self.prior else 0, PRIOR_CHUNK_ROWS):
            rows[start : start + PRIOR_CHUNK_ROWS] += (
                scales[start : start + PRIOR_CHUNK_ROWS] * prior
            )

    def compute_penalties(self, counts: np.ndarray) -> np.ndarray:
        """Compute the L2 penalty of each factor row.

        Parameters
        ----------
        counts : numpy.ndarray
            The number of observed entries of each row.

        Returns
        -------
        numpy.ndarray
            ``regularization * max(count, 1) ** exponent`` as float32, with the shape of `counts`.

        Examples
        --------
        >>> import numpy as np
        >>> from daskhoals.kernels.objective import Objective
        >>> objective = Objective("observed", regularization=2.0, exponent=0.5)
        >>> objective.compute_penalties(np.array([0, 9])).tolist()
        [2.0, 6.0]
        """
        return (self.regularization * np.maximum(counts, 1.0) ** self.exponent).astype(np.float32)
