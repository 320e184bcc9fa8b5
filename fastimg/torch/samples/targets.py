"""Columns of detection targets, and of other dicts that hold tensors, in the form that torchvision expects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fastimg.access.store import Store
from fastimg.errors import UsageError
from fastimg.format.columns import MASKS, POLYGONS, RUN_LENGTHS, SOURCE_SIZE, TensorField, tensor_fields
from fastimg.loading.targets import BOXES, KEYPOINTS, Target, drawn_masks, pycocotools, resized_masks
from fastimg.store.boxes import take_objects
from fastimg.store.columns.arrow import arrow_values
from fastimg.store.columns.base import Column
from fastimg.store.nested import children, dense, innermost, is_number
from fastimg.system.units import listing
from fastimg.torch.fusion.steps import Transform
from fastimg.torch.parts import MASK, Parts, as_boxes, as_keypoints, as_mask

_IMAGE_ID = "image_id"
_USUAL_KEYS = (_IMAGE_ID, BOXES, "labels", KEYPOINTS, "visibility")


def as_tensors(target: Target, size: tuple[int, int], parts: Parts | None = None) -> dict[str, Any]:
    """The target as torchvision's v2 transforms take it, on an image of that size. No array is copied."""
    made = {
        key: torch.from_numpy(value) if type(value) is np.ndarray else value for key, value in target.items()
    }
    made[BOXES] = as_boxes(target[BOXES], size, parts)
    if KEYPOINTS in made:
        made[KEYPOINTS] = as_keypoints(target[KEYPOINTS], size, parts)
    if isinstance(target.get(MASKS), np.ndarray) and target[MASKS].ndim == 3:
        made[MASKS] = as_mask(made[MASKS], parts)
    return made


class StoredTarget(dict[str, Any]):
    """A target as NumPy arrays that the caller owns, with the size of their image."""

    size: tuple[int, int]
    mask_keys: list[str]

    def as_tensors(self) -> dict[str, Any]:
        made = as_tensors(self, self.size)
        return made | {key: as_mask(made[key]) for key in self.mask_keys}


class TensorDicts(Column):
    """A column of dicts with no marked boxes, some of whose values were tensors in the source."""

    def __init__(self, column: Column) -> None:
        super().__init__(column.files, column.spec, len(column))
        self._column, self._tensors = column, tensor_fields(column.spec.feature)

    def item(self, row: int) -> dict[str, object]:
        target: dict[str, object] = {}
        for key, (value,) in children(arrow_values(self._column, np.array([row]))).items():
            if (field := self._tensors.get(key)) and value.is_valid:
                tensor = torch.from_numpy(_as_in_source(dense(value), field))
                target[key] = as_mask(tensor) if field["kind"] == MASK else tensor
            else:
                target[key] = value.as_py()
        return target


class StoredTargets(Column):
    def __init__(self, store: Store, name: str, keys: Sequence[str] | str | None) -> None:
        """`keys` is a dataset's `target_keys`."""
        objects = store[name]
        assert objects.spec.objects is not None
        super().__init__(objects.files, objects.spec, len(objects))
        self._objects, self.images = objects, store[objects.spec.objects.image]
        self._ids = store[_IMAGE_ID] if _IMAGE_ID in store.columns else None
        empty = take_objects(objects, np.zeros(0, np.int64), with_values=True)  # shows which keys there are
        marked = {BOXES: empty.boxes, "labels": empty.labels, KEYPOINTS: empty.keypoints}
        arrays = [key for key, array in (marked | empty.fields).items() if array is not None]
        arrays = [key for key in arrays if key != _IMAGE_ID or self._ids is None]
        stored = [*[_IMAGE_ID] * (self._ids is not None), *arrays, *empty.values]
        has_outlines = MASKS not in stored and not {POLYGONS, RUN_LENGTHS}.isdisjoint(stored)
        self.known_keys = [
            key for key in dict.fromkeys(stored + [MASKS] * has_outlines) if key != SOURCE_SIZE
        ]
        tensors = tensor_fields(objects.spec.feature)
        self.keys = _chosen_keys("all" if keys is None and tensors else keys, self.known_keys)
        self._tensors = {key: tensors[key] for key in (tensors.keys() & self.keys) - {BOXES, KEYPOINTS}}
        self._with_values = not set(self.keys) <= set(_USUAL_KEYS[self._ids is None :])
        self.object_keys = [key for key in self.keys if key in arrays and key != BOXES]
        """The keys that have a value for each box."""
        self.has_keypoints = KEYPOINTS in self.keys

        types = {own.name: innermost(own.type) for own in arrow_values(objects, np.zeros(0, np.int64)).type}
        self._draws_masks = has_outlines and MASKS in self.keys and bool(pycocotools())
        self._is_float32 = POLYGONS in types and types[POLYGONS][0] == pa.float32()
        inner, depth = (pa.uint8(), 3) if self._draws_masks else types.get(MASKS, (pa.null(), 0))
        masks = {MASKS} if depth == 3 and is_number(inner) else set()
        masks |= {key for key, field in self._tensors.items() if field["kind"] == MASK}
        self.mask_keys = [key for key in self.keys if key in masks]
        self.suits_kernels = not self.mask_keys or (self.mask_keys, inner, depth) == ([MASKS], pa.uint8(), 3)
        """Whether the batch path can move all its masks."""

    def keys_found_by(self, find_labels: Transform) -> frozenset[str]:
        """The key that torchvision's own `labels_getter` picks, if any."""
        example = {key: torch.empty(0) if key in self.object_keys else key for key in self.keys}
        labels = find_labels((None, example)) if "labels" in example else None
        if "labels" not in self.object_keys and find_labels((None, {"labels": 0})) is not None:
            raise UsageError("these targets have no labels")
        return frozenset(key for key, value in example.items() if value is labels)

    def item(self, row: int) -> Target:
        return self.take(np.array([row]))[0]

    def take(self, rows: np.ndarray) -> list[StoredTarget]:
        objects = take_objects(self._objects, rows, with_values=self._with_values)
        sizes = np.broadcast_to(self.images.find(rows)[0], (len(rows), 2)).tolist()
        ids = self._ids.take(rows) if self._ids is not None and _IMAGE_ID in self.keys else None
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        targets = []
        for place, (height, width) in enumerate(sizes):
            values = objects.row(place) | ({} if ids is None else {_IMAGE_ID: ids[place]})
            for key, field in self._tensors.items():
                values[key] = None if values[key] is None else _as_in_source(values[key], field)
            for key in self.mask_keys:
                values[key] = self._masks(key, values, (height, width), rows[place])
            targets.append(target := StoredTarget((key, values[key]) for key in self.keys))
            target.size, target.mask_keys = (height, width), self.mask_keys
        return targets

    def _masks(self, key: str, values: dict[str, object], size: tuple[int, int], row: int) -> np.ndarray:
        if key != MASKS or not self._draws_masks:
            return resized_masks(np.asarray(() if values[key] is None else values[key]), size)
        try:
            return drawn_masks(values, len(np.asarray(values[BOXES])), size, self._is_float32)
        except ValueError as error:
            raise UsageError(f"row {row} of column {self.spec.name!r} has no masks: {error}") from None


def _as_in_source(values: object, field: TensorField) -> np.ndarray:
    array = np.asarray(values)
    if not array.size or np.can_cast(array.dtype, field["dtype"], "same_kind") or array.dtype.kind == "i":
        array = array.astype(field["dtype"], copy=False)  # never fractions to whole numbers
    return array.reshape(0, *field["item_shape"]) if array.shape == (0,) else array


def _chosen_keys(keys: Sequence[str] | str | None, known: list[str]) -> tuple[str, ...]:
    if keys is None:
        usual = [key for key in _USUAL_KEYS if key in known]
        return tuple(key for key in usual if key != "visibility" or KEYPOINTS in known)
    wanted = known if keys == "all" else [keys] if isinstance(keys, str) else list(keys)
    if unknown := [key for key in wanted if key not in known]:
        raise UsageError(
            f"target_keys names {listing(unknown)}, but the objects have only {listing(known, 50)}"
        )
    if BOXES not in wanted:
        raise UsageError(f"target_keys must include {BOXES!r}")
    return tuple(key for key in known if key in wanted)
