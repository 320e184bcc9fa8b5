"""The batch path, for a dataset of fastimg's with only library steps: plan all samples, then run the kernels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fastimg.augment.formats import ImageFormat
from fastimg.augment.plan import Images, Request
from fastimg.augment.program import Program, Resources
from fastimg.errors import UsageError
from fastimg.hooks.generators import this_thread
from fastimg.hooks.loaders import keeps_tv_types
from fastimg.hooks.pickling import local_resources
from fastimg.loading.batches import BatchMaker, Values, copy_program, stored_format
from fastimg.loading.targets import TargetColumn
from fastimg.torch.assemble import Batch, Field, ImageField, MaskField, StoredField, TargetField
from fastimg.torch.columns import COLLATED_DTYPES, SampleColumn
from fastimg.torch.description import Description
from fastimg.torch.images import NUMPY, PIL
from fastimg.torch.parts import Parts
from fastimg.torch.pipeline import Pipeline
from fastimg.torch.report import BATCH_PATH, Report
from fastimg.torch.segment import Segment
from fastimg.torch.stored_targets import StoredTargets
from fastimg.torch.unstored_columns import FolderImages, LoadedColumn, Unstored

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
        self.pairs = self._short_cut()
        """From rows to a `DataLoader`'s collated batch, for images with numeric labels.

        A batch of MNIST takes 0.1 ms and empties the core's cache, so every Python call costs as much as many rows.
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
            for own in description.followers if self._segment else ():
                parts: Parts = self._segment.outputs  # type: ignore[union-attr]
                made = values[own.name]
                fields[own.name] = (
                    MaskField(own, made, parts) if own.is_mask else TargetField(own, made, images, parts)
                )
        return Batch(list(fields.values()), rows, description.as_dict, self._last_step)

    def _short_cut(self) -> Callable[[np.ndarray], list[torch.Tensor]] | None:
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
        images = Images(*image.column.find(rows))
        plan = program.plan(images.sizes, Request.of(rows, 0, this_thread.generators))
        made, labels = program.execute(plan, images, local_resources()), labels.take(rows, 0)
        if plan.is_uniform:
            return [torch.from_numpy(made), torch.from_numpy(labels)]
        return self._batch({image.name: made, target: labels}, rows).collate()  # which says why it can't


class Served:
    """A dataset of fastimg's own."""

    _report: Report

    def _description(self) -> Description | None:
        raise NotImplementedError

    def _batcher(self) -> Batcher | None:
        """None if its batches take the sample path."""
        raise NotImplementedError

    def _note_rows(self, rows: np.ndarray) -> None:
        """Hears which rows a `DataLoader` has asked for."""
        raise NotImplementedError

    def _samples_together(self, indices: Sequence[Any]) -> list[Any] | None:
        """None unless it makes a batch's samples in one call."""
        raise NotImplementedError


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
    needs_tensors = image is not None and isinstance(image.column, Unstored)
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
            if (column := image.column.before(segment.program)) is None:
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
