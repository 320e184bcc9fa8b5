"""Hands out stand-ins for a batch's images, and at the end makes all that are left real, path by path."""

import weakref
from collections import defaultdict

import numpy as np
from PIL import Image

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.torch.fields import Field
from fastimg.torch.recording.paths import Path
from fastimg.torch.recording.pending import Pending, Session, make
from fastimg.torch.recording.stand_ins import StandIn, become, stand_in

_FIRST_CALL = 1 << 20  # apart from the positions of steps that were fused before the user's code


class Recorder:
    def __init__(self, request: Request, start: Path, resources: Resources) -> None:
        self.session = Session(request, start)
        self._resources = resources

    def image(self, place: int, pixels: np.ndarray) -> Image.Image:
        """The sample's calls are numbered from here on."""
        self.session.calls = _FIRST_CALL
        return stand_in(Pending(self.session, place, pixels, self.session.start))

    def whole(self, values: list[object]) -> Field:
        """`values` as one array, if they are stand-ins on one path that nobody else holds. It empties the list."""
        pendings = [value.pending for value in values if isinstance(value, StandIn)]
        if len(pendings) < len(values) or len({pending.path for pending in pendings}) > 1:
            return values
        references = list(map(weakref.ref, values))
        values.clear()
        if any(reference() is not None for reference in references):
            return [
                stand_in(pending) if (held := reference()) is None else held
                for reference, pending in zip(references, pendings, strict=True)
            ]
        return make(pendings, self._resources)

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
