"""The boxes and keypoints of a batch, as the planner moves them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass
class ImageObjects:
    """One image's share of `Geometry`, as an op's `move_boxes` gets it."""

    boxes: int
    """An address, like `is_kept` and `points`."""
    is_kept: int
    box_count: int
    points: int
    point_count: int
    height: int
    """With `width`, the image's size before the op."""
    width: int


class Geometry(NamedTuple):
    """A batch's boxes and keypoints, concatenated. Image `n` has those from `starts[n]` up to `starts[n + 1]`."""

    boxes: np.ndarray
    """Left, top, right and bottom of each, in float32."""
    box_starts: np.ndarray
    points: np.ndarray
    """x and y of each, in float32."""
    point_starts: np.ndarray
    is_kept: np.ndarray
    """For each box, whether no op has dropped it."""

    @classmethod
    def of(cls, boxes: Sequence[np.ndarray], points: Sequence[np.ndarray] | None = None) -> "Geometry":
        """Copies of each image's boxes and points. The points may have any shape that ends in 2."""
        all_boxes, box_starts = _joined(boxes, 4)
        all_points, point_starts = _joined(points or [np.empty((0, 2))] * len(boxes), 2)
        return cls(all_boxes, box_starts, all_points, point_starts, np.ones(len(all_boxes), bool))

    def addresses(self) -> np.ndarray:
        """An `ImageObjects` for each image."""
        table, first = np.zeros((len(self.box_starts) - 1, 7), np.int64), self.box_starts[:-1]
        table[:, 0] = self.boxes.ctypes.data + 16 * first
        table[:, 1] = self.is_kept.ctypes.data + first
        table[:, 2] = np.diff(self.box_starts)
        table[:, 3] = self.points.ctypes.data + 8 * self.point_starts[:-1]
        table[:, 4] = np.diff(self.point_starts)
        return table

    def of_image(self, place: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of its boxes, of which of those are kept, and of its points."""
        boxes = slice(*self.box_starts[place : place + 2].tolist())
        points = slice(*self.point_starts[place : place + 2].tolist())
        return self.boxes[boxes], self.is_kept[boxes], self.points[points]


def _joined(parts: Sequence[np.ndarray], numbers: int) -> tuple[np.ndarray, np.ndarray]:
    lines = [part.reshape(-1, numbers) for part in parts]
    joined = np.ascontiguousarray(np.concatenate(lines), np.float32)
    return joined, np.cumsum([0, *map(len, lines)], dtype=np.int64)
