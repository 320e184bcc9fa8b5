"""Detection targets on their way through a plan: each is a dict with `boxes`, and perhaps `keypoints` and `masks`."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.boxes import Geometry
from fastimg.augment.plan import Plan
from fastimg.augment.program import Program, Resources
from fastimg.format.columns import MASKS

BOXES, KEYPOINTS = "boxes", "keypoints"
Target = Mapping[str, Any]
"""Its boxes and keypoints are NumPy arrays."""


class TargetColumn(NamedTuple):
    """The column whose targets follow a batch's plan."""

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
