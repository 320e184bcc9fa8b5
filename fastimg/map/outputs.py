"""Runs a `map` function over a store, and presents what it returns as a source to convert."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastimg.errors import UsageError
from fastimg.format.columns import POLYGONS, RUN_LENGTHS, ObjectsSpec
from fastimg.format.manifest import ColumnSpec
from fastimg.sources.annotations.box_columns import in_stored_form
from fastimg.sources.combining import spread_rows
from fastimg.sources.python.reader import approximate_bytes, snapshot
from fastimg.sources.python.values import arrow_column, as_numpy, field_for, python_rows
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, Part, Rows, Source, Split
from fastimg.store.base_store import BaseStore
from fastimg.store.columns.base import Column
from fastimg.store.columns.objects import BOXES, KEYPOINTS, LABELS, VISIBILITY
from fastimg.system.units import listing

# ---- Boxes in the function's output ----


_COMPARED_ROWS = 64


def _boxes_field(spec: ColumnSpec, values: Iterable[object]) -> Field | None:
    """The field for a column of boxes that the function returned. None if it returned something else by that name."""
    assert spec.objects is not None
    first = next(iter(values), None)
    if not isinstance(first, Mapping) or BOXES not in first:
        return None
    mark = ObjectsSpec(spec.objects.image, labels=LABELS if LABELS in first else None)
    if KEYPOINTS in first and spec.objects.keypoints:
        shape = np.shape(as_numpy(first[KEYPOINTS]))
        count = shape[1] if len(shape) == 3 and shape[1] else spec.objects.keypoint_count
        mark = replace(mark, keypoints=KEYPOINTS, keypoint_count=count, has_visibility=VISIBILITY in first)
    return Field(spec.name, classes=spec.classes if mark.labels else None, objects=mark)


def _boxes_column(values: Iterable[object], field: Field, rows: Rows) -> pa.Array:
    assert field.objects is not None
    plain = []
    for row, value in enumerate(values):
        try:
            if not isinstance(value, Mapping) or BOXES not in value:
                raise ValueError(f"it is {value!r:.60}")
            arrays = {name: as_numpy(item) for name, item in value.items()}
            if field.objects.has_visibility and np.size(arrays[KEYPOINTS]):
                arrays[KEYPOINTS] = np.dstack([arrays[KEYPOINTS], arrays[VISIBILITY]])
        except (ValueError, KeyError) as error:
            raise UsageError(
                f"row {rows.number(row)}, column {field.name!r}: expected a dict like the one that was given ({error})"
            ) from None
        arrays.pop(VISIBILITY if field.objects.has_visibility else None, None)
        plain.append(arrays)
    return in_stored_form(arrow_column(plain, field.name, rows.origin, rows.first_row), field, rows, None)


def _are_same(value: object, stored: object) -> bool:
    if isinstance(stored, dict):
        if not isinstance(value, dict) or value.keys() != stored.keys():
            return False
        return all(_are_same(value[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return isinstance(value, list) and len(value) == len(stored) and all(map(_are_same, value, stored))
    if isinstance(stored, np.ndarray):
        return isinstance(value, np.ndarray) and np.array_equal(value, stored, equal_nan=True)
    return type(value) is type(stored) and value == stored


def _keeps_outlines(before: Column, after: Column) -> bool:
    """Whether, in a sample of rows, some have other boxes and the same outlines."""
    rows = spread_rows(len(after), _COMPARED_ROWS)
    for old, new in zip(before.take(rows), after.take(rows), strict=True) if before.spec.objects else ():
        kept = [
            key
            for key in (POLYGONS, RUN_LENGTHS)
            if isinstance(new.get(key), list) and any(new[key]) and _are_same(new[key], old.get(key))
        ]
        if kept and old[BOXES].shape == new[BOXES].shape and not np.allclose(old[BOXES], new[BOXES], atol=1):
            return True
    return False


def stale_box_warnings(parent: BaseStore, result: BaseStore, returned: Collection[str]) -> list[str]:
    """Warns of outlines that stayed while their boxes moved, and of boxes that stayed while their image was resized."""
    warnings = []
    for name in result.columns:
        if (mark := result[name].spec.objects) is None:
            continue
        if name in returned:
            if name in parent.columns and _keeps_outlines(parent[name], result[name]):
                warnings.append(
                    f"the function moved the boxes in {name!r}, and left their outlines where they were, so masks from "
                    f"them won't fit. Move {POLYGONS!r} and {RUN_LENGTHS!r} too, or leave them out"
                )
        elif mark.image in returned and mark.image in parent.columns:
            old, new = parent[mark.image], result[mark.image]
            if new.spec.is_pixels and not new.spec.starts and (new.sizes() != old.sizes()).any():
                warnings.append(
                    f"the function changed the size of {mark.image!r}, and left the boxes in {name!r} where they were. "
                    "Return them too, or convert with resize=, which moves them"
                )
    return warnings


# ---- Running the function ----


_ORIGIN = "the function's output"
_PLACEHOLDER = "-"
"""A store needs a column, so this one is written if the function returns nothing new."""
_MIN_PARTS = 64  # only finished parts survive a crash, so even a short job has many
_IMMUTABLE = (str, bytes, int, float, type(None))


class FunctionFailed(Exception):
    """Wraps the user's exception, so that conversion doesn't mistake it for one of its own."""


class ColumnChanged(Exception):
    """The function changed a column that it had returned unchanged until then."""


@dataclass(frozen=True)
class OutputSchema:
    """What the function returns, going by its first outputs."""

    keys: list[str]
    fields: list[Field]
    """One for each key that has to be written. The others are input columns, handed back untouched."""
    forms: dict[str, str]
    """What each image column's first value was, in words. Every later one must be the same."""


_Block = tuple[int, int, dict[str, Any], set[str]]
"""First input row, number of input rows, output columns, and which of those are the inputs themselves."""


@dataclass
class Outputs:
    """The outputs of `function` over `store`. With no `batch_size`, it is called once for each row."""

    store: BaseStore
    function: Callable[[Any], Any]
    batch_size: int | None
    removed: tuple[str, ...]

    def __post_init__(self) -> None:
        unit = self.batch_size or 1
        self._step = max(1, min(PART_ROWS, len(self.store) // _MIN_PARTS) // unit) * unit
        self._begun: dict[int, Iterator[_Block]] = {}

    def infer_schema(self, changed_columns: Collection[str]) -> OutputSchema:
        """Runs the function until it returns something. What it returned is kept for `source`."""
        self._begun = {}
        for start in range(0, len(self.store), self._step):
            blocks, seen = self._blocks(start), list[_Block]()
            self._begun[start] = itertools.chain(seen, blocks)
            for block in blocks:
                seen.append(block)
                _, _, columns, untouched = block
                if any(map(len, columns.values())) or not columns or start + self._step >= len(self.store):
                    names = [name for name in columns if name not in untouched or name in changed_columns]
                    fields = [self._field(name, columns[name]) for name in names]
                    forms = {
                        field.name: _form(columns[field.name][0])
                        for field in fields
                        if field.kind == "image" and len(columns[field.name])
                    }
                    return OutputSchema(list(columns), fields, forms)
        return OutputSchema([], [], {})

    def source(self, schema: OutputSchema) -> Source:
        def parts(_: Collection[str | None]) -> Iterator[Part]:
            for start in range(0, len(self.store), self._step):
                rows = min(self._step, len(self.store) - start)
                yield Part("train", partial(self._rows, start, schema), rows=rows)

        splits: dict[str | None, Split] = {
            "train": Split(schema.fields or [Field(_PLACEHOLDER)], len(self.store))
        }
        return Source(_ORIGIN, splits, parts, lambda: "what the entry's name stands for")

    def _field(self, name: str, values: Any) -> Field:
        field = field_for(name, values, as_given=True)
        if name not in self.store.columns:
            return field
        spec = self.store[name].spec
        if spec.objects is not None and (marked := _boxes_field(spec, values)) is not None:
            return marked
        is_mask = spec.kind == "mask" and field.kind != "value"
        return replace(field, mask=is_mask, palette=spec.palette if is_mask else None)

    def _rows(self, start: int, schema: OutputSchema) -> Iterator[Rows]:
        written = {field.name for field in schema.fields}
        inherited = [name for name in self.store.columns if name not in written and name not in self.removed]
        for first, count, columns, untouched in self._begun.pop(start, None) or self._blocks(start):
            lengths = {name: len(values) for name, values in columns.items()}
            if set(columns) != set(schema.keys) and (any(lengths.values()) or not self.batch_size):
                raise _changed_keys(first, columns, schema.keys)
            length = max(lengths.values(), default=0 if schema.keys else count)
            if len(set(lengths.values())) > 1 or (length != count and inherited):
                raise UsageError(
                    f"rows {first} to {first + count - 1}: the function returned columns of the lengths {lengths}. "
                    "They must be equal, and to change the number of rows, "
                    f"remove_columns must name {listing(inherited)}."
                )
            if not length:
                continue
            if changed := set(columns) - written - untouched:
                raise ColumnChanged(changed)
            for name, form in schema.forms.items():
                for place, value in enumerate(columns[name]):
                    if _form(value) != form:
                        raise UsageError(
                            f"row {first + place}, column {name!r}: got {_form(value)}, after {form}"
                        )
            fields = schema.fields or [Field(_PLACEHOLDER)]
            plain = [field for field in fields if field.objects is None]
            rows = python_rows(
                columns if schema.fields else {_PLACEHOLDER: [True] * length}, plain, _ORIGIN, first
            )
            for field in fields:
                if field.objects is not None:
                    rows.columns[field.name] = _boxes_column(columns[field.name], field, rows)
            yield rows

    def _blocks(self, start: int) -> Iterator[_Block]:
        stop = min(start + self._step, len(self.store))
        if self.batch_size:
            return (
                self._batch(first, min(first + self.batch_size, stop))
                for first in range(start, stop, self.batch_size)
            )
        return self._each_row(start, stop)

    def _batch(self, start: int, stop: int) -> _Block:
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

    def _each_row(self, start: int, stop: int) -> Iterator[_Block]:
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

    def _is_input(self, value: object, given: Any, name: str, rows: int | slice) -> bool:
        """Whether the function returned the input's value unchanged, so that it needn't be stored again."""
        if isinstance(given, (*_IMMUTABLE, np.ndarray)):
            return value is given
        if self.store[name].spec.objects is not None:
            return _are_same(value, self.store[name][rows])
        if self.store[name].spec.kind == "arrow":  # lists and dicts may have been edited in place
            return type(value) is type(given) and repr(value) == repr(self.store[name][rows])
        if not (isinstance(rows, slice) and isinstance(value, list) and len(value) == len(given)):
            return False
        return all(a is b and isinstance(a, np.ndarray) for a, b in zip(value, given, strict=True))

    def _call(self, inputs: dict[str, Any], where: int | str) -> Mapping[str, Any]:
        try:
            output = self.function(inputs)
        except Exception as error:
            error.add_note(
                f"fastimg: raised on {f'row {where}' if isinstance(where, int) else where}. Finished rows are kept."
            )
            raise FunctionFailed from error
        if output is not None and not isinstance(output, Mapping):
            place = f"row {where}" if isinstance(where, int) else where
            raise UsageError(f"{place}: the function must return a mapping of columns, not {output!r:.80}")
        return output or {}


def _form(image: object) -> str:
    """The kind of an image value, in words for an error message."""
    if hasattr(image, "getbands") or isinstance(image, bytes | dict):
        return "an image"
    array = as_numpy(image)
    if not isinstance(array, np.ndarray):
        return f"a {type(image).__name__}"
    if array.ndim > 1:
        return f"{array.dtype} of shape {('H', 'W', *array.shape[2:])}"
    return f"a {array.dtype} vector"


def _changed_keys(row: int, now: Collection[str], before: Collection[str]) -> UsageError:
    odd = sorted(set(now) ^ set(before), key=str)
    return UsageError(
        f"row {row}, column {listing(odd)}: the function returned {listing(now)}, and {listing(before)} before"
    )
