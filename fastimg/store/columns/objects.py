"""A column of boxes, labels and keypoints, read as flat arrays."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from fastimg.format.columns import MASKS, ObjectsSpec
from fastimg.format.manifest import ColumnSpec
from fastimg.store.columns.arrow import ArrowColumn
from fastimg.store.files import Files
from fastimg.store.nested import children, dense, innermost, is_list, is_number, lengths, numbers, starts_of

BOXES, LABELS, KEYPOINTS, VISIBILITY = "boxes", "labels", "keypoints", "visibility"
_FieldArrays = dict[str, np.ndarray]


@dataclass
class Objects:
    """The objects of some rows. Those of row `i` lie from `starts[i]` up to `starts[i + 1]` in each array."""

    starts: np.ndarray
    boxes: np.ndarray
    """float32 `(M, 4)`: left, top, right and bottom, in pixels of the stored image."""
    labels: np.ndarray | None = None
    keypoints: np.ndarray | None = None
    """float32 `(M, K, 2)`."""
    fields: _FieldArrays = field(default_factory=dict)
    """The other numbers that each object has."""
    values: dict[str, list[object]] = field(default_factory=dict)
    """Everything else, with an entry for each row."""

    def row(self, place: int) -> dict[str, object]:
        span = slice(self.starts[place], self.starts[place + 1])
        arrays = {BOXES: self.boxes, LABELS: self.labels, KEYPOINTS: self.keypoints, **self.fields}
        row: dict[str, object] = {name: array[span] for name, array in arrays.items() if array is not None}
        return row | {name: values[place] for name, values in self.values.items()}


@dataclass
class _Batch:
    starts: list[int]
    arrays: _FieldArrays
    others: dict[str, pa.Array]
    """Every field but the marked ones."""
    per_object: frozenset[str]
    """The keys with an entry for each object, judging by these rows alone."""


class ObjectsColumn(ArrowColumn):
    def __init__(self, files: Files, spec: ColumnSpec, length: int) -> None:
        super().__init__(files, spec, length)
        self._parsed: dict[int, _Batch] = {}

    def per_object_keys(self) -> frozenset[str]:
        """All rows are checked: in many of them, a list about the image may be as long as the boxes by chance."""
        first = self._batch(0)
        keys = first.per_object
        for number in range(1, len(self.starts) - 1):
            if keys.isdisjoint(first.others):  # only the marked ones are left
                break
            keys &= self._batch(number).per_object
        return keys

    def item(self, row: int) -> dict[str, object]:
        return self.objects(np.array([row]), with_values=True).row(0)

    def take(self, rows: np.ndarray) -> list[dict[str, object]]:
        return list(map(self.objects(rows, with_values=True).row, range(len(rows))))

    def objects(self, rows: np.ndarray, *, with_values: bool = False) -> Objects:
        batch_numbers = np.searchsorted(self.starts, rows, "right") - 1
        batches = {number: self._batch(number) for number in set(batch_numbers.tolist()) or {0}}
        places = [
            (batches[number], place)
            for number, place in zip(
                batch_numbers.tolist(), (rows - self.starts[batch_numbers]).tolist(), strict=True
            )
        ]
        spans = [(batch.arrays, batch.starts[place], batch.starts[place + 1]) for batch, place in places]
        first = next(iter(batches.values()))
        arrays = {
            name: np.concatenate(
                [array[:0], *(batch_arrays[name][start:stop] for batch_arrays, start, stop in spans)]
            )
            for name, array in first.arrays.items()
            if all(name in batch.arrays for batch in batches.values())
        }
        try:
            values = {
                name: [_plain(name, batch.others[name][place]) for batch, place in places]
                for name in first.others
                if with_values and name not in arrays
            }
        except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
            raise self.damaged(f"a row can't be read ({error})") from None
        starts = starts_of([stop - start for _, start, stop in spans])
        return Objects(
            starts, arrays.pop(BOXES), arrays.pop(LABELS, None), arrays.pop(KEYPOINTS, None), arrays, values
        )

    def _batch(self, number: int) -> _Batch:
        if (batch := self._parsed.get(number)) is None:
            assert self.spec.objects is not None
            try:
                batch = _parsed(self.batch(number), self.spec.objects)
            except ValueError as error:
                raise self.damaged(f"batch {number} {error}") from None
            if len(self._parsed) >= self.files.max_blocks(self.spec.data):
                self._parsed = {}
            self._parsed[number] = batch
        return batch


def _plain(name: str, value: pa.Scalar) -> object:
    """The value in Python's types. Masks become an array, as they would be millions of Python numbers."""
    inner, depth = innermost(value.type)
    return (
        dense(value)
        if name == MASKS and depth == 3 and is_number(inner) and value.is_valid
        else value.as_py()
    )


def as_xyxy(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """With torchvision's arithmetic, so that the last bit agrees."""
    if box_format == "xyxy":
        return boxes
    sizes = boxes[:, 2:]
    corners = boxes[:, :2] - sizes / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.concatenate([corners, corners + sizes], axis=1)


def _parsed(values: pa.Array, spec: ObjectsSpec) -> _Batch:
    others = children(values) if pa.types.is_struct(values.type) else {}
    is_typed = spec.boxes in others and is_list(others[spec.boxes].type)
    counts = lengths(others[spec.boxes]) if is_typed else np.zeros(len(values), np.int64)
    total = int(counts.sum())

    def per_object(lists: pa.Array | None) -> np.ndarray | None:
        fits = lists is not None and is_list(lists.type) and np.array_equal(lengths(lists), counts)
        return numbers(lists.flatten()) if lists is not None and fits else None

    def marked(name: str, dtype: str, *shape: int) -> np.ndarray:
        array = per_object(others.pop(name, None)) if len(values) else np.empty((0, *shape), dtype)
        if array is None or array.dtype != dtype or array.shape != (total, *shape):
            raise ValueError(f"has no {dtype} field {name!r} with an entry for each object")
        return array

    arrays = {BOXES: as_xyxy(marked(spec.boxes, "float32", 4), spec.box_format)}
    if spec.labels is not None:
        arrays[LABELS] = marked(spec.labels, "int64")
    if spec.keypoints is not None:
        count, size = spec.keypoint_count, spec.keypoint_size
        points = marked(spec.keypoints, "float32", count * size).reshape(total, count, size)
        arrays[KEYPOINTS] = points[..., :2]
        arrays |= {VISIBILITY: points[..., 2]} if spec.has_visibility else {}
    # An unmarked field is renamed if its name is one that the marked fields get.
    taken = {BOXES, LABELS, KEYPOINTS, *arrays}
    others = {f"{name}_value" if name in taken else name: lists for name, lists in others.items()}
    arrays |= {name: array for name, lists in others.items() if (array := per_object(lists)) is not None}
    fitting = (name for name, lists in others.items() if _fits_where_present(lists, counts))
    return _Batch(starts_of(counts).tolist(), arrays, others, frozenset([*arrays, *fitting]))


def _fits_where_present(lists: pa.Array, counts: np.ndarray) -> bool:
    return is_list(lists.type) and bool(((lengths(lists) == counts) | numbers(lists.is_null())).all())
