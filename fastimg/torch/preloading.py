"""Loads the kernels that a transform is likely to use, so that forked workers inherit them."""

from fastimg.torch.batch_path import stored_inputs
from fastimg.torch.description import Description
from fastimg.torch.pipeline import Inputs, Pipeline
from fastimg.torch.steps import Steps, Transform, steps_within

_seen: set[tuple[object, ...]] = set()


def load_kernels(transform: Transform, joint: bool, description: Description) -> None:
    if (inputs := stored_inputs(description, joint)) is not None:
        _load(Steps(transform, joint), inputs)


def _load(steps: Steps, inputs: Inputs) -> None:
    """It guesses that unfused steps return what they were given."""
    # A subclass may assign a transform for every sample, so this has to be cheap the second time.
    key = inputs, *steps.kinds, *(getattr(step, "__code__", type(step)) for step in steps.flat)
    if key in _seen:
        return
    _seen.add(key)
    pipeline, start = Pipeline(steps, "image", "mask", channels_last=False), 0
    while start < len(steps.flat):
        segment = pipeline.segment(start, inputs)
        for program in segment.maker.programs.values() if segment.stop > start else ():
            _ = program.table  # which loads its kernels
        inputs = inputs._replace(container=segment.outputs.container, image=segment.program.result)
        for inner in (
            () if steps.joint else steps_within(steps.flat[segment.stop : segment.stop + 1], depth=4)
        ):
            _load(Steps(inner, joint=False), inputs)
        start = segment.stop + 1
