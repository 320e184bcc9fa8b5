"""Detection targets in a batch: boxes, keypoints and instance masks."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.boxes import Geometry
from fastimg.augment.formats import MAX_SIDE
from fastimg.augment.plan import Plan
from fastimg.augment.program import Program, Resources, kernels
from fastimg.errors import import_extra
from fastimg.format.columns import MASKS, POLYGONS, RUN_LENGTHS, SOURCE_SIZE

BOXES, KEYPOINTS = "boxes", "keypoints"
Target = Mapping[str, Any]
"""A dict with `boxes`, and perhaps `keypoints` and `masks`, all as NumPy arrays."""


class TargetColumn(NamedTuple):
    """A column of detection targets, which are moved together with the batch's images."""

    name: str
    dropped_with_boxes: frozenset[str]
    """The keys, such as the labels, that lose an entry when a box is dropped."""
    mask_program: Program | None = None
    """For targets that have a mask for each object."""

    def moved(self, targets: Sequence[Target], plan: Plan, resources: Resources) -> list[dict[str, Any]]:
        """The targets after the plan, and without the objects that it has dropped."""
        geometry = plan.geometry
        assert geometry is not None
        results, keeps_all = [], bool(geometry.is_kept.all())
        for place, target in enumerate(targets):
            boxes, is_kept, points = geometry.of_image(place)
            result = {**target, BOXES: boxes}
            if KEYPOINTS in target:
                result[KEYPOINTS] = points.reshape(target[KEYPOINTS].shape)
            for key in () if keeps_all or is_kept.all() else {BOXES, *self.dropped_with_boxes}:
                if (values := result[key]) is None:  # this image lacks the field
                    continue
                result[key] = list(compress(values, is_kept)) if isinstance(values, list) else values[is_kept]
            results.append(result)
        if self.mask_program is not None:
            kept = np.split(geometry.is_kept, geometry.box_starts[1:-1])
            masks = self.mask_program.execute_on_objects(
                plan, [own[MASKS] for own in targets], kept, resources
            )
            for result, own in zip(results, masks, strict=True):
                result[MASKS] = own
        return results


def geometry_of(targets: Sequence[Target]) -> Geometry:
    points = [target[KEYPOINTS] for target in targets] if KEYPOINTS in targets[0] else None
    return Geometry.of([target[BOXES] for target in targets], points)


# ---- Instance masks, drawn from the outlines that a store holds ----


Size = tuple[int, int]
_MAX_REACH = 16  # in image sides; pycocotools takes memory for each pixel along an outline


def drawn_masks(objects: Mapping[str, object], count: int, size: Size, is_float32: bool) -> np.ndarray:
    """`(count, height, width)` zeros and ones. Raises `ValueError` for an outline that can't be drawn.

    They are drawn at the source's size and then resized, which gives torchvision's pixels.
    """
    stated = objects.get(SOURCE_SIZE)
    source = (stated["height"], stated["width"]) if isinstance(stated, dict) else size
    if not 0 < min(source) <= max(source) <= MAX_SIDE:
        raise ValueError(f"its {SOURCE_SIZE} is {source}")
    masks = np.empty((count, *size), np.uint8)
    polygons, runs = (
        own if isinstance(own := objects.get(key), list) and len(own) == count else [None] * count
        for key in (POLYGONS, RUN_LENGTHS)
    )
    for number, mask in enumerate(masks):
        try:
            outline = runs[number] or polygons[number]
            outline = json.loads(outline) if isinstance(outline, str) else outline
            # A `map` may have made run lengths for the image as it is now.
            drawn = size if isinstance(outline, dict) and tuple(outline["size"]) == size else source
            text, (rows, columns) = _run_lengths(outline, drawn, size, is_float32), map(_starts, drawn, size)
            if not kernels().draw_runs()(np.frombuffer(bytearray(text), np.uint8), rows, columns, mask):
                raise ValueError("its run lengths don't add up to the image")
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise ValueError(f"object {number}: {error}") from None
    return masks


def resized_masks(masks: np.ndarray, size: Size) -> np.ndarray:
    """For masks that the source gave as pixels, which are stored in its size."""
    if not masks.size:
        return masks.reshape(0, *size)
    if masks.shape[-2:] == size:
        return masks
    return masks.take(_picked(masks.shape[-2], size[0]), -2).take(_picked(masks.shape[-1], size[1]), -1)


def pycocotools() -> ModuleType:
    return import_extra("pycocotools.mask", "masks", "drawing masks from outlines")


def _run_lengths(outline: object, source: Size, size: Size, is_float32: bool) -> bytes:
    library = pycocotools()
    if isinstance(outline, dict):
        if tuple(outline["size"]) != source:
            raise ValueError(
                f"its run lengths are for a size of {outline['size']}, and the image has {list(source)}"
            )
        counts = outline["counts"]
        if isinstance(counts, list):
            counts = library.frPyObjects(outline, *source)["counts"]
        return counts.encode() if isinstance(counts, str) else counts
    if not isinstance(outline, list) or not outline:
        raise ValueError("it has no polygon and no run lengths. store.filter can leave such images out")
    polygons = outline if isinstance(outline[0], list) else [outline]
    if source != size or is_float32:  # rounding undoes the error of float32, or of scaling there and back
        scale, digits = np.divide(source, size)[::-1], 3 if is_float32 else 9
        polygons = [
            (np.reshape(points, (-1, 2)) * scale).round(digits).ravel().tolist() for points in polygons
        ]
    # Fewer than three points enclose nothing, and pycocotools would take four numbers for a box.
    polygons = [points for points in polygons if len(points) > 4] or [[0] * 6]
    if not all(sum(map(abs, points)) < _MAX_REACH * max(source) * len(points) for points in polygons):
        raise ValueError("its polygon lies far outside the image")
    return bytes(library.merge(library.frPyObjects(polygons, *source))["counts"])


def _picked(before: int, after: int) -> np.ndarray:
    """The source pixel of each resized one, in the float32 arithmetic of torch's nearest."""
    scale = np.float32(before) / np.float32(after)
    return np.minimum((np.arange(after, dtype=np.float32) * scale).astype(np.int64), before - 1)


@lru_cache(256)
def _starts(before: int, after: int) -> np.ndarray:
    return np.searchsorted(_picked(before, after), np.arange(before + 1))
