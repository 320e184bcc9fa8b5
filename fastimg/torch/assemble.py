"""A finished batch, as its samples or as what `default_collate` would make of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from fastimg.errors import UsageError
from fastimg.torch.fields import ArrayField, Field
from fastimg.torch.images import to_tensor

ALL = slice(None)
Allocate = Callable[[int], np.ndarray]


class Layout(NamedTuple):
    """How a sample holds its fields."""

    kind: type | None
    """`tuple`, `list` or `dict`; None if the sample is one value."""
    keys: tuple[Any, ...] = (0,)

    def sample(self, values: list[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return values[0] if self.kind is None else self.kind(values)

    def collated(self, values: Sequence[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return values[0] if self.kind is None else list(values)


class Origin(NamedTuple):
    """Where a field came from, to explain why it can't be stacked."""

    column: str
    is_pixels: bool
    last_step: str = ""


@dataclass(slots=True)
class Batch:
    fields: list[Field]
    layout: Layout
    allocate: Allocate
    rows: np.ndarray | None = None
    origins: Sequence[Origin] = ()
    channels_last: int | None = None
    """The field that is wanted in that memory format."""

    @classmethod
    def of(cls, samples: list[Any], allocate: Allocate) -> "Batch":
        layouts = set(map(_layout_of, samples))
        layout = layouts.pop() if len(layouts) == 1 else Layout(None)
        if layout.kind is None:
            return cls([list(samples)], layout, allocate)
        return cls([[sample[key] for sample in samples] for key in layout.keys], layout, allocate)

    def __len__(self) -> int:
        return len(self.fields[0])

    def sample(self, place: int) -> Any:
        return self.layout.sample([field[place] for field in self.fields])

    def samples(self) -> list[Any]:
        return list(map(self.sample, range(len(self))))

    def collate(self, places: slice = ALL) -> Any:
        values = []
        for number, field in enumerate(self.fields):
            value = field.tensor(places) if isinstance(field, ArrayField) else None
            value = self._stack(number, places) if value is None else value
            if number == self.channels_last and isinstance(value, torch.Tensor) and value.ndim == 4:
                value = value.contiguous(memory_format=torch.channels_last)
            values.append(value)
        return self.layout.collated(values)

    def _stack(self, number: int, places: slice) -> Any:
        field = self.fields[number]
        values = [field[place] for place in range(len(field))[places]]
        functions = default_collate_fn_map
        if functions[torch.Tensor] is collate_tensor_fn:
            functions = {**functions, torch.Tensor: partial(_stack_tensors, allocate=self.allocate)}
        try:
            # Strings come back in the sequence that holds them, and torch's own is a tuple.
            return collate(
                values if self.layout.kind in (dict, None) else tuple(values), collate_fn_map=functions
            )
        except (TypeError, RuntimeError, ValueError) as error:
            if self.rows is None:
                raise
            raise _cannot_stack(self.origins[number], values, self.rows[places], error) from error


def _layout_of(sample: Any) -> Layout:
    if type(sample) not in (tuple, list, dict) or not sample:
        return Layout(None)
    return Layout(type(sample), tuple(sample if type(sample) is dict else range(len(sample))))


def new_tensor(shape: Sequence[int], like: torch.Tensor, allocate: Allocate) -> torch.Tensor:
    memory = torch.from_numpy(allocate(torch.Size(shape).numel() * like.element_size()))
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory.untyped_storage()).resize_(*shape)


def _stack_tensors(tensors: Sequence[Any], *, allocate: Allocate, collate_fn_map: object = None) -> Any:
    """Into recycled memory. torch's own takes fresh pages, and in a worker it takes them from /dev/shm."""
    first = tensors[0]
    with torch._C.DisableTorchFunctionSubclass():
        is_plain = all(
            (type(tensor) is torch.Tensor or type(tensor).__module__.startswith("torchvision.tv_tensors"))
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
            and (tensor.dtype, tensor.shape) == (first.dtype, first.shape)
            for tensor in tensors
        )
        if is_plain and first.numel():
            return torch.stack(list(tensors), out=new_tensor((len(tensors), *first.shape), first, allocate))
    return collate_tensor_fn(tensors)


def _cannot_stack(origin: Origin, values: list[Any], rows: np.ndarray, error: Exception) -> UsageError:
    forms = list(map(_describe, values))
    odd = next((place for place, form in enumerate(forms) if form != forms[0]), None)
    cause = f"{f'after {origin.last_step}, ' if origin.last_step else ''}row {rows[0]} has {forms[0]}"
    cause += f" ({error})" if odd is None else f", and row {rows[odd]} has {forms[odd]}"
    remedy = "Add a Resize or a crop to the transform, or" if origin.is_pixels else "Leave it out, or"
    return UsageError(
        f"column {origin.column!r} can't be stacked into a batch: {cause}. {remedy} pass a collate_fn."
    )


def _describe(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"an image of {value.height}×{value.width}"
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"a value of type {type(value).__name__}"


def _collate_images(images: Sequence[Image.Image], *, collate_fn_map: Any = None) -> Any:
    return collate([to_tensor(np.asarray(image)) for image in images], collate_fn_map=collate_fn_map)


# torch refuses PIL images. Collating them makes a dataset with no transform give the same batches
# through a subclass or a ConcatDataset as it does alone.
default_collate_fn_map.setdefault(Image.Image, _collate_images)
