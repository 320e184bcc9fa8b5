"""Warnings for a transform that doesn't suit the store that it is applied to."""

import warnings
from typing import TYPE_CHECKING

import numpy as np

from fastimg.augment.program import Program
from fastimg.augment.tree import leaves
from fastimg.errors import DataWarning
from fastimg.store.boxes import looks_like_boxes
from fastimg.store.columns.base import Column

if TYPE_CHECKING:
    from fastimg.augment.ops.resize import Resizing


_SAMPLE_ROWS = 16


def warn_if_enlarged(column: Column, program: Program) -> None:
    """Warns if a step needs a larger image than conversion kept, so that results differ from the originals'."""
    options = column.files.options if column.files else {}
    resize, max_size = options.get("resize"), options.get("max_size")
    if not (resize or max_size) or options.get("shrunk") is False:
        return
    rows = np.linspace(0, len(column) - 1, min(len(column), _SAMPLE_ROWS), dtype=np.int64)
    # An image that conversion has shrunk has a side at the limit.
    shrunk = [
        size
        for size in column.find(rows).sizes.tolist()
        if size == resize or min(size) == resize or max(size) == max_size
    ]
    if problem := next(filter(None, (_problem(program, *size) for size in shrunk)), None):
        step, result = problem
        how = ", ".join(f"{name}={options[name]}" for name in ("resize", "max_size") if options.get(name))
        warnings.warn(
            f"{step} images that were shrunk by {how} when {column.files.location} was converted, so {result}. "
            'Convert with a larger size, or with none and pixels="original".',
            DataWarning,
            stacklevel=2,
        )


def _problem(program: Program, height: int, width: int) -> tuple[str, str] | None:
    """What the first step that sets a size does to an image too small for it, and the consequence. None if it fits.

    Only a fixed size counts, because a random one enlarges on purpose.
    """
    from fastimg.augment.ops.crop import CenterWindow, RandomWindow  # these import Numba
    from fastimg.augment.ops.flip import Flip
    from fastimg.augment.ops.pad import Padding
    from fastimg.augment.ops.resize import Resizing, Rule

    for leaf in leaves(program.tree):
        op = leaf.op
        if not op.moves_pixels or isinstance(op, Flip) or not getattr(op, "expand", True):
            continue  # it keeps the size, as a warp does unless it expands
        if type(op) is Padding:
            height, width = height + op.top + op.bottom, width + op.left + op.right
            if op.min_height <= height and op.min_width <= width:
                continue
            return f"{leaf.label} is larger than", "they are padded where the originals may have pixels"
        if isinstance(op, CenterWindow | RandomWindow) and (op.height > height or op.width > width):
            return f"{leaf.label} is larger than", "it fails where the originals may have room"
        if isinstance(op, Resizing) and op.rule == Rule.FIXED and _enlarges(op, height, width):
            return f"{leaf.label} enlarges", "they have less detail than the originals"
        break
    return None


def _enlarges(op: "Resizing", height: int, width: int) -> bool:
    if op.height:
        return op.height * op.width > height * width
    limits = [(op.shorter, min(height, width)), (op.max_longer, max(height, width))]
    return min((limit - side for limit, side in limits if limit), default=0) > 0


def warn_of_boxes(step: str, column: Column) -> None:
    """Warns if the column looks like boxes but isn't marked as such, so that `step` moves only the image."""
    if column.spec.objects is None and (name := looks_like_boxes(column)):
        warnings.warn(
            f"{step} moves the image, but not {name!r}, which looks like boxes. To move both, convert with "
            f"boxes={name!r} and box_format=, and on a FastImageDataset pass a v2 transform as transforms=.",
            DataWarning,
            stacklevel=2,
        )
