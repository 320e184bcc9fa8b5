"""Calling a step on a stand-in: noted where that can't be told from running it, and otherwise run."""

from collections.abc import Callable, Iterable
from typing import Any

from fastimg.errors import UsageError
from fastimg.torch.generators import has_seen_replay
from fastimg.torch.images import PIL
from fastimg.torch.recording.paths import DeadEnd
from fastimg.torch.recording.pending import Pending
from fastimg.torch.recording.stand_ins import make_real, pending_of, stand_in
from fastimg.torch.steps import Transform, label


def noted(step: Transform, pending: Pending, is_exposed: bool) -> Pending | DeadEnd:
    """`is_exposed` says that user code may hold the step's input."""
    if has_seen_replay():
        return DeadEnd("the generators are replayed", True, "")
    path = pending.path.through_library(step)
    if isinstance(path, DeadEnd):
        return path
    if is_exposed and pending.path.container != PIL and not path.copies_its_input:
        return DeadEnd.at(step, "it may change or share a tensor that your code holds")
    after = pending.then(path)
    if path.may_fail:  # now, as the caller may catch the library's error
        try:
            after.size()
        except UsageError as error:
            return DeadEnd.at(step, str(error))
    return after


def call(step: Transform, image: Any, pending: Pending, run: Callable[[Any], Any]) -> Any:
    """`run` is the library's own way to call the step."""
    after = noted(step, pending, is_exposed=True)
    if isinstance(after, Pending):
        return stand_in(after)
    if after.encloses == "Compose":
        return _compose(step.transforms, image)  # type: ignore[attr-defined]
    if after.is_library and not after.encloses:
        if pending.session.is_explaining:
            pending.session.stops.append(f"{label(step)}: {after.reason}")
        make_real(image)
    return run(image)


def _compose(steps: Iterable[Transform], image: Any) -> Any:
    """As `Compose` does, but with no stand-in between two steps that are both noted."""
    pending, is_exposed = pending_of(image), True
    for step in steps:
        if pending is not None and isinstance(after := noted(step, pending, is_exposed), Pending):
            pending, is_exposed = after, False
            continue
        image = step(image if pending is None or is_exposed else stand_in(pending))
        pending, is_exposed = pending_of(image), True
    return image if pending is None or is_exposed else stand_in(pending)
