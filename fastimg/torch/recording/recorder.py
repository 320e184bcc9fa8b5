"""Hands out stand-ins for a batch's images, and at the end makes all that are left real, path by path."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.torch.fields import Field, ViewsField
from fastimg.torch.recording.paths import Path
from fastimg.torch.recording.pending import Pending, Session, make, make_together
from fastimg.torch.recording.stand_ins import StandIn, become, stand_in

_FIRST_CALL = 1 << 20  # apart from the positions of steps that were fused before the user's code


class Recorder:
    def __init__(self, request: Request, start: Path, resources: Resources) -> None:
        self.session = Session(request, start)
        self._resources = resources

    def image(self, place: int, pixels: np.ndarray) -> Image.Image:
        """The sample's calls are numbered from here on."""
        self.session.calls = itertools.count(_FIRST_CALL)
        return stand_in(Pending(self.session, place, pixels, self.session.start))

    def whole(self, values: list[Any]) -> Field:
        """Each view as one array, if `values` are stand-ins, or alike lists of them, that nobody else holds.

        Otherwise it gives the same values. It empties the list, to see who else holds them.
        """
        kinds = {(type(value), len(value)) if type(value) in (list, tuple) else (None, 1) for value in values}
        kind, count = kinds.pop()
        if kinds or not count or not all(isinstance(view, StandIn) for view in _views(values, kind)):
            return values
        pendings = [view.pending for view in _views(values, kind)]
        references = list(map(weakref.ref, _views(values, kind)))
        values.clear()
        is_held = any(reference() is not None for reference in references)
        if not is_held:
            fields = [make_together(pendings[view::count], self._resources) for view in range(count)]
            return fields[0] if kind is None else ViewsField(fields, kind)
        views = [
            stand_in(pending) if (held := reference()) is None else held
            for reference, pending in zip(references, pendings, strict=True)
        ]
        return views if kind is None else [kind(views[at : at + count]) for at in range(0, len(views), count)]

    def finish(self) -> None:
        by_path: dict[Path, list[StandIn]] = defaultdict(list)
        references, self.session.stand_ins = self.session.stand_ins, []
        for reference in references:
            if isinstance(lazy := reference(), StandIn):
                by_path[lazy.pending.path].append(lazy)
        for alike in by_path.values():
            made = make([lazy.pending for lazy in alike], self._resources)
            for lazy, real in zip(alike, made, strict=True):
                become(lazy, real)


def _views(values: list[Any], kind: type | None) -> Iterable[Any]:
    return values if kind is None else itertools.chain.from_iterable(values)
