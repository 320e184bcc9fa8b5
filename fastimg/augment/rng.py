"""Where a plan's random numbers come from: the request's seed, or the generators of torch, `random` and NumPy.

An op draws in its library's order and with its library's arithmetic. Given the state of the library's generator,
it therefore gets the library's parameters, and leaves that state where the library would.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

TORCH, PYTHON, NUMPY, KEPT = range(4)
"""The sources of a random number. `KEPT + n` is the number in slot `n`, which was drawn or given earlier."""
SLOTS = 8
TWISTER_WORDS = 624
NOISE_BYTES = 16 + 4 * TWISTER_WORDS
"""The room in which a plan notes a generator's state, from which a kernel later makes noise."""


@dataclass
class Rng:
    """The record that ops draw through. The slots follow it in memory."""

    is_global: bool
    """If not, every source is one stream that starts anew for each image, from the seed and the image's key."""
    counter: int
    """That stream's state."""
    torch: int
    """With `python` and `numpy`, the address of a copy of that generator's state."""
    python: int
    numpy: int
    spare_normal: float
    """`random.gauss` makes two values at a time, and keeps one. NaN if there is none."""
    noise: int
    """The address of the next free `NOISE_BYTES`."""


IS_GLOBAL, _, TORCH_STATE, PYTHON_STATE, NUMPY_STATE, SPARE_NORMAL, NOISE, FIRST_SLOT = range(8)


def new_record() -> np.ndarray:
    return np.zeros(FIRST_SLOT + SLOTS, np.int64)


class Generators(Protocol):
    """The global generators. `sources` has a bit for each one that is used."""

    record: np.ndarray

    def load(self, sources: int) -> None:
        """Copies their states, and points the record at the copies."""

    def store(self, sources: int) -> None:
        """Moves them on to the states that the copies have reached."""
