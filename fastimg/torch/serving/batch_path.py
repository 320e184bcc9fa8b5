"""The batch path, for a dataset whose steps all fuse: it plans every sample, then runs the kernels on the whole batch.

`Batcher` makes a `Batch`, which gives either its samples or what `default_collate` would make of them.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from fastimg.augment.formats import ImageFormat
from fastimg.augment.plan import Request
from fastimg.augment.program import Program, Resources
from fastimg.errors import UsageError
from fastimg.hooks.generators import this_thread
from fastimg.hooks.loaders import keeps_tv_types
from fastimg.hooks.pickling import local_resources
from fastimg.loading.batches import BatchMaker, Values, copy_program, stored_format
from fastimg.loading.targets import BOXES, TargetColumn
from fastimg.torch.fusion.pipeline import Pipeline
from fastimg.torch.fusion.segment import Segment
from fastimg.torch.images import NUMPY, PIL, as_tensor, to_pil
from fastimg.torch.parts import Parts, as_mask
from fastimg.torch.report import BATCH_PATH, Report
from fastimg.torch.samples.columns import COLLATED_DTYPES, SampleColumn
from fastimg.torch.samples.description import Description
from fastimg.torch.samples.file_columns import FolderImages, LoadedColumn, UnstoredColumn
from fastimg.torch.samples.targets import StoredTargets, as_tensors

_DETECTION_ADVICE = "For detection, pass collate_fn=lambda batch: tuple(zip(*batch))."


class CannotStack(UsageError, RuntimeError):
    """torch raises a `RuntimeError`, which a script may catch."""


@dataclass
class Field:
    """One column of a batch. A `place` is a sample's position in the batch."""

    column: SampleColumn
    values: Values

    @abstractmethod
    def value(self, place: int) -> object: ...

    def stacked(self, values: np.ndarray) -> torch.Tensor:
        """A slice of the values as one tensor, made without a copy."""
        return self.column.as_tensor(values)


class StoredField(Field):
    """A column that no step has transformed."""

    def value(self, place: int) -> object:
        values = self.values
        is_number = isinstance(values, np.ndarray) and values.ndim == 1
        return values[place].item() if is_number else self.column.writable(values[place])


@dataclass
class ImageField(Field):
    format: ImageFormat
    container: str

    def value(self, place: int) -> object:
        array = self.values[place]
        if self.container == PIL:
            return to_pil(array.transpose(1, 2, 0) if self.format.planar else array)
        return as_tensor(array, self.format, self.container)

    def stacked(self, values: np.ndarray) -> torch.Tensor:
        return as_tensor(values, self.format)


@dataclass
class MaskField(Field):
    parts: Parts

    def value(self, place: int) -> torch.Tensor:
        return as_mask(torch.from_numpy(self.values[place]), self.parts)

    def stacked(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.parts.mask_dtype)


@dataclass
class TargetField(Field):
    """Detection targets that were moved together with `images`."""

    images: ImageField
    parts: Parts

    def value(self, place: int) -> dict[str, Any]:
        shape = self.images.values[place].shape
        return as_tensors(
            self.values[place], shape[1:] if self.images.format.planar else shape[:2], self.parts
        )


@dataclass
class Batch:
    fields: list[Field]
    rows: np.ndarray
    as_dict: bool
    last_step: str
    """For messages."""

    def samples(self) -> list[object]:
        return [
            self._sample([field.value(place) for field in self.fields], tuple)
            for place in range(len(self.rows))
        ]

    def collate(self, places: slice = slice(None)) -> Any:
        return self._sample([self._collated(field, places) for field in self.fields], list)

    def _sample(self, values: list[object], kind: type) -> object:
        if self.as_dict:
            return {field.column.name: value for field, value in zip(self.fields, values, strict=True)}
        return kind(values) if len(values) > 1 else values[0]

    def _collated(self, field: Field, places: slice) -> object:
        if isinstance(field.values, np.ndarray):
            return field.stacked(field.values[places])
        values = list(map(field.value, range(len(self.rows))[places]))
        try:
            # Strings are returned in the sequence that they came in, and torch would have passed a tuple here.
            return default_collate(values if self.as_dict or len(self.fields) == 1 else tuple(values))  # type: ignore[arg-type]
        except (TypeError, RuntimeError, ValueError) as error:
            raise self._cannot_stack(field.column, values, self.rows[places], error) from error

    def _cannot_stack(
        self, column: SampleColumn, values: Sequence[object], rows: np.ndarray, error: Exception
    ) -> CannotStack:
        if isinstance(values[0], dict) and BOXES in values[0]:
            return CannotStack(
                f"column {column.name!r} can't be stacked into a batch, as its targets differ from image to image. "
                + _DETECTION_ADVICE
            )
        forms = list(map(_describe, values))
        differing = next((place for place, form in enumerate(forms) if form != forms[0]), None)
        after = f"after {self.last_step}, " if self.last_step and column.is_pixels else ""
        cause = f"{after}row {rows[0]} has {forms[0]}"
        cause += f" ({error})" if differing is None else f", and row {rows[differing]} has {forms[differing]}"
        remedy = "Add a Resize or a crop to the transform, or" if column.is_pixels else "Leave it out, or"
        return CannotStack(
            f"column {column.name!r} can't be stacked into a batch: {cause}. {remedy} pass a collate_fn."
        )


def _describe(value: object) -> str:
    if isinstance(value, Image.Image):
        return f"an image of {value.height}×{value.width}"
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"a value of type {type(value).__name__}"


# ---- Making batches ----


_MAX_ROW_BYTES = 4096  # batches of larger rows gain more from recycled memory


class Batcher:
    """Makes one dataset's batches, on any thread. The dataset keeps it until its settings or steps change."""

    def __init__(self, description: Description, pipeline: Pipeline, segment: Segment | None) -> None:
        """`segment` has all the steps, or is None if there are none."""
        self.description = description
        self._segment = segment
        self._last_step = pipeline.label(segment.stop - 1) if segment else ""
        programs, targets = _programs(description, segment), _target_column(description, segment)
        self.maker = BatchMaker(
            {name: own.column for name, own in description.columns.items()}, programs, targets
        )
        self.fast_path = self._find_fast_path()
        """A fast path from rows to a `DataLoader`'s collated batch, for images with numeric labels. Otherwise None.

        A batch of MNIST takes 0.1 ms and evicts the CPU cache, so every Python call costs as much as many rows.
        """

    def make(self, request: Request, resources: Resources) -> Batch:
        """Raises `CannotPlan` if a step fails on an image, or a mask can't follow it."""
        return self._batch(self.maker.make(self.maker.plan(request), resources), request.rows)

    def count(self, report: Report, samples: int) -> None:
        report.counts[BATCH_PATH] += samples
        if self._segment is not None:
            report.counts[self._segment.lines] += samples

    def _batch(self, values: dict[str, Values], rows: np.ndarray) -> Batch:
        description, programs, image = self.description, self.maker.programs, self.description.image
        fields: dict[str, Field] = {
            name: StoredField(own, values[name]) for name, own in description.columns.items()
        }
        if programs and image is not None:
            container = self._segment.outputs.container if self._segment else image.image_type
            images = fields[image.name] = ImageField(
                image, values[image.name], programs[image.name].result, container
            )
            if self._segment:
                parts = self._segment.outputs
                for own in description.followers:
                    made = values[own.name]
                    fields[own.name] = (
                        MaskField(own, made, parts) if own.is_mask else TargetField(own, made, images, parts)
                    )
        return Batch(list(fields.values()), rows, description.as_dict, self._last_step)

    def _find_fast_path(self) -> Callable[[np.ndarray], list[torch.Tensor]] | None:
        image, target = self.description.image, self.description.target
        if self.description.as_dict or image is None or target is None or target.is_pixels:
            return None
        labels = target.column.whole()
        if labels is None or (labels.ndim == 1 and labels.dtype != COLLATED_DTYPES[labels.dtype.kind]):
            return None
        if (program := self.maker.programs.get(image.name)) is not None:
            is_plain = program.result.planar and program.result.dtype == program.result.numpy_dtype
            return partial(self._fused_pairs, image, program, target.name, labels) if is_plain else None
        images = image.column.whole()
        if images is None or images.ndim != 3 or image.image_type == NUMPY:
            return None
        is_small = max(images.strides[0], labels.strides[0]) <= _MAX_ROW_BYTES
        return partial(_stored_pairs, images[:, None], labels) if is_small else None

    def _fused_pairs(
        self, image: SampleColumn, program: Program, target: str, labels: np.ndarray, rows: np.ndarray
    ) -> list[torch.Tensor]:
        images = image.column.find(rows)
        plan = program.plan(images.sizes, Request.of(rows, 0, this_thread.generators))
        made, labels = program.execute(plan, images, local_resources()), labels.take(rows, 0)
        if plan.is_uniform:
            return [torch.from_numpy(made), torch.from_numpy(labels)]
        return self._batch({image.name: made, target: labels}, rows).collate()  # which says why it can't


class Batchable:
    """A dataset that can take the batch path: one of fastimg's, or an adapter for one of torchvision's."""

    _report: Report

    def _description(self) -> Description | None:
        raise NotImplementedError

    def _batcher(self) -> Batcher | None:
        """None if its batches take the sample path."""
        raise NotImplementedError

    def _note_rows(self, rows: np.ndarray) -> None:
        """Called with the rows that a `DataLoader` has asked for."""

    def _samples_together(self, indices: Sequence[object]) -> Sequence[object] | None:
        """A batch's samples, made in one call. None if they have to be fetched one by one."""
        return None


def _stored_pairs(images: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> list[torch.Tensor]:
    return [torch.from_numpy(images.take(rows, 0)), torch.from_numpy(labels.take(rows, 0))]


def batcher_for(description: Description, pipeline: Pipeline) -> Batcher | None:
    """None if the batches need user code, or a step that only its library can run."""
    steps = pipeline.steps
    if description.batch_transform is not None or description.target_transform is not None:
        return None
    if keeps_tv_types():
        return None
    # Samples that are still PIL images would lack what the files or arrays give them, such as `info`.
    image = description.image
    needs_tensors = image is not None and isinstance(image.column, UnstoredColumn)
    if not steps.flat:
        return None if needs_tensors else Batcher(description, pipeline, None)
    parts = description.stored_parts()
    if (
        parts is None
        or not (description.fuse and all(pipeline.may_fuse))
        or (parts.is_nested and steps.takes_one_input)
    ):
        return None
    segment = pipeline.segment(0, parts)
    if (
        isinstance(segment, Segment)
        and segment.stop == len(steps.flat)
        and segment.outputs.container not in ((NUMPY, PIL) if needs_tensors else (NUMPY,))
    ):
        if image is not None and isinstance(image.column, FolderImages):
            if (column := image.column.for_program(segment.program)) is None:
                return None
            image = LoadedColumn(column)
            description = replace(
                description, image=image, columns={**description.columns, image.name: image}
            )
        with suppress(UsageError):
            return Batcher(description, pipeline, segment)
    return None


def _programs(description: Description, segment: Segment | None) -> dict[str, Program]:
    image, planar = description.image, not description.channels_last
    if image is None or (source := stored_format(image.column)) is None:
        return {}
    if segment is None:  # colour images still need their channels moved to the front
        has_work = source.channels > 1 and image.image_type != NUMPY and description.fuse
        is_readable = source.is_picture or image.image_type != PIL
        return {image.name: copy_program(source, planar)} if has_work and is_readable else {}
    program = replace(segment.program, source=source, result=segment.program.result._replace(planar=planar))
    as_int64 = segment.outputs.mask_dtype is torch.int64
    masks = [own for own in description.followers if own.is_mask]
    return {image.name: program} | {
        own.name: program.for_masks(
            ImageFormat("uint8", own.column.spec.channels, False), planar=True, as_int64=as_int64
        )
        for own in masks
    }


def _target_column(description: Description, segment: Segment | None) -> TargetColumn | None:
    objects = next((own for own in description.followers if own.has_boxes), None)
    if segment is None or objects is None or not isinstance(stored := objects.column, StoredTargets):
        return None
    masks = segment.mask_program if stored.mask_keys else None
    if segment.find_labels is None:
        return TargetColumn(objects.name, frozenset(), masks)
    if objects is not description.target:
        raise UsageError("torchvision looks for the labels in the target")
    return TargetColumn(objects.name, stored.keys_found_by(segment.find_labels), masks)
