"""`FastImageDataset`: a store as a torchvision dataset."""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from fastimg.augment.program import kernels
from fastimg.errors import RowError, UsageError
from fastimg.loading.batches import stored_form
from fastimg.store.indexing import as_array, out_of_range, plain_rows, resolve, resolve_rows
from fastimg.store.opening import is_store_at
from fastimg.store.opening import open as open_store
from fastimg.store.store import Store, image_column, target_column
from fastimg.torch.batches import DatasetBatches
from fastimg.torch.columns import Cells
from fastimg.torch.explain import WORKERS_ADVICE, Explanation, explanation
from fastimg.torch.images import IMAGE_TYPES, PixelArray
from fastimg.torch.pipeline import Pipeline
from fastimg.torch.translate import Steps, is_v2
from fastimg.units import listing

Transform = Callable[..., Any] | None
_FIND: Any = "<find>"
_DERIVED = ("_cells", "_pair", "_set_up")


class FastImageDataset(Dataset[Any]):
    """Items are `(image, target)`, as in torchvision. docs/reference.md describes the arguments."""

    _read_by_chunks = False
    _set_up: tuple[Steps | None, DatasetBatches | None] = None, None
    """What makes batches, and the steps that it was made for. Assigning any attribute drops it."""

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

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: Any) -> Any:
        row = index if type(index) is int else self._row(index)
        if self._as_dict or self.batch_transform is not None:
            return self._dicts([self._row(row)])[0]
        images, targets = self._pair
        try:
            image = images.wrap(images.stored[row])
            target = None if targets is None else targets.value(row)
        except (IndexError, OverflowError):
            raise out_of_range(row, len(self)) from None
        if not (self.transform is None and self.target_transform is None and self.transforms is None):
            image, target = self._transformed(row, image, target)
        return image if targets is None else (image, target)

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], Any] | None:
        """torch's hook for fetching a batch at once; off wherever it would skip somebody's `__getitem__`."""
        overridden = type(self).__getitem__ is not FastImageDataset.__getitem__
        forwarded = sys._getframe(1).f_code.co_name in ("__getattr__", "__getattribute__")
        return self._fetch if self.batched and not overridden and not forwarded else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __repr__(self) -> str:
        steps = ("transform", "target_transform", "transforms", "batch_transform")
        lines = [f"{type(self).__name__} of {self.store!r}"]
        return "\n".join(
            lines + [f"{name}: {getattr(self, name)!r}" for name in steps if getattr(self, name)]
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
        for name in _DERIVED:
            vars(self).pop(name, None)

    def select(self, rows: Any) -> Self:
        """An independent dataset of the given rows: indices, a slice or a boolean mask."""
        chosen = resolve_rows(rows, len(self))
        other, edited = copy.copy(self), self._edited_targets
        other.store = self.store.select(chosen)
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

    def explain(self) -> str:
        """Which steps run fused, and why the others don't. It tries them on the first row."""
        if self.__getitems__ is None:
            reason: str | None = (
                "batched=False" if not self.batched else f"{type(self).__name__} overrides __getitem__"
            )
        else:
            reason = self._why_per_sample()
        if reason is not None:
            return Explanation(f"Nothing is fused, because {reason}.\n{WORKERS_ADVICE}")
        batches = self._batches()
        return explanation(batches.pipeline if batches and len(self) else None)

    @cached_property
    def _cells(self) -> dict[str, Cells]:
        edited = {self._target: self._edited_targets}
        return {
            name: Cells(self.store[name], self._image_type, edited.get(name)) for name in self.store.columns
        }

    @cached_property
    def _pair(self) -> tuple[Any, Cells | None]:
        return self._cells[self._image or image_column(self.store)], self._cells.get(self._target)  # type: ignore[arg-type]

    def _target_name(self) -> str:
        if self._target is None:
            raise AttributeError(
                f"this dataset has no targets; name one of {listing(self.store.columns)} with target="
            )
        return self._target

    def _row(self, index: Any) -> int:
        row = resolve(index, len(self))
        if not isinstance(row, int):
            if _is_lone(index) and len(row) == 1:
                return int(row[0])
            raise RowError(
                f"a dataset takes one index, not {index!r:.80}; for several rows use dataset.select"
            )
        return row

    def _transformed(self, row: int, image: Any, target: Any) -> tuple[Any, Any]:
        images, targets = self._pair
        if self._image_type == "numpy":
            image, target = images.own_value(row), targets and targets.own_value(row)
        if self.transforms is not None:
            if targets is not None and targets.column.spec.kind == "mask" and is_v2(self.transforms):
                target = targets.as_mask(row)
            image, target = self.transforms(image, target)
        if self.transform is not None:
            image = list(map(self.transform, image)) if images.is_list else self.transform(image)
        if self.target_transform is not None and targets is not None:
            target = self.target_transform(target)
        return image, target

    def _dicts(self, rows: list[int]) -> list[dict[str, Any]]:
        samples = [{name: cells.value(row) for name, cells in self._cells.items()} for row in rows]
        if self._has_transforms():
            image = self._pair[0].column.spec.name
            for row, sample in zip(rows, samples, strict=True):
                sample[image], target = self._transformed(row, sample[image], sample.get(self._target or ""))
                if self._target is not None:
                    sample[self._target] = target
        if self.batch_transform is None:
            return samples
        batch = self.batch_transform({name: [sample[name] for sample in samples] for name in self._cells})
        if not hasattr(batch, "items") or any(len(values) != len(rows) for values in batch.values()):
            raise UsageError(f"batch_transform must return a mapping of columns with {len(rows)} values each")
        return [{name: values[place] for name, values in batch.items()} for place in range(len(rows))]

    def _has_transforms(self) -> bool:
        return not (self.transform is None and self.target_transform is None and self.transforms is None)

    def _why_per_sample(self) -> str | None:
        """Why the transforms can't be run a batch at a time, if they can't."""
        if self.batch_transform is not None:
            return "batch_transform takes lists of samples"
        if self.transform is None and self.transforms is None:
            return None
        if not self.fuse:
            return "fuse=False"
        if self._pair[0].is_list:
            return "each row has a list of images"
        if self.transforms is None:
            return None
        if self.transform is not None or self.target_transform is not None or self._target is None:
            return "transforms= is fused only on its own, and with a target"
        return None if is_v2(self.transforms) else "transforms= is not a torchvision v2 transform"

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop("_set_up", None)
        super().__setattr__(name, value)
        if name in ("transform", "transforms") and value is not None and self._may_fuse():
            kernels()  # now, so that forked workers inherit them instead of each loading its own

    def _may_fuse(self) -> bool:
        """False too for a subclass that sets its transform before calling `__init__`."""
        return getattr(self, "fuse", False) and getattr(self, "batched", False)

    def _batches(self) -> DatasetBatches | None:
        """None where samples have to be made one by one."""
        steps, batches = self._set_up
        if steps is None or not steps.are_current():
            joint, batches, pipeline = self.transforms is not None, None, None
            steps = Steps(self.transforms if joint else self.transform, joint)
            if self._why_per_sample() is None:
                if steps.flat or self._gains_from_kernels():
                    images, targets = self._pair
                    pipeline = Pipeline(steps.flat, images, targets if joint else None, self.channels_last)
                batches = DatasetBatches(self, pipeline)
            vars(self)["_set_up"] = steps, batches
        return batches

    def _gains_from_kernels(self) -> bool:
        """With no transform, colour images still need their channels moved to the front."""
        form = stored_form(self.store[self._image]) if self._image and self.fuse else None
        return form is not None and form.channels > 1 and self._image_type != "numpy"

    def _fetch(self, indices: Sequence[int]) -> Any:
        # A sampler's batch, with transforms that are as they were, needs none of the checks below.
        steps, batches = self._set_up
        if steps and batches and (batches.is_untransformed or steps.are_current()):
            rows = plain_rows(indices, batches.length)
            if rows is not None:
                return batches.fetch(rows)
        try:
            rows = as_array(resolve_rows(indices, len(self.store)))
        except RowError:
            if (flat := subset_rows(indices)) is indices:
                raise
            rows = as_array(resolve_rows(flat, len(self.store)))
        if len(rows) and (batches := self._batches()) is not None:
            return batches.fetch(rows)
        if self.batch_transform is not None:
            return self._dicts(rows.tolist())
        return [self[row] for row in rows.tolist()]


def subset_rows(indices: Any) -> Any:
    """A `Subset`'s indices as one list: those from `mask.nonzero()` are each a tensor of one number."""
    return torch.cat(list(indices)) if len(indices) and _is_lone(indices[0]) else indices


def _is_lone(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.shape == (1,)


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
