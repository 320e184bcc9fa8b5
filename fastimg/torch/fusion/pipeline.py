"""Translates transforms and Pillow calls into programs, checks each with a probe, and caches those that pass."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

from PIL import Image
from torch.utils.data import get_worker_info

from fastimg.augment.builder import Builder, Configured, DependsOnStrides
from fastimg.augment.formats import Backend, ImageFormat
from fastimg.augment.op import require
from fastimg.augment.program import Program
from fastimg.augment.tree import leaves
from fastimg.errors import UsageError
from fastimg.hooks.pickling import call_in_parent, local_resources
from fastimg.hooks.pillow import MODES
from fastimg.hooks.transforms import foreign_patch, library_state
from fastimg.system import this_run
from fastimg.torch.fusion import probe, timm_steps, torchvision_steps  # noqa: F401, to list their translations
from fastimg.torch.fusion.segment import Segment
from fastimg.torch.fusion.steps import (
    Steps,
    Transform,
    enclosed,
    encloses,
    identify,
    identify_class,
    label,
    steps_within,
    with_enclosed,
)
from fastimg.torch.fusion.translator import Translator, has_translation, translated_classes
from fastimg.torch.images import PIL
from fastimg.torch.parts import Parts
from fastimg.torch.report import FUSED

StepFactory = tuple[Any, ...]
"""A function that makes a step, followed by its arguments. It is hashable, and so also serves as a cache key."""

_MAX_CACHED = 256
_lock = threading.RLock()  # a probe uses the global generators
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class StepKind(Enum):
    """What kind of step an unfused one is: a library's, a library's container, or user code."""

    LIBRARY = auto()
    ENCLOSING = auto()
    """A library's step that only hands its input on to other code."""
    OWN = auto()


def _kind(step: Transform) -> StepKind:
    return (
        StepKind.OWN
        if identify(step)[0] is None
        else StepKind.ENCLOSING
        if encloses(step)
        else StepKind.LIBRARY
    )


class Pipeline:
    """A transform's steps, cut into segments that the kernels run and the steps between them that they can't."""

    def __init__(self, transform: Transform | None) -> None:
        self.steps = Steps(transform)
        self.may_fuse = [all(map(has_translation, with_enclosed(step))) for step in self.steps.flat]
        self.segments: dict[tuple[int, Parts], Segment | str] = {}
        self.for_lazy: list[dict[str, Segment]] = [{} for _ in self.steps.flat]
        """The segments that take a lone PIL image, by position and mode. This is quicker to look up than `segments`."""
        self.kinds = list(map(_kind, self.steps.flat))
        self._generation = _Libraries.generation
        self._labels: dict[int, str] = {}

    def is_current(self) -> bool:
        return self._generation == _Libraries.generation and self.steps.are_current()

    def label(self, position: int) -> str:
        if position not in self._labels:
            self._labels[position] = label(self.steps.flat[position])
        return self._labels[position]

    def segment(self, start: int, parts: Parts) -> Segment | str:
        """The longest run of fused steps from `start`, or why that step isn't fused."""
        if (found := self.segments.get((start, parts))) is None:
            with _lock:
                found = self.segments[start, parts] = self._checked(start, parts)
            if isinstance(found, Segment) and parts.container == PIL and not parts.is_nested:
                self.for_lazy[start][MODES[parts.image.channels - 1]] = found
        return found

    def _checked(self, start: int, parts: Parts) -> Segment | str:
        if reason := foreign_patch():
            return reason
        translators, reason = translate(self.steps.flat[start:], parts)
        while translators:  # if the probe fails, try again without the last step
            steps = self.steps.flat[start : start + len(translators)]
            try:
                segment = _segment(translators.pop(), start + len(steps))
                require(_is_exact_enough(segment.program), "its kernel rounds differently")
                segment = probe.checked(segment, steps, parts)
                _preload_in_parent(None, segment.program)
                return replace(segment, lines=_report_entry(steps))
            except Exception as error:
                reason = _reason(error)
        return reason


def _report_entry(steps: Iterable[Transform]) -> str:
    """All the steps as one key of `Report.counts`, so that counting a segment is one increment."""
    return "\0".join(FUSED + f"\n{' ' * len(FUSED)}".join(_outline(step)) for step in steps)


def _outline(step: Transform) -> list[str]:
    """A line for the step, and indented lines for the steps that it encloses."""
    if not (inner := enclosed(step)):
        return [label(step)]
    chance = "" if (p := getattr(step, "p", None)) is None else f"(p={p})"
    return [identify(step)[1] + chance, *(f"  {line}" for child in inner for line in _outline(child))]


def translate(steps: list[Transform], parts: Parts) -> tuple[list[Translator], str]:
    """Translates without a probe. Returns the state after each translated step, and why the next one fails."""
    translators = [Translator.start(parts)]
    for step in steps:
        try:
            translators.append(translators[-1].after(step))
        except DependsOnStrides as error:
            return [], str(error)
        except Exception as error:  # another version may lack any attribute
            return translators[1:], _reason(error)
    return translators[1:], ""


def _is_exact_enough(program: Program) -> bool:
    """Under `fastimg run` every op must be exact, as an unedited script must get the very same batches."""
    ops = (op for leaf in leaves(program.tree) for op in (leaf.op, leaf.mask_op) if op)
    return not this_run.is_accelerated or all(op.is_exact() for op in ops)


def _preload_in_parent(key: Hashable | None, program: Program) -> None:
    """Has the parent load a worker's kernels, so that the workers which it forks for later epochs have them."""
    if Workers.are_forked_again and get_worker_info() is not None:
        local_resources()
        call_in_parent(partial(_load_program, key, program))


def _load_program(key: Hashable | None, program: Program) -> None:
    with _lock:
        if program.table and key is not None and len(_programs) < _MAX_CACHED:
            _programs.setdefault(key, program)


class Workers:
    are_forked_again = False
    """Whether each epoch starts new workers. It is set before they start, so only forked ones see it."""


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, UsageError) else f"translating it raises {error!r:.100}"


def _segment(translator: Translator, stop: int) -> Segment:
    program = translator.builder.build(planar=translator.container != PIL)
    outputs = translator.parts._replace(image=program.result)
    return Segment(stop, program, outputs, translator.may_alias, translator.find_labels)


pipelines: dict[int, Pipeline] = {}
"""By the transform's id. A pipeline holds its transform, so that id can't be reused."""
_programs: dict[Hashable, Program | None] = {}


def pipeline_of(transform: Transform | None) -> Pipeline:
    pipeline = pipelines.get(id(transform))
    if pipeline is None or not pipeline.is_current():
        pipeline = pipelines[id(transform)] = Pipeline(transform)
        for oldest in list(pipelines)[:-_MAX_CACHED]:
            pipelines.pop(oldest, None)
    return pipeline


def cached_program(key: tuple[object, ...], make: Callable[[], Program | None]) -> Program | None:
    """Returns None if the library has to do the work, which is also the case once the cache is full."""
    if key not in _programs and len(_programs) < _MAX_CACHED:
        program = None if foreign_patch() else make()
        _programs[key] = program if program and _is_exact_enough(program) else None
    return _programs.get(key)


def program_for_pillow(
    factory: StepFactory,
    amounts: tuple[float, ...],
    image: Image.Image,
    with_pillow: Callable[[Image.Image], Image.Image],
) -> Program | None:
    """The program for a Pillow call, or None. The first call of each kind is probed against `with_pillow`."""
    key = image.mode, *factory

    def make() -> Program | None:
        with suppress(Exception):  # Pillow then runs the call, and raises its own error
            format, step = ImageFormat("uint8", len(image.mode), False), factory[0](*factory[1:])
            program = Builder(format).after(Configured(step, "", Backend.PILLOW)).build(planar=False)
            if (agrees := probe.agrees_with_pillow(program, amounts, image, with_pillow)) is not False:
                unchecked.append(agrees is None)
                return program
        return None

    if (program := _programs.get(key)) is not None:
        return program
    unchecked: list[bool] = []
    program = cached_program(key, make)
    if any(unchecked):  # these arguments don't fit the image, but the next call's may
        del _programs[key]
        return None
    if program is not None:
        _preload_in_parent(key, program)
    return program


def preload(step: Transform, parts: Parts) -> None:
    """Translates ahead what a call of the step would need, assuming that unfused steps keep the image's type."""
    pipeline, position = pipeline_of(step), 0
    while position < len(steps := pipeline.steps.flat):
        segment = pipeline.segment(position, parts) if pipeline.may_fuse[position] else ""
        if isinstance(segment, Segment):
            position, parts = segment.stop, segment.outputs._replace(image=segment.program.result)
            continue
        for inner in steps_within(enclosed(steps[position]) or [steps[position]]):
            if inner is not steps[position] and id(inner) not in pipelines:
                preload(inner, parts)
        position += 1


class _Libraries:
    state: list[object] | None = None
    generation = 0


def forget_if_patched(are_ours: bool = False) -> None:
    """Forgets every translation if a library's code has been replaced since the last call."""
    earlier, _Libraries.state = (
        _Libraries.state,
        [*library_state(translated_classes()), this_run.is_accelerated],
    )
    if earlier != _Libraries.state and not are_ours:
        _Libraries.generation += 1
        pipelines.clear()
        _programs.clear()
        identify_class.cache_clear()
