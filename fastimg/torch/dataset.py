"""`FastImageDataset`: a store as a torchvision dataset."""

import copy
import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from fastimg.errors import UsageError
from fastimg.store.indexing import as_array, resolve_rows
from fastimg.store.opening import is_store_at
from fastimg.store.opening import open as open_store
from fastimg.store.store import Store, image_column, target_column
from fastimg.torch.base import StoreDataset
from fastimg.torch.columns import EditedColumn, SampleColumn
from fastimg.torch.description import Description
from fastimg.torch.images import IMAGE_TYPES
from fastimg.torch.pixel_array import PixelArray
from fastimg.units import listing

Transform = Callable[..., Any] | None
_FIND: Any = "<find>"
_TRANSFORMS = ("transform", "target_transform", "transforms", "batch_transform")


class FastImageDataset(StoreDataset):
    """Items are `(image, target)`, as in torchvision. docs/reference.md describes the arguments."""

    _DESCRIBED = (*_TRANSFORMS, "store", "fuse", "channels_last")

    def __init__(
        self,
        source: Any,
        split: str | None = None,
        transform: Transform = None,
        target_transform: Transform = None,
        transforms: Transform = None,
        *,
        image: str | None = None,
        target: str | None = _FIND,
        image_type: str = "pil",
        as_dict: bool = False,
        batch_transform: Transform = None,
        channels_last: bool = False,
        fuse: bool = True,
        batched: bool = True,
        **options: Any,
    ) -> None:
        if image_type not in IMAGE_TYPES:
            raise UsageError(f"image_type must be one of {listing(IMAGE_TYPES)}, not {image_type!r}")
        if transforms is not None and (transform is not None or target_transform is not None):
            raise UsageError("give either transforms=, or transform= and target_transform=, not both")
        _refuse_torchvision_arguments(split, options)
        source = _loaded(source, split, options)
        self.store: Store = source
        self.target_transform = target_transform
        self.batch_transform = batch_transform
        self.channels_last = channels_last
        self.fuse = fuse
        self.batched = batched
        self._image_type = image_type
        self._as_dict = as_dict
        self._edited_targets: Any = None
        # A dict has every column, so it needs to know which is which only to transform them.
        wants_dict = as_dict or batch_transform is not None
        self._image = _column_name(
            source,
            image or _FIND,
            lambda: image_column(source),
            not wants_dict or bool(transform or transforms),
        )
        if self._image is not None and source[self._image].spec.kind not in ("image", "mask"):
            raise UsageError(f"image={image!r} names a column that holds no images")
        self._target = _column_name(
            source,
            target,
            lambda: target_column(source, self._image or ""),
            not wants_dict or bool(target_transform or transforms),
        )
        self.classes: list[str] | None = None if self._target is None else source[self._target].classes
        self.transform = transform
        self.transforms = transforms
        self._finish_initialising()

    def __len__(self) -> int:
        return len(self.store)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "store" and value is not vars(self).get("store", value):
            self._replace_store(value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} of {self.store!r}"]
        return "\n".join(
            lines + [f"{name}: {getattr(self, name)!r}" for name in _TRANSFORMS if getattr(self, name)]
        )

    @property
    def class_to_idx(self) -> dict[str, int] | None:
        return None if self.classes is None else {name: index for index, name in enumerate(self.classes)}

    @property
    def data(self) -> Any:
        """The pixels, read-only: an array where they lie in one file, otherwise the store's column."""
        column = self.store[self._image or image_column(self.store)]
        return column if (whole := column.whole()) is None else whole.view(PixelArray)

    @data.setter
    def data(self, _: Any) -> None:
        raise UsageError(
            "dataset.data is read-only. To keep only some rows, use dataset.select(indices_or_mask)."
        )

    @property
    def targets(self) -> Any:
        """A tensor of numeric labels, or a list of others. Edits change this dataset, never the store."""
        column = self.store[self._target_name()]
        if column.spec.kind in ("image", "mask"):
            return column
        if self._edited_targets is None:
            self.targets = column[:]
        values = self._edited_targets
        return torch.from_numpy(values) if isinstance(values, np.ndarray) else values

    @targets.setter
    def targets(self, values: Any) -> None:
        if self.store[self._target_name()].spec.kind in ("image", "mask"):
            raise UsageError("targets that are images can't be replaced; use target_transform=")
        if len(values) != len(self):
            raise UsageError(
                f"got {len(values):,} targets for {len(self):,} rows. "
                "To keep only some rows, use dataset.select(indices_or_mask)."
            )
        self._edited_targets = _own_copy(values)
        self._forget_description()

    def select(self, rows: Any) -> Self:
        """An independent dataset of the given rows: indices, a slice or a boolean mask."""
        chosen = resolve_rows(rows, len(self))
        other, edited = copy.copy(self), self._edited_targets
        other._edited_targets, other.store = None, self.store.select(chosen)
        other.classes = copy.copy(self.classes)
        if isinstance(edited, np.ndarray):
            other._edited_targets = edited[as_array(chosen)]
        elif edited is not None:
            other._edited_targets = [edited[row] for row in chosen]
        return other

    def with_transform(self, transform: Transform) -> Self:
        """An independent dataset of the same rows, with `transform` in place of this one's image transforms."""
        other = self.select(slice(None))
        other.transform, other.transforms = transform, None
        return other

    def _describe_samples(self) -> Description:
        store, as_dict = self.store, self._as_dict or self.batch_transform is not None
        image = self._image
        if image is None and (not as_dict or self.transform or self.target_transform or self.transforms):
            image = image_column(store)
        columns = {}
        for name in store.columns if as_dict else filter(None, (image, self._target)):
            is_edited = name == self._target and self._edited_targets is not None
            column = EditedColumn(store[name], self._edited_targets) if is_edited else store[name]
            columns[name] = SampleColumn(column, self._image_type)
        return Description(
            store.path,
            lambda: store,
            columns,
            columns.get(image or ""),
            columns.get(self._target or ""),
            self.transform,
            self.target_transform,
            self.transforms,
            self.batch_transform,
            as_dict=as_dict,
            fuse=self.fuse,
            channels_last=self.channels_last,
        )

    def _replace_store(self, store: Store) -> None:
        """`targets` and `classes` go with the store that they came from."""
        if not isinstance(store, Store):
            raise UsageError(f"dataset.store must be a Store, not {store!r:.80}")
        column = store[self._target] if self._target else None
        edited = self._edited_targets
        if edited is not None and not _are_equal(edited, _own_copy(self.store[self._target][:])):
            raise UsageError(
                "this dataset's targets were edited, and wouldn't belong to another store's rows. "
                "To keep only some rows, use dataset.select(indices_or_mask)."
            )
        self._edited_targets = None
        if column is not None and column.classes != self.store[self._target].classes:
            self.classes = column.classes

    def _target_name(self) -> str:
        if self._target is None:
            raise AttributeError(
                f"this dataset has no targets; name one of {listing(self.store.columns)} with target="
            )
        return self._target


def _are_equal(first: np.ndarray | list[Any], second: np.ndarray | list[Any]) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _refuse_torchvision_arguments(split: Any, options: dict[str, Any]) -> None:
    """Says what becomes of the arguments that stay behind when only the class's name is changed."""
    advice = []
    if callable(split):
        advice.append("the second argument is the split, so pass a transform as transform=")
    if isinstance(split, bool) or "train" in options:
        train = options.get("train", split)
        advice.append(f'write split="{"train" if train else "test"}" in place of train={train!r}')
    if "download" in options:
        advice.append('leave out download=: a Hub id such as "ylecun/mnist" is downloaded when it is needed')
    if advice:
        raise UsageError("; and ".join(advice))


def _loaded(source: Any, split: str | None, options: dict[str, Any]) -> Store:
    if isinstance(source, str | os.PathLike) and not options and is_store_at(os.fspath(source)):
        return open_store(source, split)  # without importing the converter
    from fastimg.cache.load import load

    return load(source, split, **options)


def _column_name(store: Store, given: str | None, find: Callable[[], str | None], needed: bool) -> str | None:
    if given != _FIND:
        return None if given is None else store[given].spec.name
    try:
        return find()
    except UsageError:
        if needed:
            raise
        return None


def _own_copy(values: Any) -> np.ndarray | list[Any]:
    """Numbers as an array that a memoryview can index, and anything else as a list."""
    try:
        array = np.array(values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else values)
    except ValueError:
        return list(values)
    if array.dtype.kind not in "biuf":
        return list(values)
    if array.ndim == 1 and array.dtype.kind != "b":
        return array.astype(
            np.promote_types(array.dtype, np.float32) if array.dtype.kind == "f" else np.int64
        )
    return array
