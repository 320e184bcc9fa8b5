"""Says when a transform moves an image without its masks or boxes, or drops boxes without their other values."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile

from fastimg.augment.tree import leaves
from fastimg.errors import DataWarning, UsageError
from fastimg.hooks.patching import is_foreign
from fastimg.loading.checks import warn_of_boxes
from fastimg.store.boxes import looks_like_boxes
from fastimg.system.units import listing
from fastimg.torch.description import Description
from fastimg.torch.parts import PIL_PARTS
from fastimg.torch.pipeline import translate
from fastimg.torch.steps import V2, Transform, identify, steps_within, with_enclosed
from fastimg.torch.stored_targets import StoredTargets
from fastimg.torch.translating.translator import has_translation


def warn_of_what_stays(description: Description, steps: list[Transform], is_subclass: bool) -> None:
    """A `target_transform` or a `batch_transform` may move things itself, as a subclass may a mask."""
    image, is_joint = description.image, description.transforms is not None
    if not steps or description.batch_transform is not None or image is None:
        return
    for name, served in description.columns.items():
        is_target = served is description.target
        if served in description.followers and isinstance(served.column, StoredTargets):
            _note_unsanitized(served.column, steps)
        if served is image or served in description.followers or (served.is_mask and is_subclass):
            continue
        if is_target and (
            description.target_transform is not None or (is_joint and served.can_follow(image))
        ):
            continue
        if not (served.can_follow(image) or (not served.has_boxes and looks_like_boxes(served.column))):
            continue
        # User code that is given the target may make boxes of it, which later steps do move.
        relevant = takewhile(has_translation, steps) if is_joint and is_target else steps
        if (step := next(_moving_steps(list(relevant)), None)) is None:
            continue
        if not served.can_follow(image):
            warn_of_boxes(step, served.column)
            continue
        remedy = "a v2 transform as transforms=" + ("" if is_target else f", with target={name!r}")
        what = "mask" if served.is_mask else "boxes"
        message = (
            f"{step} moves the image, but not the {what} in column {name!r}. To move both, pass {remedy}."
        )
        warnings.warn(message, DataWarning, stacklevel=2)


def _library_steps(steps: list[Transform]) -> Iterator[Transform]:
    return (inner for step in steps for held in steps_within(step) for inner in with_enclosed(held))


def _moving_steps(steps: list[Transform]) -> Iterator[str]:
    """The labels of the steps that move pixels."""
    for step in _library_steps(steps):
        for translator in translate([step], PIL_PARTS["RGB"])[0]:
            yield from (leaf.label for leaf in leaves(translator.builder.tree) if leaf.op.moves_pixels)


def _note_unsanitized(targets: StoredTargets, steps: list[Transform]) -> None:
    """Logs the values that stay when their box is dropped, as they do in torchvision, which says nothing."""
    for step in _library_steps(steps):
        getter = (
            getattr(step, "_labels_getter", None) if identify(step) == (V2, "SanitizeBoundingBoxes") else None
        )
        with suppress(UsageError):
            if getter is not None and not is_foreign(getter):
                dropped = targets.keys_found_by(getter)
                if keys := tuple(key for key in targets.object_keys if key not in dropped):
                    _note(keys)


@cache
def _note(keys: tuple[str, ...]) -> None:
    logging.getLogger("fastimg").warning(
        "fastimg: SanitizeBoundingBoxes drops boxes, but not their %s, which then no longer match them. "
        "Give it a labels_getter that returns those too.",
        listing(keys),
    )
