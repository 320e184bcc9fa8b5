"""What `FastImageDataset` and `ImageFolder` share: describing themselves, and serving whole batches."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import Dataset

from fastimg.augment.plan import Request
from fastimg.errors import RowError
from fastimg.loading.chunks import exceeds_memory, warn_of_full_shuffle
from fastimg.store.indexing import checked_rows, index_array, plain_rows, resolve
from fastimg.torch.batcher import Batcher
from fastimg.torch.description import Description
from fastimg.torch.explain import explain
from fastimg.torch.frames import is_forwarded
from fastimg.torch.generators import UNDRAWN
from fastimg.torch.members import Member
from fastimg.torch.pairs import FusedPairs, StoredPairs, short_path
from fastimg.torch.routing import FusedConcatDataset, Routable, fetch, samples_of
from fastimg.torch.steps import Steps
from fastimg.torch.subclass import in_progress, serving
from fastimg.torch.workers import local_resources

_DERIVED = tuple(f"_StoreDataset__{name}" for name in ("description", "batcher", "pairs", "is_too_large"))
_loaded: set[tuple[object, ...]] = set()


class StoreDataset(Routable, Dataset[Any]):
    """Its own attributes have mangled names, so that they can't clash with those of a user's subclass."""

    batched = True
    """False makes `DataLoader` fetch one item at a time."""
    _DESCRIBED: ClassVar[frozenset[str]]
    """The attributes that `_describe_samples` reads. Assigning one takes effect at once."""
    __batcher: Batcher | None = None
    __pairs: StoredPairs | FusedPairs | None = None
    __is_initialised = False
    __is_read_by_chunks = False

    def _describe_samples(self) -> Description:
        raise NotImplementedError

    def _finish_initialising(self) -> None:
        self.__is_initialised = True
        self.__load_kernels()

    def __getitem__(self, index: Any) -> Any:
        description = self.__description
        row = index if type(index) is int and not description.as_dict else _row(index, len(description))
        if in_progress and (serve := serving(self)):
            return serve(description, row)
        return description.sample(row)

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], Any] | None:
        """torch's hook for fetching a batch at once. A wrapper must not have it, as that would skip its code."""
        return self.__fetch if self.batched and not is_forwarded() else None

    def __add__(self, other: Any) -> FusedConcatDataset:
        return FusedConcatDataset([self, other])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for derived in _DERIVED if name in self._DESCRIBED else ():
            vars(self).pop(derived, None)
        if name in ("transform", "transforms") and self.__is_initialised:
            self.__load_kernels()

    def explain(self) -> str:
        """Which steps run fused, and why the others don't. It tries them on the first row."""
        return explain(self.as_member())

    def as_member(self) -> Member:
        if not self.batched or type(self).__getitems__ is not StoreDataset.__getitems__:
            return Member(self)
        return Member(self, self.__current_batcher(), type(self).__getitem__ is not StoreDataset.__getitem__)

    def describe_for_loading(self, by_chunks: bool) -> Description:
        """Batches that come `by_chunks` look scattered, but need no warning about a full shuffle."""
        if by_chunks:
            self.__is_read_by_chunks, self.__is_too_large = True, False
        return self.__description

    @cached_property
    def __description(self) -> Description:
        return self._describe_samples()

    @cached_property
    def __is_too_large(self) -> bool:
        columns = (own.column for own in self.__description.columns.values())
        return not self.__is_read_by_chunks and exceeds_memory(columns)

    def __current_batcher(self) -> Batcher:
        batcher = self.__batcher
        if batcher is None or not batcher.steps.are_current():
            batcher = Batcher(self.__description)
            self.__pairs, self.__batcher = short_path(batcher), batcher
        return batcher

    def __fetch(self, indices: Sequence[Any]) -> Any:
        batcher = self.__current_batcher()
        if type(self).__getitem__ is not StoreDataset.__getitem__:
            return fetch(Member(self, batcher, is_subclass=True), indices)
        pairs = self.__pairs
        length = len(batcher.description) if pairs is None else pairs.length
        if (rows := plain_rows(indices, length)) is None:
            if not len(indices):
                return []
            rows = checked_rows(index_array(list(indices)), length)
        if self.__is_too_large and (rows[1:] < rows[:-1]).any():
            self.__is_too_large = False
            warn_of_full_shuffle(batcher.description.path)
        if pairs is not None:
            return pairs.fetch(rows)
        return samples_of(batcher.start(Request.of(rows, UNDRAWN), local_resources()))

    def __load_kernels(self) -> None:
        """Now, so that forked workers inherit them instead of each loading its own."""
        description = self.__description
        if description.image is None or not self.batched or description.why_per_sample():
            return
        # A subclass may assign a transform for every sample, so this has to be cheap the second time.
        steps = Steps(description.image_transform, description.transforms is not None).flat
        if steps and (kinds := (description.image.image_type, *map(type, steps))) not in _loaded:
            _loaded.add(kinds)
            if (batcher := self.__current_batcher()).inputs is not None:
                batcher.pipeline.load_kernels(batcher.inputs)


def _row(index: Any, length: int) -> int:
    row = resolve(index, length)
    if isinstance(row, int):
        return row
    if getattr(index, "shape", None) == (1,) and not isinstance(index, np.ndarray) and len(row) == 1:
        return int(row[0])  # a tensor from `mask.nonzero()`, which a list takes too
    raise RowError(f"a dataset takes one index, not {index!r:.80}; for several rows use dataset.select")
