"""`Segment`: consecutive library steps fused into one program, and applying that program to one sample."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_unflatten

from fastimg.augment.boxes import Geometry
from fastimg.augment.formats import ImageFormat
from fastimg.augment.op import Writes
from fastimg.augment.planned_image import PlannedImage
from fastimg.augment.program import Program, Resources
from fastimg.augment.tree import Leaf
from fastimg.hooks.generators import this_thread
from fastimg.hooks.pillow import MODES, lazy_image
from fastimg.torch.fusion.steps import Transform
from fastimg.torch.images import PIL, as_tensor
from fastimg.torch.parts import (
    BOXES,
    IMAGE,
    KEYPOINTS,
    MASK,
    VALUES,
    Parts,
    Sample,
    as_boxes,
    as_keypoints,
    as_mask,
)

Write = Callable[[PlannedImage], np.ndarray]
"""Runs an image's plan, and decides where in memory the result goes."""

_MAKE_NEW_IMAGES = ("Padding", "Brightness", "Contrast", "PillowHue", "Convolve", "ShuffleChannels")
_PLANE = ImageFormat("uint8", 1, planar=True)


@dataclass(frozen=True, eq=False)
class Segment:
    stop: int
    """The position of the first step that isn't in it."""
    program: Program
    """Its tensors have the same memory order as the library's."""
    outputs: Parts
    may_alias: bool
    """The library's result may be its input, or a view of that."""
    find_labels: Transform | None
    """If it drops boxes, torchvision's function that finds the values which go with them."""
    lines: str = ""
    """Its entry in `Report.counts`."""
    knows_info: bool = True
    """False if the library doesn't pass on a PIL image's `info` as `lazy_result` does."""

    def apply(self, sample: Sample, write: Write, resources: Callable[[], Resources] = Resources) -> object:
        """Returns the steps' result and advances the RNGs; or None, with no draw, if the library must run them."""
        program, container, image = self.program, self.outputs.container, sample.image
        if container == PIL and image.info and not self.knows_info:
            return None
        geometry = _geometry(sample) if sample.roles and sample.parts.has_geometry else None
        labels = self._labels(sample) if self.find_labels else ()
        before, planner = sample.planned(), this_thread.planner
        after = planner.plan(before, program, geometry, draws=False)
        if after is None or labels is None or (self.may_alias and not self._makes_new_pixels(after)):
            return None
        planner.generators.store(program.rng_mask)
        if container != PIL:
            image = as_tensor(write(after), program.result, container)
        elif after.entries != before.entries:  # with nothing to do, the library returns the same image
            image = self.lazy_result(image, before, after)
        return (
            self._put_together(sample, image, before, after, geometry, labels, resources)
            if sample.roles
            else image
        )

    def lazy_result(self, image: Image.Image, before: PlannedImage, after: PlannedImage) -> Image.Image:
        info = image.info if image.info and self._dropping_info.isdisjoint(after.rows(before)) else None
        return lazy_image(after, MODES[self.program.result.channels - 1], None, info)

    @cached_property
    def _dropping_info(self) -> frozenset[int]:
        return frozenset(row for row, leaf in self.program.table.leaves.items() if drops_info(leaf))

    def _makes_new_pixels(self, planned: PlannedImage) -> bool:
        ops = self.program.table.leaves_of(planned.rows())
        return any(leaf.op.access()[1] in (Writes.IMAGE, Writes.PART, Writes.OVER) for leaf in ops)

    def _labels(self, sample: Sample) -> tuple[torch.Tensor, ...] | None:
        """The tensors to filter along with dropped boxes. None where the library will raise an error."""
        assert self.find_labels and sample.leaves and sample.roles and sample.spec
        try:
            labels = self.find_labels(tree_unflatten(sample.leaves, sample.spec))
        except (ValueError, IndexError):
            return None
        count = len(sample.leaves[sample.roles.index(BOXES)])
        fits = type(labels) is torch.Tensor and labels.shape[:1] == (count,) and labels is not sample.image
        return () if labels is None else (labels,) if fits else None

    @cached_property
    def mask_program(self) -> Program:
        return self.program.for_masks(_PLANE, planar=True, as_int64=self.outputs.mask_dtype is torch.int64)

    def _put_together(
        self,
        sample: Sample,
        image: object,
        before: PlannedImage,
        after: PlannedImage,
        geometry: Geometry | None,
        labels: tuple[torch.Tensor, ...],
        resources: Callable[[], Resources],
    ) -> object:
        assert sample.leaves and sample.roles and sample.spec
        size, parts, results = (after.height, after.width), self.outputs, []
        kept = geometry.is_kept if geometry and not geometry.is_kept.all() else None
        ops = self.program.table.leaves_of(after.rows(before))
        is_still = parts._replace(container=sample.parts.container, image=sample.parts.image) == sample.parts
        is_still &= not any(leaf.op.moves_pixels or hasattr(leaf.op, "move_boxes") for leaf in ops)
        for leaf, role in zip(sample.leaves, sample.roles, strict=True):
            if role == IMAGE:
                leaf = image
            elif is_still:
                pass  # torchvision hands on the same objects
            elif role == MASK:
                ids = _array(leaf)
                planes = ids if ids.ndim == 3 else ids[None]
                # torchvision treats a mask as one plane per object whenever its length matches the boxes.
                flags = (
                    kept if kept is not None and ids.shape[:-2] == kept.shape else np.ones(len(planes), bool)
                )
                (moved,) = self.mask_program.execute_on_objects(
                    after.plan_since(before), [planes], [flags], resources()
                )
                if ids.ndim == 2:
                    moved = moved[0] if kept is None or size[0] != len(kept) else moved[0][kept]
                leaf = as_mask(torch.from_numpy(moved), parts)
            elif role == BOXES and geometry:
                leaf = as_boxes(geometry.boxes if kept is None else geometry.boxes[kept], size, parts)
            elif role == KEYPOINTS and geometry:
                leaf = as_keypoints(geometry.points.reshape(_array(leaf).shape), size, parts)
            elif role == VALUES and kept is not None and any(leaf is label for label in labels):
                leaf = leaf[torch.from_numpy(kept)]
            results.append(leaf)
        return tree_unflatten(results, sample.spec)


def drops_info(leaf: Leaf) -> bool:
    """Whether the library makes this op's result as a new PIL image, which has none of the first one's `info`."""
    names = _class_names(type(leaf.op))  # type: ignore[arg-type]
    return not names.isdisjoint(_MAKE_NEW_IMAGES) or ("Grey" in names and leaf.channels > 1)


@cache
def _class_names(kind: type) -> set[str]:
    return {parent.__name__ for parent in kind.__mro__}


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.as_subclass(torch.Tensor).numpy()


def _geometry(sample: Sample) -> Geometry:
    assert sample.leaves and sample.roles
    boxes, points = (
        _array(sample.leaves[sample.roles.index(role)]) if role in sample.roles else np.empty((0, 4))
        for role in (BOXES, KEYPOINTS)
    )
    return Geometry.of([boxes], [points])
