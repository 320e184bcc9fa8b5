"""What is asked for, where the images lie, and the plan that joins the stages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastimg.augment.formats import ImageFormat
from fastimg.augment.op import Parameters, record_dtype
from fastimg.augment.tree import Leaf, Node
from fastimg.errors import UsageError

# The columns of `Plan.results`: an image's final size, its entries, and the pixels of the images before it.
HEIGHT, WIDTH, ENTRIES, PIXELS_BEFORE = range(4)


class Request(NamedTuple):
    """The rows of a batch. An image's random parameters follow from the seed and its key alone."""

    rows: np.ndarray
    seed: int
    keys: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, seed: int = 0) -> "Request":
        return cls(rows, seed, np.arange(len(rows)))

    def part(self, places: slice | np.ndarray | list[int]) -> "Request":
        return Request(self.rows[places], self.seed, self.keys[places])


class Images(NamedTuple):
    """A batch's images, of which only the sizes are known until `read` is called."""

    sizes: np.ndarray
    """Height and width of each, or one line for all."""
    read: Callable[[], tuple[np.ndarray, object]]
    """Gives the address of each, and what keeps that memory alive. It vouches for both."""

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray], format: ImageFormat) -> "Images":
        owners = [np.ascontiguousarray(array) for array in arrays]
        sizes = [array.shape[-2:] if format.planar else array.shape[:2] for array in owners]
        for array, (height, width) in zip(owners, sizes, strict=True):
            if array.nbytes != height * width * format.pixel_bytes:
                raise UsageError(f"an image of {array.dtype} and shape {array.shape} is not {format}")
        addresses = np.array([array.ctypes.data for array in owners], np.int64)
        return cls(np.array(sizes, np.int64).reshape(-1, 2), lambda: (addresses, owners))


class Plan(NamedTuple):
    """For each image of a batch: which ops run, in which order, and with what parameters."""

    nodes: Sequence[Node]
    sizes: np.ndarray
    entries: np.ndarray
    results: np.ndarray
    max_pixels: int
    """The most that any image has after any op."""
    pixels: int
    """Of all the results together."""
    is_uniform: bool
    """All the results have one size."""

    @property
    def size(self) -> tuple[int, int]:
        """Of the first result."""
        return self.results.item(0, HEIGHT), self.results.item(0, WIDTH)

    def ops(self, image: int) -> list[tuple[Leaf, Parameters]]:
        planned = []
        for entry in self.entries[image, : self.results[image, ENTRIES]]:
            leaf = self.nodes[entry[0]]
            assert isinstance(leaf, Leaf)
            dtype = record_dtype(leaf.op.parameters)
            planned.append((leaf, leaf.op.parameters(*entry[: dtype.itemsize // 8].view(dtype).item())))
        return planned
