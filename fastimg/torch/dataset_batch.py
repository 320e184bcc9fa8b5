"""A batch of one dataset: the fused steps that read the store, then whatever has to run sample by sample."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.plan import Images, Request
from fastimg.augment.program import Destination, Resources
from fastimg.errors import UsageError
from fastimg.loading.batches import PlannedBatch
from fastimg.torch.assemble import Batch
from fastimg.torch.batcher import Batcher
from fastimg.torch.fields import Field, ImageField, StoredField
from fastimg.torch.generators import with_seed
from fastimg.torch.images import to_array
from fastimg.torch.pipeline import Refusal, Segment
from fastimg.torch.recording.noting import noted
from fastimg.torch.recording.pending import Pending
from fastimg.torch.recording.recorder import Recorder
from fastimg.torch.recording.stand_ins import pending_of, stand_in
from fastimg.torch.started import StartedBatch, UnfusedBatch
from fastimg.torch.steps import label
from fastimg.torch.translator import has_translation, why_no_translation

_REPLAYED = Refusal("your code seeds or replays the random generators, which fused steps wouldn't follow")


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
        is_exposed = False
        while position < len(pipeline.steps):
            if pending := pending_of(image := values[batcher.image]):
                after = noted(pipeline.steps[position], pending, is_exposed)
                is_exposed = not isinstance(after, Pending)
                image = (
                    stand_in(after)
                    if isinstance(after, Pending)
                    else self._record(position, place, image, pending)
                )
                values = {batcher.image: image}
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
        is_mask = name != self.batcher.image and column.is_mask
        return column.as_mask(stored) if is_mask else column.own(stored)

    def _record(self, position: int, place: int, image: Any, pending: Pending) -> Any:
        """A step is fused if it leaves every stand-in as one."""
        stops = pending.session.stops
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


def start_batch(batcher: Batcher, request: Request, resources: Resources) -> StartedBatch:
    if not batcher.why_per_sample:
        return DatasetBatch(batcher, batcher.plan(request), resources)
    own = batcher.description
    samples = (
        own.samples if batcher.path is None else partial(batcher.record_batch_transform, request, resources)
    )
    return UnfusedBatch(request.rows.tolist(), own.sample, samples, resources.allocate)
