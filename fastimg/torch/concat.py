"""One batch from the members of a `ConcatDataset`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from fastimg.augment.plan import Request
from fastimg.augment.program import Destination, Resources
from fastimg.torch.assemble import ALL, Allocate, Batch, new_tensor
from fastimg.torch.batch_path import Batcher
from fastimg.torch.dataset_batch import DatasetBatch
from fastimg.torch.fields import ArrayField, BatchField, ImageField
from fastimg.torch.members import DatasetMember
from fastimg.torch.started_batch import StartedBatch


class Share(NamedTuple):
    """A member's part of a batch."""

    member: DatasetMember
    request: Request
    places: np.ndarray


class ConcatBatch(StartedBatch):
    def __init__(self, shares: Sequence[Share], resources: Resources) -> None:
        self._places = [share.places for share in shares]
        self._allocate = resources.allocate
        # For each sample: the share that has it, and its place within that share.
        self._owners, self._inner_places = np.empty((2, sum(map(len, self._places))), np.int64)
        for number, places in enumerate(self._places):
            self._owners[places], self._inner_places[places] = number, np.arange(len(places))
        self._images: ImageField | None = None
        """Where the members' images are alike, all of them in one array."""
        self._member_images: list[BatchField] = []
        batchers = [share.member.batcher for share in shares if share.member.makes_images_whole]
        if len(batchers) == len(shares):
            self._parts = self._start_together(shares, batchers, resources)  # type: ignore[arg-type]
        else:
            self._parts = [share.member.start(share.request, resources) for share in shares]
        self.runs_user_code = any(part.runs_user_code for part in self._parts)
        self.is_recorded = any(part.is_recorded for part in self._parts)

    def __len__(self) -> int:
        return len(self._owners)

    def run_user_code(self, place: int) -> None:
        if (part := self._parts[self._owners[place]]).runs_user_code:
            part.run_user_code(self._inner_places.item(place))

    def assemble(self) -> Batch:
        batches = [part.assemble() for part in self._parts]
        if any(batch.layout != batches[0].layout for batch in batches):
            pairs = zip(self._owners.tolist(), self._inner_places.tolist(), strict=True)
            return Batch.of([batches[owner].sample(place) for owner, place in pairs], self._allocate)
        fields: list[BatchField] = []
        for parts in zip(*(batch.fields for batch in batches), strict=True):
            if self._images is not None and all(
                a is b for a, b in zip(parts, self._member_images, strict=True)
            ):
                fields.append(self._images)
            else:
                fields.append(
                    _JoinedField(parts, self._places, self._owners, self._inner_places, self._allocate)
                )
        has_one_memory_format = len({batch.channels_last for batch in batches}) == 1
        return Batch(
            fields,
            batches[0].layout,
            self._allocate,
            None,
            (),
            batches[0].channels_last if has_one_memory_format else None,
        )

    def _start_together(
        self, shares: Sequence[Share], batchers: list[Batcher], resources: Resources
    ) -> list[StartedBatch]:
        """All plans come first, so that the members can write their images into one array."""
        plans = [batcher.plan(share.request) for batcher, share in zip(batchers, shares, strict=True)]
        results = {
            (batcher.first.program.result, batcher.first.outputs.container, plan.size)
            if batcher.first and plan and plan.is_uniform
            else None
            for batcher, (_, plan, *_) in zip(batchers, plans, strict=True)
        }
        destinations: list[Destination | None] = [None] * len(shares)
        if len(results) == 1 and (result := results.pop()) and (first := batchers[0].first):
            format, container, size = result
            array = first.program.allocate(len(self), size, resources)
            self._images = ImageField(array, format, container)
            destinations = [Destination(array, places) for places in self._places]
        parts = [
            DatasetBatch(batcher, planned, resources, destination)
            for batcher, planned, destination in zip(batchers, plans, destinations, strict=True)
        ]
        self._member_images = [part.fields[part.batcher.image] for part in parts]
        return list(parts)


class _JoinedField(ArrayField):
    """The members' fields, interleaved in the batch's order."""

    def __init__(
        self,
        parts: Sequence[BatchField],
        places: list[np.ndarray],
        owners: np.ndarray,
        inner_places: np.ndarray,
        allocate: Allocate,
    ) -> None:
        self._parts = parts
        self._places = places
        self._owners = owners
        self._inner_places = inner_places
        self._allocate = allocate

    def __len__(self) -> int:
        return len(self._owners)

    def __getitem__(self, place: Any) -> Any:
        return self._parts[self._owners[place]][self._inner_places.item(place)]

    def tensor(self, places: slice) -> torch.Tensor | None:
        if (whole := self._whole) is None:
            return None
        return whole if len(range(len(self))[places]) == len(self) else whole[places].clone()

    @cached_property
    def _whole(self) -> torch.Tensor | None:
        collated = [part.tensor(ALL) if isinstance(part, ArrayField) else None for part in self._parts]
        tensors = [tensor for tensor in collated if isinstance(tensor, torch.Tensor) and tensor.numel()]
        if len(tensors) < len(collated) or len({(tensor.dtype, tensor.shape[1:]) for tensor in tensors}) > 1:
            return None
        whole = new_tensor((len(self), *tensors[0].shape[1:]), tensors[0], self._allocate)
        # As bytes: torch can't index every type, and NumPy doesn't have every type.
        target = _as_rows_of_bytes(whole)
        for tensor, places in zip(tensors, self._places, strict=True):
            target[places] = _as_rows_of_bytes(tensor)
        return whole


def _as_rows_of_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().reshape(len(tensor), -1)
