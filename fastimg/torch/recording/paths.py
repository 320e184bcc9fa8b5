"""The sequences of calls that stand-ins have been through. Samples that take the same path share one program."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from fastimg.augment.builder import Builder, Step
from fastimg.augment.formats import ImageFormat
from fastimg.augment.program import Program
from fastimg.errors import UsageError
from fastimg.torch.images import PIL, dtype_name
from fastimg.torch.steps import Steps, Transform, identify
from fastimg.torch.translator import Translator

_MAX_BRANCHES = (
    64  # code that makes or edits a step for each sample would otherwise be translated without end
)
_ENCLOSING = ("Compose", "RandomApply", "RandomChoice", "RandomOrder", "Lambda")


class DeadEnd(NamedTuple):
    """A step that can't be fused whole."""

    reason: str
    is_library: bool
    encloses: str
    """The class's name, if it only hands the image on to other steps."""

    @classmethod
    def at(cls, step: Transform, reason: str) -> "DeadEnd":
        library, name = identify(step)
        return cls(reason, library is not None, name if library and name in _ENCLOSING else "")


class Path:
    def __init__(self, translator: Translator, length: int = 0) -> None:
        self.translator = translator
        self.length = length
        self.container = translator.container
        self.copies_its_input = False
        """Its last step starts by making a new tensor, and so neither edits nor views the one that it gets."""
        self.may_fail = False
        """Its last step refuses images of some sizes."""
        self._next: dict[Hashable, tuple[Steps | None, Path | DeadEnd]] = {}
        self._branches = 0

    @classmethod
    def start(cls, format: ImageFormat) -> "Path":
        return cls(Translator(Builder(format), PIL, None, False))

    @cached_property
    def program(self) -> Program:
        return self.translator.builder.build(planar=self.container != PIL)

    def through_library(self, step: Transform) -> "Path | DeadEnd":
        """This path with the step added, if it is a library's and can be fused whole."""
        steps, after = self._next.get(id(step), (None, None))
        if isinstance(after, DeadEnd) or (steps is not None and after is not None and steps.are_current()):
            return after
        if self._branches >= _MAX_BRANCHES:
            return DeadEnd.at(step, "it is made or edited anew for each sample")
        self._branches, steps = self._branches + 1, Steps(step, joint=False)
        try:
            after = self._after(steps)
        except UsageError as error:
            after = DeadEnd.at(step, str(error))
        self._next[id(step)] = steps, after  # which also keeps the id from being reused
        return after

    def _after(self, steps: Steps) -> "Path":
        after = Path(self.translator.after(steps.transform, self.length), self.length + 1)
        first = steps.flat[0] if steps.flat else None
        name, dtype = identify(first)[1], getattr(first, "dtype", None)
        is_cast = isinstance(dtype, torch.dtype) and dtype_name(dtype) != self.translator.builder.dtype
        after.copies_its_input = is_cast or (name == "Normalize" and not getattr(first, "inplace", False))
        own = (leaf for leaf in after.translator.builder.leaves() if leaf.place[0] == self.length)
        after.may_fail = any(leaf.op.needs_room for leaf in own)
        return after

    def through(self, step: Step) -> "Path":
        """With one of our own steps added, which stands for a call to Pillow."""
        if step not in self._next:
            translator = replace(self.translator, step=step, position=self.length)
            translator.add(step)
            self._next[step] = None, Path(translator, self.length + 1)
        return self._next[step][1]  # type: ignore[return-value]
