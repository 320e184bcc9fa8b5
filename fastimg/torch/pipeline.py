"""Cuts a transform into segments that the kernels run, and the steps between them that they can't."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fastimg.augment.builder import Builder, DependsOnStrides, Unsupported
from fastimg.augment.formats import ImageFormat
from fastimg.augment.program import Program
from fastimg.augment.tree import needs_planes
from fastimg.errors import UsageError
from fastimg.loading.batches import BatchMaker, Values
from fastimg.loading.box_targets import TargetColumn
from fastimg.torch.fields import ArrayField, ImageField, TargetField
from fastimg.torch.images import PIL, TV_MASK, examine, image_size
from fastimg.torch.steps import Steps
from fastimg.torch.parts import TargetForm, examine_target
from fastimg.torch.translating import detection_steps, timm_steps, torchvision_steps  # noqa: F401, to list their translations
from fastimg.torch.translating.translator import Translator, has_translation, why_no_translation


class Inputs(NamedTuple):
    """What a step receives."""

    container: str
    image: ImageFormat
    mask: ImageFormat | None
    target: TargetForm | None = None


class Refusal(NamedTuple):
    """Why a step can't be fused."""

    reason: str
    is_mistake: bool = False
    """The step looks wrong for its images. It is run all the same, and the reason is shown only if it fails."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The steps from some position up to `stop`, as one program."""

    stop: int
    refusal: Refusal | None
    """Why the step at `stop` isn't fused, or None at the end of the transform."""
    inputs: Inputs
    outputs: Translator
    program: Program
    maker: BatchMaker

    def fields(self, values: dict[str, Values]) -> dict[str, ArrayField]:
        """The maker's results as what the last step would have returned."""
        kinds: list[tuple[str, torch.dtype | None]] = [
            (self.outputs.container, None),
            (self.outputs.mask_container, self.outputs.mask_dtype),
        ]
        images = {
            name: ImageField(values[name], program.result, *kind)
            for (name, program), kind in zip(self.maker.programs.items(), kinds, strict=False)
        }
        if self.maker.targets is None or self.outputs.target is None:
            return {**images}
        name, (image,) = self.maker.targets.name, images.values()
        return {**images, name: TargetField(values[name], image, self.outputs.target)}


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
        """The longest run of fusable steps from `start`. It may be empty."""
        if (start, inputs) not in self._segments:
            self._segments[start, inputs] = self._translate(start, inputs)
        return self._segments[start, inputs]

    def segment_for(self, start: int, image: Any, target: Any) -> Segment | Refusal:
        """The segment from `start` for what an unfused step has returned, or why there is none."""
        if refusal := self._refusals[start]:
            return refusal
        readable, mask, form = examine(image), None, None
        if readable is None or readable[0] == TV_MASK:
            return Refusal("what it gets here is nothing that a kernel reads")
        if self.joint and type(target) is dict:
            if isinstance(examined := examine_target(target, image_size(image)), str):
                return Refusal(examined)
            form = examined
        elif self.joint and not isinstance(target, int | float | str):
            container, mask = examine(target) or (None, None)
            if container != TV_MASK or mask is None or mask.dtype != "uint8":
                return Refusal("the target here is not a number, a uint8 mask or a dict with boxes")
            if image_size(target) != image_size(image):
                return Refusal("the mask and the image differ in size")
        segment = self.segment(start, Inputs(*readable, mask, form))
        return segment.refusal if segment.stop == start and segment.refusal else segment

    def _translate(self, start: int, inputs: Inputs) -> Segment:
        builder = Builder(inputs.image, has_boxes=inputs.target is not None)
        translator = untouched = Translator(builder, inputs.container, inputs.mask, self.joint, inputs.target)
        stop, refusal = start, None
        while stop < len(self.steps) and refusal is None:
            try:
                translator, stop = translator.after(self.steps[stop], stop), stop + 1
            except UsageError as error:
                refusal = Refusal(str(error), is_mistake=not isinstance(error, Unsupported))
                if isinstance(error, DependsOnStrides):
                    translator, stop = untouched, start
        # Stand-ins take the first segment's images in either layout, so images that are in planes stay so.
        stays_planar = start == 0 and not self.joint and needs_planes(translator.builder.tree)
        interleaved = (
            self._channels_last
            if stop == len(self.steps)
            else translator.container == PIL and not stays_planar
        )
        program = translator.builder.build(planar=not interleaved)
        programs = [program]
        if inputs.mask:
            programs.append(
                program.for_masks(inputs.mask, planar=True, as_int64=translator.mask_dtype is torch.int64)
            )
        form = translator.target
        targets = form and TargetColumn(self._names[1], form.dropped_with_boxes or frozenset())
        maker = BatchMaker({}, dict(zip(self._names, programs, strict=False)), targets)
        return Segment(stop, refusal, inputs, replace(translator, step=None), program, maker)
