"""One column of a dataset: its value in a sample, and the same values collated."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from fastimg.augment.program import Allocate
from fastimg.errors import UsageError
from fastimg.format.manifest import PIXEL_KINDS
from fastimg.loading.batches import gather, is_dense
from fastimg.store.columns import Column
from fastimg.torch.images import IMAGE_TYPES, channels_first, to_mask

# What `default_collate` makes of Python's numbers.
_COLLATED_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}


class Cells:
    def __init__(self, column: Column, image_type: str, edited: Any = None) -> None:
        """`edited` is an array or list that stands in for the column's stored values."""
        self.column = column
        self.image_type = image_type
        self.edited = edited
        self.is_pixels = column.spec.kind in PIXEL_KINDS
        self.is_list = self.is_pixels and column.spec.starts is not None
        self.is_dense = is_dense(column) if edited is None else isinstance(edited, np.ndarray)
        self.holds_objects = column.spec.kind == "arrow" or isinstance(edited, list)
        self.wrap: Callable[[Any], Any] | None = None
        """Makes a sample's value from what `stored` gives, where the two differ."""
        if edited is None:
            self.stored, is_array = column.reader(), len(column.shape) > 1
        else:
            is_array = isinstance(edited, np.ndarray) and edited.ndim > 1
            self.stored = edited.data if isinstance(edited, np.ndarray) and not is_array else edited
        if self.is_pixels:
            wrap = IMAGE_TYPES[image_type]
            self.wrap = (lambda images: list(map(wrap, images))) if self.is_list else wrap
        elif is_array:
            self.wrap = lambda values: torch.from_numpy(np.array(values))
        self._numbers = np.asarray(self.stored) if isinstance(self.stored, memoryview) else None

    def as_collated(self) -> np.ndarray | None:
        """The whole column in a batch's own layout and type, if it lies in memory that way."""
        whole = self.column.whole() if self.edited is None else self.edited
        if not isinstance(whole, np.ndarray):
            return None
        if self.is_pixels and self.image_type != "numpy":
            return whole[:, None] if whole.ndim == 3 else None
        return whole if whole.ndim > 1 or whole.dtype == _COLLATED_DTYPES[whole.dtype.kind] else None

    def value(self, row: int) -> Any:
        return self.stored[row] if self.wrap is None else self.wrap(self.stored[row])

    def own_value(self, row: int) -> Any:
        """A value that may be written to. Code that gets an array may hand it to torch, which would."""
        value = self.value(row)
        return copy.deepcopy(value) if self.is_pixels and self.image_type == "numpy" else value

    def as_mask(self, row: int) -> Any:
        return list(map(to_mask, self.stored[row])) if self.is_list else to_mask(self.stored[row])

    def collated(self, rows: np.ndarray, allocate: Allocate | None = None) -> Any:
        if self._numbers is not None:
            values = self._numbers.take(rows)
        elif isinstance(self.edited, np.ndarray):
            values = self.edited.take(rows, axis=0)
        elif self.edited is None and self.is_dense:
            values = gather(self.column, rows, allocate)
        else:
            return self.collate([self.value(row) for row in rows.tolist()], rows)
        if self.is_pixels and self.image_type != "numpy":
            return channels_first(values)
        if values.ndim == 1:
            values = values.astype(_COLLATED_DTYPES[values.dtype.kind], copy=False)
        return torch.from_numpy(values)

    def collate(self, values: list[Any], rows: np.ndarray, after: str = "") -> Any:
        """`default_collate`, with errors that name the rows."""
        try:
            return default_collate(
                [np.array(value) if isinstance(value, np.ndarray) else value for value in values]
            )
        except (TypeError, RuntimeError, ValueError) as error:
            forms = [_form(value) for value in values]
            odd = next((place for place, form in enumerate(forms) if form != forms[0]), None)
            cause = f"{f'after {after}, ' if after else ''}row {rows[0]} has {forms[0]}"
            cause += f" ({error})" if odd is None else f", and row {rows[odd]} has {forms[odd]}"
            remedy = "Add a Resize or a crop to the transform, or" if self.is_pixels else "Leave it out, or"
            raise UsageError(
                f"column {self.column.spec.name!r} can't be stacked into a batch: {cause}. {remedy} pass a collate_fn."
            ) from error


def _form(value: Any) -> str:
    if hasattr(value, "getbands"):
        return f"an image of {value.height}×{value.width}"
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"a value of type {type(value).__name__}"
