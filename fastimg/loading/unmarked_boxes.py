"""The warning for boxes that nobody has marked, and that therefore don't follow their image."""

import warnings

from fastimg.errors import DataWarning
from fastimg.store.boxes import looks_like_boxes
from fastimg.store.columns.base import Column


def warn_of_boxes(step: str, column: Column) -> None:
    """If the column looks like boxes. `step` names what moves the image."""
    if column.spec.objects is None and (name := looks_like_boxes(column)):
        warnings.warn(
            f"{step} moves the image, but not {name!r}, which looks like boxes. To move both, convert with "
            f"boxes={name!r} and box_format=, and on a FastImageDataset pass a v2 transform as transforms=.",
            DataWarning,
            stacklevel=2,
        )
