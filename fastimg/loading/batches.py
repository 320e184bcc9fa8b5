"""`BatchMaker`, which makes every batch of the batch path: it plans the ops, reads the rows and runs the kernels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ITEM_SIZES, ImageFormat, Images
from fastimg.augment.plan import Plan, Request
from fastimg.augment.program import MIN_DECODED_PIXELS, CannotPlan, Program, Resources
from fastimg.errors import UsageError
from fastimg.format.columns import MASKS
from fastimg.loading.targets import BOXES, Target, TargetColumn, geometry_of
from fastimg.store.columns.base import Column
from fastimg.system.threads import spread

_MAX_TASK_STORED_BYTES = 4 << 20  # a larger task would keep its chunks in the shuffle's window for longer
_MAX_TASK_RESULT_BYTES = 16 << 20
_MAX_TASK_BATCHES = 64

Values = np.ndarray | list[Any]
"""One column of a batch: an array, or a list where the rows differ in shape or aren't numbers."""


class SizeMismatch(CannotPlan):
    """A mask doesn't match its image or its boxes, so they can't be transformed together."""


class PlannedBatch(NamedTuple):
    request: Request
    plan: Plan | None
    images: Mapping[str, Images]
    targets: Sequence[Target] = ()


@dataclass(frozen=True)
class BatchMaker:
    """Makes batches of some columns. It keeps no state between them, so any number of threads may use it."""

    columns: Mapping[str, Column]
    programs: Mapping[str, Program] = field(default_factory=dict)
    """For the columns that are transformed. The first is the image's, and the others are its masks'."""
    targets: TargetColumn | None = None

    def plan(self, request: Request) -> PlannedBatch:
        """Draws the random parameters, and reads no pixel."""
        if not self.programs:
            return PlannedBatch(request, None, {})
        images = {name: self.columns[name].find(request.rows) for name in self.programs}
        image, *masks = self.programs
        for mask in masks:
            if (differ := (images[mask].sizes != images[image].sizes).any(axis=1)).any():
                raise SizeMismatch(
                    f"row {request.rows[differ.argmax()]}: {mask!r} and {image!r} differ in size, "
                    "so they can't share a crop"
                )
        targets = () if self.targets is None else self.columns[self.targets.name].take(request.rows)
        for row, target in zip(
            request.rows, targets if self.targets and self.targets.mask_program else (), strict=False
        ):
            if len(target[MASKS]) != len(target[BOXES]):
                raise SizeMismatch(f"row {row}: it has not one mask for each box")
        geometry = geometry_of(targets) if targets else None
        plan = self.programs[image].plan(images[image].sizes, request, geometry=geometry)
        return PlannedBatch(request, plan, images, targets)

    def make(self, planned: PlannedBatch, resources: Resources) -> dict[str, Values]:
        """Reads and transforms every column."""
        request, plan, images, targets = planned
        values: dict[str, Values] = {}
        for name, program in self.programs.items():
            assert plan is not None
            values[name] = program.execute(plan, images[name], resources)
        if self.targets is not None and plan is not None and plan.geometry is not None:
            values[self.targets.name] = self.targets.moved(targets, plan, resources)
        for name, column in self.columns.items():
            if name not in values:
                values[name] = _gather(column, request.rows, resources)
        return values

    def batches_per_task(self, batch_size: int) -> int:
        """Handing work to a thread costs more than a small batch does, so those go several at a time."""
        if self._row_bytes is None:
            return 1
        stored, made = (max(size * batch_size, 1) for size in self._row_bytes)
        return max(
            1, min(_MAX_TASK_BATCHES, _MAX_TASK_STORED_BYTES // stored, _MAX_TASK_RESULT_BYTES // made)
        )

    @cached_property
    def _row_bytes(self) -> tuple[int, int] | None:
        """A row's bytes as stored and as transformed, or None if rows differ in that."""
        if not all(column.is_dense and len(column) for column in self.columns.values()):
            return None
        try:
            plan = self.plan(Request.of(np.zeros(1, np.int64))).plan
        except UsageError:  # the batch that has this row reports it
            return None
        programs = self.programs.values()
        made = sum(plan.pixels * program.result.pixel_bytes for program in programs) if plan else 0
        stored = sum(
            math.prod(filter(None, column.spec.item_shape)) * np.dtype(column.spec.dtype).itemsize
            for column in self.columns.values()
        )
        return stored, made


def stored_format(column: Column) -> ImageFormat | None:
    """The column's images as kernels see them, or None if kernels can't read it."""
    spec = column.spec
    if not spec.is_pixels or spec.starts is not None or spec.dtype not in ITEM_SIZES:
        return None
    return ImageFormat(spec.dtype, spec.channels, planar=column.is_planar)


def _gather(column: Column, rows: np.ndarray, resources: Resources) -> Values:
    """`column.take(rows)`, into recycled memory where the column allows."""
    whole, allocate = column.whole(), resources.allocate
    if whole is None:
        if column.spec.decoding is not None:
            return _decoded(column, rows, resources)
        if column.is_dense and column.spec.data.shards > 1 and (format := stored_format(column)):
            # NumPy would copy each row twice.
            program, images = copy_program(format, False), column.find(rows)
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


def _decoded(column: Column, rows: np.ndarray, resources: Resources) -> Values:
    assert column.spec.decoding is not None
    pieces: dict[int, Values] = {}

    def decode_range(start: int, stop: int) -> None:
        pieces[start] = column.take(rows[start:stop])

    spread(
        decode_range,
        len(rows),
        resources.threads,
        MIN_DECODED_PIXELS // (column.spec.decoding.max_pixels or 1) + 1,
    )
    ordered = [pieces[start] for start in sorted(pieces)]
    if len(ordered) == 1:
        return ordered[0]
    if all(isinstance(piece, np.ndarray) for piece in ordered):
        return np.concatenate(ordered)
    return [image for piece in ordered for image in piece]


@cache
def copy_program(format: ImageFormat, planar: bool) -> Program:
    return compile_steps([], format, planar=planar)
