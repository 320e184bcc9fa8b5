"""Moves a `Loader`'s batches to a device. On a GPU, one batch is copied while the model works on the one before."""

import copy
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map

from fastimg.errors import UsageError

Device = torch.device | str | int
BatchT = TypeVar("BatchT")


def checked_device(name: Device) -> torch.device:
    try:
        # Making a tensor there also settles which GPU "cuda" means, as that differs between threads.
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"device={name!r} can't be used: {error}") from error


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def pinned_bytes(device: torch.device, size: int) -> np.ndarray:
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


def on_device(batches: Iterator[BatchT], device: torch.device) -> Generator[BatchT, None, None]:
    if not is_gpu(device):
        yield from map(partial(_map_tensors, lambda tensor: tensor.to(device)), batches)
        return
    transfers = map(partial(_Transfer, device), batches)
    current = next(transfers, None)
    try:
        while current is not None:
            try:
                following = next(transfers, None)
            except Exception:  # the batch that is ready comes before the error
                yield current.finish()
                raise
            done, current = current, following
            yield done.finish()
    finally:
        _stream(device).synchronize()  # a copy may still be reading pinned memory that is about to be freed


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because memory that is freed on a stream is reused only by that stream."""
    return torch.cuda.Stream(device)


class _Transfer:
    def __init__(self, device: torch.device, batch: object) -> None:
        self._device = device
        self._pinned: list[torch.Tensor] = []
        self._sent: list[torch.Tensor] = []
        with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
            self._batch = _map_tensors(self._send, batch)
            self._copied = _stream(device).record_event()

    def _send(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self._device:
            return tensor
        self._pinned.append(tensor.pin_memory() if tensor.is_cpu else tensor)
        self._sent.append(self._pinned[-1].to(self._device, non_blocking=True))
        return self._sent[-1]

    def finish(self) -> Any:
        """Returns the batch and drops every reference to it, so that it is freed as soon as the caller drops it."""
        self._copied.synchronize()  # only now may the pinned memory be reused
        for tensor in self._sent:  # else the copying stream could reuse it while the model still reads it
            tensor.record_stream(torch.cuda.current_stream(self._device))
        batch, self._batch, self._pinned, self._sent = self._batch, None, [], []
        return batch


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: BatchT) -> BatchT:
    """Also reaches into the mappings and dataclasses that torch doesn't know, such as `BatchFeature`."""

    def leaf(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return change(value)
        if isinstance(value, Mapping):
            items = {key: _map_tensors(change, item) for key, item in value.items()}
            if isinstance(value, MutableMapping) and hasattr(value, "copy"):
                (changed := value.copy()).update(items)
                return changed
            try:
                return type(value)(items)  # type: ignore[call-arg]
            except TypeError:
                return items
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, _map_tensors(change, getattr(value, field.name, None)))
        return value

    return tree_map(leaf, batch)
