"""Batches of one dataset: the fused steps that read the store, then whatever has to run sample by sample."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.plan import Images, Request
from fastimg.augment.program import Destination, Resources
from fastimg.errors import UsageError
from fastimg.loading.batches import BatchMaker, PlannedBatch, SizeMismatch, stored_format
from fastimg.torch.assemble import Batch, Layout, Origin
from fastimg.torch.columns import SampleColumn
from fastimg.torch.description import Description
from fastimg.torch.fields import Field, ImageField, StoredField
from fastimg.torch.generators import has_seen_replay, watching_for_replay, with_seed
from fastimg.torch.images import NUMPY, PIL, to_array
from fastimg.torch.pipeline import Inputs, Pipeline, Refusal, Segment
from fastimg.torch.recording.patches import noting_calls
from fastimg.torch.recording.paths import Path
from fastimg.torch.recording.recorder import Recorder
from fastimg.torch.recording.stand_ins import StandIn
from fastimg.torch.started import StartedBatch, UnfusedBatch
from fastimg.torch.steps import Steps, label
from fastimg.torch.translator import has_translation, why_no_translation

_REPLAYED = Refusal("your code seeds or replays the random generators, which fused steps wouldn't follow")


class Batcher:
    """It stands for the dataset for as long as the description does, and the steps are current."""

    def __init__(self, description: Description) -> None:
        self.description = description
        image, target, joint = description.image, description.target, description.transforms is not None
        self.steps = Steps(description.image_transform, joint)
        self.why_per_sample = description.why_per_sample()
        self.image, self.target = image.name if image else "", target.name if target else ""
        self.pipeline = Pipeline(self.steps, self.image, self.target, description.channels_last)
        self.inputs = None if self.why_per_sample else _stored_inputs(description, joint)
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

    def start(self, request: Request, resources: Resources) -> StartedBatch:
        if self.why_per_sample:
            own = self.description
            samples = (
                own.samples if self.path is None else partial(self.record_batch_transform, request, resources)
            )
            return UnfusedBatch(request.rows.tolist(), own.sample, samples, resources.allocate)
        return DatasetBatch(self, self.plan(request), resources)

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
            inputs = _stored_inputs(description, joint=False)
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


def _stored_inputs(description: Description, joint: bool) -> Inputs | None:
    """What the first step receives, if kernels can read that from the store."""
    image, target = description.image, description.target
    if image is None or (format := stored_format(image.column)) is None:
        return None
    if not joint or target is None or (target.wrap is None and target.column.is_dense):
        return Inputs(image.image_type, format, None)
    mask = stored_format(target.column) if _is_mask(target) else None
    return mask and Inputs(image.image_type, format, mask)


def _is_mask(column: SampleColumn | None) -> bool:
    return column is not None and column.column.spec.kind == "mask"


class _Waiting(NamedTuple):
    """A sample's pixels before its last segment, which runs for all the samples at once."""

    place: int
    arrays: list[np.ndarray]


class DatasetBatch(StartedBatch):
    def __init__(
        self,
        batcher: Batcher,
        planned: PlannedBatch,
        resources: Resources,
        destination: Destination | None = None,
    ) -> None:
        """With a `destination`, the images go there. That needs all steps to be fused."""
        self.batcher = batcher
        self.request = planned.request
        self.resources = resources
        first = batcher.first if planned.plan is not None else None
        values = (batcher.maker if first else batcher.plain_maker).make(planned, resources, destination)
        if destination is not None:
            values[batcher.image] = list(map(destination.array.__getitem__, destination.places.tolist()))
        made = first.fields(values) if first else {}
        self.fields: dict[str, Field] = {
            name: made[name] if name in made else StoredField(values[name], column)
            for name, column in batcher.description.columns.items()
        }
        self.position = first.stop if first else 0
        """Of the first step that has yet to run."""
        self.runs_user_code = batcher.target_transform is not None or self.position < len(batcher.steps.flat)
        self.recorder = None
        if batcher.path is not None and first is batcher.first:
            self.recorder, self.is_recorded = Recorder(self.request, batcher.path, resources), True
        self.refusals: dict[int, Refusal] = {}
        self._changed: dict[str, dict[int, Any]] = {}
        self._waiting: dict[Segment, list[_Waiting]] = {}

    def __len__(self) -> int:
        return len(self.request.rows)

    def sample(self, place: int) -> Any:
        """One sample, finished now. It takes the place of `run_user_code` and `assemble`."""
        target = self.batcher.description.target
        if (
            target is not None and not target.is_pixels
        ):  # read again, as the caller may just have relabelled it
            self.fields[target.name] = {place: target.value(self.request.rows.item(place))}  # type: ignore[assignment]
        changed = self._transform(place, may_wait=False) if self.runs_user_code else {}
        return self.batcher.layout.sample(
            [changed[name] if name in changed else field[place] for name, field in self.fields.items()]
        )

    def run_user_code(self, place: int) -> None:
        for name, value in self._transform(place, may_wait=True).items():
            self._changed.setdefault(name, {})[place] = value

    def assemble(self) -> Batch:
        batcher, fields = self.batcher, self.fields
        for segment, waiting in self._waiting.items():
            for name, field in self._run(segment, waiting, self.resources).items():
                if len(waiting) == len(self):
                    fields[name] = field
                else:
                    self._changed.setdefault(name, {}).update(
                        zip((one.place for one in waiting), field, strict=True)
                    )
        for name in list(self._changed):
            fields[name] = self._merged(self._changed.pop(name), fields[name])
        if self.recorder is not None and isinstance(images := fields[batcher.image], list):
            fields[batcher.image] = self.recorder.whole(images) if batcher.channels_last is None else images
        self.make_stand_ins_real()
        allocate, rows = self.resources.allocate, self.request.rows
        return Batch(
            list(fields.values()), batcher.layout, allocate, rows, batcher.origins, batcher.channels_last
        )

    def _merged(self, changed: dict[int, Any], field: Field) -> list[Any]:
        return [changed[place] if place in changed else field[place] for place in range(len(self))]

    def make_stand_ins_real(self) -> None:
        if self.recorder is not None:
            self.recorder.finish()

    def _transform(self, place: int, may_wait: bool) -> dict[str, Any]:
        """The sample's values that user code has changed, or that came after it."""
        batcher, changed = self.batcher, {}
        if self.position and batcher.notices_replay():
            changed = self._run_steps(place, 0, may_wait)
        elif self.position < len(batcher.steps.flat):
            changed = self._run_steps(place, self.position, may_wait)
        if batcher.target_transform is not None:
            changed[batcher.target] = batcher.target_transform(self.fields[batcher.target][place])
        return changed

    def _run_steps(self, place: int, position: int, may_wait: bool) -> dict[str, Any]:
        batcher, pipeline = self.batcher, self.batcher.pipeline
        names = (batcher.image, batcher.target) if pipeline.joint else (batcher.image,)
        values = {name: self._value(name, place, position) for name in names}
        while position < len(pipeline.steps):
            if isinstance(values[batcher.image], StandIn):
                values = {batcher.image: self._record(position, place, values[batcher.image])}
                position += 1
                continue
            segment = pipeline.segment_for(position, values[batcher.image], values.get(batcher.target))
            if isinstance(segment, Segment) and batcher.notices_replay():
                segment = _REPLAYED
            if isinstance(segment, Refusal):
                values = dict(zip(names, self._call(position, segment, place, *values.values()), strict=True))
                position += 1
                continue
            # Copied, as user code may fill one buffer again for the next sample.
            sample = _Waiting(place, [to_array(values[name]) for name in segment.maker.programs])
            if may_wait and segment.stop == len(pipeline.steps):
                self._waiting.setdefault(segment, []).append(sample)
                return {name: value for name, value in values.items() if name not in segment.maker.programs}
            values |= {name: field[0] for name, field in self._run(segment, [sample], Resources()).items()}
            position = segment.stop
        return values

    def _value(self, name: str, place: int, position: int) -> Any:
        """What the step at `position` receives."""
        column, field = self.batcher.description.columns[name], self.fields[name]
        if self.recorder is not None and position == self.position and not self.batcher.is_replayed:
            return self.recorder.image(place, field.values[place])  # type: ignore[union-attr]
        if not column.is_pixels or (position and isinstance(field, ImageField)):
            return field[place]
        row = self.request.rows.item(place)
        stored = field.values[place] if isinstance(field, StoredField) else column.stored[row]
        is_mask = name != self.batcher.image and _is_mask(column)
        return column.as_mask(stored) if is_mask else column.own(stored)

    def _record(self, position: int, place: int, image: StandIn) -> Any:
        """A step is fused if it leaves every stand-in as one."""
        stops = image.pending.session.stops
        known = len(stops)
        (result,) = self._call(position, Refusal(""), place, image)
        if len(stops) > known:
            step = self.batcher.pipeline.steps[position]
            why = "" if has_translation(step) else f"{why_no_translation(step)}; "
            self.refusals[position] = Refusal(f"{why}fusion stops at {stops[known]}")
        else:
            del self.refusals[position]
        return result

    def _call(self, position: int, refusal: Refusal, place: int, *inputs: Any) -> tuple[Any, ...]:
        step, row = self.batcher.pipeline.steps[position], self.request.rows[place]
        self.refusals[position] = refusal
        try:
            return (step(*inputs),) if len(inputs) == 1 else step(*inputs)
        except Exception as error:
            if refusal.is_mistake:
                raise UsageError(f"row {row}: {label(step)}: {refusal.reason}") from error
            error.add_note(f"in {label(step)}, on row {row}")
            raise

    def _run(self, segment: Segment, samples: list[_Waiting], resources: Resources) -> dict[str, ImageField]:
        self.request = with_seed(self.request, segment.program)
        images = {
            name: Images.of([sample.arrays[number] for sample in samples], program.source)
            for number, (name, program) in enumerate(segment.maker.programs.items())
        }
        planned = segment.maker.plan(self.request.part([sample.place for sample in samples]), images)
        return segment.fields(segment.maker.make(planned, resources))
