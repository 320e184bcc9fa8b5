"""A plan says which ops will run on each image of a batch, and with which random parameters."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Protocol

import numpy as np

from fastimg.augment.boxes import Geometry
from fastimg.augment.op import Window, WindowOp
from fastimg.augment.tree import NodeTable

# ---- Random numbers ----
# An op draws in its library's order and with its library's arithmetic. Given that library's RNG state, the op
# therefore gets the library's parameters, and leaves the state where the library would.


TORCH, PYTHON, NUMPY, FROM_SLOT = range(4)
"""Where a number comes from. `FROM_SLOT + n` is the number in slot `n`: an earlier draw, or a runtime input."""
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
    """The global generators. `rng_mask` has a bit for each one that is used."""

    record: np.ndarray

    def load(self, rng_mask: int) -> None:
        """Copies their states, and points the record at the copies."""

    def store(self, rng_mask: int) -> None:
        """Moves them on to the states that the copies have reached."""


# ---- Requests and plans ----


# The columns of `Plan.results`: an image's final size, its entries, and the pixels of the images before it.
HEIGHT, WIDTH, ENTRIES, PIXELS_BEFORE = range(4)
_WINDOW = [field.name for field in fields(Window)]


class Request(NamedTuple):
    """The rows of a batch. An image's random parameters follow from the seed and its key alone."""

    rows: np.ndarray
    seed: int
    keys: np.ndarray
    generators: Generators | None = None
    """With these, the parameters are the library's own draws, and the seed is unused."""

    @classmethod
    def of(cls, rows: np.ndarray, seed: int = 0, generators: Generators | None = None) -> "Request":
        return cls(rows, seed, np.arange(len(rows)), generators)

    def part(self, places: slice | np.ndarray | list[int]) -> "Request":
        return Request(self.rows[places], self.seed, self.keys[places], self.generators)


class Plan(NamedTuple):
    """For each image of a batch: which ops run, in which order, and with what parameters."""

    table: NodeTable
    sizes: np.ndarray
    entries: np.ndarray
    results: np.ndarray
    max_pixels: int
    """The most pixels that any image has after any op."""
    pixels: int
    """The pixels of all the results together."""
    is_uniform: bool
    """All the results have one size."""
    geometry: Geometry | None = None
    """The images' boxes and keypoints after all the ops."""
    noise: np.ndarray | None = None
    """The generator's states that the entries of noise point to."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the first result."""
        return self.results.item(0, HEIGHT), self.results.item(0, WIDTH)

    def rows_read(self) -> np.ndarray:
        """How many pixel rows of each image are needed, from its top. If a crop comes first, those below it aren't."""
        heights = self.sizes[:, 0]
        windows = [row for row, leaf in self.table.leaves.items() if isinstance(leaf.op, WindowOp)]
        if not windows:
            return np.broadcast_to(heights, len(self.results))
        first = self.entries[:, 0]
        is_cropped = (self.results[:, ENTRIES] > 0) & np.isin(first[:, 0], windows)
        return np.where(
            is_cropped, first[:, _WINDOW.index("top")] + first[:, _WINDOW.index("height")], heights
        )
