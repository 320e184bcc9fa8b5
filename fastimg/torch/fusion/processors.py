"""The standard image processors of `transformers`: resize, crop, rescale and normalise a list of images."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from fastimg import augment
from fastimg.augment.builder import Builder, Configured, Step
from fastimg.augment.formats import Backend, ImageFormat
from fastimg.augment.op import require
from fastimg.augment.program import Program
from fastimg.hooks.patching import Function
from fastimg.torch.fusion.translator import filter_name

_BACKENDS = {"TorchvisionBackend": Backend.TORCH_V2, "PilBackend": Backend.PILLOW}
_CUSTOM_RESIZE = ("ConvNextImageProcessor", "ConvNextImageProcessorPil")
_LARGEST_CROPPED = 384  # from this side on, ConvNeXt's processor squeezes the image instead
_TRIAL_SIZES = ((301, 418), (333, 257))


def gives_arrays(processor: object) -> bool:
    return _backend(processor) is Backend.PILLOW


def _backend(processor: object) -> Backend | None:
    return _BACKENDS.get(type(processor).__mro__[1].__name__)


def checked_program(processor: object, channels: int, original: Function) -> Program | None:
    """The processor's program, or None. Processors change between versions, so it is compared with `original`."""
    try:
        step = Configured(_translated(processor, channels), type(processor).__name__, _backend(processor))  # type: ignore[arg-type]
        program = Builder(ImageFormat("uint8", channels, False)).after(step).build(planar=True)
        for seed, size in enumerate(_TRIAL_SIZES):
            pixels = np.random.default_rng(seed).integers(0, 256, (*size, channels), np.uint8)
            (expected,) = original(processor, Image.fromarray(pixels.squeeze()))["pixel_values"]
            actual = program.apply(pixels)
            level = np.ptp(actual) / 255 * 1.5  # torch's resize may differ by a grey level
            require(
                expected.shape == actual.shape and expected.dtype in (np.float32, torch.float32),
                "another kind",
            )
            gaps = np.abs(np.asarray(expected) - actual)
            require(gaps.max() <= 2 * level and np.median(gaps) < 1e-5, "other pixels")
        return program
    except Exception:  # the processor then runs unfused, and raises its own error
        return None


def _translated(processor: Any, channels: int) -> Step:
    from fastimg.augment.ops.crop import CenterCropWithin

    kind = type(processor)
    methods = [
        name
        for name, value in {**vars(kind), **vars(processor)}.items()
        if callable(value) and not isinstance(value, type)
    ]
    is_standard = set(methods) <= {"__init__"} or (
        kind.__name__ in _CUSTOM_RESIZE and methods and not set(methods) & set(vars(processor))
    )
    require(
        kind.__module__.startswith("transformers.") and _backend(processor) is not None and is_standard,
        "its own code",
    )
    require(not processor.do_pad, "it pads")
    steps: list[Step] = [augment.Grayscale(3)] if processor.do_convert_rgb and channels == 1 else []
    if processor.do_resize:
        size, resample = dict(processor.size), filter_name(processor.resample)
        require(size.keys() in ({"shortest_edge"}, {"height", "width"}), "its size has limits")
        if "height" in size:
            steps.append(augment.Resize((size["height"], size["width"]), resample))
        elif kind.__name__ not in _CUSTOM_RESIZE:
            steps.append(augment.Resize(size["shortest_edge"], resample))
        elif (side := size["shortest_edge"]) < _LARGEST_CROPPED:
            steps += [
                augment.Resize(int(side / processor.crop_pct), resample),
                CenterCropWithin((side, side)),
            ]
        else:
            steps.append(augment.Resize((side, side), resample))
    if processor.do_center_crop:
        steps.append(CenterCropWithin((processor.crop_size["height"], processor.crop_size["width"])))
    require(
        processor.do_rescale and processor.rescale_factor == 1 / 255, "it doesn't scale to between 0 and 1"
    )
    # This backend scales the mean and the deviation instead of the pixels.
    if _backend(processor) is Backend.TORCH_V2 and processor.do_normalize:
        mean, deviation = (
            np.float32(values) * np.float32(255) for values in (processor.image_mean, processor.image_std)
        )
        return augment.Compose(
            [*steps, augment.ToDtype("float32"), augment.Normalize(mean.tolist(), deviation.tolist())]
        )
    steps.append(augment.ToDtype("float32", scale=True))
    return augment.Compose(
        steps + [augment.Normalize(processor.image_mean, processor.image_std)] * bool(processor.do_normalize)
    )
