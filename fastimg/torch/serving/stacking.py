"""Writes each sample's tensors where the batch needs them, so that collating them needs no copy."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from fastimg.augment.formats import ImageFormat, Images
from fastimg.augment.plan import Request
from fastimg.augment.program import MAX_CACHED_BYTES, Resources, kernels
from fastimg.hooks.loaders import keeps_tv_types, without_subclasses
from fastimg.loading.batches import copy_program
from fastimg.torch.images import dtype_name

_FORM = operator.attrgetter("dtype", "shape", "is_cpu", "layout", "requires_grad")


class _Region:
    """Memory that the same output of every sample fills, back to back."""

    __slots__ = ("arrays", "is_large", "key", "lent", "memory", "used")

    def __init__(self, key: Hashable, memory: np.ndarray) -> None:
        self.key, self.memory, self.used, self.is_large = key, memory, 0, len(memory) > MAX_CACHED_BYTES
        self.arrays: list[weakref.ref[np.ndarray]] = []
        """Each lives as long as any tensor that was made from it."""
        self.lent: torch.Tensor | None = None
        """The batch's tensor, if it uses this memory without a copy."""


class BatchMemory:
    """Allocates the tensors of one batch's samples. Each output of a sample is identified by a key.

    An output that was still alive at collation in the previous batch gets a region in this one. The others are usually
    intermediate results, and get ordinary memory, which is reused while it is still in the CPU cache.
    """

    def __init__(self, resources: Resources, expected: dict[Hashable, int], samples: int) -> None:
        """`expected` has the bytes for a sample under each key, and is updated by `end_samples`."""
        self.may_lend = False
        """Only `default_collate` sees the samples, so a region may become the batch without a copy."""
        self.channels_last = False
        self._resources, self._expected, self._samples = resources, expected, samples
        self._filling: dict[Hashable, _Region] = {}
        self._regions: list[_Region] = []
        self._others: list[tuple[Hashable, weakref.ref[np.ndarray]]] = []

    def take(
        self, key: Hashable, shape: tuple[int, ...], dtype: np.dtype, size: int
    ) -> tuple[np.ndarray, np.ndarray, int, bool]:
        """Returns an array, the buffer that holds it, its offset there, and whether to write past the CPU cache."""
        region = self._filling.get(key)
        offset = 0 if region is None else region.used + -region.used % dtype.itemsize
        if (region is None or offset + size > len(region.memory)) and key in self._expected:
            # Where sizes vary, a smaller region takes what the first has no room for.
            wanted = self._expected[key] * self._samples // (1 if region is None else 4)
            region = self._filling[key] = _Region(key, self._resources.allocate(max(wanted, size)))
            self._regions.append(region)
            offset = 0
        if region is None:
            array = np.ndarray(shape, dtype, memory := np.empty(size, np.uint8))
            self._others.append((key, weakref.ref(array)))
            return array, memory, 0, False
        array, region.used = np.ndarray(shape, dtype, region.memory, offset), offset + size
        region.arrays.append(weakref.ref(array))
        return array, region.memory, offset, region.is_large

    def end_samples(self) -> int:
        """Notes which outputs are still alive, for the next batch, and returns their bytes."""
        totals: dict[Hashable, int] = defaultdict(int)
        for key, references in [(key, [one]) for key, one in self._others] + [
            (own.key, own.arrays) for own in self._regions
        ]:
            totals[key] += sum(array.nbytes for array in map(operator.call, references) if array is not None)
        self._expected.clear()
        self._expected.update({key: -(-total // self._samples) for key, total in totals.items() if total})
        return sum(totals.values())

    def stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """`torch.stack`, into recycled memory. None unless the tensors are alike, ordinary, and have up to 3 axes."""
        with without_subclasses():
            if not _are_alike(tensors):
                return None
            first = tensors[0]
            is_interleaved = (
                first.ndim == 3 and not first.is_contiguous() and first.permute(1, 2, 0).is_contiguous()
            )
            wants_interleaved = self.channels_last and self.may_lend and first.ndim == 3
            if (
                self.may_lend
                and is_interleaved == wants_interleaved
                and (batch := self._lend(tensors)) is not None
            ):
                return batch
            has_kernel = (
                is_interleaved and not wants_interleaved and first.dtype in (torch.uint8, torch.float32)
            )
            is_loaded = (
                kernels.cache_info().currsize
            )  # loading them just for this would cost more than it saves
            if has_kernel and is_loaded and all(tensor.stride() == first.stride() for tensor in tensors):
                return self._transposed(tensors)
            memory = self._resources.allocate(len(tensors) * first.nbytes)
            return torch.stack(list(tensors), out=_batch_in(memory, first, len(tensors), wants_interleaved))

    def end_batch(self) -> None:
        """Call it once the samples are dropped. If user code has kept one, the batch gets memory of its own."""
        for region in self._regions:
            if (batch := region.lent) is not None and any(array() is not None for array in region.arrays):
                memory = self._resources.allocate(region.used)
                memory[:] = region.memory[: region.used]
                batch.set_(torch.from_numpy(memory).untyped_storage(), 0, batch.shape, batch.stride())

    def _lend(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Returns a region as the batch, without a copy, if it holds exactly these tensors in this order."""
        first = tensors[0]
        start, size, strides = first.data_ptr(), first.nbytes, first.stride()
        is_dense = first.is_contiguous() or (first.ndim == 3 and first.permute(1, 2, 0).is_contiguous())
        for region in self._regions if is_dense else ():
            if (
                region.lent is None
                and region.used == len(tensors) * size
                and region.memory.ctypes.data == start
            ):
                are_in_place = list(map(torch.Tensor.data_ptr, tensors)) == list(
                    range(start, start + region.used, size)
                )
                if are_in_place and set(map(torch.Tensor.stride, tensors)) == {strides}:
                    memory = region.memory[: region.used]
                    region.lent = _batch_in(memory, first, len(tensors), not first.is_contiguous())
                    return region.lent
        return None

    def _transposed(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """torch takes about twice as long as the kernels to move the channels to the front."""
        channels, height, width = tensors[0].shape
        program = copy_program(ImageFormat(dtype_name(tensors[0].dtype), channels, False), True)
        addresses = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
        images = Images(np.array([[height, width]], np.int64), lambda: (addresses, tensors))
        plan = program.plan(images.sizes, Request.of(addresses))
        return torch.from_numpy(program.execute(plan, images, self._resources))


def _are_alike(tensors: Sequence[torch.Tensor]) -> bool:
    kinds = set(map(type, tensors)) if type(tensors) in (list, tuple) else set()
    if not kinds or not all(
        kind is torch.Tensor or (kind.__module__.startswith("torchvision.tv_") and not keeps_tv_types())
        for kind in kinds
    ):
        return False
    first = tensors[0]
    if first.is_nested or first.is_quantized or first.ndim > 3 or not first.numel():
        return False
    return set(map(_FORM, tensors)) == {(first.dtype, first.shape, True, torch.strided, False)}


def _batch_in(memory: np.ndarray, like: torch.Tensor, count: int, channels_last: bool) -> torch.Tensor:
    batch = torch.empty(0, dtype=like.dtype, device="cpu").set_(torch.from_numpy(memory).untyped_storage())
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return batch.resize_((count, *like.shape), memory_format=layout)
