"""What can be worked out once about a dataset's batches: what is fused, and how samples are laid out."""

from dataclasses import replace
from typing import Any

from fastimg.augment.plan import Images, Request
from fastimg.augment.program import Resources
from fastimg.loading.batches import BatchMaker, PlannedBatch, SizeMismatch, Values, gather, stored_format
from fastimg.loading.enlarging import warn_if_enlarged
from fastimg.torch.assemble import Batch, Origin
from fastimg.torch.left_behind import note_unsanitized_values, warn_of_unmoved_boxes
from fastimg.torch.collate import for_collate_fn
from fastimg.torch.description import Description
from fastimg.torch.fields import Layout, ViewsField
from fastimg.torch.images import NUMPY, PIL, TENSOR
from fastimg.torch.pipeline import Inputs, Pipeline, Segment
from fastimg.torch.recording.patches import noting_calls
from fastimg.torch.recording.paths import Path
from fastimg.torch.recording.pending import Recording
from fastimg.torch.recording.recorder import Recorder
from fastimg.torch.seeding import has_seen_replay, watching_for_replay, with_seed
from fastimg.torch.single_core import Notice
from fastimg.torch.steps import Steps, label
from fastimg.torch.stored_targets import StoredTargets


class Batcher:
    """A dataset keeps one until its description changes or its steps are edited."""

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
        if self.first is not None and image is not None:
            warn_if_enlarged(image.column, self.first.program)
        warn_of_unmoved_boxes(description, self.steps)
        if self.first is not None:
            note_unsanitized_values(self.first, self.inputs)
        self.plain_maker = BatchMaker({name: served.column for name, served in description.columns.items()})
        self.maker = replace(
            self.first.maker if self.first else self.plain_maker, columns=self.plain_maker.columns
        )
        self.target_transform = description.target_transform if target else None
        self.is_all_fused = (self.first.stop if self.first else 0) == len(self.steps.flat)
        self.runs_user_code = bool(self.why_per_sample or self.target_transform or not self.is_all_fused)
        self.path = self._start_of_paths()
        """The empty path that stand-ins start on, or None if user code must get real images."""
        others = {name: column for name, column in self.plain_maker.columns.items() if name != self.image}
        self.recording_maker = BatchMaker(others)
        """Leaves out the image, as stand-ins read its pixels straight from the store."""
        self.notice = Notice(is_wanted=description.fuse)
        self.is_replayed = False
        """User code has been seen to replay the generators, so random steps are left to their library."""
        self.expects_own_rows = True
        """In its last batch, a subclass mostly passed its indices on to `super().__getitem__` unchanged."""

        names = tuple(description.columns)
        kind = dict if description.as_dict else tuple if len(names) > 1 else None
        self.layout = Layout(kind, names if description.as_dict else tuple(range(len(names))))
        last_step = label(self.steps.flat[-1]) if self.steps.flat else ""
        self.origins = [
            Origin(name, column.is_pixels, last_step if column.is_pixels else "")
            for name, column in description.columns.items()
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

    def recorder(self, request: Request, resources: Resources, made: Values | None = None) -> Recorder:
        """`made` are the images after the first fused steps. Without them, stand-ins start from the store."""
        assert self.path is not None and self.description.image is not None
        column, rows = self.description.image, request.rows
        if made is None and column.column.spec.decoding is not None:
            made = gather(column.column, rows, resources)  # decoded once, for all of a sample's views
        if made is None:
            images, pixels = (
                Images(*column.column.find(rows)).fetched(),
                lambda place: column.stored[rows.item(place)],
            )
        else:
            images, pixels = Images.of(made, self.path.program.source), made.__getitem__
        return Recorder(
            Recording(request, self.path, images, pixels, resources, stops=[] if self.notice.is_due else None)
        )

    def record_batch_transform(self, recorder: Recorder, rows: list[int]) -> list[Any]:
        """The samples, from a `batch_transform` that is given stand-ins."""
        with watching_for_replay(), noting_calls():
            samples = self.description.samples(rows, list(map(recorder.image, range(len(rows)))))
        if stops := recorder.recording.stops:
            self.notice.give(f"{label(self.description.batch_transform)}: fusion stops at {stops[0]}")
        whole = recorder.whole(samples)
        recorder.finish()
        if isinstance(whole, ViewsField):
            return for_collate_fn(Batch(whole.views, whole.layout, recorder.recording.resources.allocate))
        return for_collate_fn(Batch.of(list(whole), recorder.recording.resources.allocate))

    def notices_replay(self) -> bool:
        """Whether user code has replayed the generators in a way that matters. Once true, it stays true."""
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
    if not format.is_picture and image.image_type != TENSOR:  # Pillow has its own ways with deep images
        return None
    if image.column.spec.palette is not None and image.image_type == PIL:  # and with mode P
        return None
    if joint and target is not None and isinstance(target.column, StoredTargets):
        belongs_to_image = target.column.images.spec.name == image.name
        return Inputs(image.image_type, format, None, target.column.form) if belongs_to_image else None
    if not joint or target is None or (target.wrap is None and target.column.is_dense):
        return Inputs(image.image_type, format, None)
    mask = stored_format(target.column) if target.is_mask else None
    return Inputs(image.image_type, format, mask) if mask and mask.is_picture else None
