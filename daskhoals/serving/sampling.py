"""The random numbers of the rule ``temperature``, which depend on the seed and the user's ID."""

import secrets
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from daskhoals.data.ids import normalize_id
from daskhoals.kernels.hashing import draw_uniform
from daskhoals.validation import check_integer, check_number


class Sampling(NamedTuple):
    """The validated ``temperature`` and ``seed``."""

    temperature: float
    seed: int

    @classmethod
    def from_arguments(cls, temperature: float, seed: int | None) -> Sampling:
        """Validate the arguments. A `seed` of None is replaced by a random one."""
        check_number("temperature", temperature)
        if seed is None:
            seed = secrets.randbits(64)
        return cls(float(temperature), check_integer("seed", seed, alternative="None"))

    def draw_uniforms(self, user_hashes: np.ndarray, n: int) -> np.ndarray:
        """Return a number in [0, 1) for each of `n` positions in the list of each user."""
        users, positions = np.divmod(np.arange(len(user_hashes) * n), n)
        return draw_uniform(self.seed, user_hashes[users], positions).reshape(-1, n)


def hash_ids(ids: Iterable[object]) -> np.ndarray:
    """Return a uint64 hash of each ID's canonical string, which is the same in every process."""
    texts = ((normalize_id(label) or "").encode(errors="surrogatepass") for label in ids)
    return np.frombuffer(b"".join(blake2b(text, digest_size=8).digest() for text in texts), "<u8")
