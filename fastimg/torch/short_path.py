"""The short path, for images with numeric labels and no user code.

A batch of MNIST takes 0.1 ms and empties the core's cache, so every Python call costs as much as many rows.
"""

from typing import Any

import numpy as np
import torch

from fastimg.augment.plan import Images, Request
from fastimg.torch.assemble import Batch
from fastimg.torch.batch_path import Batcher
from fastimg.torch.collate import Samples
from fastimg.torch.columns import COLLATED_DTYPES
from fastimg.torch.description import Description
from fastimg.torch.fields import BatchField, StoredField
from fastimg.torch.images import NUMPY, TENSOR
from fastimg.torch.pipeline import Segment
from fastimg.torch.seeding import UNDRAWN, with_seed
from fastimg.hooks.pickling import local_resources

_MAX_ROW_BYTES = 4096  # batches of larger rows gain more from recycled memory


class StoredPairs:
    """Grey images and labels with no transform: a batch is one `take` from each column's array."""

    def __init__(self, description: Description, images: np.ndarray, targets: np.ndarray) -> None:
        self.length = len(targets)
        self._description = description
        self._images = images
        self._targets = targets

    def fetch(self, rows: np.ndarray) -> Samples[np.ndarray]:
        return Samples(rows, self._samples, self._collate)

    def _samples(self, rows: np.ndarray) -> list[Any]:
        return self._description.samples(rows.tolist())

    def _collate(self, rows: np.ndarray) -> list[torch.Tensor]:
        return [torch.from_numpy(self._images.take(rows, 0)), torch.from_numpy(self._targets.take(rows, 0))]


class FusedPairs:
    """One program does every step, and its array is the batch's tensor as it stands."""

    def __init__(self, batcher: Batcher, segment: Segment, targets: np.ndarray) -> None:
        self.length = len(targets)
        self._image, self._target = batcher.description.columns.values()
        self._segment = segment
        self._targets = targets
        self._layout, self._origins = batcher.layout, batcher.origins

    def fetch(self, rows: np.ndarray) -> Samples[np.ndarray]:
        program, resources = self._segment.program, local_resources()
        images = Images(*self._image.column.find(rows))
        plan = program.plan(images.sizes, with_seed(Request.of(rows, UNDRAWN), program))
        made, targets = program.execute(plan, images, resources), self._targets.take(rows, 0)

        def batch() -> Batch:
            fields: list[BatchField] = [*self._segment.fields({self._image.name: made}).values()]
            fields.append(StoredField(targets, self._target))
            return Batch(fields, self._layout, resources.allocate, rows, self._origins)

        def collate(_: np.ndarray) -> Any:
            return (
                [torch.from_numpy(made), torch.from_numpy(targets)] if plan.is_uniform else batch().collate()
            )

        return Samples(rows, lambda _: batch().samples(), collate)


def short_path(batcher: Batcher) -> StoredPairs | FusedPairs | None:
    image, target, first = batcher.description.image, batcher.description.target, batcher.first
    if batcher.layout.kind is not tuple or batcher.runs_user_code or batcher.channels_last is not None:
        return None
    if image is None or target is None or target.is_pixels or (targets := target.column.whole()) is None:
        return None
    if targets.ndim == 1 and targets.dtype != COLLATED_DTYPES[targets.dtype.kind]:
        return None
    if first is not None:
        result = first.program.result
        is_tensor = first.outputs.container == TENSOR or not batcher.steps.flat
        return (
            FusedPairs(batcher, first, targets) if is_tensor and result.dtype == result.numpy_dtype else None
        )
    images = image.column.whole()
    if images is None or images.ndim != 3 or image.image_type == NUMPY:
        return None
    is_small = max(images.strides[0], targets.strides[0]) <= _MAX_ROW_BYTES
    return StoredPairs(batcher.description, images[:, None], targets) if is_small else None
