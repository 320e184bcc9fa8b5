"""Runs a `map` function over a store, and presents what it returns as a source to convert."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastimg.errors import UsageError
from fastimg.sources.objects import approximate_bytes, snapshot
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, Part, Rows, Source, Split
from fastimg.sources.values import as_numpy, field_for, python_rows
from fastimg.store.store import Store
from fastimg.units import listing

ORIGIN = "the function's output"
PLACEHOLDER = "-"
"""The only column of an entry whose function made none."""
_LEAST_PARTS = 64  # a part is what survives a crash, so even a short job has many
_IMMUTABLE = (str, bytes, int, float, type(None))


class Raised(Exception):
    """Carries the function's own exception past code that would take it for one of ours."""


class Touched(Exception):
    """The function changed a column that it had returned as it was until then."""


@dataclass(frozen=True)
class Shape:
    """What the function returns, going by its first outputs."""

    keys: list[str]
    fields: list[Field]
    """Of the keys that have to be written. The others are input columns, handed back untouched."""
    forms: dict[str, str]


Block = tuple[int, int, dict[str, Any], set[str]]
"""First input row, number of input rows, output columns, and which of those are the inputs themselves."""


@dataclass
class Outputs:
    store: Store
    function: Callable[[Any], Any]
    batch_size: int | None
    removed: tuple[str, ...]

    def __post_init__(self) -> None:
        unit = self.batch_size or 1
        self._step = max(1, min(PART_ROWS, len(self.store) // _LEAST_PARTS) // unit) * unit
        self._begun: dict[int, Iterator[Block]] = {}

    def first_shape(self, touched: Collection[str]) -> Shape:
        """Runs the function until it returns something. What it returned is kept for `source`."""
        self._begun = {}
        for start in range(0, len(self.store), self._step):
            blocks, seen = self._blocks(start), list[Block]()
            self._begun[start] = itertools.chain(seen, blocks)
            for block in blocks:
                seen.append(block)
                _, _, columns, untouched = block
                if any(map(len, columns.values())) or not columns or start + self._step >= len(self.store):
                    names = [name for name in columns if name not in untouched or name in touched]
                    fields = [self._field(name, columns[name]) for name in names]
                    forms = {
                        f.name: _form(columns[f.name][0])
                        for f in fields
                        if f.kind == "image" and len(columns[f.name])
                    }
                    return Shape(list(columns), fields, forms)
        return Shape([], [], {})

    def source(self, shape: Shape) -> Source:
        def parts(_: Collection[str | None]) -> Iterator[Part]:
            starts = range(0, len(self.store), self._step)
            return (Part("train", partial(self._rows, start, shape)) for start in starts)

        splits: dict[str | None, Split] = {
            "train": Split(shape.fields or [Field(PLACEHOLDER)], len(self.store))
        }
        return Source(ORIGIN, splits, parts, lambda: "what the entry's name stands for")

    def _field(self, name: str, values: Any) -> Field:
        field = field_for(name, values, as_given=True)
        was_mask = name in self.store.columns and self.store[name].spec.kind == "mask"
        return replace(field, mask=was_mask and field.kind != "value")

    def _rows(self, start: int, shape: Shape) -> Iterator[Rows]:
        written = {field.name for field in shape.fields}
        inherited = [name for name in self.store.columns if name not in written and name not in self.removed]
        for first, count, columns, untouched in self._begun.pop(start, None) or self._blocks(start):
            lengths = {name: len(values) for name, values in columns.items()}
            if set(columns) != set(shape.keys) and (any(lengths.values()) or not self.batch_size):
                raise _changed_keys(first, columns, shape.keys)
            length = max(lengths.values(), default=0 if shape.keys else count)
            if len(set(lengths.values())) > 1 or (length != count and inherited):
                raise UsageError(
                    f"rows {first} to {first + count - 1}: the function returned columns of the lengths {lengths}. "
                    "They must be equal, and to change the number of rows, "
                    f"remove_columns must name {listing(inherited)}."
                )
            if not length:
                continue
            if changed := set(columns) - written - untouched:
                raise Touched(changed)
            for name, form in shape.forms.items():
                for place, value in enumerate(columns[name]):
                    if _form(value) != form:
                        raise UsageError(
                            f"row {first + place}, column {name!r}: got {_form(value)}, after {form}"
                        )
            fields = shape.fields or [Field(PLACEHOLDER)]
            yield python_rows(
                columns if shape.fields else {PLACEHOLDER: [True] * length}, fields, ORIGIN, first
            )

    def _blocks(self, start: int) -> Iterator[Block]:
        stop = min(start + self._step, len(self.store))
        if self.batch_size:
            return (
                self._batch(first, min(first + self.batch_size, stop))
                for first in range(start, stop, self.batch_size)
            )
        return self._each_row(start, stop)

    def _batch(self, start: int, stop: int) -> Block:
        given = self.store[start:stop]
        for values in given.values():
            if isinstance(values, np.ndarray):
                values.flags.writeable = False  # as the views are, whether or not these rows are contiguous
        inputs = {
            name: list(values) if isinstance(values, list) else values for name, values in given.items()
        }
        output = self._call(inputs, f"rows {start} to {stop - 1}")
        columns, untouched = {}, set()
        for name, values in output.items():
            if name in given and self._is_input(values, given[name], name, slice(start, stop)):
                untouched.add(name)
            elif (
                isinstance(values, str | Mapping)
                or not hasattr(values, "__len__")
                or getattr(values, "ndim", 1) == 0
            ):
                raise UsageError(
                    f"rows {start} to {stop - 1}, column {name!r}: a batched function returns lists, not {values!r:.60}"
                )
            columns[name] = values if name in untouched else snapshot(as_numpy(values))
        return start, stop - start, columns, untouched

    def _each_row(self, start: int, stop: int) -> Iterator[Block]:
        first, size, columns, changed = start, 0, dict[str, list[Any]](), set[str]()
        for row in range(start, stop):
            given = self.store[row]
            output = self._call(dict(given), row)
            if row == first:
                size, columns, changed = 0, {name: [] for name in output}, set()
            elif output.keys() != columns.keys():
                raise _changed_keys(row, output, columns)
            for name, value in output.items():
                if name not in given or not self._is_input(value, given[name], name, row):
                    changed.add(name)
                    value = snapshot(value)
                    size += approximate_bytes(value)
                columns[name].append(value)
            if size >= PART_BYTES or row + 1 == stop:
                yield first, row + 1 - first, columns, set(columns) - changed
                first = row + 1

    def _is_input(self, value: Any, given: Any, name: str, rows: int | slice) -> bool:
        if isinstance(given, (*_IMMUTABLE, np.ndarray)):
            return value is given
        if self.store[name].spec.kind == "arrow":  # lists and dicts may have been edited in place
            return type(value) is type(given) and repr(value) == repr(self.store[name][rows])
        is_copy = isinstance(rows, slice) and isinstance(value, list) and len(value) == len(given)
        return is_copy and all(
            a is b and isinstance(a, np.ndarray) for a, b in zip(value, given, strict=True)
        )

    def _call(self, inputs: dict[str, Any], where: int | str) -> Mapping[str, Any]:
        try:
            output = self.function(inputs)
        except Exception as error:
            error.add_note(
                f"fastimg: raised on {f'row {where}' if isinstance(where, int) else where}. Finished rows are kept."
            )
            raise Raised from error
        if output is not None and not isinstance(output, Mapping):
            place = f"row {where}" if isinstance(where, int) else where
            raise UsageError(f"{place}: the function must return a mapping of columns, not {output!r:.80}")
        return output or {}


def _form(image: Any) -> str:
    if hasattr(image, "getbands") or isinstance(image, bytes | dict):
        return "an image"
    array = as_numpy(image)
    if not isinstance(array, np.ndarray):
        return f"a {type(image).__name__}"
    return (
        f"{array.dtype} of shape {('H', 'W', *array.shape[2:])}"
        if array.ndim > 1
        else f"a {array.dtype} vector"
    )


def _changed_keys(row: int, now: Collection[str], before: Collection[str]) -> UsageError:
    odd = sorted(set(now) ^ set(before), key=str)
    return UsageError(
        f"row {row}, column {listing(odd)}: the function returned {listing(now)}, and {listing(before)} before"
    )
