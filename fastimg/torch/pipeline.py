"""Runs a user's transform over a batch: fused where the kernels can, through torchvision where they can't."""

from dataclasses import dataclass, field
from typing import Any

from fastimg.augment.builder import NotCovered
from fastimg.augment.program import Allocate, Draws, Form, Images, Program
from fastimg.augment.threads import Threads
from fastimg.errors import UsageError
from fastimg.loading.batches import stored_form
from fastimg.torch.columns import Cells
from fastimg.torch.stack import Stack, examine, locate
from fastimg.torch.translate import NUMPY, PIL, TENSOR, TV_MASK, Reader, is_known, label


@dataclass(frozen=True)
class Segment:
    """The steps from some position up to `stop`, as one program."""

    stop: int
    reason: str
    """Why the step at `stop` is not part of it."""
    reader: Reader
    image: Program
    mask: Program | None


@dataclass
class Work:
    """A batch on its way through the steps."""

    draws: Draws
    threads: Threads
    allocate: Allocate | None
    position: int = 0
    images: Any = None
    targets: Any = None
    """Set only where the steps see the targets too."""
    reasons: dict[int, str] = field(default_factory=dict)
    """Why each step that ran per sample did so."""


class Pipeline:
    def __init__(self, steps: list[Any], images: Cells, targets: Cells | None, channels_last: bool) -> None:
        """`targets` is given only if the steps take `(image, target)`."""
        self.steps = steps
        self.images = images
        self.targets = targets
        self.channels_last = channels_last
        self._segments: dict[tuple[Any, ...], Segment] = {}
        self._has_mask = targets is not None and targets.column.spec.kind == "mask"
        self._form = stored_form(images.column)
        self._mask_form = stored_form(targets.column) if targets is not None and self._has_mask else None
        plain_targets = targets is None or (targets.wrap is None and not targets.holds_objects)
        self._can_start = self._form is not None and (plain_targets or self._mask_form is not None)
        # Steps that draw nothing leave torch's generator alone, as they do in torchvision.
        self.is_random = any(is_known(step) and type(step).__name__.startswith("Random") for step in steps)

    def last_label(self) -> str:
        return label(self.steps[-1]) if self.steps else ""

    def result_bytes(self) -> int:
        """Of one image, for a column of one size whose steps are all fused."""
        first = self._first(row=0)
        return first.image.result_bytes(self.images.column.spec.item_shape) if first else 0

    def is_all_fused(self) -> bool:
        return (first := self._first(row=0)) is not None and first.stop == len(self.steps)

    def only_program(self, row: int) -> Program | None:
        """The program that does every step, if its array is the batch's tensor as it stands."""
        if self.targets is not None or (first := self._first(row)) is None or first.stop < len(self.steps):
            return None
        result = first.image.result
        is_plain = first.reader.container == TENSOR and result.planar and result.dtype == result.numpy_dtype
        return first.image if is_plain else None

    def begin(self, work: Work) -> None:
        """The fused steps that read the store. Safe on any thread: it draws nothing from torch."""
        rows = work.draws.rows
        segment = self._first(rows[0])
        if segment is None or segment.stop == 0 < len(self.steps) or segment.reader.container == NUMPY:
            return
        images = Images(*self.images.column.locate(rows))
        masks = Images(*self.targets.column.locate(rows)) if self.targets and self._has_mask else None
        self._run(segment, work, images, masks)

    def finish(self, work: Work) -> None:
        """Everything from the first unfused step on."""
        rows = work.draws.rows.tolist()
        if work.images is None:
            work.images = [self.images.own_value(row) for row in rows]
        if self.targets is not None and work.targets is None and work.position < len(self.steps):
            targets = self.targets
            work.targets = [
                targets.as_mask(row) if self._has_mask else targets.own_value(row) for row in rows
            ]
        while work.position < len(self.steps):
            work.images = list(work.images)
            work.targets = None if work.targets is None else list(work.targets)
            if (reason := self._try_fused(work)) is not None:
                work.reasons[work.position] = reason
                self._run_per_sample(work, rows)

    def _first(self, row: int) -> Segment | None:
        if self._form is None or not self._can_start:
            return None
        return self._segment(0, self.images.image_type, self._form, self._mask_form, row)

    def _try_fused(self, work: Work) -> str | None:
        """Runs a segment on what the last step returned, or says why there is none."""
        known = is_known(self.steps[work.position])
        found = examine(work.images if known else work.images[:1])
        if found is None or found[0] == TV_MASK:
            return "what it gets here is nothing that a kernel reads" if known else "it has no kernel"
        mask_form = None
        if work.targets is not None and not all(isinstance(one, int | float | str) for one in work.targets):
            container, mask_form = examine(work.targets) or (None, None)
            if container != TV_MASK or mask_form is None or mask_form.dtype != "uint8":
                return "the target here is neither a number nor a uint8 mask"
        segment = self._segment(work.position, *found, mask_form, work.draws.rows[0])
        if segment.stop == work.position:
            return segment.reason
        masks = None if mask_form is None else locate(work.targets, TV_MASK, mask_form)
        fused = self._run(segment, work, locate(work.images, *found), masks)
        return None if fused else "the mask and the image differ in size"

    def _segment(self, start: int, container: str, image: Form, mask: Form | None, row: int) -> Segment:
        key = start, container, image, mask
        if key not in self._segments:
            reader, stop, reason = Reader(container, image, mask, self.targets is not None), start, ""
            while stop < len(self.steps) and not reason:
                try:
                    reader, stop = reader.after(self.steps[stop], stop), stop + 1
                except NotCovered as error:
                    reason = str(error)
                except UsageError as error:
                    raise UsageError(f"row {row}: {label(self.steps[stop])}: {error}") from None
            interleaved = self.channels_last if stop == len(self.steps) else reader.container == PIL
            programs = (
                reader.image.build(planar=not interleaved),
                reader.mask.build(planar=True) if reader.mask else None,
            )
            self._segments[key] = Segment(stop, reason, reader, *programs)
        return self._segments[key]

    def _run(self, segment: Segment, work: Work, images: Images, masks: Images | None) -> bool:
        reader = segment.reader
        if masks is not None and segment.mask is not None:
            if (masks.sizes != images.sizes).any():
                return False
            arrays = segment.mask.run(masks, work.draws, work.threads)
            work.targets = Stack(arrays, segment.mask.result, reader.mask_container, reader.mask_dtype)
        arrays = segment.image.run(images, work.draws, work.threads, work.allocate)
        work.images, work.position = Stack(arrays, segment.image.result, reader.container), segment.stop
        return True

    def _run_per_sample(self, work: Work, rows: list[int]) -> None:
        step = self.steps[work.position]
        for place, row in enumerate(rows):
            try:
                if work.targets is None:
                    work.images[place] = step(work.images[place])
                else:
                    work.images[place], work.targets[place] = step(work.images[place], work.targets[place])
            except Exception as error:
                error.add_note(f"in {label(step)}, on row {row}")
                raise
        work.position += 1
