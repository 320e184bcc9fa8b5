"""The batch maker, which stands behind `DataLoader`, `Loader` and the NumPy path: plan, read, execute."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat
from fastimg.augment.plan import Images, Plan, Request
from fastimg.augment.program import Destination, Program, Resources
from fastimg.errors import UsageError
from fastimg.format.manifest import PIXEL_KINDS
from fastimg.store.columns import Column

_TASK_BYTES = 4 << 20  # of stored rows, which a window of chunks has to hold for longer
_TASK_RESULT_BYTES = 16 << 20
_MAX_TASK_BATCHES = 64

Values = np.ndarray | list[Any]
"""One column of a batch: an array, or a list where the rows differ in shape or aren't numbers."""


class SizeMismatch(UsageError):
    """A mask can't follow its image's plan."""


class PlannedBatch(NamedTuple):
    request: Request
    plan: Plan | None
    images: Mapping[str, Images]


@dataclass(frozen=True)
class BatchMaker:
    """It keeps nothing from one batch to the next, so any number of threads may use it."""

    columns: Mapping[str, Column]
    programs: Mapping[str, Program] = field(default_factory=dict)
    """For the columns that are transformed. The first is the image's, and the others are its masks'."""

    def plan(self, request: Request, images: Mapping[str, Images] | None = None) -> PlannedBatch:
        """Reads no pixel. `images` take the place of stored ones, for those that have been through user code."""
        if not self.programs:
            return PlannedBatch(request, None, {})
        images = images or {name: Images(*self.columns[name].find(request.rows)) for name in self.programs}
        image, *masks = self.programs
        for mask in masks:
            if (differ := (images[mask].sizes != images[image].sizes).any(axis=1)).any():
                raise SizeMismatch(
                    f"row {request.rows[differ.argmax()]}: {mask!r} and {image!r} differ in size, "
                    "so they can't share a crop"
                )
        return PlannedBatch(request, self.programs[image].plan(images[image].sizes, request), images)

    def make(
        self, planned: PlannedBatch, resources: Resources, destination: Destination | None = None
    ) -> dict[str, Values]:
        """`destination` is for the image."""
        request, plan, images = planned
        values: dict[str, Values] = {}
        for name, program in self.programs.items():
            assert plan is not None
            values[name] = program.execute(plan, images[name], resources, None if values else destination)
        for name, column in self.columns.items():
            if name not in values:
                values[name] = gather(column, request.rows, resources.allocate)
        return values

    def batches_per_task(self, batch_size: int) -> int:
        """Handing work to a thread costs more than a small batch does, so those go several at a time."""
        if self._row_bytes is None:
            return 1
        stored, made = (max(size * batch_size, 1) for size in self._row_bytes)
        return max(1, min(_MAX_TASK_BATCHES, _TASK_BYTES // stored, _TASK_RESULT_BYTES // made))

    @cached_property
    def _row_bytes(self) -> tuple[int, int] | None:
        """As stored and as transformed, if that is the same for all rows."""
        if not all(column.is_dense and len(column) for column in self.columns.values()):
            return None
        try:
            plan = self.plan(Request.of(np.zeros(1, np.int64))).plan
        except UsageError:  # the batch that has this row reports it
            return None
        made = (
            sum(plan.pixels * program.result.pixel_bytes for program in self.programs.values()) if plan else 0
        )
        return sum(column.spec.data.row_bytes for column in self.columns.values()), made


def stored_format(column: Column) -> ImageFormat | None:
    """The column's images as kernels see them, or None if kernels can't read it."""
    spec = column.spec
    if spec.kind not in PIXEL_KINDS or spec.starts is not None or spec.data.dtype != "uint8":
        return None
    return ImageFormat("uint8", (*spec.item_shape, 1)[2] or 1, planar=False)


def gather(column: Column, rows: np.ndarray, allocate: Callable[[int], np.ndarray]) -> Values:
    """`column.take(rows)`, into recycled memory where the column allows."""
    whole = column.whole()
    if whole is None:
        if column.is_dense and column.spec.data.shards > 1 and (format := stored_format(column)):
            # NumPy would copy each row twice.
            program, images = _copying(format), Images(*column.find(rows))
            copied = program.execute(
                program.plan(images.sizes, Request.of(rows)), images, Resources(allocate)
            )
            if isinstance(copied, np.ndarray):
                return copied if len(column.shape) == 4 else copied[..., 0]
        return column.take(rows)
    if whole.ndim == 1:
        return whole.take(rows)
    batch = np.ndarray((len(rows), *whole.shape[1:]), whole.dtype, allocate(len(rows) * whole[:1].nbytes))
    return whole.take(rows, 0, batch, "clip")  # the rows are checked, and the default mode copies twice


@cache
def _copying(format: ImageFormat) -> Program:
    return compile_steps([], format, planar=False)
