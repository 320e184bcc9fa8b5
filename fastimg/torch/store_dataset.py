"""What `FastImageDataset` and `ImageFolder` share: describing themselves, and serving whole batches."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import Dataset

from fastimg.augment.plan import Request
from fastimg.errors import RowError
from fastimg.loading.chunks import exceeds_memory, warn_of_full_shuffle
from fastimg.store.indexing import checked_rows, index_array, plain_rows, resolve
from fastimg.torch.batch_path import Batcher
from fastimg.torch.callers import is_forwarded
from fastimg.torch.dataset_batch import start_batch
from fastimg.torch.description import Description
from fastimg.torch.report import explain
from fastimg.torch.members import DatasetMember
from fastimg.torch.preloading import load_kernels
from fastimg.torch.serving import FusedConcatDataset, Routable, fetch, samples_of
from fastimg.torch.seeding import UNDRAWN
from fastimg.torch.short_path import FusedPairs, StoredPairs, short_path
from fastimg.torch.steps import Transform
from fastimg.torch.subclass import in_progress, serving
from fastimg.hooks.pickling import local_resources

# The attributes that are worked out from the settings, and so are neither pickled nor kept when those change.
_DERIVED = tuple(
    f"_StoreDataset__{name}" for name in ("description", "settings", "batcher", "pairs", "is_too_large")
)


class StoreDataset(Routable, Dataset[Any]):
    """Its own attributes have mangled names, so that they can't clash with those of a user's subclass."""

    batched = True
    """False makes `DataLoader` fetch one item at a time."""
    transform: Transform | None = None
    _DESCRIBED: ClassVar[tuple[str, ...]]
    """The attributes that `_describe_samples` reads."""
    __read_settings: ClassVar[Callable[[object], object]]
    __has_properties: ClassVar[bool]
    __description: Description | None = None
    __settings: object = None
    __batcher: Batcher | None = None
    __pairs: StoredPairs | FusedPairs | None = None
    __is_too_large = False
    __is_initialised = False
    __is_read_by_chunks = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.__read_settings = attrgetter(*cls._DESCRIBED)
        cls.__has_properties = any(hasattr(getattr(cls, name, None), "__set__") for name in cls._DESCRIBED)

    def _describe_samples(self) -> Description | None:
        """None leaves the samples to the `__getitem__` of the next parent class."""
        raise NotImplementedError

    def _finish_initialising(self) -> None:
        self.__is_initialised = True
        self.__load_kernels()

    def __getitem__(self, index: Any) -> Any:
        description = self.__description
        # Comparing all the settings would cost a tenth of an item.
        if description is None or self.__has_properties or self.transform is not description.transform:  # noqa: SIM102
            if (description := self.__current_description()) is None:
                return super().__getitem__(index)
        row = index if type(index) is int else _row(index, len(description))
        if in_progress and (serve := serving(self)):
            return serve(description, row)
        return description.sample(row)

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], Any] | None:
        """torch's hook for fetching a batch at once. A wrapper must not have it, as that would skip its code."""
        return self.__fetch if self.batched and not is_forwarded() else None

    def __add__(self, other: Any) -> FusedConcatDataset:
        return FusedConcatDataset([self, other])

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in self._DESCRIBED:
            self._forget_description()
        if name in ("transform", "transforms") and self.__is_initialised:
            self.__load_kernels()

    def _forget_description(self) -> None:
        for name in _DERIVED:
            vars(self).pop(name, None)

    def explain(self) -> str:
        """Says which steps of the transform run fused, and why the others don't. It tries them on the first row.

        Example:
            print(dataset.explain())
        """
        return explain(self._as_member())

    def _as_member(self) -> DatasetMember:
        if not self.batched or type(self).__getitems__ is not StoreDataset.__getitems__:
            return DatasetMember(self)
        return DatasetMember(
            self, self.__current_batcher(), type(self).__getitem__ is not StoreDataset.__getitem__
        )

    def _describe_for_loading(self, by_chunks: bool) -> Description | None:
        """For a `Loader` or a sampler. `by_chunks` silences the warning of a full shuffle, which its rows resemble."""
        if by_chunks:
            self.__is_read_by_chunks, self.__is_too_large = True, False
        return self.__current_description()

    def __current_description(self) -> Description | None:
        """Assigning a setting drops the description. This also notices a property, or a change through `vars`."""
        settings = None
        try:
            is_current = (settings := type(self).__read_settings(self)) == self.__settings
        except (AttributeError, ValueError, RuntimeError):  # a setting is missing, or is another array
            is_current = False
        if not is_current:
            self._forget_description()
            self.__description, self.__settings = self._describe_samples(), settings
        return self.__description

    def __current_batcher(self) -> Batcher | None:
        description, batcher = self.__current_description(), self.__batcher
        if batcher is not None and (batcher.steps.transform is None or batcher.steps.are_current()):
            return batcher
        if description is not None:
            batcher = Batcher(description)
            columns = (served.column for served in description.columns.values())
            self.__is_too_large = not self.__is_read_by_chunks and exceeds_memory(columns)
            self.__pairs, self.__batcher = short_path(batcher), batcher
        return batcher

    def __fetch(self, indices: Sequence[Any]) -> Any:
        if (batcher := self.__current_batcher()) is None:
            return [self[index] for index in indices]
        if type(self).__getitem__ is not StoreDataset.__getitem__:
            return fetch(DatasetMember(self, batcher, is_subclass=True), indices)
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
        return samples_of(start_batch(batcher, Request.of(rows, UNDRAWN), local_resources()))

    def __load_kernels(self) -> None:
        """Loads them now, so that forked workers inherit them instead of each loading its own."""
        # A subclass's property may need what its `__init__` has yet to set.
        description = None if self.__has_properties else self.__current_description()
        if description is None or description.image is None or not (self.batched and description.fuse):
            return
        transform = (
            description.batch_transform
            if description.image_transform is None
            else description.image_transform
        )
        if transform is not None:
            load_kernels(transform, description.transforms is not None, description)


def _row(index: object, length: int) -> int:
    row = resolve(index, length)
    if isinstance(row, int):
        return row
    if getattr(index, "shape", None) == (1,) and not isinstance(index, np.ndarray) and len(row) == 1:
        return int(row[0])  # a tensor from `mask.nonzero()`, which a list takes too
    raise RowError(f"a dataset takes one index, not {index!r:.80}; for several rows use dataset.select")
