"""`SampleColumn`: turns a stored column's rows into a sample's values, or into a batch's tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import ImagePalette

from fastimg.augment.formats import ImageFormat
from fastimg.augment.planned_image import stored_image
from fastimg.hooks.pillow import MODES, lazy_image
from fastimg.store.columns.base import Column
from fastimg.torch.images import (
    IMAGE_TYPES,
    NUMPY,
    PIL,
    TENSOR,
    channels_first,
    fits_pil,
    to_palette_image,
    to_tensor,
)
from fastimg.torch.samples.targets import StoredTarget, StoredTargets

# What `default_collate` makes of Python's numbers.
COLLATED_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}


class EditedColumn(Column):
    """A column whose values the user has replaced, as with `dataset.targets = ...`."""

    def __init__(self, stored: Column, values: np.ndarray | list[Any]) -> None:
        super().__init__(stored.files, stored.spec, len(values))
        self._values = values

    @property
    def shape(self) -> tuple[int | None, ...]:
        return getattr(self._values, "shape", (len(self),))

    @property
    def is_dense(self) -> bool:
        return isinstance(self._values, np.ndarray)

    def item(self, row: int) -> Any:
        return self._values[row]

    def whole(self) -> np.ndarray | None:
        return self._values if isinstance(self._values, np.ndarray) else None


class SampleColumn:
    def __init__(self, column: Column, image_type: str) -> None:
        self.column = column
        self.name = column.spec.name
        self.is_pixels = column.spec.is_pixels
        if self.is_pixels and image_type == PIL and not fits_pil(column.spec.dtype, column.spec.channels):
            image_type = TENSOR
        self.image_type = image_type
        self.is_mask = column.spec.kind == "mask"
        self.is_list = self.is_pixels and column.spec.starts is not None
        self.has_boxes = isinstance(column, StoredTargets)
        self.stored = column.reader()
        self.info: Callable[[int], dict[str, bytes]] | None = getattr(column, "info", None)
        """Gives a row's `Image.info`, where the column has any."""
        spec, self.mode = column.spec, None
        """The mode of its PIL images, if those can be lazy."""
        if self.is_pixels and image_type == PIL and spec.dtype == "uint8" and not self.is_list:
            self.mode = MODES[spec.channels - 1] if spec.palette is None else "P"
            self._format = ImageFormat("uint8", spec.channels, planar=False)
            self._palette = (
                None if spec.palette is None else ImagePalette.ImagePalette("RGB", bytes(spec.palette))
            )
        self.wrap: Callable[[Any], Any] | None = None
        """Makes a sample's value from what `stored` gives, where the two differ."""
        if self.is_pixels:
            wrap = IMAGE_TYPES[image_type]
            if image_type == PIL and column.spec.palette is not None:
                wrap = partial(to_palette_image, bytes(column.spec.palette))
            self.wrap = (lambda images: list(map(wrap, images))) if self.is_list else wrap
        elif self.has_boxes:
            self.wrap = dict if image_type == NUMPY else StoredTarget.as_tensors
        elif len(column.shape) > 1:
            self.wrap = lambda values: torch.from_numpy(np.array(values))

    def value(self, row: int, is_lazy: bool = False) -> Any:
        """`is_lazy` asks for a lazy image, where it would be a PIL image."""
        if is_lazy and self.mode is not None:
            # The kernels trust an address, so the row is checked first.
            row = row if 0 <= row < len(self.column) else range(len(self.column))[row]
            source = *self.column.locate(row), self._format, self.is_mask
            value = lazy_image(stored_image(source), self.mode, self._palette)
        else:
            value = self.stored[row] if self.wrap is None else self.wrap(self.stored[row])
        if self.info is not None and self.image_type == PIL:
            value.info.update(self.info(row))
        return value

    def can_follow(self, image: "SampleColumn") -> bool:
        """Whether it should be transformed together with that image: it holds masks, or the image's objects."""
        objects = self.column.spec.objects
        return self.is_mask if objects is None else objects.image == image.name

    def writable(self, stored: Any) -> object:
        """A sample's value that may be written to. An array is copied too, as user code may hand it to torch."""
        if self.is_pixels and self.image_type == NUMPY:
            return list(map(np.array, stored)) if self.is_list else np.array(stored)
        return stored if self.wrap is None else self.wrap(stored)

    def as_mask(self, row: int, flat: bool = False) -> torch.Tensor | list[torch.Tensor]:
        """`flat` leaves out the axis of a lone channel."""
        from torchvision import tv_tensors

        tensors = map(to_tensor, self.stored[row] if self.is_list else [self.stored[row]])
        masks = [(tensor.squeeze(0) if flat else tensor).as_subclass(tv_tensors.Mask) for tensor in tensors]
        return masks if self.is_list else masks[0]

    def as_tensor(self, values: np.ndarray) -> torch.Tensor:
        """Gathered rows, which the caller owns, as `default_collate` would stack their values."""
        if self.is_pixels and self.image_type != NUMPY:
            return channels_first(values)
        if values.ndim == 1:
            values = values.astype(COLLATED_DTYPES[values.dtype.kind], copy=False)
        return torch.from_numpy(values)
