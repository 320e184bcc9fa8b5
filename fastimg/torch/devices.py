"""Moves a `Loader`'s batches to a device while the model works on earlier ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from fastimg.errors import UsageError
from fastimg.loading.prefetch import BatchSource, Job, Ready, Task
from fastimg.torch.assemble import Allocate
from fastimg.torch.workers import buffers

Device = torch.device | str | int


def checked_device(name: Device) -> torch.device:
    try:
        # Making a tensor there also settles which GPU "cuda" means, as that differs between threads.
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"device={name!r} can't be used: {error}") from error


class OnDevice:
    def __init__(self, make_source: Callable[[Allocate], BatchSource], device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._source = make_source(buffers.allocate if self._stream is None else self._pinned)

    def batches_per_task(self, batch_size: int) -> int:
        return self._source.batches_per_task(batch_size)

    def job(self, task: Task) -> Job:
        return partial(self._run, self._source.job(task))

    def _run(self, job: Job) -> list[Callable[[], Any]]:
        return [
            partial(self._adopt, self._send(rest.batch))
            if isinstance(rest, Ready) and self._stream is not None
            else partial(self._finish_and_send, rest)
            for rest in job()
        ]

    def _pinned(self, size: int) -> np.ndarray:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def _finish_and_send(self, rest: Callable[[], Any]) -> Any:
        if self._stream is None:
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), rest())
        return self._adopt(self._send(rest()))

    def _send(self, batch: Any) -> Any:
        assert self._stream is not None
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            pinned = tree_map_only(torch.Tensor, lambda one: one.pin_memory() if one.is_cpu else one, batch)
            sent = tree_map_only(torch.Tensor, lambda one: one.to(self._device, non_blocking=True), pinned)
        self._stream.synchronize()  # only now may the pinned memory be reused
        return sent

    def _adopt(self, batch: Any) -> Any:
        # Otherwise the copying stream could reuse a batch's memory while the model still reads it.
        using = torch.cuda.current_stream(self._device)
        tree_map_only(torch.Tensor, lambda tensor: tensor.record_stream(using), batch)
        return batch
