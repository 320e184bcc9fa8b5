"""A compiled pipeline, and running it over a batch."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.threads import Threads, spread
from fastimg.errors import UsageError

ITEM_SIZES = {"uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4}
_LEAST_TASK_BYTES = 1 << 20  # handing less than this to another thread costs more than it saves
# A larger batch leaves the cache before it is used, and writing past the cache spares reading the old bytes.
_MOST_CACHED_BYTES = 8 << 20
_local = threading.local()

Allocate = Callable[[int], np.ndarray]
"""Gives an array of that many bytes."""


@cache
def kernels() -> Any:
    from fastimg.augment.kernels import executor

    return executor


class Form(NamedTuple):
    dtype: str
    channels: int
    planar: bool
    """Whether an image is `(C, H, W)` in memory, rather than `(H, W, C)`."""

    @property
    def numpy_dtype(self) -> str:
        return "uint16" if self.dtype == "bfloat16" else self.dtype

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (self.channels, height, width) if self.planar else (height, width, self.channels)


class Images(NamedTuple):
    """Where a batch's images lie. Whoever makes this has checked that they really do."""

    addresses: np.ndarray
    sizes: np.ndarray
    """Height and width of each, or one line for all."""
    owners: Any
    """Keeps the memory alive."""

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray], form: Form) -> "Images":
        owners = [np.ascontiguousarray(array) for array in arrays]
        sizes = [array.shape[-2:] if form.planar else array.shape[:2] for array in owners]
        for array, (height, width) in zip(owners, sizes, strict=True):
            if array.nbytes != height * width * form.channels * ITEM_SIZES[form.dtype]:
                raise UsageError(f"an image of {array.dtype} and shape {array.shape} is not {form}")
        addresses = np.array([array.ctypes.data for array in owners], np.int64)
        return cls(addresses, np.array(sizes, np.int64).reshape(-1, 2), owners)


class Draws(NamedTuple):
    """What a batch's random parameters follow from: one seed, and a key for each image."""

    seed: int
    keys: np.ndarray
    rows: np.ndarray
    """Only to name an image in errors."""


class Program:
    def __init__(
        self, source: Form, result: Form, lines: np.ndarray, constants: np.ndarray, labels: list[str]
    ) -> None:
        self.source = source
        self.result = result
        self.lines = lines
        self.labels = labels
        self._constants = constants
        self._dtype = np.dtype(result.numpy_dtype)
        self._pixel_bytes = result.channels * ITEM_SIZES[result.dtype]
        self._form = np.array(
            [source.channels, ITEM_SIZES[source.dtype], source.planar, result.planar, self._pixel_bytes],
            np.int64,
        )
        widths = (lines[:, ops.CHANNELS] * lines[:, ops.ITEM_SIZE]).astype(int).tolist()
        self._most_pixel_bytes = max([source.channels * ITEM_SIZES[source.dtype], *widths])

    def plan(self, sizes: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray, int, bool, int]:
        """Each image's parameters and final size, the most pixels at any step, if all end alike, and their bytes."""
        count = len(draws.keys)
        plans, results = np.empty((count, len(self.lines), 5), np.int64), np.empty((count, 2), np.int64)
        image, line, most_pixels, alike, pixels = kernels().plan(
            self.lines, sizes, draws.seed, draws.keys, plans, results
        )
        if image >= 0:
            raise UsageError(f"row {draws.rows[image]}: {self._failure(line, *results[image])}")
        return plans, results, most_pixels, alike, pixels * self._pixel_bytes

    def result_bytes(self, shape: Sequence[int | None]) -> int:
        first = np.zeros(1, np.int64)
        return self.plan(np.array([shape[:2]]), Draws(0, first, first))[4]

    def work_bytes(self, most_pixels: int) -> int:
        """Three areas that each hold the largest step's image, with room to align them."""
        return 3 * (most_pixels * self._most_pixel_bytes + 64) + 64

    def run(
        self,
        images: Images,
        draws: Draws | None = None,
        threads: Threads = None,
        allocate: Allocate | None = None,
    ) -> Any:
        """One array for the batch, or a list of arrays if the results differ in size."""
        count = len(images.addresses)
        draws = draws or Draws(0, *[np.arange(count)] * 2)
        if not 0 < count == len(draws.keys) or len(images.sizes) not in (1, count):
            raise UsageError(f"got {count} images, {len(images.sizes)} sizes and {len(draws.keys)} keys")
        plans, sizes, most_pixels, alike, total = self.plan(images.sizes, draws)
        memory = np.empty(total, np.uint8) if allocate is None else allocate(total)
        work_bytes = self.work_bytes(most_pixels)
        run, fixed = kernels().run, (self.lines, self._constants, self._form, images.addresses, images.sizes)

        def run_some(start: int, stop: int) -> None:
            work = getattr(_local, "work", None)
            if work is None or len(work) < work_bytes:
                work = _local.work = np.empty(work_bytes, np.uint8)
            streams = total > _MOST_CACHED_BYTES
            run(*fixed, draws.seed, draws.keys, plans, sizes, memory, work, streams, start, stop)

        spread(run_some, count, threads, _LEAST_TASK_BYTES // max(total // count, most_pixels) + 1)
        if alike:
            return np.ndarray((count, *self.result.shape(sizes.item(0), sizes.item(1))), self._dtype, memory)
        ends = np.cumsum(sizes.prod(axis=1) * self._pixel_bytes)
        pieces = zip(np.split(memory, ends[:-1]), sizes.tolist(), strict=True)
        return [piece.view(self._dtype).reshape(self.result.shape(*size)) for piece, size in pieces]

    def _failure(self, line: int, height: int, width: int) -> str:
        if line < 0:
            return f"an image of {height}×{width} can't be transformed"
        if self.lines[line, ops.CODE] in (ops.RANDOM_CROP, ops.CENTRE_CROP):
            return f"{self.labels[line]}: the crop is larger than the image, which is {height}×{width} there"
        return f"{self.labels[line]}: an image of {height}×{width} would become empty or impossibly large"
