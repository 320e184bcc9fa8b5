"""The fields of a batch: each holds one value for every sample, such as the image or the label."""

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastimg.augment.formats import ImageFormat
from fastimg.loading.batches import Values
from fastimg.torch.columns import SampleColumn
from fastimg.torch.images import PIL, TENSOR, TV_MASK, to_pil


class ArrayField(Sequence[Any]):
    """A field that may lie in one array, and then needs no stacking. Any other is a plain list."""

    values: Values

    def __len__(self) -> int:
        return len(self.values)

    @abstractmethod
    def tensor(self, places: slice) -> torch.Tensor | None:
        """What stacking those samples' values would give, with a storage of its own; None if they need that."""


Field = ArrayField | list[Any]


class StoredField(ArrayField):
    """A column's rows as they were gathered."""

    def __init__(self, values: Values, column: SampleColumn) -> None:
        self.values = values
        self.column = column

    def __getitem__(self, place: Any) -> Any:
        values = self.values
        is_number = isinstance(values, np.ndarray) and values.ndim == 1
        return values[place].item() if is_number else self.column.own(values[place])

    def tensor(self, places: slice) -> torch.Tensor | None:
        return self.column.as_tensor(self.values[places]) if isinstance(self.values, np.ndarray) else None


class ImageField(ArrayField):
    """What a kernel has made, standing for PIL images or tensors."""

    def __init__(
        self, values: Values, format: ImageFormat, container: str, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is a type to cast to, for masks."""
        self.values = values
        self.format = format
        self.container = container
        self.dtype = dtype
        self._lent: dict[int, tuple[torch.Tensor, tuple[object, ...], weakref.ref[np.ndarray]]] | None = None

    def __getitem__(self, place: Any) -> Any:
        array = self.values[place]
        if self.container == PIL:
            pixels = array.transpose(1, 2, 0) if self.format.planar else array
            return to_pil(pixels[:, :, 0] if self.format.channels == 1 else pixels)
        tensor = self._tensor(array)
        if self.container != TENSOR:
            from torchvision import tv_tensors

            tensor = tensor.as_subclass(tv_tensors.Mask if self.container == TV_MASK else tv_tensors.Image)
        if self._lent is not None:
            self._lent[place] = tensor, geometry(tensor), weakref.ref(array)
        return tensor

    def tensor(self, places: slice) -> torch.Tensor | None:
        return self._tensor(self.values[places]) if isinstance(self.values, np.ndarray) else None

    def start_lending(self) -> None:
        """From now on, remembers the tensors that it gives out."""
        if isinstance(self.values, np.ndarray) and self.dtype is None:
            self._lent = {}

    def take_back(self, values: list[Any]) -> Field:
        """This field if `values` are its own tensors, in order, and nobody else holds them; else `values`.

        Edits to their pixels are in the array already. It empties `values` to see who else holds them.
        """
        lent = self._lent or {}
        if not len(lent) == len(values) == len(self) or not all(
            value is lent[place][0] and geometry(value) == lent[place][1]
            for place, value in enumerate(values)
        ):
            return values
        arrays, self._lent = [array for _, _, array in lent.values()], None
        lent.clear()
        values.clear()
        return self if all(array() is None for array in arrays) else list(self)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self.format.dtype == "bfloat16":
            tensor = tensor.view(torch.bfloat16)
        if not self.format.planar:
            tensor = tensor.movedim(-1, -3)
        return tensor if self.dtype is None else tensor.to(self.dtype)


class ViewsField(ArrayField):
    """Several images for each sample, in a list or a tuple."""

    def __init__(self, views: list[Field], kind: type) -> None:
        self._views = views
        self._kind = kind

    def __len__(self) -> int:
        return len(self._views[0])

    def __getitem__(self, place: Any) -> Any:
        return self._kind(view[place] for view in self._views)

    def tensor(self, places: slice) -> Any:
        """A list of them, as `default_collate` gives."""
        tensors = [view.tensor(places) if isinstance(view, ArrayField) else None for view in self._views]
        return None if any(tensor is None for tensor in tensors) else tensors


def geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    """What in-place methods can change, besides the values."""
    with torch._C.DisableTorchFunctionSubclass():  # ten times quicker for a tv_tensor
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
