"""One image whose ops are planned call by call, and run only when its pixels are wanted.

This code runs several times for every sample, so it makes as few Python calls as it can.
"""

from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.boxes import Geometry
from fastimg.augment.formats import ImageFormat
from fastimg.augment.plan import Generators, Plan
from fastimg.augment.program import (
    NO_MEMORY,
    NO_OBJECTS,
    Program,
    kernels,
    layout_of,
    work_bytes_for,
)

_ENTRY_WORDS = 9
"""Room for the parameters of any op, as the entries of several programs lie in one array."""
ENTRY_BYTES, MAX_ENTRIES = 8 * _ENTRY_WORDS, 256
_ONE_KEY = np.zeros(1, np.int64)
_write_job = Struct("7q").pack_into
_new = tuple.__new__  # a named tuple's own constructor is a Python function

Source = tuple[Any, int, int, int, ImageFormat, bool]
"""An array that holds the pixels, their address, height, width and format, and whether they are a mask's.

With an address of 0, the pixels are yet to be fetched. In place of the array is then an object whose `fetch` takes the
planned image, and returns one with the same result.
"""


class PlannedImage(NamedTuple):
    """An image and the ops that are pending on it. It is immutable, so several views can be planned from one."""

    source: Source
    height: int
    width: int
    entries: bytes = b""
    max_pixels: int = 0
    needs_planes: bool = False
    program: Program | None = None
    """The last one that was planned."""
    kept: object = None
    """Keeps alive what the entries point to."""

    @classmethod
    def of(cls, pixels: np.ndarray, format: ImageFormat) -> "PlannedImage":
        """The pixels must stay as they are until the plan has run."""
        pixels = np.ascontiguousarray(pixels)
        height, width = pixels.shape[-2:] if format.planar else pixels.shape[:2]
        return cls((pixels, pixels.ctypes.data, height, width, format, False), height, width)

    def source_pixels(self) -> np.ndarray:
        owner, address, height, width, format, _ = self.source
        if not address:
            return owner.fetch(stored_image(self.source)).source_pixels()
        return np.ndarray(format.shape(height, width), format.numpy_dtype, owner, address - owner.ctypes.data)

    def rows(self, before: "PlannedImage | None" = None) -> memoryview:
        """The address of each op's row in its table, or of those that it has had since it was `before`."""
        return memoryview(self.entries).cast("q")[len(before.entries) // 8 if before else 0 :: _ENTRY_WORDS]

    def plan_since(self, before: "PlannedImage") -> Plan:
        """The ops that this image has had since it was `before`, for its masks."""
        assert self.program is not None
        entries = np.frombuffer(self.entries[len(before.entries) :], np.int64).reshape(1, -1, _ENTRY_WORDS)
        sizes = np.array([[before.height, before.width]])
        results = np.array([[self.height, self.width, entries.shape[1], 0]])
        return Plan(
            self.program.table, sizes, entries, results, self.max_pixels, self.height * self.width, True
        )


def stored_image(source: Source) -> PlannedImage:
    return _new(PlannedImage, (source, source[2], source[3], b"", 0, False, None, None))


class Planner:
    """Plans and runs single images, as batches of one. It is for one thread, whose arguments it reuses."""

    def __init__(self, generators: Generators) -> None:
        self.generators = generators
        job, self._entries = np.zeros(7, np.int64), np.zeros((1, MAX_ENTRIES, _ENTRY_WORDS), np.int64)
        self._sizes, self._results, self._addresses = job[:2].reshape(1, 2), job[2:6].reshape(1, 4), job[6:]
        self._job, self._entry_bytes = job.data, self._entries.data.cast("B")
        self._work = np.empty(0, np.uint8)

    def plan(
        self, image: PlannedImage, program: Program, geometry: Geometry | None = None, draws: bool = True
    ) -> PlannedImage | None:
        """The image after the program, or None if its plan fails. Without `draws`, the caller stores the generators."""
        source, height, width, entries, max_pixels, needs_planes, _, _ = image
        table, rng_mask, generators, job = program.table, program.rng_mask, self.generators, self._job
        used, (most_ops, most_words) = len(entries) // ENTRY_BYTES, table.plan_shape
        if used + most_ops > MAX_ENTRIES or most_words > _ENTRY_WORDS:
            return None
        if used:
            self._entry_bytes[: len(entries)] = entries
        noise = program.room_for_noise(generators.record, 1) if program.noises else None
        job[0], job[1] = height, width
        if rng_mask:
            generators.load(rng_mask)
        failed, _, pixels, _, _ = kernels().plan(
            table.address, len(table.nodes), self._sizes, generators.record, 0, _ONE_KEY,
            NO_OBJECTS if geometry is None else geometry.addresses(), used, self._entries, self._results,
        )  # fmt: skip
        if failed >= 0:
            return None
        if rng_mask and draws:
            generators.store(rng_mask)
        entries, max_pixels = self._entry_bytes[: job[4] * ENTRY_BYTES].tobytes(), max(pixels, max_pixels)
        needs_planes |= program.needs_planes
        return _new(
            PlannedImage, (source, job[2], job[3], entries, max_pixels, needs_planes, program, (image, noise))
        )

    def write(
        self, image: PlannedImage, memory: np.ndarray, offset: int = 0, bypass_cache: bool = False
    ) -> None:
        """Runs the ops. The result, in the last program's format, goes into those bytes from `offset` on."""
        if not image.source[1]:
            image = image.source[0].fetch(image)
        (
            (_, address, height, width, format, _),
            new_height,
            new_width,
            entries,
            max_pixels,
            needs_planes,
            program,
            _,
        ) = image
        assert program is not None
        self._entry_bytes[: len(entries)] = entries
        _write_job(
            self._job, 0, height, width, new_height, new_width, len(entries) // ENTRY_BYTES, 0, address
        )
        # Any earlier program made a PIL image, whose pixels have at most 4 bytes.
        if len(self._work) < (size := work_bytes_for(max_pixels, max(program.max_pixel_bytes, 4))):
            self._work = np.empty(size, np.uint8)
        if not kernels().execute(
            0, layout_of(format, program.result, needs_planes, False), self._addresses, self._sizes, self._entries,
            self._results, memory, offset, self._work, bypass_cache, 0, 1,
        ):  # fmt: skip
            raise MemoryError(NO_MEMORY)

    def array(self, image: PlannedImage) -> np.ndarray:
        """The result, in memory of its own."""
        assert image.program is not None
        result = image.program.result
        memory = np.empty(image.height * image.width * result.pixel_bytes, np.uint8)
        self.write(image, memory)
        return np.ndarray(result.shape(image.height, image.width), result.numpy_dtype, memory)
