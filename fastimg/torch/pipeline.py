"""Cuts a transform into segments that the kernels run, and the steps between them that they can't."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fastimg.augment.builder import Builder, DependsOnStrides, Unsupported
from fastimg.augment.formats import ImageFormat
from fastimg.augment.program import Program
from fastimg.errors import UsageError
from fastimg.loading.batches import BatchMaker, Values
from fastimg.torch import translate, translate_timm  # noqa: F401, as importing them lists their translations
from fastimg.torch.fields import ImageField
from fastimg.torch.images import PIL, TV_MASK, examine, image_size
from fastimg.torch.steps import Steps
from fastimg.torch.translator import Translator, has_translation, why_no_translation


class Inputs(NamedTuple):
    """What a step receives."""

    container: str
    image: ImageFormat
    mask: ImageFormat | None


class Refusal(NamedTuple):
    """Why a step can't be fused."""

    reason: str
    is_mistake: bool = False
    """The step looks wrong for its images. Its library has the last word on that."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The steps from some position up to `stop`, as one program."""

    stop: int
    refusal: Refusal | None
    """Of the step at `stop`, if there is one."""
    inputs: Inputs
    outputs: Translator
    program: Program
    maker: BatchMaker

    def fields(self, values: dict[str, Values]) -> dict[str, ImageField]:
        """The maker's results as what the last step would have returned."""
        kinds: list[tuple[str, torch.dtype | None]] = [
            (self.outputs.container, None),
            (self.outputs.mask_container, self.outputs.mask_dtype),
        ]
        return {
            name: ImageField(values[name], program.result, *kind)
            for (name, program), kind in zip(self.maker.programs.items(), kinds, strict=False)
        }


class Pipeline:
    def __init__(self, steps: Steps, image: str, target: str, channels_last: bool) -> None:
        """`image` and `target` are the names of the columns."""
        self.steps = steps.flat
        self.joint = steps.joint
        self._names = image, target
        self._channels_last = channels_last
        self._segments: dict[tuple[int, Inputs], Segment] = {}
        self._refusals = [
            None if has_translation(step) else Refusal(why_no_translation(step)) for step in self.steps
        ]

    def segment(self, start: int, inputs: Inputs) -> Segment:
        """The longest one from `start`. It may have no step."""
        if (start, inputs) not in self._segments:
            self._segments[start, inputs] = self._translate(start, inputs)
        return self._segments[start, inputs]

    def segment_for(self, start: int, image: Any, target: Any) -> Segment | Refusal:
        """For what an unfused step has returned."""
        if refusal := self._refusals[start]:
            return refusal
        found, mask = examine(image), None
        if found is None or found[0] == TV_MASK:
            return Refusal("what it gets here is nothing that a kernel reads")
        if self.joint and not isinstance(target, int | float | str):
            container, mask = examine(target) or (None, None)
            if container != TV_MASK or mask is None or mask.dtype != "uint8":
                return Refusal("the target here is neither a number nor a uint8 mask")
            if image_size(target) != image_size(image):
                return Refusal("the mask and the image differ in size")
        segment = self.segment(start, Inputs(*found, mask))
        return segment.refusal if segment.stop == start and segment.refusal else segment

    def _translate(self, start: int, inputs: Inputs) -> Segment:
        translator = untouched = Translator(Builder(inputs.image), inputs.container, inputs.mask, self.joint)
        stop, refusal = start, None
        while stop < len(self.steps) and refusal is None:
            try:
                translator, stop = translator.after(self.steps[stop], stop), stop + 1
            except UsageError as error:
                refusal = Refusal(str(error), is_mistake=not isinstance(error, Unsupported))
                if isinstance(error, DependsOnStrides):
                    translator, stop = untouched, start
        interleaved = self._channels_last if stop == len(self.steps) else translator.container == PIL
        program = translator.builder.build(planar=not interleaved)
        programs = [program, *([program.for_masks(inputs.mask, planar=True)] if inputs.mask else [])]
        maker = BatchMaker({}, dict(zip(self._names, programs, strict=False)))
        return Segment(stop, refusal, inputs, replace(translator, step=None), program, maker)
