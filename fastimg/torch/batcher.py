"""What can be worked out once about a dataset's batches: what is fused, and how samples are laid out."""

from dataclasses import replace
from typing import Any

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.loading.batches import BatchMaker, PlannedBatch, SizeMismatch, stored_format
from fastimg.torch.assemble import Layout, Origin
from fastimg.torch.description import Description
from fastimg.torch.generators import has_seen_replay, watching_for_replay, with_seed
from fastimg.torch.images import NUMPY, PIL
from fastimg.torch.pipeline import Inputs, Pipeline, Segment
from fastimg.torch.recording.patches import noting_calls
from fastimg.torch.recording.paths import Path
from fastimg.torch.recording.recorder import Recorder
from fastimg.torch.steps import Steps, label


class Batcher:
    """It stands for the dataset for as long as the description does, and the steps are current."""

    def __init__(self, description: Description) -> None:
        self.description = description
        image, target, joint = description.image, description.target, description.transforms is not None
        self.steps = Steps(description.image_transform, joint)
        self.why_per_sample = description.why_per_sample()
        self.image, self.target = image.name if image else "", target.name if target else ""
        self.pipeline = Pipeline(self.steps, self.image, self.target, description.channels_last)
        self.inputs = None if self.why_per_sample else stored_inputs(description, joint)
        self.first = self._first_segment()
        """The fused steps that read the store."""
        self.plain_maker = BatchMaker({name: own.column for name, own in description.columns.items()})
        self.maker = replace(self.plain_maker, programs=self.first.maker.programs if self.first else {})
        self.target_transform = description.target_transform if target else None
        self.is_all_fused = (self.first.stop if self.first else 0) == len(self.steps.flat)
        self.runs_user_code = bool(self.why_per_sample or self.target_transform or not self.is_all_fused)
        self.path = self._start_of_paths()
        """Where stand-ins start, if user code can be given them."""
        self.is_replayed = False
        """User code has been seen to replay the generators, so random steps are left to their library."""
        self.expects_own_rows = True
        """A subclass last asked `super()` for the rows that it was asked for."""

        names = tuple(description.columns)
        kind = dict if description.as_dict else tuple if len(names) > 1 else None
        self.layout = Layout(kind, names if description.as_dict else tuple(range(len(names))))
        last = label(self.steps.flat[-1]) if self.steps.flat else ""
        self.origins = [
            Origin(name, own.is_pixels, last if own.is_pixels else "")
            for name, own in description.columns.items()
        ]
        self.channels_last = names.index(self.image) if description.channels_last and image else None

    def batches_per_task(self, batch_size: int) -> int:
        return 1 if self.runs_user_code else self.maker.batches_per_task(batch_size)

    def plan(self, request: Request) -> PlannedBatch:
        """The plan is None where no fused step reads the store."""
        if self.first is not None and not self.is_replayed:
            try:
                return self.maker.plan(with_seed(request, self.first.program))
            except SizeMismatch:
                pass
        return self.plain_maker.plan(request)

    def record_batch_transform(
        self, request: Request, resources: Resources, rows: list[int], stops: list[str] | None = None
    ) -> list[Any]:
        """The samples, from a `batch_transform` that is given stand-ins. `stops` is told what made any real."""
        assert self.path is not None and self.description.image is not None
        recorder, stored = Recorder(request, self.path, resources), self.description.image.stored
        if stops is not None:
            recorder.session.is_explaining, recorder.session.stops = True, stops
        with watching_for_replay(), noting_calls():
            samples = self.description.samples(
                rows, [recorder.image(place, stored[row]) for place, row in enumerate(rows)]
            )
        recorder.finish()
        return samples

    def notices_replay(self) -> bool:
        if not self.is_replayed and has_seen_replay():
            self.is_replayed = not self.is_all_fused or (
                self.first is not None and self.first.program.is_random
            )
        return self.is_replayed

    def _start_of_paths(self) -> Path | None:
        description, inputs = self.description, self.inputs
        if description.batch_transform is not None and not description.has_transforms:
            inputs = stored_inputs(description, joint=False)
        elif self.is_all_fused or self.steps.joint:
            return None
        if inputs is None or not description.fuse:
            return None
        container = self.first.outputs.container if self.first else inputs.container
        format = self.first.program.result if self.first else inputs.image
        return Path.start(format) if container == PIL and format.channels in (1, 3) else None

    def _first_segment(self) -> Segment | None:
        if self.inputs is None:
            return None
        first = self.pipeline.segment(0, self.inputs)
        # With no step, colour images still need their channels moved to the front.
        has_work = first.stop > 0 or (not self.steps.flat and self.inputs.image.channels > 1)
        return first if has_work and self.description.fuse and first.outputs.container != NUMPY else None


def stored_inputs(description: Description, joint: bool) -> Inputs | None:
    """What the first step receives, if kernels can read that from the store."""
    image, target = description.image, description.target
    if image is None or (format := stored_format(image.column)) is None:
        return None
    if not joint or target is None or (target.wrap is None and target.column.is_dense):
        return Inputs(image.image_type, format, None)
    mask = stored_format(target.column) if target.is_mask else None
    return mask and Inputs(image.image_type, format, mask)
