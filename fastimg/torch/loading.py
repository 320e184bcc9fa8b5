"""What `Loader` needs of a torch dataset: its batches, and the store behind it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, default_collate

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.errors import UsageError
from fastimg.loading.generators import batch_seed, seeded
from fastimg.loading.prefetch import BatchSource, CollateFn, Job, Ready, Task
from fastimg.store.indexing import index_array
from fastimg.store.store import Store
from fastimg.torch.base import StoreDataset
from fastimg.torch.devices import OnDevice
from fastimg.torch.routing import members, samples_of, starter
from fastimg.torch.started import StartedBatch, UnfusedBatch
from fastimg.torch.workers import buffers


class DatasetSource:
    def __init__(
        self, dataset: Any, collate_fn: CollateFn | None, allocate: Callable[[int], np.ndarray]
    ) -> None:
        self._dataset = dataset
        self._collate_fn = None if collate_fn is default_collate else collate_fn
        self._resources = Resources(allocate)

    def batches_per_task(self, batch_size: int) -> int:
        if self._collate_fn is not None:
            return 1
        return min(member.batches_per_task(batch_size) for member in members(self._dataset))

    def job(self, task: Task) -> Job:
        return partial(self._start, task, starter(self._dataset, task.request))

    def _start(self, task: Task, start: Callable[[Resources], StartedBatch]) -> list[Callable[[], Any]]:
        started = start(self._resources)
        if not started.runs_user_code and self._collate_fn is None:
            return list(map(Ready, map(started.finish().collate, task.batches)))
        if len(task.batches) == 1:
            return [partial(self._finish, started, batch_seed(task.request))]
        # User code was not expected when the task was cut, and each batch has to have its own seed.
        return [partial(self._make_alone, task.request.part(places)) for places in task.batches]

    def _finish(self, started: StartedBatch, seed: int) -> Any:
        with seeded(seed):
            if self._collate_fn is None and not isinstance(started, UnfusedBatch):
                return started.finish().collate()
            return (self._collate_fn or default_collate)(samples_of(started))

    def _make_alone(self, request: Request) -> Any:
        return self._finish(starter(self._dataset, request)(self._resources), batch_seed(request))


def batch_source(dataset: Any, collate_fn: CollateFn | None, device: torch.device | None) -> BatchSource:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or isinstance(dataset, str):
        raise UsageError(f"expected a Store or a dataset with a length and indices, and got {dataset!r:.80}")
    if device is None:
        return DatasetSource(dataset, collate_fn, buffers.allocate)
    return OnDevice(partial(DatasetSource, dataset, collate_fn), device)


def store_behind(dataset: Any, by_chunks: bool) -> tuple[Store, list[str]]:
    """A store with the dataset's rows in the dataset's order, and the columns that it reads."""
    if isinstance(dataset, Store):
        return dataset, dataset.columns
    if (
        isinstance(dataset, StoreDataset)
        and (description := dataset.describe_for_loading(by_chunks)) is not None
    ):
        return description.store(), list(description.columns)
    if isinstance(dataset, Subset):
        store, columns = store_behind(dataset.dataset, by_chunks)
        indices: Any = dataset.indices
        if isinstance(indices, list | tuple):
            indices = index_array(indices)
        return store.select(indices[:, 0] if getattr(indices, "ndim", 1) == 2 else indices), columns
    raise UsageError(
        f"a chunked shuffle needs a Store, a dataset of fastimg's or a Subset of one, not {dataset!r:.80}"
    )
