"""`Description`: a snapshot of a dataset's columns and transforms, which also makes its samples."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fastimg.access.store import Store
from fastimg.errors import UsageError
from fastimg.loading.batches import stored_format
from fastimg.store.indexing import out_of_range
from fastimg.torch.fusion.steps import Transform, is_v2, takes_tv_tensors, with_enclosed
from fastimg.torch.images import NUMPY, TENSOR
from fastimg.torch.parts import XYXY, Parts
from fastimg.torch.samples.albumentations import apply_albumentations, is_albumentations
from fastimg.torch.samples.columns import SampleColumn
from fastimg.torch.samples.targets import StoredTargets

# What Pillow's images, tensors and arrays raise when they are used as a dict of columns.
_USED_AS_A_BATCH = re.compile(
    r"'\w*Image\w*' object (is not subscriptable|does not support item assignment)"
    r"|'(\w*Image\w*|Tensor|numpy.ndarray)' object has no attribute '(pop|items|keys|get)'"
    r"|too many indices for tensor|invalid data type 'str'|only integers, slices"
)


@dataclass(frozen=True, eq=False, slots=True)
class Description:
    path: str
    store: Callable[[], Store]
    """Gives the dataset's rows in the dataset's order."""
    columns: Mapping[str, SampleColumn]
    """The columns that a sample has, in order."""
    image: SampleColumn | None
    target: SampleColumn | None
    transform: Transform | None = None
    target_transform: Transform | None = None
    transforms: Transform | None = None
    batch_transform: Transform | None = None
    as_dict: bool = False
    fuse: bool = True
    channels_last: bool = False
    has_transforms: bool = field(init=False)
    followers: tuple[SampleColumn, ...] = field(init=False)
    """The masks and objects that `transforms` moves with the image. A v2 transform gets them as `tv_tensors`."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).column)

    def __post_init__(self) -> None:
        transforms = self.transform, self.target_transform, self.transforms
        object.__setattr__(self, "has_transforms", any(transform is not None for transform in transforms))
        object.__setattr__(self, "followers", self._followers())

    def _followers(self) -> tuple[SampleColumn, ...]:
        image, target = self.image, self.target
        if image is None or self.transforms is None:
            return ()
        own = [column for column in self.columns.values() if column is not image and column.can_follow(image)]
        if is_albumentations(self.transforms):
            return tuple(own)
        if not own or not takes_tv_tensors(self.transforms):
            return ()
        # User code takes an image and a target, so other columns can only go inside a target that is a dict.
        has_room = (target is not None and target.has_boxes) or all(
            map(_is_stock_v2_step, with_enclosed(self.transforms))
        )
        return tuple(column for column in own if has_room or column is target)

    @property
    def image_transform(self) -> Transform | None:
        return self.transform if self.transforms is None else self.transforms

    def stored_parts(self, alone: bool = False) -> Parts | None:
        """What the first step receives, or None if kernels can't read that. `alone` leaves out the target."""
        image, target = self.image, self.target
        if image is None or (format := stored_format(image.column)) is None:
            return None
        # Pillow has its own ways with deep images, and with mode P.
        if not (format.is_picture or image.image_type == TENSOR) or image.mode == "P":
            return None
        parts = Parts(image.image_type, format._replace(planar=image.image_type == TENSOR))
        if self.transforms is None or alone:
            return parts
        is_plain = (
            target is None or target in self.followers or (target.wrap is None and target.column.is_dense)
        )
        masks = [stored_format(column.column) for column in self.followers if column.is_mask]
        objects = [column.column for column in self.followers if isinstance(column.column, StoredTargets)]
        if self.transform is not None or not is_plain or not all(mask and mask.is_picture for mask in masks):
            return None
        if len(objects) > 1 or (objects and image.image_type == NUMPY):  # v2 takes the labels for that image
            return None
        if not all(column.suits_kernels for column in objects):
            return None
        has_keypoints = any(column.has_keypoints for column in objects)
        has_masks = masks or any(column.mask_keys for column in objects)
        return Parts(
            *parts[:2], True, torch.uint8 if has_masks else None, XYXY if objects else None, has_keypoints
        )

    def sample(self, row: int, is_lazy: bool = False) -> object:
        """`is_lazy` asks for lazy PIL images."""
        if self.as_dict:
            if not -len(self) <= row < len(self):
                raise out_of_range(row, len(self))
            return self.samples([row % len(self)], is_lazy)[0]
        images, targets = self.image, self.target
        try:
            if not is_lazy and images.info is None:  # type: ignore[union-attr]
                image = images.wrap(images.stored[row])  # type: ignore[misc, union-attr]
            else:
                image = images.value(row, is_lazy)  # type: ignore[union-attr]
            target = targets and (
                targets.stored[row] if targets.wrap is None else targets.value(row, is_lazy)
            )
        except (IndexError, OverflowError):
            raise out_of_range(row, len(self)) from None
        if self.has_transforms:
            image, target = self._transformed(row, image, target, {})
        return image if targets is None else (image, target)

    def samples(self, rows: list[int], is_lazy: bool = False) -> list[dict[str, Any]]:
        """As dicts. A `batch_transform` gets them all at once."""
        samples = [
            {name: column.value(row, is_lazy) for name, column in self.columns.items()} for row in rows
        ]
        if self.has_transforms and self.image is not None:
            image, target = self.image.name, self.target and self.target.name
            for row, sample in zip(rows, samples, strict=True):
                sample[image], value = self._transformed(
                    row, sample[image], target and sample[target], sample
                )
                if target:
                    sample[target] = value
        if self.batch_transform is None:
            return samples
        batch = self.batch_transform({name: [sample[name] for sample in samples] for name in self.columns})
        if not hasattr(batch, "items") or any(len(values) != len(rows) for values in batch.values()):
            raise UsageError(f"batch_transform must return a mapping of columns with {len(rows)} values each")
        return [{name: values[place] for name, values in batch.items()} for place in range(len(rows))]

    def _transformed(self, row: int, image: Any, target: Any, sample: dict[str, Any]) -> tuple[Any, Any]:
        """Returns the transformed image and target. Other columns that move with the image go into `sample`."""
        images, targets = self.image, self.target
        assert images is not None
        if images.image_type == NUMPY:
            image = images.writable(images.stored[row])
            target = targets and targets.writable(targets.stored[row])
        try:
            if self.transforms is not None:
                image, target = self._jointly(row, image, target, sample)
            if self.transform is not None:
                image = list(map(self.transform, image)) if images.is_list else self.transform(image)
        except Exception as error:
            error.add_note(f"fastimg: in the transform, on row {row}")
            if isinstance(error, TypeError | AttributeError | IndexError) and _USED_AS_A_BATCH.search(
                str(error)
            ):
                error.add_note(
                    "fastimg: transform= and with_transform() take a function on one image. If this one takes a dict "
                    "of lists, as in Hugging Face's with_transform, pass it as "
                    "FastImageDataset(..., batch_transform=function)."
                )
            raise
        if self.target_transform is not None and targets is not None:
            target = self.target_transform(target)
        return image, target

    def _jointly(self, row: int, image: object, target: object, sample: dict[str, Any]) -> tuple[Any, Any]:
        assert self.transforms is not None
        if is_albumentations(self.transforms):
            given = {column.name: column.writable(column.stored[row]) for column in self.followers}
            image, moved = apply_albumentations(self.transforms, image, given)
            sample.update(moved)
            return image, moved.get(self.target.name, target) if self.target else target
        others = {}
        for column in self.followers:
            if column is not self.target:
                # Without its channel axis, or `SanitizeBoundingBoxes` would drop it together with a lone box.
                others[column.name] = (
                    column.as_mask(row, flat=True) if column.is_mask else sample[column.name]
                )
            elif column.is_mask:
                target = column.as_mask(row)
        if not others:
            return self.transforms(image, target)
        if isinstance(target, dict):
            image, target = self.transforms(image, target | others)
            others = {name: target.pop(name) for name in others}
        else:
            image, target, others = self.transforms(image, target, others)
        sample.update({name: _with_channels(value) for name, value in others.items()})
        return image, target


def no_store() -> Store:
    raise UsageError("this dataset's rows are not in a store")


def _is_stock_v2_step(step: Transform) -> bool:
    return is_v2(step) and type(step).__module__.startswith("torchvision.")


def _with_channels(value: Any) -> Any:
    is_flat = isinstance(value, torch.Tensor) and value.ndim == 2
    return value[None].as_subclass(type(value)) if is_flat else value
