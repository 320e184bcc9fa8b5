"""The sequences of calls that stand-ins have been through. Samples that take the same path share one program."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from fastimg.augment.builder import Builder, Step
from fastimg.augment.formats import ImageFormat
from fastimg.augment.program import Program
from fastimg.errors import UsageError
from fastimg.torch.images import PIL
from fastimg.torch.steps import Steps, Transform
from fastimg.torch.translator import Translator

_MAX_BRANCHES = (
    64  # code that makes or edits a step for each sample would otherwise be translated without end
)


class Path:
    def __init__(self, translator: Translator, length: int = 0) -> None:
        self.translator = translator
        self.length = length
        self.container = translator.container
        self._next: dict[Hashable, tuple[Steps | None, Path | str]] = {}
        self._branches = 0

    @classmethod
    def start(cls, format: ImageFormat) -> "Path":
        return cls(Translator(Builder(format), PIL, None, False))

    @cached_property
    def program(self) -> Program:
        return self.translator.builder.build(planar=self.container != PIL)

    def through_library(self, step: Transform) -> "Path | str":
        """This path with a library's step added, or the reason why that can't be fused."""
        known = self._next.get(id(step))
        if known is not None and known[0] is not None and known[0].are_current():
            return known[1]
        if self._branches >= _MAX_BRANCHES:
            return "it is made or edited anew for each sample"
        self._branches += 1
        try:
            after: Path | str = Path(self.translator.after(step, self.length), self.length + 1)
        except UsageError as error:
            after = str(error)
        self._next[id(step)] = Steps(step, joint=False), after  # which also keeps the id from being reused
        return after

    def through(self, step: Step) -> "Path":
        """With one of our own steps added, which stands for a call to Pillow."""
        if step not in self._next:
            translator = replace(self.translator, step=step, position=self.length)
            translator.add(step)
            self._next[step] = None, Path(translator, self.length + 1)
        return self._next[step][1]  # type: ignore[return-value]
