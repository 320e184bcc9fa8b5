"""A batch from the batch path, as its samples or as what `default_collate` would make of them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from fastimg.augment.formats import ImageFormat
from fastimg.errors import UsageError
from fastimg.loading.batches import Values
from fastimg.loading.targets import BOXES
from fastimg.torch.columns import SampleColumn
from fastimg.torch.images import PIL, as_tensor, to_pil
from fastimg.torch.parts import Parts, as_mask
from fastimg.torch.stored_targets import as_tensors

_DETECTION_ADVICE = "For detection, pass collate_fn=lambda batch: tuple(zip(*batch))."


class CannotStack(UsageError, RuntimeError):
    """torch raises a `RuntimeError`, which a script may catch."""


@dataclass
class Field:
    """One column of a batch. A `place` is a sample's position in the batch."""

    column: SampleColumn
    values: Values

    @abstractmethod
    def value(self, place: int) -> Any: ...

    def stacked(self, values: np.ndarray) -> torch.Tensor:
        """Some of the values, where they lie in one array. The tensor is made without a copy."""
        return self.column.as_tensor(values)


class StoredField(Field):
    """Rows as they were gathered."""

    def value(self, place: int) -> Any:
        values = self.values
        is_number = isinstance(values, np.ndarray) and values.ndim == 1
        return values[place].item() if is_number else self.column.writable(values[place])


@dataclass
class ImageField(Field):
    format: ImageFormat
    container: str

    def value(self, place: int) -> Any:
        array = self.values[place]
        if self.container == PIL:
            return to_pil(array.transpose(1, 2, 0) if self.format.planar else array)
        return as_tensor(array, self.format, self.container)

    def stacked(self, values: np.ndarray) -> torch.Tensor:
        return as_tensor(values, self.format)


@dataclass
class MaskField(Field):
    parts: Parts

    def value(self, place: int) -> torch.Tensor:
        return as_mask(torch.from_numpy(self.values[place]), self.parts)

    def stacked(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.parts.mask_dtype)


@dataclass
class TargetField(Field):
    """Objects that have followed the plan of `images`."""

    images: ImageField
    parts: Parts

    def value(self, place: int) -> dict[str, Any]:
        shape = self.images.values[place].shape
        return as_tensors(
            self.values[place], shape[1:] if self.images.format.planar else shape[:2], self.parts
        )


@dataclass
class Batch:
    fields: list[Field]
    rows: np.ndarray
    as_dict: bool
    last_step: str
    """For messages."""

    def samples(self) -> list[Any]:
        return [
            self._sample([field.value(place) for field in self.fields], tuple)
            for place in range(len(self.rows))
        ]

    def collate(self, places: slice = slice(None)) -> Any:
        return self._sample([self._collated(field, places) for field in self.fields], list)

    def _sample(self, values: list[Any], kind: type) -> Any:
        if self.as_dict:
            return {field.column.name: value for field, value in zip(self.fields, values, strict=True)}
        return kind(values) if len(values) > 1 else values[0]

    def _collated(self, field: Field, places: slice) -> Any:
        if isinstance(field.values, np.ndarray):
            return field.stacked(field.values[places])
        values = list(map(field.value, range(len(self.rows))[places]))
        try:
            # Strings are returned in the sequence that they came in, and torch would have passed a tuple here.
            return default_collate(values if self.as_dict or len(self.fields) == 1 else tuple(values))  # type: ignore[arg-type]
        except (TypeError, RuntimeError, ValueError) as error:
            raise self._cannot_stack(field.column, values, self.rows[places], error) from error

    def _cannot_stack(
        self, column: SampleColumn, values: Sequence[object], rows: np.ndarray, error: Exception
    ) -> CannotStack:
        if isinstance(values[0], dict) and BOXES in values[0]:
            return CannotStack(
                f"column {column.name!r} can't be stacked into a batch, as its targets differ from image to image. "
                + _DETECTION_ADVICE
            )
        forms = list(map(_describe, values))
        differing = next((place for place, form in enumerate(forms) if form != forms[0]), None)
        after = f"after {self.last_step}, " if self.last_step and column.is_pixels else ""
        cause = f"{after}row {rows[0]} has {forms[0]}"
        cause += f" ({error})" if differing is None else f", and row {rows[differing]} has {forms[differing]}"
        remedy = "Add a Resize or a crop to the transform, or" if column.is_pixels else "Leave it out, or"
        return CannotStack(
            f"column {column.name!r} can't be stacked into a batch: {cause}. {remedy} pass a collate_fn."
        )


def _describe(value: object) -> str:
    if isinstance(value, Image.Image):
        return f"an image of {value.height}×{value.width}"
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"a value of type {type(value).__name__}"
