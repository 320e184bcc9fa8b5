"""A `Loader`'s batches from a `Store`: dicts of NumPy arrays, with fused transforms and no torch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastimg.augment.builder import Step, compile_steps
from fastimg.augment.formats import ImageFormat
from fastimg.augment.program import Program, Resources
from fastimg.augment.tree import leaves
from fastimg.errors import UsageError
from fastimg.loading.batches import BatchMaker, Values, stored_format
from fastimg.loading.checks import warn_if_enlarged, warn_of_boxes
from fastimg.loading.memory import Buffers
from fastimg.loading.prefetch import BatchJob, CollateFn, Ready, Task
from fastimg.loading.seeding import batch_seed, seeded
from fastimg.loading.targets import TargetColumn
from fastimg.store.base_store import BaseStore
from fastimg.store.boxes import objects_column, per_object_keys
from fastimg.store.columns.base import Column
from fastimg.store.indexing import checked_rows
from fastimg.store.roles import image_column


class StoreSource:
    def __init__(
        self,
        store: BaseStore,
        transform: Sequence[Step] | None,
        image: str | None,
        channels_first: bool,
        collate_fn: CollateFn | None,
    ) -> None:
        steps = [transform] if isinstance(transform, Step) else transform or []
        if not isinstance(steps, Sequence) or not all(isinstance(step, Step) for step in steps):
            raise UsageError(
                "over a Store, transform must be a list of steps from fastimg.augment. "
                "For torchvision's transforms, load a FastImageDataset."
            )
        columns: dict[str, Column] = {name: store[name] for name in store.columns}
        programs: dict[str, Program] = {}
        objects = None
        if steps or channels_first:
            image = image or image_column(store)
            objects = objects_column(store, image)
            programs[image] = program = _compile(store[image], steps, channels_first, objects is not None)
            moving_step = next((leaf.label for leaf in leaves(program.tree) if leaf.op.moves_pixels), None)
            warn_if_enlarged(store[image], program)
            for name, column in columns.items():
                if column.spec.kind == "mask" and name != image:
                    programs[name] = program.for_masks(_format(column), planar=channels_first)
                elif moving_step is not None:
                    warn_of_boxes(moving_step, column)
        targets = None
        if objects is not None and image is not None:
            from fastimg.augment.ops.detection import DropBoxes  # which imports Numba

            may_drop = any(isinstance(leaf.op, DropBoxes) for leaf in leaves(programs[image].tree))
            targets = TargetColumn(objects, per_object_keys(store[objects]) if may_drop else frozenset())
        self._maker = BatchMaker(columns, programs, targets)
        self._length = len(store)
        self._collate_fn = collate_fn
        self.buffers = Buffers()

    def batches_per_task(self, batch_size: int) -> int:
        return self._maker.batches_per_task(batch_size) if self._collate_fn is None else 1

    def job(self, task: Task, resources: Resources) -> BatchJob:
        return partial(self._make, task, resources)

    def _make(self, task: Task, resources: Resources) -> list[Callable[[], object]]:
        request = task.request._replace(rows=checked_rows(task.request.rows, self._length))
        made = self._maker.make(self._maker.plan(request), resources)
        values = {name: self._assembled(name, made[name], request.rows) for name in self._maker.columns}
        if self._collate_fn is not None:
            return [partial(self._collated, values, batch_seed(request))]
        return [Ready({name: column[batch] for name, column in values.items()}) for batch in task.batches]

    def _assembled(self, name: str, values: Values, rows: np.ndarray) -> Values:
        if (program := self._maker.programs.get(name)) is None:
            return values
        is_grey = program.result.channels == 1 and not program.result.planar
        if isinstance(values, np.ndarray):
            return values[..., 0] if is_grey else values
        if self._collate_fn is not None:
            return [image[..., 0] for image in values] if is_grey else values
        differing = next(place for place, image in enumerate(values) if image.shape != values[0].shape)
        last_step = ["loading", *(leaf.label for leaf in leaves(program.tree))][-1]
        raise UsageError(
            f"after {last_step}, row {rows[0]} has shape {values[0].shape} and row {rows[differing]} has "
            f"{values[differing].shape}. Add a Resize or a crop, or pass a collate_fn."
        )

    def _collated(self, values: dict[str, Values], seed: int) -> object:
        assert self._collate_fn is not None
        columns = [
            column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column
            for column in values.values()
        ]
        with seeded(seed):
            return self._collate_fn(
                [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]
            )


def _format(column: Column) -> ImageFormat:
    if (format := stored_format(column)) is None:
        raise UsageError(f"transforms need one image in each row, which {column!r} doesn't have")
    return format


def _compile(column: Column, steps: Sequence[Step], planar: bool, has_boxes: bool) -> Program:
    format = _format(column)
    try:
        program = compile_steps(steps, format, planar=planar, has_boxes=has_boxes)
    except UsageError as error:
        raise UsageError(f"on column {column.spec.name!r}, {error}") from None
    if program.result.dtype == "bfloat16":
        raise UsageError("NumPy has no bfloat16; use float16, or a FastImageDataset")
    return program
