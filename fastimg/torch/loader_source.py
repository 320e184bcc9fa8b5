"""The torch side of `Loader`: making batches from a torch dataset, and finding the store behind one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset, default_collate

from fastimg.access.store import Store
from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.errors import UsageError
from fastimg.hooks.pickling import buffers
from fastimg.loading.batches import SizeMismatch
from fastimg.loading.prefetch import BatchJob, CollateFn, Ready, Task
from fastimg.loading.seeding import batch_seed, seeded
from fastimg.store.indexing import index_array
from fastimg.torch.datasets.base import StoreDataset
from fastimg.torch.serving import dispatch
from fastimg.torch.serving.batch_path import Batchable, Batcher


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
        self._collate_fn = collate_fn or default_collate
        self._source = dispatch.own_dataset_under(dataset)
        dispatch.start_epoch(dataset, 0)

    def batches_per_task(self, batch_size: int) -> int:
        batcher = self._source._batcher() if self._source is not None else None
        is_whole = batcher is not None and self._collate_fn is default_collate
        return batcher.maker.batches_per_task(batch_size) if batcher and is_whole else 1

    def job(self, task: Task, resources: Resources) -> BatchJob:
        if self._source is None or (batcher := self._source._batcher()) is None:
            return partial(self._by_samples, task, resources)
        request = task.request._replace(
            rows=dispatch.rows_under(self._dataset, task.request.rows, len(batcher.description))
        )
        return partial(self._by_batch, self._source, batcher, task, request, resources)

    def _by_batch(
        self, source: Batchable, batcher: Batcher, task: Task, request: Request, resources: Resources
    ) -> list[Callable[[], object]]:
        try:
            batch = batcher.make(request, resources)
        except SizeMismatch:
            return self._by_samples(task, resources)
        batcher.count(source._report, len(request.rows))
        if self._collate_fn is default_collate:
            return list(map(Ready, map(batch.collate, task.batches)))
        collate = partial(dispatch.collate_with, self._collate_fn, batch, source, lambda: resources)
        return [partial(_with_seed, task.request, collate)]

    def _by_samples(self, task: Task, resources: Resources) -> list[Callable[[], object]]:
        """Leaves all the work to the caller's thread, as user code may expect to run there."""
        rest = self._collate_fn, dispatch.history_of(self._dataset), lambda: resources
        return [
            partial(
                _with_seed, request, partial(dispatch.by_samples, self._dataset, request.rows.tolist(), *rest)
            )
            for request in map(task.request.part, task.batches)
        ]


def _with_seed(request: Request, make: Callable[[], object]) -> object:
    with seeded(batch_seed(request)):
        return make()


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def manual_seed() -> int | None:
    """The seed that the script gave `torch.manual_seed`, or None. torch's default seed is 64 random bits."""
    seed = torch.initial_seed()
    return seed if seed < 2**48 else None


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
