"""A program is a compiled tree of ops. It plans a batch, and then executes that plan on the pixels."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from itertools import compress
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fastimg.augment.boxes import Geometry
from fastimg.augment.formats import ITEM_SIZES, ImageFormat, Images
from fastimg.augment.op import WindowOp
from fastimg.augment.plan import HEIGHT, NOISE, NOISE_BYTES, PIXELS_BEFORE, WIDTH, Plan, Request, new_record
from fastimg.augment.tree import Leaf, Node, NodeTable, leaves, max_ops, needs_planes
from fastimg.errors import UsageError
from fastimg.system.threads import spread

MIN_DECODED_PIXELS = 1 << 16  # decoding fewer takes less time than waking another thread
_MIN_TASK_BYTES = 1 << 20  # handing less than this to another thread costs more than it saves
# A larger batch leaves the cache before it is used, and writing past the cache spares reading the old bytes.
MAX_CACHED_BYTES = 8 << 20
_PLAIN_OPS = 4  # in a cheap pipeline, such as pad, crop, flip and normalise
NO_OBJECTS = np.empty((0, 0), np.int64)
NO_MEMORY = "a kernel could not get the memory that it works in"
_local = threading.local()

Arrays = np.ndarray | list[np.ndarray]
"""One array for a batch, or one for each image where they differ in size."""


def fresh_bytes(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


class Resources(NamedTuple):
    """What making a batch may use."""

    allocate: Callable[[int], np.ndarray] = fresh_bytes
    threads: Callable[[], int] | None = None
    """Gives the allowed number, and is called only if the work is worth sharing. None means one thread."""


@cache
def kernels() -> ModuleType:
    from fastimg.augment.kernels import entry_points

    return entry_points


class CannotPlan(UsageError):
    """Nothing has been drawn, so the library can be left to make the batch, or to raise its own error."""


@dataclass(frozen=True)
class Program:
    tree: Node
    source: ImageFormat
    result: ImageFormat
    rng_mask: int = 0
    """A bit for each generator that the program draws from."""
    noises: int = 0
    """How many of its ops make noise."""
    is_for_masks: bool = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Program, tuple(getattr(self, field.name) for field in fields(self))  # without the addresses

    def for_masks(self, source: ImageFormat, *, planar: bool, as_int64: bool = False) -> "Program":
        """The program that executes this one's plans on the images' masks. `as_int64` is for uint8 ones."""
        if not source.is_picture and any(
            leaf.mask_op and not isinstance(leaf.op, WindowOp) for leaf in leaves(self.tree)
        ):
            raise UsageError(
                f"masks of {source.dtype} with {source.channels} channel(s) can only follow flips and "
                "crops with no padding"
            )
        result = ImageFormat(
            "int64" if as_int64 and source.dtype == "uint8" else source.dtype, source.channels, planar
        )
        return replace(self, source=source, result=result, is_for_masks=True)

    @cached_property
    def table(self) -> NodeTable:
        """Compiles the ops, or loads them from the cache."""
        return NodeTable(self.tree, kernels().compile_op, self.source if self.is_for_masks else None)

    def plan(self, sizes: np.ndarray, request: Request, geometry: Geometry | None = None) -> Plan:
        """`geometry` has the images' boxes and keypoints, which are moved in place."""
        count, table, generators = len(request.keys), self.table, request.generators
        if not count or len(sizes) not in (1, count):
            raise UsageError(f"got {len(sizes)} sizes for {count} images")
        objects = NO_OBJECTS if geometry is None else geometry.addresses()
        if len(objects) != (count if table.has_boxes else len(objects)):
            raise UsageError(f"got the boxes of {len(objects)} images for {count}")
        entries, results = np.empty((count, *table.plan_shape), np.int64), np.empty((count, 4), np.int64)
        record = new_record() if generators is None else generators.record
        noise = self.room_for_noise(record, count) if self.noises else None
        if generators is not None:
            generators.load(self.rng_mask)
        image, node, max_pixels, pixels, is_uniform = kernels().plan(
            table.address, len(table.nodes), sizes, record, request.seed, request.keys, objects, 0, entries, results
        )  # fmt: skip
        if image >= 0:
            leaf, (height, width) = table.nodes[node], results[image, :2]
            cause = f"an image of {height}×{width} can't be transformed"
            if isinstance(leaf, Leaf):
                cause = f"{leaf.label}: {leaf.op.failure(height, width)}"
            kind = UsageError if isinstance(leaf, Leaf) and leaf.op.library_hangs else CannotPlan
            raise kind(f"row {request.rows[image]}: {cause}")
        if generators is not None:
            generators.store(self.rng_mask)
        return Plan(table, sizes, entries, results, max_pixels, pixels, is_uniform, geometry, noise)

    def room_for_noise(self, record: np.ndarray, count: int) -> np.ndarray:
        """The caller keeps it until the plan has been executed."""
        noise = np.empty(count * self.noises * NOISE_BYTES, np.uint8)
        record[NOISE] = noise.ctypes.data
        return noise

    def execute(self, plan: Plan, images: Images, resources: Resources) -> Arrays:
        """Reads the images and transforms them."""
        memory = resources.allocate(plan.pixels * self._pixel_bytes)
        self._execute_into(memory, plan, images, resources)
        if plan.is_uniform:
            return np.ndarray((len(plan.results), *self.result.shape(*plan.size)), self._dtype, memory)
        return [
            np.ndarray(self.result.shape(height, width), self._dtype, memory, before * self._pixel_bytes)
            for height, width, before in plan.results[:, [HEIGHT, WIDTH, PIXELS_BEFORE]].tolist()
        ]

    def _execute_into(self, memory: np.ndarray, plan: Plan, images: Images, resources: Resources) -> None:
        count, total, decode = len(plan.results), plan.pixels * self._pixel_bytes, images.decode
        addresses, _owners = images.read() if decode is None else (np.zeros(count, np.int64), None)
        if len(addresses) != count or (images.sizes is not plan.sizes and (images.sizes != plan.sizes).any()):
            raise UsageError("these are not the images that the plan was made for")
        work_bytes, bypass_cache = self.work_bytes(plan), len(memory) > MAX_CACHED_BYTES
        table = self.table  # held, in case another thread replaces it
        shift = table.address - plan.table.address if self.is_for_masks else 0
        arguments = shift, self._layout, addresses, plan.sizes, plan.entries, plan.results
        execute = kernels().execute

        def execute_range(start: int, stop: int) -> None:
            work = getattr(_local, "work", None)
            if work is None or len(work) < work_bytes:
                work = _local.work = np.empty(work_bytes, np.uint8)
            if not execute(*arguments, memory, 0, work, bypass_cache, start, stop):
                raise MemoryError(NO_MEMORY)

        def decode_and_execute(start: int, stop: int) -> None:
            """Each image is transformed as soon as it is decoded, while it is in the core's cache."""
            assert decode is not None
            for decoded, _owner in decode(start, stop, rows_read):
                addresses[start : start + len(decoded)] = decoded
                execute_range(start, start + len(decoded))
                start += len(decoded)
            if start != stop:
                raise UsageError("these are not the images that the plan was made for")

        if decode is None:
            min_images = _MIN_TASK_BYTES // (max(total // count, plan.max_pixels) * self._effort) + 1
            spread(execute_range, count, resources.threads, min_images)
        else:
            rows_read = plan.rows_read()
            spread(decode_and_execute, count, resources.threads, MIN_DECODED_PIXELS // plan.max_pixels + 1)

    def execute_on_objects(
        self, plan: Plan, masks: Sequence[np.ndarray], kept: Sequence[np.ndarray], resources: Resources
    ) -> list[np.ndarray]:
        """Each image has `(N, H, W)` masks, and a flag for each that is wanted. Its results lie in one array.

        This also runs for single samples, where lists are quicker than NumPy's calls.
        """
        masks, sizes = list(map(np.ascontiguousarray, masks)), plan.sizes.tolist()
        lines, shapes, pixels = [], [], 0
        for image, (own, flags, result) in enumerate(zip(masks, kept, plan.results.tolist(), strict=True)):
            (height, width), address, first = sizes[image % len(sizes)], own.ctypes.data, pixels
            if own.shape != (len(flags), height, width) or own.dtype != np.uint8:
                raise CannotPlan(f"masks of shape {own.shape} can't follow an image of {height}×{width}")
            numbers = list(compress(range(len(own)), flags.tolist()))
            for number in numbers:
                lines.append(
                    (image, address + number * height * width, height, width, *result[:PIXELS_BEFORE], pixels)
                )
                pixels += result[HEIGHT] * result[WIDTH]
            shapes.append(((len(numbers), result[HEIGHT], result[WIDTH]), first * self._pixel_bytes))
        memory = resources.allocate(pixels * self._pixel_bytes)
        if lines:
            table = np.array(lines, np.int64)
            images = Images(table[:, 2:4].copy(), lambda: (table[:, 1].copy(), masks))
            each = Plan(
                plan.table,
                images.sizes,
                plan.entries[table[:, 0]],
                table[:, 4:].copy(),
                plan.max_pixels,
                pixels,
                False,
            )
            self._execute_into(memory, each, images, resources)
        return [np.ndarray(shape, self._dtype, memory, offset) for shape, offset in shapes]

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Plans and executes for a single image."""
        images = Images.of([image], self.source)
        plan = self.plan(images.sizes, Request.of(np.zeros(1, np.int64)))
        return self.execute(plan, images, Resources())[0]

    def work_bytes(self, plan: Plan) -> int:
        return work_bytes_for(plan.max_pixels, self.max_pixel_bytes)

    @cached_property
    def _effort(self) -> int:
        """Roughly, the work on each byte as a multiple of a cheap pipeline's."""
        return max(max_ops(self.tree) - _PLAIN_OPS, 1)

    @cached_property
    def _dtype(self) -> np.dtype:
        return np.dtype(self.result.numpy_dtype)

    @cached_property
    def _pixel_bytes(self) -> int:
        return self.result.pixel_bytes

    @cached_property
    def max_pixel_bytes(self) -> int:
        image_leaves = [] if self.is_for_masks else leaves(self.tree)
        return max(
            [self.source.pixel_bytes, *(leaf.channels * ITEM_SIZES[leaf.dtype] for leaf in image_leaves)]
        )

    @cached_property
    def needs_planes(self) -> bool:
        return needs_planes(self.tree)

    @cached_property
    def _layout(self) -> np.ndarray:
        widens = self.is_for_masks and self.result.dtype != self.source.dtype
        return layout_of(self.source, self.result, self.needs_planes, widens)


@cache
def layout_of(source: ImageFormat, result: ImageFormat, needs_planes: bool, widens: bool) -> np.ndarray:
    """As `execute_batch` takes it."""
    layout = source.channels, ITEM_SIZES[source.dtype], source.planar, result.planar, result.pixel_bytes
    return np.array([*layout, result.planar or needs_planes, widens], np.int64)


def work_bytes_for(max_pixels: int, max_pixel_bytes: int) -> int:
    """Three areas that each hold the largest image of any op, with room to align them."""
    return 3 * (max_pixels * max_pixel_bytes + 64) + 64
