"""Sends each batch that a loader fetches down one of the two paths: the batch path if it can, else the sample path."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, default_collate

from fastimg.augment.plan import Request
from fastimg.augment.program import CannotPlan, Resources, kernels
from fastimg.hooks.generators import this_thread
from fastimg.hooks.loaders import patch_collation, patch_loader
from fastimg.hooks.patching import Function
from fastimg.hooks.pickling import local_resources
from fastimg.store.indexing import checked_rows, index_array, plain_rows
from fastimg.system import this_run
from fastimg.torch.fusion.pipeline import Workers, forget_if_patched, preload
from fastimg.torch.fusion.steps import is_v2, reachable, steps_within
from fastimg.torch.images import to_tensor
from fastimg.torch.parts import PIL_PARTS
from fastimg.torch.serving.batch_path import Batch, Batchable
from fastimg.torch.serving.sample_path import Fetch, History, install_patches, stack_for_collation
from fastimg.torch.serving.timing import LineTimer
from fastimg.torch.serving.torchvision_datasets import TorchvisionAdapter, adapter_for

_UNTIMED = nullcontext()
_MAX_HISTORIES = 16
_histories: dict[int, History] = {}
"""By the dataset's id. A history only saves work, so one that has outlived its dataset does no harm."""


def fetch_batch(dataset: Dataset[object], indices: Sequence[object], collate_fn: Function) -> object:
    """Replaces torch's fetcher for a `DataLoader`. Random numbers come from the libraries' own generators."""
    source = (
        dataset if isinstance(dataset, Batchable) else own_dataset_under(dataset) or _adapter_under(dataset)
    )
    if source is None or (batcher := source._batcher()) is None or not len(indices):
        return by_samples(dataset, indices, collate_fn, history_of(dataset), local_resources)
    length = len(batcher.description)
    if _is_plain_subset(dataset) or (rows := plain_rows(indices, length)) is None:
        rows = rows_under(dataset, index_array(list(indices)), length)
    source._note_rows(rows)
    is_default, batch = collate_fn is default_collate, None
    collated: object = None
    with suppress(CannotPlan):
        if is_default and batcher.fast_path is not None:
            collated = batcher.fast_path(rows)
        else:
            batch = batcher.make(Request.of(rows, 0, this_thread.generators), local_resources())
    if batch is not None:
        collated = batch.collate() if is_default else collate_with(collate_fn, batch, source, local_resources)
    elif collated is None:
        return by_samples(dataset, indices, collate_fn, history_of(dataset), local_resources)
    batcher.count(source._report, len(rows))
    source._report.end_batch()
    return collated


def by_samples(
    dataset: Dataset[object],
    indices: Sequence[Any],
    collate_fn: Function,
    history: History,
    resources: Callable[[], Resources],
) -> object:
    while _is_plain_subset(dataset):
        chosen, dataset = dataset.indices, dataset.dataset
        indices = [chosen[index] for index in indices]
    with Fetch(history, resources, len(indices)) as fetch, _timing_lines(history):
        return fetch.batch(partial(_samples, fetch, dataset, indices), collate_fn)


def _samples(fetch: Fetch, dataset: Dataset[object], indices: Sequence[object]) -> Sequence[object]:
    if together := getattr(dataset, "__getitems__", None):
        return together(indices)
    if adapter := _adapter_under(dataset):
        fetch.opened = adapter.open_ahead(indices)
    samples = dataset._samples_together(indices) if isinstance(dataset, Batchable) else None
    return fetch.fetch_samples(dataset, indices) if samples is None else samples


def collate_with(
    collate_fn: Function, batch: Batch, source: Batchable, resources: Callable[[], Resources]
) -> object:
    """Calls a script's own `collate_fn` with ordinary samples. Any library steps that it calls are fused."""
    size = sum(getattr(field.values, "nbytes", 0) for field in batch.fields)
    with Fetch(history_of(source), resources, len(batch.rows)) as fetch:
        if (description := source._description()) is not None and description.fuse:
            fetch.join(source._report, False, 0)
        return fetch.collate_with(batch.samples(), collate_fn, size)


def _fetch_otherwise(dataset: object, fetch_with_torch: Callable[[], object]) -> object:
    with Fetch(history := history_of(dataset), local_resources, 1), _timing_lines(history):
        return fetch_with_torch()


def _timing_lines(history: History) -> AbstractContextManager[object]:
    return LineTimer() if this_run.is_accelerated and history.is_due_for_timing() else _UNTIMED


def history_of(dataset: object) -> History:
    if (history := _histories.get(id(dataset))) is None:
        history = _histories[id(dataset)] = History()
        for oldest in list(_histories)[:-_MAX_HISTORIES]:
            _histories.pop(oldest, None)
    return history


def own_dataset_under(dataset: object) -> Batchable | None:
    """The fastimg dataset under any plain `Subset`s, or None if it is another kind."""
    while _is_plain_subset(dataset):
        dataset = dataset.dataset
    return dataset if isinstance(dataset, Batchable) else None


def _adapter_under(dataset: object) -> TorchvisionAdapter | None:
    while _is_plain_subset(dataset):
        dataset = dataset.dataset
    return adapter_for(dataset) if this_run.is_accelerated else None


def rows_under(dataset: object, indices: np.ndarray, length: int) -> np.ndarray:
    """Maps indices through any plain `Subset`s, to checked rows of the dataset under them, of `length` rows."""
    while _is_plain_subset(dataset):
        rows, chosen, dataset = checked_rows(indices, len(dataset)), dataset.indices, dataset.dataset
        if isinstance(chosen, np.ndarray | torch.Tensor) and chosen.ndim == 1:
            indices = index_array(chosen[rows.copy()].tolist())
        else:
            indices = index_array(list(map(chosen.__getitem__, rows.tolist())))
    return checked_rows(indices, length)


def _is_plain_subset(dataset: object) -> TypeGuard[Subset[object]]:
    """Whether it is a `Subset` that can be bypassed. A subclass that overrides fetching can't be."""
    kind = type(dataset)
    return (
        issubclass(kind, Subset)
        and kind.__getitem__ is Subset.__getitem__
        and kind.__getitems__ is Subset.__getitems__
    )


def start_epoch(dataset: object, workers: int, are_persistent: bool = True) -> None:
    """Translates the steps that workers will probably call, so that forked ones don't each do that again."""
    forget_if_patched()
    history_of(dataset).translations.clear()
    Workers.are_forked_again = not are_persistent
    if this_run.is_accelerated:
        install_patches(len(sys.modules))
        adapter = _adapter_under(dataset)
        if workers and not (adapter and adapter._batcher()):
            for step in steps_within(dataset):
                preload(step, PIL_PARTS["RGB"])
    for source in reachable(dataset, lambda value: issubclass(type(value), Batchable)):
        description = source._description()  # which also notices a patch of the dataset
        if (
            description is None
            or not workers
            or (source._batcher() is not None and source is own_dataset_under(dataset))
        ):
            continue
        if description.fuse and (parts := description.stored_parts(alone=True)) is not None:
            for step in steps_within(dataset):
                preload(step, (is_v2(step) and description.stored_parts()) or parts)
            if description.has_transforms or source is not dataset:
                kernels()


patch_loader(start_epoch, fetch_batch, _fetch_otherwise)
patch_collation(stack_for_collation, lambda image: to_tensor(np.asarray(image)))
