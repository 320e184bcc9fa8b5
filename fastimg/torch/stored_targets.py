"""A column of objects as a dataset's targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastimg.access.store import Store
from fastimg.errors import UsageError
from fastimg.loading.box_targets import BOXES, KEYPOINTS, Target
from fastimg.store.columns.base import Column
from fastimg.store.finding_boxes import take_objects
from fastimg.torch.parts import Parts, as_boxes, as_keypoints
from fastimg.torch.steps import Transform
from fastimg.units import listing

IMAGE_ID = "image_id"
_USUAL_KEYS = (IMAGE_ID, BOXES, "labels", KEYPOINTS, "visibility")


def as_tensors(target: Target, size: tuple[int, int], parts: Parts | None = None) -> dict[str, Any]:
    """As torchvision's v2 transforms take it, for an image of that size. The tensors share the arrays' memory."""
    made = {
        key: torch.from_numpy(value) if type(value) is np.ndarray else value for key, value in target.items()
    }
    made[BOXES] = as_boxes(target[BOXES], size, parts)
    if KEYPOINTS in made:
        made[KEYPOINTS] = as_keypoints(target[KEYPOINTS], size, parts)
    return made


class StoredTarget(dict[str, Any]):
    """NumPy arrays that nobody else holds, with the size of their image."""

    size: tuple[int, int]

    def as_tensors(self) -> dict[str, Any]:
        return as_tensors(self, self.size)


class StoredTargets(Column):
    def __init__(self, store: Store, name: str, keys: Sequence[str] | str | None) -> None:
        """`keys` is a dataset's `target_keys`."""
        objects = store[name]
        assert objects.spec.objects is not None
        super().__init__(objects.files, objects.spec, len(objects))
        self._objects, self.images = objects, store[objects.spec.objects.image]
        self._ids = store[IMAGE_ID] if IMAGE_ID in store.columns else None
        empty = take_objects(objects, np.zeros(0, np.int64), with_values=True)  # shows which keys there are
        arrays = [
            BOXES,
            *["labels"] * (empty.labels is not None),
            *[KEYPOINTS] * (empty.keypoints is not None),
        ]
        self._arrays = [*arrays, *(key for key in empty.fields if key != IMAGE_ID or self._ids is None)]
        known = list(dict.fromkeys([*[IMAGE_ID] * (self._ids is not None), *self._arrays, *empty.values]))
        self.keys = _chosen_keys(keys, known)
        self._with_values = not set(self.keys) <= set(_USUAL_KEYS)
        self.object_keys = [key for key in self.keys if key in self._arrays and key != BOXES]
        """Those that have a value for each box."""
        self.has_keypoints = KEYPOINTS in self.keys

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
        ids = self._ids.take(rows) if self._ids is not None and IMAGE_ID in self.keys else None
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        targets = []
        for place, (height, width) in enumerate(sizes):
            values = objects.row(place) | ({} if ids is None else {IMAGE_ID: ids[place]})
            targets.append(StoredTarget((key, values[key]) for key in self.keys))
            targets[-1].size = height, width
        return targets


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
