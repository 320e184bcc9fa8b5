"""The sample path: the dataset is asked for one sample at a time, as torch does, so its own code runs unchanged.

Meanwhile an image from a store or a file is a lazy PIL image. A library step that receives one only extends its plan,
drawing the same random numbers as the library would. A step that returns a tensor runs the kernels at once.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from threading import get_ident
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch.utils.data import Dataset

from fastimg.augment.formats import ImageFormat
from fastimg.augment.planned_image import PlannedImage
from fastimg.augment.program import Resources
from fastimg.hooks.generators import this_thread
from fastimg.hooks.loaders import Stacking
from fastimg.hooks.patching import Function
from fastimg.hooks.pillow import MODES, lazy_image, loaded_plan_of, patch_pillow, plan_of
from fastimg.hooks.transforms import PROCESSORS, listeners, patch_transforms, without_listener
from fastimg.system import this_run
from fastimg.torch.fusion import pillow_calls, processors
from fastimg.torch.fusion.pipeline import (
    Pipeline,
    StepKind,
    cached_program,
    forget_if_patched,
    pipeline_of,
    pipelines,
    program_for_pillow,
)
from fastimg.torch.fusion.segment import drops_info
from fastimg.torch.fusion.steps import Transform
from fastimg.torch.fusion.translator import translated_classes, why_no_translation
from fastimg.torch.images import PIL, as_tensor
from fastimg.torch.parts import take_apart
from fastimg.torch.report import (
    FUSED,
    LIBRARY,
    OWN,
    SAMPLE_PATH,
    UNFUSED,
    WITHIN,
    Report,
    run_report,
    user_line,
)
from fastimg.torch.serving.stacking import BatchMemory

# A translation takes as long as hundreds of samples, so it is rationed: some code makes a new step for every sample.
_FREE_TRANSLATIONS, _SAMPLES_PER_TRANSLATION = 64, 1024
_SECONDS_BETWEEN_TIMINGS = 1
_MIN_STACKED_BYTES = 1 << 20  # below this, catching `torch.stack` costs a collate_fn more than it saves
fetches: dict[int, "Fetch"] = listeners
"""The `Fetch` of each thread that is fetching a batch. It is the patches' own dict, with its full type."""


class History:
    """What is remembered from one batch of a loader to the next."""

    def __init__(self) -> None:
        self.output_bytes: dict[Hashable, int] = {}
        self.translations: Counter[type] = Counter()
        self.samples = 0
        self._batches = 0
        self._next_timing = 0.0

    def is_due_for_timing(self) -> bool:
        """True about once a second, and never for a process's first batch, which loads and checks kernels."""
        self._batches += 1
        if is_due := self._batches > 1 and time.monotonic() > self._next_timing:
            self._next_timing = time.monotonic() + _SECONDS_BETWEEN_TIMINGS
        return is_due


class Fetch:
    """The context in which one batch is fetched. Patched steps call into it, and it fuses them where it can.

    Outside `fastimg run`, it fuses nothing for a sample until a fastimg dataset calls `join`.
    """

    def __init__(self, history: History, resources: Callable[[], Resources], samples: int) -> None:
        self.is_fusing = False
        self.reports: list[Report] = []
        """The reports of the datasets that have joined."""
        self._history, self._resources, self._samples = history, resources, max(samples, 1)
        self._report: Report
        self._outputs: int | None = None
        """How many tensors have been made for this sample. None where all samples are made in one call."""
        self.opened: dict[object, Image.Image | None] = {}
        self._declined: object = None
        """A step that has no kernel and is about to be called, so that its patch must not try it again."""
        self.library_step = ""
        """The label of the library step that is running unfused, if any."""
        self._user_step = "a library"
        """The last step of user code, which a message names if no line can be quoted, as for `np.array`."""
        history.samples += samples
        self._is_accelerated = this_run.is_accelerated
        if self._is_accelerated:
            self._listen(run_report, samples)

    @cached_property
    def memory(self) -> BatchMemory:
        """Made on first use, so that a batch without images is collated and sent as torch does it."""
        return BatchMemory(self._resources(), self._history.output_bytes, self._samples)

    @property
    def has_images(self) -> bool:
        return "memory" in self.__dict__ or this_run.images.total() > self._images_before

    def __enter__(self) -> "Fetch":
        self._images_before = this_run.images.total()
        self._outer, listeners[get_ident()] = listeners.get(get_ident()), self
        return self

    def __exit__(self, *_: object) -> None:
        listeners.pop(get_ident(), None)
        if self._outer is not None:
            listeners[get_ident()] = self._outer
        for report in self.reports:
            report.end_batch()

    def fetch_samples(self, dataset: Dataset[object], indices: Sequence[object]) -> list[object]:
        samples = []
        for index in indices:
            self.is_fusing, self._outputs = self._is_accelerated, 0
            samples.append(dataset[index])
        return samples

    def join(self, report: Report, channels_last: bool, samples: int = 1) -> None:
        """Turns fusion on. A fastimg dataset calls this before it makes samples."""
        self.memory.channels_last |= channels_last
        self._listen(report, samples)

    def _listen(self, report: Report, samples: int) -> None:
        if report not in self.reports:
            if not self.reports:
                install_patches(len(sys.modules))
                self._planner = this_thread.planner
            self.reports.append(report)
        self.is_fusing, self._report = True, report
        report.counts[SAMPLE_PATH] += samples

    def batch(self, make_samples: Callable[[], Sequence[object]], collate_fn: Function) -> object:
        samples = make_samples()
        if not (self.reports and self.has_images):
            return collate_fn(samples)
        size = self.memory.end_samples()
        if collate_fn is not torch.utils.data.default_collate:
            return self.collate_with(samples, collate_fn, size)
        self.is_fusing, self.memory.may_lend = False, True
        batch = collate_fn(samples)
        del samples
        self.memory.end_batch()
        return batch

    def collate_with(self, samples: Sequence[object], collate_fn: Function, size: int) -> object:
        """Calls a script's own `collate_fn`. What that stacks goes straight into memory that can be sent."""
        self.is_fusing, self._outputs = bool(self.reports), None
        if size < _MIN_STACKED_BYTES or not self.reports:
            return collate_fn(samples)
        with Stacking(self.memory.stack):
            return collate_fn(samples)

    def call_step(self, step: Transform, original: Function, inputs: tuple[object, ...]) -> object:
        if step is self._declined:
            self._declined = None
            return original(step, *inputs)
        pipeline = pipelines.get(id(step))
        if pipeline is None or not pipeline.steps.are_current():
            pipeline = self._translated(step)
        is_spread = len(inputs) > 1
        if pipeline is None or (is_spread and pipeline.steps.takes_one_input):
            return original(step, *inputs)
        value: Any = inputs if is_spread else inputs[0]
        position, steps = 0, pipeline.steps.flat
        while position < len(steps):
            # The usual case, a lazy image that a known segment takes, is `Segment.apply` with its checks left out.
            before = plan_of(value)
            if before and (segment := pipeline.for_lazy[position].get(value.mode)) and segment.knows_info:
                program, container = segment.program, segment.outputs.container
                if after := self._planner.plan(before, program):
                    self._report.counts[segment.lines] += 1
                    if container != PIL:
                        value = as_tensor(self._write(after), program.result, container)
                    elif after.entries != before.entries:
                        value = segment.lazy_result(value, before, after)
                    position = segment.stop
                    continue
            reason, kind = None, pipeline.kinds[position]
            if pipeline.may_fuse[position]:
                if isinstance(found := self._fused(pipeline, position, value), tuple):
                    value, position = found
                    continue
                reason = found
            # A subclass's own `__call__` may have led here, so the step that was called isn't called again.
            own, position = steps[position], position + 1
            call, self._declined = (partial(original, step), None) if own is step else (own, own)
            if kind is StepKind.LIBRARY:
                value = self._in_library(
                    own, pipeline.label(position - 1), reason, call, value if is_spread else (value,)
                )
                continue
            if kind is StepKind.OWN:
                self._user_step = pipeline.label(position - 1)
                self._report.counts[OWN + self._user_step] += 1
            value = call(*value) if is_spread else call(value)
        return value

    def call_function(
        self, step: tuple[str, str], arguments: tuple[object, ...], options: dict[str, Any]
    ) -> object:
        if self.library_step or isinstance(arguments[0], tuple | list | dict):
            return None
        try:
            named = {name: _frozen(value) for name, value in options.items()}
            made = _step_for(*step, *map(_frozen, arguments[1:]), **named)
        except (TypeError, ValueError):  # the function itself accepts or refuses such arguments
            return None
        pipeline = pipelines.get(id(made))
        if pipeline is None or not pipeline.steps.are_current():
            pipeline = self._translated(made)
        found = pipeline and self._fused(pipeline, 0, arguments[0])
        return found[0] if type(found) is tuple else None

    def call_processor(
        self, processor: object, original: Function, images: Any, options: dict[str, Any]
    ) -> object:
        images = images if type(images) in (list, tuple) else [images]
        settings, plans = repr(vars(processor)), []
        for image in images if options.keys() <= {"return_tensors"} else ():
            if (planned := loaded_plan_of(image)) is None or image.mode not in ("L", "RGB"):
                return None
            check = partial(processors.checked_program, processor, len(image.mode), original)
            program = cached_program(
                (type(processor), settings, image.mode), partial(without_listener, check)
            )
            if program is None or (planned := self._planner.plan(planned, program)) is None:
                return None
            plans.append(planned)
        shapes = {plan.program.result.shape(plan.height, plan.width) for plan in plans if plan.program}
        if len(shapes) != 1:
            return None
        shape, wanted = shapes.pop(), options.get("return_tensors")
        size = 4 * shape[0] * shape[1] * shape[2]
        stacked, memory, offset, is_large = self.memory.take(
            self._next_key(id(type(processor))), (len(plans), *shape), np.dtype(np.float32), len(plans) * size
        )
        for place, plan in enumerate(plans):
            self._planner.write(plan, memory, offset + place * size, is_large)
        self._report.counts[FUSED + type(processor).__name__] += len(plans)
        tensor = torch.from_numpy(stacked)
        values = (
            tensor
            if wanted == "pt"
            else list(tensor.numpy() if processors.gives_arrays(processor) else tensor)
        )
        return sys.modules[PROCESSORS].BatchFeature({"pixel_values": values}, tensor_type=wanted)

    def note_pixels(self, image: Image.Image) -> None:
        """Reports that a lazy image had to be computed early, because some code read its pixels."""
        planned = plan_of(image)
        # That is normal for a mask, and for a file with alpha, which is converted before its steps.
        if (
            not self.library_step
            and planned
            and not planned.source[-1]
            and (planned.entries or "A" not in image.mode)
        ):
            self._report.note_unfused(f"{user_line() or self._user_step}: it needs the pixels of a PIL image")

    def note_fused(self, name: str) -> None:
        """Reports a fused call to Pillow. If a library's step made it, that step is what the script wrote."""
        step = self.library_step
        self._report.counts[f"{FUSED}{name}{WITHIN}{step}" if step else FUSED + name] += 1

    def _translated(self, step: Transform) -> Pipeline | None:
        history = self._history
        if (
            history.translations[type(step)]
            < _FREE_TRANSLATIONS + history.samples // _SAMPLES_PER_TRANSLATION
        ):
            history.translations[type(step)] += 1
            return pipeline_of(step)
        self._report.counts[f"{UNFUSED}{type(step).__name__}: it is made or edited anew too often"] += 1
        return None

    def _fused(self, pipeline: Pipeline, position: int, value: object) -> tuple[object, int] | str:
        """Returns the result and the next position, or why the step isn't fused ("" if that costs nothing)."""
        if isinstance(sample := take_apart(value), str):
            return sample
        segment = pipeline.segments.get((position, sample.parts)) or pipeline.segment(position, sample.parts)
        if isinstance(segment, str):
            return segment
        if (result := segment.apply(sample, self._write, self._resources)) is None:
            return ""
        self._report.counts[segment.lines] += 1
        return result, segment.stop

    def _in_library(
        self, step: Transform, name: str, reason: str | None, call: Function, inputs: tuple[object, ...]
    ) -> object:
        """Runs a library's step that isn't fused, and reports that."""
        outer, self.library_step = self.library_step, name
        lazy = [value for value in inputs if plan_of(value)]
        try:
            result = call(*inputs)
        except Exception as error:
            # A failed translation often names the mistake. That kernels can't read the input explains nothing.
            if reason and not isinstance(take_apart(inputs[0] if len(inputs) == 1 else inputs), str):
                error.add_note(
                    f"fastimg: the library's own {name} raised this. It was not fused because {reason}"
                )
            raise
        finally:
            self.library_step = outer
        # It may only have made a view, or its calls to Pillow may have been fused.
        is_real = isinstance(result, Image.Image) and not plan_of(result)
        if reason == "" or (lazy and all(map(plan_of, lazy)) and not is_real):
            self._report.counts[LIBRARY + name] += 1
        elif not outer:
            line = user_line()
            self._report.note_unfused(f"{name}: {reason or why_no_translation(step)}{line and f' ({line})'}")
        return result

    def _next_key(self, maker: Hashable) -> Hashable:
        """The key for an output's memory: its number within the sample, or else whatever made it."""
        if self._outputs is None:
            return maker
        self._outputs += 1
        return self._outputs

    def _write(self, planned: PlannedImage) -> np.ndarray:
        _, height, width, _, _, _, program, _ = planned
        assert program is not None
        channels, dtype, is_planar = _layout(program.result)
        array, memory, offset, is_large = self.memory.take(
            self._next_key(id(program)),
            (channels, height, width) if is_planar else (height, width, channels),
            dtype,
            height * width * channels * dtype.itemsize,
        )
        self._planner.write(planned, memory, offset, is_large)
        return array


@cache
def _layout(format: ImageFormat) -> tuple[int, np.dtype, bool]:
    return format.channels, np.dtype(format.numpy_dtype), format.planar


def stack_for_collation(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    fetch = fetches.get(get_ident())
    return fetch.memory.stack(tensors) if fetch is not None and fetch.reports and fetch.has_images else None


def _frozen(value: object) -> object:
    """The value as a key for the cache of steps."""
    if isinstance(value, torch.Tensor):
        raise TypeError("a tensor may change without becoming another key")
    return tuple(value) if isinstance(value, list) else value


@lru_cache(64)
def _step_for(module: str, name: str, *arguments: object, **options: object) -> Transform:
    return getattr(sys.modules[module], name)(*arguments, **options)


def _plan_call(
    name: str, original: Function, image: Image.Image, arguments: tuple[object, ...], options: dict[str, Any]
) -> Image.Image | None:
    """A lazy image for a call to Pillow on a lazy image, or None if Pillow has to run it."""
    planned, mode, call, info = plan_of(image), image.mode, None, image.info
    is_copy = name == "copy" or (name == "convert" and (*arguments, *options.values()) == (mode,))
    if name == "exif_transpose":
        is_copy = not (arguments or options) and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if not is_copy:
        if not (mode in ("L", "RGB") or (mode == "P" and name in pillow_calls.WITH_PALETTE)):
            return None
        # "transparency" is a colour, which `convert` would have to convert too.
        if "transparency" in info and name not in pillow_calls.WITH_PALETTE:
            return None
        program = None
        # Rare arguments, or wrong ones that Pillow will name.
        with suppress(TypeError, ValueError, AttributeError):
            call = getattr(pillow_calls, name)(image, *arguments, **options)
            with_pillow = lambda real: original(real, *arguments, **options)  # noqa: E731
            program = call and program_for_pillow(call[2], call[1], image, with_pillow)
        if call is None or program is None or planned is None:
            return None
        this_thread.generators.set_arguments(call[1])
        if (planned := this_thread.planner.plan(planned, program)) is None:
            return None
        mode = mode if mode == "P" else MODES[program.result.channels - 1]
        if info and name != "convert" and any(map(drops_info, program.table.leaves.values())):
            info = {}
        if (fetch := fetches.get(get_ident())) is not None and fetch.is_fusing:
            fetch.note_fused(call[0])
    assert planned is not None
    return lazy_image(planned, mode, image.palette, info)


def _is_fusing() -> bool:
    return (fetch := fetches.get(get_ident())) is not None and fetch.is_fusing and not fetch.library_step


def _on_pixels(image: Image.Image) -> None:
    if (fetch := fetches.get(get_ident())) is not None and fetch.is_fusing:
        fetch.note_pixels(image)


@lru_cache(1)
def install_patches(_modules: int) -> None:
    """`_modules`, the number of imported modules, is only the cache's key: a new library needs its patches."""
    forget_if_patched()
    patch_pillow(_plan_call, _on_pixels, _is_fusing)
    patch_transforms(translated_classes(), _plan_call)
    forget_if_patched(are_ours=True)
