"""The fields of a batch: each holds one value for every sample, such as the image or the label."""

import weakref
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastimg.augment.formats import ImageFormat
from fastimg.loading.batches import Values
from fastimg.torch.columns import SampleColumn
from fastimg.torch.images import PIL, TENSOR, TV_MASK, to_pil
from fastimg.torch.parts import TargetForm, as_tensors


class Layout(NamedTuple):
    """How a sample holds its fields."""

    kind: type | None
    """`tuple`, `list` or `dict`; None if the sample is one value."""
    keys: tuple[Hashable, ...] = (0,)

    @classmethod
    def shared_by(cls, samples: list[Any]) -> "Layout":
        kind, *others = set(map(type, samples)) or {type(None)}
        if others or kind not in (tuple, list, dict):
            return cls(None)
        keys, *rest = (
            set(map(tuple, samples))
            if kind is dict
            else {tuple(range(size)) for size in set(map(len, samples))}
        )
        return cls(None) if rest or not keys else cls(kind, keys)

    def sample(self, values: list[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return values[0] if self.kind is None else self.kind(values)

    def collated(self, values: Sequence[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return values[0] if self.kind is None else list(values)


class ArrayField(Sequence[Any]):
    """A field that may lie in one array, and then needs no stacking. Any other is a plain list."""

    values: Values

    def __len__(self) -> int:
        return len(self.values)

    @abstractmethod
    def tensor(self, places: slice) -> torch.Tensor | None:
        """Those samples' values as one tensor with a storage of its own, or None if they have to be stacked."""


BatchField = ArrayField | list[Any]


class StoredField(ArrayField):
    """A column's rows as they were gathered."""

    def __init__(self, values: Values, column: SampleColumn) -> None:
        self.values = values
        self.column = column

    def __getitem__(self, place: Any) -> Any:
        values = self.values
        is_number = isinstance(values, np.ndarray) and values.ndim == 1
        return values[place].item() if is_number else self.column.writable(values[place])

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

    def take_back(self, values: list[Any]) -> BatchField:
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


class TargetField(ArrayField):
    """Detection targets that have followed the plan of `images`."""

    def __init__(self, values: Values, images: ImageField, form: TargetForm) -> None:
        self.values = values
        self.images = images
        self.form = form

    def __getitem__(self, place: Any) -> Any:
        shape = self.images.values[place].shape
        return as_tensors(
            self.values[place], shape[1:] if self.images.format.planar else shape[:2], self.form
        )

    def tensor(self, places: slice) -> None:
        """Each is a dict."""


class ViewsField(ArrayField):
    """Several values for each sample, in a list, a tuple or a dict."""

    def __init__(self, views: list[BatchField], layout: Layout) -> None:
        self.views = views
        self.layout = layout

    def __len__(self) -> int:
        return len(self.views[0])

    def __getitem__(self, place: Any) -> Any:
        return self.layout.sample([view[place] for view in self.views])

    def tensor(self, places: slice) -> None:
        """Each view is collated by itself."""


def geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    """What in-place methods can change, besides the values."""
    with torch._C.DisableTorchFunctionSubclass():  # ten times quicker for a tv_tensor
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
