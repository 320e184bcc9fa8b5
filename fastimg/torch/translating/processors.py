"""The standard image processors of `transformers`: resize, crop, rescale and normalise a list of images."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastimg import augment
from fastimg.augment.builder import Step, require
from fastimg.augment.formats import Backend
from fastimg.errors import UsageError
from fastimg.torch.fields import BatchField, ImageField
from fastimg.torch.images import TENSOR
from fastimg.torch.recording.paths import Call, Path
from fastimg.torch.recording.pending import PendingImage, make_together
from fastimg.torch.recording.stand_ins import LazyImage, pending_of
from fastimg.torch.translating.translator import filter_name

MODULE = "transformers.image_processing_utils"
_BACKENDS = {"TorchvisionBackend": Backend.TORCH_V2, "PilBackend": Backend.PILLOW}
_CUSTOM_RESIZE = ("ConvNextImageProcessor", "ConvNextImageProcessorPil")
_LARGEST_CROPPED = 384  # from this side on, ConvNeXt's processor squeezes the image instead
_TRIAL_SIZES = ((301, 418), (333, 257))
_MAX_CACHED_PATHS = 256
_paths: dict[tuple[object, ...], Path | None] = {}


def noting_preprocess(original: Callable[..., Any]) -> Callable[..., Any]:
    def preprocess(self: object, images: Any, *rest: object, **options: object) -> object:
        is_plain = not rest and options.keys() <= {"return_tensors"}
        made = (
            _process(self, images if type(images) in (list, tuple) else [images], original)
            if is_plain
            else None
        )
        if made is None:
            return original(self, images, *rest, **options)
        wanted = options.get("return_tensors")
        stacked = made.tensor(slice(None)) if wanted == "pt" and isinstance(made, ImageField) else None
        as_arrays = _backend(self) is Backend.PILLOW
        values = [image.numpy() if as_arrays else image for image in made] if stacked is None else stacked
        return sys.modules[MODULE].BatchFeature({"pixel_values": values}, tensor_type=wanted)

    return preprocess


def _process(processor: object, images: list[object], original: Callable[..., Any]) -> BatchField | None:
    """None unless all the images are stand-ins that the kernels can process."""
    pendings, settings = [], repr(vars(processor))
    for image in images:
        if not isinstance(image, LazyImage) or (pending := pending_of(image)) is None:
            return None
        key = type(processor), settings, pending.path
        if key not in _paths and len(_paths) < _MAX_CACHED_PATHS:
            _paths[key] = _checked_path(processor, pending.path, original)
        if (path := _paths.get(key)) is None:
            return None
        pendings.append(PendingImage(pending.recording, pending.place, path, (*pending.given, 0)))
    try:
        return make_together(pendings, pendings[0].recording.resources) if pendings else None
    except UsageError:  # an image is smaller than the crop, and the processor pads it
        return None


def _backend(processor: object) -> Backend | None:
    return _BACKENDS.get(type(processor).__mro__[1].__name__)


def _checked_path(processor: object, path: Path, original: Callable[..., Any]) -> Path | None:
    """Processors change from version to version, so each is tried against its translation before that is used."""
    source = path.program.result._replace(planar=False)
    try:
        call = Call(type(processor).__name__, _translated(processor, source.channels))
        program = _after(Path.start(source), call, processor).program
        for seed, size in enumerate(_TRIAL_SIZES):
            pixels = np.random.default_rng(seed).integers(0, 256, (*size, source.channels), np.uint8)
            (expected,) = original(processor, Image.fromarray(pixels.squeeze()))["pixel_values"]
            actual = program.apply(pixels)
            level = np.ptp(actual) / 255 * 1.5  # torch's resize may differ by a grey level
            require(
                expected.shape == actual.shape and expected.dtype in (np.float32, torch.float32),
                "another kind",
            )
            gaps = np.abs(np.asarray(expected) - actual)
            require(gaps.max() <= 2 * level and np.median(gaps) < 1e-5, "other pixels")
        return _after(path, call, processor)
    except Exception:  # whatever it is, the processor itself will then say so
        return None


def _after(path: Path, call: Call, processor: object) -> Path:
    translator, backend = path.translator, _backend(processor)
    assert backend is not None
    builder = translator.builder.after(call.step, len(path.calls), call.name, backend, None)
    return Path(replace(translator, builder=builder, container=TENSOR), (*path.calls, call))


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
