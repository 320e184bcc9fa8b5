"""What `Loader` needs to know about a torch dataset."""

import copy
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from fastimg.errors import UsageError
from fastimg.loading.prefetch import BatchSource
from fastimg.store.store import Store
from fastimg.torch.batches import SampleBatches
from fastimg.torch.dataset import FastImageDataset, subset_rows
from fastimg.torch.devices import OnDevice


def unwrapped(dataset: Any) -> Any:
    """`dataset`, with `Subset`s of a `FastImageDataset` turned into selections."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or isinstance(dataset, str):
        raise UsageError(f"expected a Store or a dataset with a length and indices, and got {dataset!r:.80}")
    if type(dataset) is Subset:
        inner = unwrapped(dataset.dataset)
        if isinstance(inner, FastImageDataset) and inner.__getitems__ is not None:
            return inner.select(subset_rows(dataset.indices))
    return dataset


def store_behind(dataset: Any) -> tuple[Store, list[str]]:
    """A store with the dataset's rows in the dataset's order, and the columns that it reads."""
    if isinstance(dataset, Store):
        return dataset, dataset.columns
    if isinstance(dataset, FastImageDataset):
        used = [name for name in (dataset._image, dataset._target) if name is not None]
        return dataset.store, dataset.store.columns if dataset._as_dict or dataset.batch_transform else used
    if isinstance(dataset, Subset):
        store, columns = store_behind(dataset.dataset)
        return store.select(subset_rows(dataset.indices)), columns
    raise UsageError(
        f"a chunked shuffle needs a Store, a FastImageDataset or a Subset of one, not {dataset!r:.80}"
    )


def note_chunked(dataset: Any) -> None:
    """Its batches look scattered, but need no warning about a full shuffle."""
    if isinstance(dataset, Subset):
        note_chunked(dataset.dataset)
    elif isinstance(dataset, FastImageDataset):
        dataset._read_by_chunks = True


def batch_source(dataset: Any, device: torch.device | None) -> BatchSource:
    dataset = unwrapped(dataset)
    can_batch = isinstance(dataset, FastImageDataset) and dataset.__getitems__ is not None
    source = (copy.copy(dataset._batches()) if can_batch else None) or SampleBatches(dataset)
    return source if device is None else OnDevice(source, device)
