"""An image that has yet to be made, and making many of them at once."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.plan import Images, Plan, Request
from fastimg.augment.program import Destination, Resources
from fastimg.torch.fields import Field, ImageField
from fastimg.torch.generators import with_seed
from fastimg.torch.images import to_pil
from fastimg.torch.recording.paths import Path


@dataclass
class Session:
    """One batch's recording."""

    request: Request
    start: Path
    calls: Iterator[int] = field(default_factory=itertools.count)
    """Numbers those on the current sample. Each has a random stream of its own, so that views differ."""
    stops: list[str] = field(default_factory=list)
    """What made stand-ins real, where `explain` wants to know."""
    is_explaining: bool = False
    stand_ins: list[weakref.ref[Any]] = field(default_factory=list)


class Pending(NamedTuple):
    session: Session
    place: int
    source: np.ndarray
    path: Path
    given: tuple[int, ...] = ()
    """For each step of the path: the number of its call, or the bits of the amount that it was given."""

    def then(self, path: Path, given: int | None = None) -> "Pending":
        session = self.session
        return Pending(
            session,
            self.place,
            self.source,
            path,
            (*self.given, next(session.calls) if given is None else given),
        )

    def size(self) -> tuple[int, int]:
        return _plan([self])[0].size if self.given else (self.source.shape[0], self.source.shape[1])

    def made(self) -> Any:
        if self.given:
            return make([self], Resources())[0]
        return to_pil(self.source[:, :, 0] if self.source.shape[2:] == (1,) else self.source)


def make(alike: Sequence[Pending], resources: Resources) -> ImageField:
    """They have one session and one path."""
    path, (plan, images) = alike[0].path, _plan(alike)
    return ImageField(path.program.execute(plan, images, resources), path.program.result, path.container)


def make_together(pendings: Sequence[Pending], resources: Resources) -> Field:
    """In one array if they come out alike, whatever their paths."""
    groups: dict[tuple[int, Path], list[int]] = defaultdict(list)
    for place, pending in enumerate(pendings):
        groups[id(pending.session), pending.path].append(place)
    if len(groups) == 1:
        return make(pendings, resources)
    plans = [
        (path, np.array(places), *_plan([pendings[at] for at in places]))
        for (_, path), places in groups.items()
    ]
    results = {
        (path.program.result, path.container, plan.is_uniform and plan.size) for path, _, plan, _ in plans
    }
    format, container, size = results.pop()
    if results or not size:
        return [pending.made() for pending in pendings]
    array = pendings[0].path.program.allocate(len(pendings), size, resources)
    for path, own, plan, images in plans:
        path.program.execute(plan, images, resources, Destination(array, own))
    return ImageField(array, format, container)


def _plan(alike: Sequence[Pending]) -> tuple[Plan, Images]:
    session, program = alike[0].session, alike[0].path.program
    session.request = with_seed(session.request, program)
    images = Images.of([one.source for one in alike], program.source)
    given = np.array([one.given for one in alike], np.int64)
    return program.plan(images.sizes, session.request.part([one.place for one in alike]), given), images
