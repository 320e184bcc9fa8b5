"""Batches of NumPy arrays from a `Store`, with fused transforms and no torch."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.builder import Builder
from fastimg.augment.program import Draws, Form, Images, Program
from fastimg.augment.steps import Step, for_mask
from fastimg.errors import UsageError
from fastimg.format.manifest import PIXEL_KINDS
from fastimg.loading.buffers import Buffers
from fastimg.loading.prefetch import batches_per_task
from fastimg.store.columns import Column
from fastimg.store.store import Store, image_column


def stored_form(column: Column) -> Form | None:
    """The column's images as kernels see them, or None if kernels can't read it."""
    spec = column.spec
    if spec.kind not in PIXEL_KINDS or spec.starts is not None or spec.data.dtype != "uint8":
        return None
    return Form("uint8", (*spec.item_shape, 1)[2] or 1, planar=False)


def is_dense(column: Column) -> bool:
    return column.spec.kind != "arrow" and None not in column.shape


class StoreBatches:
    def __init__(
        self, store: Store, transform: Sequence[Step] | None, image: str | None, channels_first: bool
    ) -> None:
        self._columns: dict[str, Column] = {name: store[name] for name in store.columns}
        self._programs: dict[str, Program] = {}
        self._buffers = Buffers()
        steps = [transform] if isinstance(transform, Step) else transform or []
        if not isinstance(steps, Sequence) or not all(isinstance(step, Step) for step in steps):
            raise UsageError(
                "over a Store, transform must be a list of steps from fastimg.augment. "
                "For torchvision's transforms, load a FastImageDataset."
            )
        if steps or channels_first:
            self._image = image or image_column(store)
            self._programs[self._image] = _compile(store[self._image], steps, channels_first)
            for name, column in self._columns.items():
                if column.spec.kind == "mask" and name != self._image:
                    self._programs[name] = _compile(column, list(map(for_mask, steps)), channels_first)

    def batches_per_task(self, batch_size: int) -> int:
        columns = self._columns.values()
        if not all(map(is_dense, columns)):
            return 1
        row_bytes = sum(column.spec.data.row_bytes for column in columns)
        made = sum(
            own.result_bytes(self._columns[name].spec.item_shape) for name, own in self._programs.items()
        )
        return batches_per_task(row_bytes * batch_size, made * batch_size)

    def prepare(self, draws: Draws, batch_size: int) -> list[Callable[[], Any]]:
        values = {name: self._read(name, draws) for name in self._columns}
        starts = range(0, len(draws.rows), batch_size)
        return [
            partial(dict, [(name, own[at : at + batch_size]) for name, own in values.items()])
            for at in starts
        ]

    def _read(self, name: str, draws: Draws) -> Any:
        column, program = self._columns[name], self._programs.get(name)
        if program is None:
            return gather(column, draws.rows, self._buffers)
        images = Images(*column.locate(draws.rows))
        if name != self._image:
            differ = (images.sizes != self._columns[self._image].locate(draws.rows)[1]).any(axis=1)
            if differ.any():
                row = draws.rows[differ.argmax()]
                raise UsageError(
                    f"row {row}: {name!r} and {self._image!r} differ in size, so they can't share a crop"
                )
        result = program.run(images, draws, allocate=self._buffers)
        if not isinstance(result, np.ndarray):
            odd = next(place for place, image in enumerate(result) if image.shape != result[0].shape)
            raise UsageError(
                f"after {program.labels[-1] if program.labels else 'loading'}, row {draws.rows[0]} has shape "
                f"{result[0].shape} and row {draws.rows[odd]} has {result[odd].shape}. Add a Resize or a crop."
            )
        return result[..., 0] if program.result.channels == 1 and not program.result.planar else result


def gather(column: Column, rows: np.ndarray, allocate: Callable[[int], np.ndarray] | None) -> Any:
    """`column.take(rows)`, into recycled memory where the column allows."""
    whole = column.whole()
    in_many_files = whole is None and is_dense(column) and column.spec.data.shards > 1
    if (
        allocate is not None and in_many_files and (form := stored_form(column))
    ):  # NumPy would copy each row twice
        images = _copying(form).run(Images(*column.locate(rows)), allocate=allocate)
        return images.reshape(len(rows), *column.spec.item_shape)
    if allocate is None or whole is None or whole.ndim == 1:
        return column.take(rows)
    batch = (
        allocate(len(rows) * column.spec.data.row_bytes)
        .view(whole.dtype)
        .reshape(len(rows), *whole.shape[1:])
    )
    return whole.take(rows, 0, batch, "clip")  # the rows are checked, and the default mode copies twice


@cache
def _copying(form: Form) -> Program:
    return Builder(form).build(planar=False)


def _compile(column: Column, steps: Sequence[Step | None], planar: bool) -> Program:
    if (form := stored_form(column)) is None:
        raise UsageError(f"transforms need one uint8 image in each row, which {column!r} doesn't have")
    builder = Builder(form)
    for position, step in enumerate(steps):
        builder.label, builder.stream = repr(step), position
        try:
            if step is not None:
                step.add_to(builder, ops.PILLOW if builder.dtype == "uint8" else ops.TORCH)
        except UsageError as error:
            raise UsageError(f"{step!r} can't run on column {column.spec.name!r}: {error}") from None
    if builder.dtype == "bfloat16":
        raise UsageError("NumPy has no bfloat16; use float16, or a FastImageDataset")
    return builder.build(planar=planar)
