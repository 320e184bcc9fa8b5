"""A batch of one dataset: the fused steps that read the store, then whatever has to run sample by sample."""

import operator
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastimg.augment.plan import Images, Request
from fastimg.augment.program import Destination, Resources
from fastimg.errors import UsageError
from fastimg.loading.batches import PlannedBatch
from fastimg.loading.box_targets import Target
from fastimg.torch.advice import advise
from fastimg.torch.assemble import Batch
from fastimg.torch.batch_path import Batcher
from fastimg.torch.left_behind import note_unsanitized_values
from fastimg.torch.fields import ArrayField, BatchField, ImageField, StoredField, TargetField
from fastimg.torch.images import to_array
from fastimg.torch.pipeline import Refusal, Segment
from fastimg.torch.recording.noting import noted, run_unfused
from fastimg.torch.recording.stand_ins import pending_of
from fastimg.torch.seeding import with_seed
from fastimg.torch.started_batch import StartedBatch, UnfusedBatch
from fastimg.torch.steps import label
from fastimg.torch.parts import as_arrays
from fastimg.torch.translating.translator import has_translation, why_no_translation

_REPLAYED = Refusal("your code seeds or replays the random generators, which fused steps wouldn't follow")


class _Waiting(NamedTuple):
    """A sample's pixels before its last segment, which runs for all the samples at once."""

    place: int
    arrays: list[np.ndarray]
    target: Target | None
    """None unless it has boxes that follow the pixels."""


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
        is_recorded = batcher.path is not None and first is batcher.first
        maker = batcher.maker if first else batcher.recording_maker if is_recorded else batcher.plain_maker
        values = maker.make(planned, resources, destination)
        if destination is not None:
            values[batcher.image] = list(map(destination.array.__getitem__, destination.places.tolist()))
        made = first.fields(values) if first else {}
        self.fields: dict[str, BatchField] = {
            name: made[name] if name in made else StoredField(values[name], column) if name in values else []
            for name, column in batcher.description.columns.items()
        }
        self.position = first.stop if first else 0
        """The index of the first step that has yet to run."""
        self.runs_user_code = batcher.target_transform is not None or self.position < len(batcher.steps.flat)
        self.is_recorded = is_recorded
        self.recorder = (
            batcher.recorder(self.request, resources, values.get(batcher.image)) if is_recorded else None
        )
        self.refusals: dict[int, Refusal] = {}
        self._changed: dict[str, dict[int, Any]] = defaultdict(dict)
        self._waiting: dict[Segment, list[_Waiting]] = {}

    def __len__(self) -> int:
        return len(self.request.rows)

    def sample(self, place: int) -> Any:
        """One sample, finished now. It takes the place of `run_user_code` and `assemble`."""
        target = self.batcher.description.target
        if target is not None and not target.is_pixels and not target.has_boxes:
            # Read again, as the caller may just have relabelled it.
            self.fields[target.name] = {place: target.value(self.request.rows.item(place))}  # type: ignore[assignment]
        changed = self._transform(place, may_wait=False) if self.runs_user_code else {}
        return self.batcher.layout.sample(
            [changed[name] if name in changed else field[place] for name, field in self.fields.items()]
        )

    def run_user_code(self, place: int) -> None:
        for name, value in self._transform(place, may_wait=True).items():
            self._changed[name][place] = value

    def assemble(self) -> Batch:
        batcher, fields = self.batcher, self.fields
        for segment, waiting in self._waiting.items():
            for name, field in self._run(segment, waiting, self.resources).items():
                if len(waiting) == len(self):
                    fields[name] = field
                else:
                    self._changed[name].update(zip((sample.place for sample in waiting), field, strict=True))
        for name in list(self._changed):
            fields[name] = self._merged(self._changed.pop(name), fields[name])
        if self.recorder is not None and isinstance(images := fields[batcher.image], list):
            fields[batcher.image] = self.recorder.whole(images) if batcher.channels_last is None else images
        self.make_stand_ins_real()
        for position, refusal in self.refusals.items() if batcher.notice.is_due else ():
            batcher.notice.give(f"{label(batcher.pipeline.steps[position])}: {refusal.reason}")
        allocate, rows = self.resources.allocate, self.request.rows
        return Batch(
            list(fields.values()), batcher.layout, allocate, rows, batcher.origins, batcher.channels_last
        )

    def _merged(self, changed: dict[int, Any], field: BatchField) -> list[Any]:
        return [changed[place] if place in changed else field[place] for place in range(len(self))]

    def make_stand_ins_real(self) -> None:
        if self.recorder is not None:
            self.recorder.finish()

    def _transform(self, place: int, may_wait: bool) -> dict[str, Any]:
        """Runs the remaining steps and `target_transform` on a sample, and returns the values that changed.

        `may_wait` lets a last fused segment be put off until `assemble`, which runs it for the whole batch.
        """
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
        if self.recorder is not None and position == self.position and not batcher.is_replayed:
            image, position = self._record(place, position, self.recorder.image(place))
            values = {batcher.image: image}
        else:
            values = {name: self._value(name, place, position) for name in names}
        while position < len(pipeline.steps):
            segment = pipeline.segment_for(position, values[batcher.image], values.get(batcher.target))
            if isinstance(segment, Segment) and batcher.notices_replay():
                segment = _REPLAYED
            if isinstance(segment, Refusal):
                values = dict(zip(names, self._call(position, segment, place, *values.values()), strict=True))
                position += 1
                continue
            # Copied, as user code may fill one buffer again for the next sample.
            arrays = [to_array(values[name]) for name in segment.maker.programs]
            has_boxes = segment.maker.targets
            sample = _Waiting(place, arrays, as_arrays(values.pop(batcher.target)) if has_boxes else None)
            if may_wait and segment.stop == len(pipeline.steps):
                self._waiting.setdefault(segment, []).append(sample)
                return {name: value for name, value in values.items() if name not in segment.maker.programs}
            values |= {name: field[0] for name, field in self._run(segment, [sample], Resources()).items()}
            position = segment.stop
        return values

    def _value(self, name: str, place: int, position: int) -> Any:
        """What the step at `position` receives."""
        column, field = self.batcher.description.columns[name], self.fields[name]
        row = self.request.rows.item(place)
        if not position and isinstance(field, TargetField):  # the fused steps are being done again
            return column.value(row)
        if not column.is_pixels or (position and isinstance(field, ImageField)):
            return field[place]
        stored = field.values[place] if isinstance(field, StoredField) else column.stored[row]
        is_mask = name != self.batcher.image and column.is_mask
        return column.as_mask(stored) if is_mask else column.writable(stored)

    def _record(self, place: int, position: int, image: Any) -> tuple[Any, int]:
        """Runs steps for as long as the image stays a stand-in. Returns the image and the next step's position."""
        steps, is_exposed = self.batcher.pipeline.steps, False
        while position < len(steps) and (pending := pending_of(image)):
            image, length, end = noted(steps[position:], image, pending, is_exposed)
            position, is_exposed = position + length, True
            if end is not None:
                earlier_stops = len(pending.recording.stops or ())
                try:
                    step = steps[position]
                    image = (
                        run_unfused(step, image, end, pending.recording, operator.call)
                        if end.encloses
                        else step(image)
                    )
                except Exception as error:
                    error.add_note(self._where(position, place))
                    advise(error)
                    raise
                if len(stops := pending.recording.stops or []) > earlier_stops:
                    why = "" if has_translation(step) else f"{why_no_translation(step)}; "
                    self.refusals[position] = Refusal(f"{why}fusion stops at {stops[earlier_stops]}")
                position += 1
        return image, position

    def _call(self, position: int, refusal: Refusal, place: int, *inputs: object) -> tuple[Any, ...]:
        step = self.batcher.pipeline.steps[position]
        self.refusals[position] = refusal
        try:
            return (step(*inputs),) if len(inputs) == 1 else step(*inputs)
        except Exception as error:
            if refusal.is_mistake:
                raise UsageError(
                    f"row {self.request.rows[place]}: {label(step)}: {refusal.reason}"
                ) from error
            error.add_note(self._where(position, place))
            advise(error)
            raise

    def _where(self, position: int, place: int) -> str:
        return f"in {label(self.batcher.pipeline.steps[position])}, on row {self.request.rows[place]}"

    def _run(self, segment: Segment, samples: list[_Waiting], resources: Resources) -> dict[str, ArrayField]:
        note_unsanitized_values(segment, self.batcher.inputs)
        self.request = with_seed(self.request, segment.program)
        images = {
            name: Images.of([sample.arrays[number] for sample in samples], program.source)
            for number, (name, program) in enumerate(segment.maker.programs.items())
        }
        targets = [sample.target for sample in samples if sample.target is not None]
        planned = segment.maker.plan(self.request.part([sample.place for sample in samples]), images, targets)
        return segment.fields(segment.maker.make(planned, resources))


def start_batch(batcher: Batcher, request: Request, resources: Resources) -> StartedBatch:
    if not batcher.why_per_sample:
        return DatasetBatch(batcher, batcher.plan(request), resources)
    description = batcher.description
    if batcher.path is None:
        batcher.notice.give(batcher.why_per_sample)
    samples = (
        description.samples
        if batcher.path is None
        else partial(batcher.record_batch_transform, batcher.recorder(request, resources))
    )
    return UnfusedBatch(request.rows.tolist(), description.sample, samples, resources.allocate)
