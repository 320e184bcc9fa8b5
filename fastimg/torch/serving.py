"""Follows a batch's indices through `Subset`s and `ConcatDataset`s to the members that hold the rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.store.array import groups
from fastimg.store.indexing import checked_rows, index_array
from fastimg.torch.callers import is_forwarded
from fastimg.torch.collate import for_collate_fn
from fastimg.torch.concat import ConcatBatch, Share
from fastimg.torch.members import DatasetMember
from fastimg.torch.seeding import UNDRAWN
from fastimg.torch.started_batch import StartedBatch, UnfusedBatch
from fastimg.hooks.pickling import local_resources


class Routable:
    """A dataset of fastimg's own."""

    def _as_member(self) -> DatasetMember:
        """How a loader gets its batches, as the dataset is now."""
        raise NotImplementedError


class FusedConcatDataset(ConcatDataset[Any]):
    """What `a + b` gives: a `ConcatDataset` from which `DataLoader` fetches whole batches."""

    @property
    def __getitems__(self) -> Callable[[list[Any]], Any] | None:
        return partial(fetch, self) if _is_concat(self) and not is_forwarded() else None

    def __add__(self, other: Any) -> "FusedConcatDataset":
        return FusedConcatDataset([self, other])


def fetch(dataset: object, indices: Sequence[object]) -> Any:
    """What `__getitems__` returns."""
    if not len(indices):
        return []
    request = Request.of(np.fromiter(indices, object, len(indices)), UNDRAWN)
    return samples_of(starter(dataset, request)(local_resources()))


def samples_of(started: StartedBatch) -> Any:
    """The batch for a `collate_fn`."""
    return started.fetch() if isinstance(started, UnfusedBatch) else for_collate_fn(started.finish())


def starter(dataset: Any, request: Request) -> Callable[[Resources], StartedBatch]:
    """Reads the dataset's settings now, and leaves the work to a function that any thread may call."""
    if _is_subset(dataset) and _has_fastimg_member(dataset):
        return starter(dataset.dataset, _through_subset(dataset, request))
    if _is_concat(dataset) and _has_fastimg_member(dataset):
        return partial(ConcatBatch, list(_shares(dataset, request, np.arange(len(request.rows)))))
    member = _member(dataset)
    return partial(member.start, member.checked(request))


def members(dataset: object) -> Iterator[DatasetMember]:
    return map(_member, _leaves(dataset))


def _shares(dataset: Any, request: Request, places: np.ndarray) -> Iterator[Share]:
    if _is_subset(dataset):
        yield from _shares(dataset.dataset, _through_subset(dataset, request), places)
    elif _is_concat(dataset):
        rows, ends = checked_rows(request.rows, len(dataset)), dataset.cumulative_sizes
        for number, in_member in groups(np.searchsorted(ends, rows, "right")):
            inner = Request(
                rows[in_member] - (ends[number - 1] if number else 0), request.seed, request.keys[in_member]
            )
            yield from _shares(dataset.datasets[number], inner, places[in_member])
    else:
        member = _member(dataset)
        yield Share(member, member.checked(request), places)


def _through_subset(subset: Subset[object], request: Request) -> Request:
    rows, indices = checked_rows(request.rows, len(subset)), subset.indices
    if isinstance(indices, np.ndarray | torch.Tensor) and indices.ndim == 1:
        return request._replace(rows=index_array(indices[rows.copy()].tolist()))
    return request._replace(rows=index_array(list(map(indices.__getitem__, rows.tolist()))))


def _member(dataset: object) -> DatasetMember:
    if isinstance(dataset, Routable):
        return dataset._as_member()
    return dataset if isinstance(dataset, DatasetMember) else DatasetMember(dataset)


def _leaves(dataset: Any) -> Iterator[object]:
    if _is_subset(dataset):
        yield from _leaves(dataset.dataset)
    elif _is_concat(dataset):
        for inner in dataset.datasets:
            yield from _leaves(inner)
    else:
        yield dataset


def _has_fastimg_member(dataset: object) -> bool:
    return any(isinstance(leaf, Routable) for leaf in _leaves(dataset))


def _is_subset(dataset: object) -> bool:
    """Whether it is a `Subset` that fetches as torch's does. A subclass that overrides that must be called."""
    kind = type(dataset)
    return (
        issubclass(kind, Subset)
        and kind.__getitem__ is Subset.__getitem__
        and kind.__getitems__ is Subset.__getitems__
    )


def _is_concat(dataset: object) -> bool:
    kind = type(dataset)
    fetches_plainly = getattr(kind, "__getitems__", None) in (None, FusedConcatDataset.__getitems__)
    return (
        issubclass(kind, ConcatDataset) and kind.__getitem__ is ConcatDataset.__getitem__ and fetches_plainly
    )
