"""`FastImageDataset`: a store as a torchvision dataset."""

import copy
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
import torch

from fastimg.access.store import Store
from fastimg.access.store import open as open_store
from fastimg.errors import UsageError
from fastimg.format.columns import tensor_fields
from fastimg.options import LoadOptions, shows_options
from fastimg.store.boxes import objects_column
from fastimg.store.indexing import as_array, resolve_rows
from fastimg.store.opening import is_store_at
from fastimg.store.roles import image_column, target_column
from fastimg.store.splits import split_names
from fastimg.system.units import listing
from fastimg.torch.datasets.base import StoreDataset
from fastimg.torch.fusion.steps import Transform, takes_tv_tensors
from fastimg.torch.images import IMAGE_TYPES, NUMPY, TENSOR
from fastimg.torch.samples.albumentations import is_albumentations
from fastimg.torch.samples.columns import EditedColumn, SampleColumn
from fastimg.torch.samples.description import Description
from fastimg.torch.samples.targets import StoredTargets, TensorDicts

_FIND = "<find>"  # the default of `target`, where None means no target
_TRANSFORMS = ("transform", "target_transform", "transforms", "batch_transform")


class FastImageDataset(StoreDataset):
    """A store as a torchvision dataset, for torch's `DataLoader` or for `fastimg.Loader`.

    An item is `(PIL image, target)`, or the image alone where there is no target. Under a loader, the
    transform's steps run fused, in one pass over the stored pixels, with their library's own random draws. With no
    transform, a batch is a uint8 `(B, C, H, W)` tensor and int64 labels.

    Args:
        source: A `Store`, a store's path or URL, or anything else that `fastimg.load` takes, such as a folder or
            a Hub id. What is not a store is converted once, into the cache.
        split: A split such as "train", or a slice such as "train[:10%]". It replaces torchvision's `train=`.
        transform: Takes and returns one image. Steps that can't be fused run sample by sample. It may be an
            Albumentations `Compose`, which also moves the masks and boxes.
        target_transform: Takes and returns one target.
        transforms: Takes and returns `(image, target)`, in place of the two above. Under a torchvision v2
            transform, masks, boxes and keypoints follow the image.
        image: The image column, where there are several.
        target: The target column, or None for images alone. Default: the column with marked boxes; else one with
            class names, a mask, or a usual name such as "label"; else a lone column of whole numbers.
        target_keys: What a target with boxes holds: a list of keys, or "all". "masks" gives a mask for each object.
        image_type: "pil"; "tensor", a `(C, H, W)` copy; or "numpy", a read-only view.
        as_dict: Items are dicts of every column. `transform` still applies to the image, and stays fused.
        batch_transform: Takes and returns a dict of lists, as in Hugging Face's `set_transform`.
        channels_last: Fused batches are in that memory format.
        fuse: False runs every step through torchvision.
        batched: False makes a loader fetch one item at a time, unfused.
        **options: Those of `fastimg.convert`, such as `resize=256`, and the `key` of `fastimg.load`.

    Attributes:
        store: The `Store` that is served. Another may be assigned, unless `targets` were edited.
        classes: The class names in the order of their labels, or None.

    Example:
        transform = T.Compose([T.RandomCrop(28, padding=4), T.ToTensor()])
        dataset = fastimg.FastImageDataset("mnist.zarr", split="train", transform=transform)
        image, label = dataset[0]
        images, labels = next(iter(DataLoader(dataset, batch_size=64, shuffle=True)))
    """

    _target_keys: Sequence[str] | str | None = None
    _DESCRIBED = (*_TRANSFORMS, "store", "fuse", "channels_last")

    @shows_options
    def __init__(
        self,
        source: object,
        split: str | None = None,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        transforms: Transform | None = None,
        *,
        image: str | None = None,
        target: str | None = _FIND,
        target_keys: Sequence[str] | str | None = None,
        image_type: str = "pil",
        as_dict: bool = False,
        batch_transform: Transform | None = None,
        channels_last: bool = False,
        fuse: bool = True,
        batched: bool = True,
        **options: Unpack[LoadOptions],
    ) -> None:
        if image_type not in IMAGE_TYPES:
            raise UsageError(f"image_type must be one of {listing(IMAGE_TYPES)}, not {image_type!r}")
        if transforms is not None and (transform is not None or target_transform is not None):
            raise UsageError("give either transforms=, or transform= and target_transform=, not both")
        _refuse_torchvision_arguments(split, options)
        wrapped_keys = _wrappers_keys(source)
        source = _loaded(source, split, options)
        self.store: Store = source
        self.target_transform = target_transform
        self.batch_transform = batch_transform
        self.channels_last = channels_last
        self.fuse = fuse
        self.batched = batched
        self._image_type = image_type
        self._as_dict = as_dict
        self._target_keys = target_keys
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
            lambda: objects_column(source, self._image or "") or target_column(source, self._image or ""),
            not wants_dict or bool(target_transform or transforms),
        )
        if target_keys is not None and (self._target is None or source[self._target].spec.objects is None):
            raise UsageError("target_keys= needs a target with boxes; convert with annotations= or boxes=")
        self.classes: list[str] | None = None if self._target is None else source[self._target].classes
        self.transform = transform
        self.transforms = transforms
        if self._target is None or source[self._target].spec.objects is None:
            return
        if target_keys is not None:
            StoredTargets(source, self._target, target_keys)  # refuses unknown keys now
        elif wrapped_keys:
            known = StoredTargets(source, self._target, None).known_keys
            self._target_keys = [
                key for key in known if key == "boxes" or wrapped_keys == "all" or key in wrapped_keys
            ]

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
        """The label of each class name, or None if the targets have no class names."""
        return None if self.classes is None else {name: index for index, name in enumerate(self.classes)}

    @property
    def data(self) -> Any:
        """The pixels, read-only: an array where they lie in one file, otherwise the store's column."""
        column = self.store[self._image or image_column(self.store)]
        return column if (whole := column.whole()) is None else whole.view(PixelArray)

    @data.setter
    def data(self, _: object) -> None:
        raise UsageError(
            "dataset.data is read-only. To keep only some rows, use dataset.select(indices_or_mask)."
        )

    @property
    def targets(self) -> Any:
        """A tensor of numeric labels, or a list of others. Edits change this dataset, never the store."""
        column = self.store[self._target_name()]
        if column.spec.kind in ("image", "mask") or column.spec.objects is not None:
            return column
        if self._edited_targets is None:
            self.targets = column[:]
        values = self._edited_targets
        return torch.from_numpy(values) if isinstance(values, np.ndarray) else values

    @targets.setter
    def targets(self, values: Any) -> None:
        spec = self.store[self._target_name()].spec
        if spec.kind in ("image", "mask") or spec.objects is not None:
            raise UsageError("targets that are images or boxes can't be replaced; use target_transform=")
        if len(values) != len(self):
            raise UsageError(
                f"got {len(values):,} targets for {len(self):,} rows. "
                "To keep only some rows, use dataset.select(indices_or_mask)."
            )
        self._edited_targets = _editable_copy(values)
        self._forget_description()

    def select(self, rows: object) -> Self:
        """An independent dataset of the given rows, with the same transforms. No pixel is copied.

        Args:
            rows: Indices, a slice or a boolean mask.

        Example:
            first_ten = dataset.select(slice(10))
            two_classes = dataset.select(dataset.targets < 2)
        """
        chosen = resolve_rows(rows, len(self))
        other, edited = copy.copy(self), self._edited_targets
        other._edited_targets, other.store = None, self.store.select(chosen)
        other.classes = copy.copy(self.classes)
        if isinstance(edited, np.ndarray):
            other._edited_targets = edited[as_array(chosen)]
        elif edited is not None:
            other._edited_targets = [edited[row] for row in chosen]
        return other

    def with_transform(self, transform: Transform | None) -> Self:
        """An independent dataset of the same rows, with another image transform.

        Args:
            transform: Takes and returns one image, and replaces both `transform` and `transforms`. A function
                written for Hugging Face's `with_transform` goes in the constructor's `batch_transform` instead.

        Example:
            flipped = dataset.with_transform(T.Compose([T.RandomHorizontalFlip(), T.ToTensor()]))
        """
        other = self.select(slice(None))
        other.transform, other.transforms = transform, None
        return other

    def _describe_samples(self) -> Description:
        store, as_dict = self.store, self._as_dict or self.batch_transform is not None
        image = self._image
        if image is None and (not as_dict or self.transform or self.target_transform or self.transforms):
            image = image_column(store)
        transform, transforms, columns = self.transform, self.transforms, {}
        if is_albumentations(transform) and transforms is None:  # it takes the image and the target together
            transform, transforms = None, transform
        for name in store.columns if as_dict else filter(None, (image, self._target)):
            is_edited = name == self._target and self._edited_targets is not None
            column = EditedColumn(store[name], self._edited_targets) if is_edited else store[name]
            image_type = NUMPY if is_albumentations(transforms) else self._image_type
            if column.spec.objects is not None:
                # v2 would take arrays for images.
                image_type = TENSOR if takes_tv_tensors(self.transforms) else image_type
                column = StoredTargets(store, name, self._target_keys if name == self._target else None)
            elif not is_edited and tensor_fields(column.spec.feature):
                column = TensorDicts(column)
            columns[name] = SampleColumn(column, image_type)
        return Description(
            store.path,
            lambda: store,
            columns,
            columns.get(image or ""),
            columns.get(self._target or ""),
            transform,
            self.target_transform,
            transforms,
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
        if edited is not None and not _are_equal(edited, _editable_copy(self.store[self._target][:])):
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


def _refuse_torchvision_arguments(split: object, options: Mapping[str, object]) -> None:
    """Explains what to do with torchvision's arguments, which are left over if only the class's name is changed."""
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


def _wrappers_keys(source: object) -> Collection[str] | None:
    """The `target_keys` that `wrap_dataset_for_transforms_v2` was given, also inside a `Subset` or a sum."""
    if isinstance(source, str | os.PathLike | Store):
        return None  # without importing the converter
    from fastimg.sources.python.reader import inner_datasets

    keys = (getattr(own, "__dict__", {}).get("_target_keys") for own in inner_datasets(source))
    return next(filter(None, keys), None)


def _loaded(source: object, split: str | None, options: LoadOptions) -> Store:
    if (
        isinstance(source, str | os.PathLike)
        and not options
        and len(split_names(split and str(split))) < 2
        and is_store_at(os.fspath(source))
    ):
        return open_store(source, split)  # without importing the converter
    from fastimg.access.load import load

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


def _editable_copy(values: Any) -> np.ndarray | list[Any]:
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


# ---- dataset.data ----


class _Size(int):
    """NumPy's `size`, which can also be called as torch's is."""

    _shape: torch.Size

    def __new__(cls, shape: tuple[int, ...]) -> Self:
        size = super().__new__(cls, math.prod(shape))
        size._shape = torch.Size(shape)
        return size

    def __call__(self, dim: int | None = None) -> torch.Size | int:
        return self._shape if dim is None else self._shape[dim]

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)


def _is_shape(args: tuple[object, ...]) -> bool:
    return bool(args) and all(
        isinstance(side, int) for side in (args[0] if isinstance(args[0], tuple | list) else args)
    )


class PixelArray(np.ndarray):
    """`dataset.data`. Scripts for MNIST treat that as a tensor, so tensor methods work, on a copy."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"dataset.data is a read-only NumPy array, and has no attribute {name!r}")
        return getattr(self._tensor(), name)

    def _tensor(self) -> torch.Tensor:
        return torch.from_numpy(np.array(self))

    # NumPy has these methods too. Its versions take no integers, so integers choose torch's.
    def view(self, *args: object, **kwargs: object) -> Any:
        method: Any = self._tensor().view if _is_shape(args) else super().view
        return method(*args, **kwargs)

    def flatten(self, *args: object, **kwargs: object) -> Any:
        method: Any = self._tensor().flatten if _is_shape(args) or "start_dim" in kwargs else super().flatten
        return method(*args, **kwargs)

    @property
    def size(self) -> int:
        return _Size(self.shape)

    def __array_wrap__(self, array: np.ndarray, context: object = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(PixelArray)
