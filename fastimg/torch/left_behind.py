"""Says when a transform moves an image without its boxes, or drops boxes without their other values."""

import logging
import warnings
from collections.abc import Iterator
from functools import cache
from itertools import takewhile

from fastimg.augment.formats import ImageFormat
from fastimg.augment.tree import leaves
from fastimg.errors import DataWarning
from fastimg.loading.box_targets import KEYPOINTS
from fastimg.loading.unmarked_boxes import warn_of_boxes
from fastimg.store.finding_boxes import looks_like_boxes
from fastimg.torch.description import Description
from fastimg.torch.images import PIL
from fastimg.torch.pipeline import Inputs, Pipeline, Segment
from fastimg.torch.steps import Steps, Transform, steps_within
from fastimg.torch.translating.translator import has_translation
from fastimg.units import listing


def warn_of_unmoved_boxes(description: Description, steps: Steps) -> None:
    """A `target_transform` or a `batch_transform` may move the boxes itself, so those silence it."""
    if not steps.flat or description.batch_transform is not None or description.image is None:
        return
    for name, served in description.columns.items():
        is_target = served is description.target
        if is_target and (description.target_transform is not None or (steps.joint and served.has_boxes)):
            continue
        marked = served.column.spec.objects
        is_suspect = marked.image == description.image.name if marked else looks_like_boxes(served.column)
        if not is_suspect or (step := next(_moving_steps(steps, is_target), None)) is None:
            continue
        if marked is None:
            warn_of_boxes(step, served.column)
        else:
            remedy = "a v2 transform as transforms=" + ("" if is_target else f", with target={name!r}")
            message = (
                f"{step} moves the image, but not the boxes in column {name!r}. To move both, pass {remedy}."
            )
            warnings.warn(message, DataWarning, stacklevel=2)


def _moving_steps(steps: Steps, is_target: bool) -> Iterator[str]:
    """The labels of the steps that move pixels."""
    # User code that is given the target may make boxes of it, which later steps do move.
    relevant = takewhile(has_translation, steps.flat) if steps.joint and is_target else steps.flat
    inner: list[Transform] = []
    for step in relevant:
        inner += [step] if has_translation(step) else steps_within([step], depth=4)
    for step in inner:
        flattened = Steps(step, joint=False)
        for position in range(len(flattened.flat)):
            segment = Pipeline(flattened, "image", "", False).segment(
                position, Inputs(PIL, ImageFormat("uint8", 3, False), None)
            )
            yield from (leaf.label for leaf in leaves(segment.program.tree) if leaf.op.moves_pixels)


def note_unsanitized_values(segment: Segment, stored: Inputs | None) -> None:
    """Logs the values that stay when their box is dropped, as they do in torchvision, which says nothing.

    It looks only at stored values, as only those are known to have one entry for each object.
    """
    form = segment.outputs.target
    if form is not None and form.dropped_with_boxes is not None and stored and stored.target:
        not_dropped = (stored.target.tensors | {KEYPOINTS}) - form.dropped_with_boxes
        if keys := tuple(key for key in form.keys if key in not_dropped):
            _note(keys)


@cache
def _note(keys: tuple[str, ...]) -> None:
    logging.getLogger("fastimg").warning(
        "fastimg: SanitizeBoundingBoxes drops boxes, but not their %s, which then no longer match them. "
        "Give it a labels_getter that returns those too.",
        listing(keys),
    )
