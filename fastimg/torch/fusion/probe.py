"""The probe, which checks a translation: the library and the kernels transform a synthetic sample from one RNG state.

Comparing results catches other versions of a library, and changes to its generator, which no list of attributes could.
"""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten

from fastimg.augment.boxes import Geometry
from fastimg.augment.op import Unsupported, Writes, require
from fastimg.augment.planned_image import PlannedImage
from fastimg.augment.program import Program
from fastimg.augment.tree import Leaf, leaves
from fastimg.hooks.generators import this_thread
from fastimg.hooks.transforms import without_listener
from fastimg.loading.seeding import generators_restored, seed_all
from fastimg.torch.fusion.segment import Segment
from fastimg.torch.fusion.steps import Transform
from fastimg.torch.images import NUMPY, PIL, as_tensor, in_container, to_pil
from fastimg.torch.parts import Parts, Sample, as_boxes, as_keypoints, as_mask, take_apart

_SIZE = 45, 58
_MAX_SIDE = 4096
_SEEDS = 48
"""How many seeds are planned, which is cheap, to find a few that run every op between them."""
_MAX_PIXELS = 1 << 21
"""No further trial starts once the trials have made this many pixels."""
_BOXES = np.array([[0.1, 0.2, 0.7, 0.9], [0.45, 0.3, 1.05, 0.6], [0.2, 0.2, 0.201, 0.5]])


def checked(segment: Segment, steps: Sequence[Transform], parts: Parts) -> Segment:
    """Returns the segment with the library's memory order for its result. Raises `Unsupported` on a mismatch."""
    with generators_restored(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compare = partial(_trials, replace(segment, may_alias=False), steps, parts)
        try:
            planar, knows_info = without_listener(partial(compare, _SIZE))
        except _Fails:  # a crop, a blur or a reflection may need more room
            numbers = [value for leaf in leaves(segment.program.tree) for value in astuple(leaf.op)]
            room = min(max([0, *(value for value in numbers if isinstance(value, int))]), _MAX_SIDE)
            planar, knows_info = without_listener(partial(compare, (_SIZE[0] + room, _SIZE[1] + room)))
    program = replace(segment.program, result=segment.program.result._replace(planar=planar))
    return replace(segment, program=program, knows_info=knows_info)


class _Fails(Unsupported):
    """One of the two can't transform the probe."""


def _trials(
    segment: Segment, steps: Sequence[Transform], parts: Parts, size: tuple[int, int]
) -> tuple[bool, bool]:
    """Returns whether the library's result is mostly planar, and whether a PIL image gets the same `info`."""
    make, planar, knows_info = partial(_synthetic_sample, parts, _noise(size, parts.image.channels)), [], True
    sample = take_apart(make())
    assert isinstance(sample, Sample)
    for seed, ops in _seeds(segment.program, sample):
        seed_all(seed)
        theirs = given = make()
        try:
            for step in steps:
                theirs = step(theirs)
        except Exception as error:
            raise _Fails(f"on a probe, the library raises {error!r:.80}") from None
        their_draws = _next_draws()
        seed_all(seed)
        ours = segment.apply(sample, this_thread.planner.array)
        require(_next_draws() == their_draws, "on a probe, the library draws other random numbers")
        (ours, our_spec), (theirs, their_spec) = tree_flatten(ours), tree_flatten(theirs)
        is_alike = our_spec == their_spec and _agree(ops, ours[0], theirs[0])
        is_alike = is_alike and all(map(partial(_targets_agree, ops), ours[1:], theirs[1:]))
        if segment.outputs.container == PIL:
            is_alike &= (ours[0] is sample.image) == (theirs[0] is tree_flatten(given)[0][0])
        require(is_alike, "on a probe, the library gives another result")
        knows_info &= segment.outputs.container != PIL or ours[0].info == theirs[0].info
        strides = theirs[0].stride() if isinstance(theirs[0], torch.Tensor) else None
        planar.append(strides is not None and (len(theirs[0]) == 1 or strides[0] >= strides[2]))
    if not planar:
        raise _Fails("it fails on a probe")
    return 2 * sum(planar) >= len(planar), knows_info


def _seeds(program: Program, sample: Sample) -> Iterator[tuple[int, list[Leaf]]]:
    """Two or more seeds, each with the ops that it runs. A later one runs some op for the first time."""
    unseen = {leaf.op for leaf in leaves(program.tree) if leaf.op.access()[1] is not Writes.NOTHING}
    image, pixels, trials = sample.planned(), 0, 0
    for seed in range(_SEEDS if program.rng_mask else 1):
        seed_all(seed)
        boxes = _boxes((image.height, image.width))
        planned = this_thread.planner.plan(
            image, program, Geometry.of([boxes]) if program.table.has_boxes else None
        )
        if planned is None:
            continue
        ops = program.table.leaves_of(planned.rows())
        if trials < 2 or any(leaf.op in unseen for leaf in ops):
            yield seed, ops
            unseen -= {leaf.op for leaf in ops}
            pixels, trials = pixels + planned.max_pixels, trials + 1
        if pixels > _MAX_PIXELS or (trials >= 2 and not unseen):
            return


def _next_draws() -> tuple[float, ...]:
    """The next draws of every generator. Comparing them compares the RNG states, with any cached normal value."""
    normal = torch.randn(1, device="cpu").item()
    return normal, torch.rand(1, device="cpu").item(), random.gauss(), random.random(), np.random.rand()


def _noise(size: tuple[int, int], channels: int) -> np.ndarray:
    """Random pixels without the darkest and brightest levels, so that autocontrast has work to do."""
    return np.random.default_rng(0).integers(9, 240, (*size, channels), np.uint8)


def _boxes(size: tuple[int, int]) -> np.ndarray:
    return (_BOXES * (size[::-1] * 2)).astype(np.float32)


def _synthetic_sample(parts: Parts, pixels: np.ndarray) -> object:
    """A sample of the types that `parts` describes. The image is its first leaf."""
    size, format, image = pixels.shape[:2], parts.image, pixels.copy()
    if parts.container == PIL:
        (image := to_pil(pixels)).info["comment"] = b"probe"  # type: ignore[assignment, attr-defined]
    elif parts.container != NUMPY:
        tensor = as_tensor(image, format._replace(dtype="uint8", planar=False))
        tensor = (tensor / 255 if "float" in format.dtype else tensor).to(getattr(torch, format.dtype))
        tensor = tensor.contiguous() if format.planar else tensor
        image = in_container(tensor, parts.container)  # type: ignore[assignment]
    if not parts.is_nested:
        return image
    target: dict[str, torch.Tensor] = {}
    if parts.mask_dtype is not None:
        target["mask"] = as_mask(torch.from_numpy(pixels[None, :, :, 0] // 9), parts)
    if parts.box_format is not None:
        target |= {"boxes": as_boxes(_boxes(size), size), "labels": torch.from_numpy(np.arange(len(_BOXES)))}
    if parts.has_keypoints:
        target["keypoints"] = as_keypoints(_boxes(size).reshape(-1, 2, 2), size)
    return image, target


def _targets_agree(ops: Sequence[Leaf], ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Compares a mask, boxes or keypoints. Coordinates need only be close, as a warp rounds them in another order."""
    is_alike = (type(ours), ours.dtype, ours.shape, vars(ours)) == (
        type(theirs),
        theirs.dtype,
        theirs.shape,
        vars(theirs),
    )
    if is_alike and ours.is_floating_point() and len(ours) != 1:
        return torch.allclose(ours.data, theirs.data, rtol=1e-5, atol=1e-3)
    return _agree(ops, ours, theirs)


def _agree(ops: Sequence[Leaf], ours: Any, theirs: Any) -> bool:
    """Whether two results are equal, or close if one of the ops that ran isn't exact."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Image.Image):
        is_alike, arrays = ours.mode == theirs.mode, (np.asarray(ours), np.asarray(theirs))
    else:
        is_alike = ours.dtype == theirs.dtype and vars(ours) == vars(theirs)
        arrays = tuple(one.as_subclass(torch.Tensor).float().numpy() for one in (ours, theirs))  # type: ignore[assignment]
    if not is_alike or arrays[0].shape != arrays[1].shape:
        return False
    if np.array_equal(*arrays, equal_nan=True):
        return True
    inexact = sum(not op.is_exact() for leaf in ops for op in (leaf.op, leaf.mask_op) if op)
    is_float = isinstance(ours, torch.Tensor) and ours.is_floating_point()
    level = max(np.ptp(arrays[1]), 1) / 255 if is_float else 1
    # A later op, such as solarize, can turn a difference of one level into a large one, but only here and there.
    gaps = np.abs(arrays[0].astype(np.float32) - arrays[1])
    return bool(inexact) and np.mean(gaps <= 2 * inexact * level) >= 0.9


def agrees_with_pillow(
    program: Program,
    amounts: tuple[float, ...],
    like: Image.Image,
    call: Callable[[Image.Image], Image.Image],
) -> bool | None:
    """Probes a Pillow call on noise of the size and mode of `like`. None if its arguments don't fit that size."""
    pixels = _noise(like.size[::-1], program.source.channels)
    this_thread.generators.set_arguments(amounts)
    if (planned := this_thread.planner.plan(PlannedImage.of(pixels, program.source), program)) is None:
        return None
    image, ours = to_pil(pixels), to_pil(this_thread.planner.array(planned))
    if like.mode == "P":
        image.putpalette(bytes(768))
        ours.putpalette(bytes(768))
    return _agree(leaves(program.tree), ours, call(image))
