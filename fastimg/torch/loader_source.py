"""What `Loader` needs of a torch dataset: its batches, and the store behind it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, Subset, default_collate

from fastimg.access.store import Store
from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.errors import UsageError
from fastimg.loading.generators import batch_seed, seeded
from fastimg.loading.prefetch import BatchJob, CollateFn, Ready, Task
from fastimg.store.indexing import index_array
from fastimg.torch.serving import members, samples_of, starter
from fastimg.torch.started_batch import StartedBatch, UnfusedBatch
from fastimg.torch.store_dataset import StoreDataset
from fastimg.hooks.pickling import buffers


class DatasetSource:
    buffers = buffers

    def __init__(self, dataset: Any, collate_fn: CollateFn | None) -> None:
        if (
            isinstance(dataset, IterableDataset)
            or not hasattr(dataset, "__len__")
            or isinstance(dataset, str)
        ):
            raise UsageError(
                f"expected a Store or a dataset with a length and indices, and got {dataset!r:.80}"
            )
        self._dataset = dataset
        self._collate_fn = None if collate_fn is default_collate else collate_fn

    def batches_per_task(self, batch_size: int) -> int:
        if self._collate_fn is not None:
            return 1
        return min(member.batches_per_task(batch_size) for member in members(self._dataset))

    def job(self, task: Task, resources: Resources) -> BatchJob:
        return partial(self._start, task, starter(self._dataset, task.request), resources)

    def _start(
        self, task: Task, start: Callable[[Resources], StartedBatch], resources: Resources
    ) -> list[Callable[[], object]]:
        started = start(resources)
        if not started.runs_user_code and self._collate_fn is None:
            return list(map(Ready, map(started.finish().collate, task.batches)))
        if len(task.batches) == 1:
            return [partial(self._finish, started, batch_seed(task.request))]
        # User code was not expected when the task was cut, and each batch has to have its own seed.
        return [partial(self._make_alone, task.request.part(places), resources) for places in task.batches]

    def _finish(self, started: StartedBatch, seed: int) -> object:
        with seeded(seed):
            if self._collate_fn is None and not isinstance(started, UnfusedBatch):
                return started.finish().collate()
            return (self._collate_fn or default_collate)(samples_of(started))

    def _make_alone(self, request: Request, resources: Resources) -> object:
        return self._finish(starter(self._dataset, request)(resources), batch_seed(request))


def store_behind(dataset: object, by_chunks: bool) -> tuple[Store, list[str]]:
    """A store with the dataset's rows in the dataset's order, and the columns that it reads."""
    if isinstance(dataset, Store):
        return dataset, dataset.columns
    if (
        isinstance(dataset, StoreDataset)
        and (description := dataset._describe_for_loading(by_chunks)) is not None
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
