"""The Pillow calls that have kernels.

The sample path finds a function here by the call's name. It takes the call's arguments, and returns the `Call` to
plan, or None to leave the call to Pillow.
"""

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

from fastimg import augment
from fastimg.augment.builder import Step
from fastimg.augment.distribution import Distribution
from fastimg.augment.formats import MAX_SIDE
from fastimg.torch.fusion.pipeline import StepFactory
from fastimg.torch.fusion.steps import V1, V2
from fastimg.torch.fusion.translator import filter_name

Call = tuple[str, tuple[float, ...], StepFactory] | None
"""The call's name, its runtime inputs (the arguments that vary between samples), and the factory for its step."""

WITH_PALETTE = ("crop", "pad", "resize", "transpose")
"""The calls that also take mode P. The others take only L and RGB."""
_MAX_AMOUNT = 1 << 20
_MAX_RADIUS = 100  # that of the blur's kernel
_CPU = torch.device("cpu")
_RUNTIME_AMOUNT = Distribution.from_slot(0)
_AFFINE_ENTRIES = (None, "shear_x", "shift_x", "shear_y", None, "shift_y")


def _with_amount(name: str, make: Callable[..., Step], amount: object, *arguments: object) -> Call:
    if isinstance(amount, int | float) and abs(amount) < _MAX_AMOUNT:
        return name, (amount,), (make, *arguments)
    return None


def _with_sides(name: str, sides: tuple[Any, ...], *factory: object) -> Call:
    are_plain = all(
        (type(side) is int or isinstance(side, Integral)) and 0 <= int(side) <= MAX_SIDE for side in sides
    )
    return (name, sides, (_step, *factory)) if are_plain else None


def _step(file: str, name: str, *arguments: object) -> Step:
    """Makes an op's step by name. The ops' modules import Numba, so they are loaded on first use."""
    return getattr(import_module(f"fastimg.augment.ops.{file}"), name)(*arguments)


def _adjust(file: str, op: str) -> Step:
    return _step(
        "adjustment", "Adjust", getattr(import_module(f"fastimg.augment.ops.{file}"), op), _RUNTIME_AMOUNT
    )


def _move(entry: str, resample: int, fill: object, expand: bool = False, center: object = None) -> Step:
    from fastimg.augment.ops.affine import Convention, Warp

    convention, options = Convention.ROTATE if entry == "angle" else Convention.TIMM, {entry: _RUNTIME_AMOUNT}
    return Warp(convention, filter_name(resample), fill, expand=expand, center=center, **options)  # type: ignore[arg-type]


def _is_colour(image: Image.Image, colour: object) -> bool:
    """Pillow reads a lone number as red, unless the image is grey."""
    if type(colour) is tuple:
        return len(colour) == len(image.mode) and all(type(level) is int for level in colour)
    return colour is None or (type(colour) is int and (colour == 0 or image.mode == "L"))


def convert(image: Image.Image, mode: str) -> Call:
    return (f"convert({mode!r})", (), (augment.Grayscale, len(mode))) if mode in ("L", "RGB") else None


def to_grayscale(image: Image.Image, num_output_channels: int) -> Call:
    return "to_grayscale", (), (augment.Grayscale, num_output_channels)


def filter(image: Image.Image, filter: object) -> Call:
    radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
    if not (isinstance(radius, int | float) and 0 <= radius <= _MAX_RADIUS):
        return None
    return "ImageFilter.GaussianBlur", (radius,), (_adjust, "blur", "BoxBlurs")


def transpose(image: Image.Image, method: int) -> Call:
    is_flip = method in (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)
    return _with_sides("transpose", (), "flip", "Mirror", not method) if is_flip else None


def crop(image: Image.Image, box: object) -> Call:
    """The plan fails for a box that isn't within the image."""
    if not (
        isinstance(box, tuple | list)
        and all(isinstance(edge, int | Real) and math.isfinite(edge) for edge in box)
    ):
        return None
    left, top, right, bottom = (int(round(edge)) for edge in box)  # noqa: RUF046, as NumPy's floats may stay floats
    return _with_sides("crop", (top, left, bottom - top, right - left), "crop", "RuntimeCrop")


def resize(image: Image.Image, size: object, resample: int | None = None) -> Call:
    if not (isinstance(size, tuple | list) and len(size) == 2 and isinstance(resample, int | None)):
        return None
    name = "nearest" if image.mode == "P" else "bicubic" if resample is None else filter_name(resample)
    return _with_sides("resize", (size[1], size[0]), "resize", "RuntimeResize", name)


def _padded(name: str, padding: object, fill: object, mode: str) -> Call:
    sides = tuple(padding) if isinstance(padding, tuple | list) else (padding,)
    is_plain = len(sides) in (1, 2, 4) and mode in ("constant", "edge", "reflect", "symmetric")
    return _with_sides(name, (sides * 4)[:4], "pad", "RuntimePad", fill or 0, mode) if is_plain else None


def pad(image: Image.Image, padding: object, fill: object = 0, padding_mode: str = "constant") -> Call:
    """torchvision's `pad`. Unlike Pillow, it fills every channel with a lone number."""
    fill = tuple(fill) if isinstance(fill, list) else fill
    is_plain = type(fill) is int or (image.mode != "P" and _is_colour(image, fill))
    return _padded("pad", padding, fill, padding_mode) if is_plain else None


def expand(image: Image.Image, border: object = 0, fill: object = 0) -> Call:
    is_plain = (type(border) is int or (type(border) is tuple and len(border) > 1)) and fill is not None
    return (
        _padded("ImageOps.expand", border, fill, "constant") if is_plain and _is_colour(image, fill) else None
    )


def rotate(
    image: Image.Image, angle: float, resample: int = 0, expand: bool = False, center: Any = None,
    translate: None = None, fillcolor: object = None,
) -> Call:  # fmt: skip
    if translate is not None or not _is_colour(image, fillcolor) or not isinstance(resample, int):
        return None
    return _with_amount(
        "rotate", _move, angle, "angle", resample, fillcolor, bool(expand), center and tuple(center)
    )


def transform(
    image: Image.Image,
    size: Any,
    method: object,
    data: Any = None,
    resample: int = 0,
    *,
    fillcolor: object = None,
) -> Call:
    """Handles only a shear or a shift along one axis, which is what copies of RandAugment ask for."""
    is_affine = method == Image.Transform.AFFINE and isinstance(data, tuple | list) and len(data) == 6
    if not (
        is_affine and tuple(size) == image.size and _is_colour(image, fillcolor) and isinstance(resample, int)
    ):
        return None
    changed = [place for place, usual in enumerate((1, 0, 0, 0, 1, 0)) if data[place] != usual] or [1]
    entry = _AFFINE_ENTRIES[changed[0]] if len(changed) == 1 else None
    return _with_amount("transform", _move, data[changed[0]], entry, resample, fillcolor) if entry else None


def solarize(image: Image.Image, threshold: float = 128) -> Call:
    return _with_amount("ImageOps.solarize", _adjust, threshold, "levels", "Solarize")


def invert(image: Image.Image) -> Call:
    return _with_amount("ImageOps.invert", _adjust, 0, "levels", "Solarize")


def posterize(image: Image.Image, bits: int) -> Call:
    is_plain = isinstance(bits, int) and 1 <= bits <= 8
    return _with_amount("ImageOps.posterize", _adjust, bits, "levels", "Posterize") if is_plain else None


def autocontrast(image: Image.Image) -> Call:
    return _with_amount("ImageOps.autocontrast", _adjust, 0, "levels", "Autocontrast")


def equalize(image: Image.Image) -> Call:
    return _with_amount("ImageOps.equalize", _adjust, 0, "levels", "Equalize")


def enhance(image: Image.Image, name: str, factor: float) -> Call:
    return _with_amount(
        f"ImageEnhance.{name}", _adjust, factor, "colour", "Saturation" if name == "Color" else name
    )


def adjust_hue(image: Image.Image, hue_factor: float) -> Call:
    is_plain = isinstance(hue_factor, int | float) and abs(hue_factor) <= 0.5 and image.mode == "RGB"
    return _with_amount("adjust_hue", _adjust, hue_factor, "colour", "PillowHue") if is_plain else None


class _Weights(int):
    """The address of a tensor, which it keeps alive."""

    tensor: torch.Tensor


def gaussian_blur(image: Image.Image, kernel_size: object, sigma: object = None) -> Call:
    return _blurred(f"{V1}._functional_tensor", "gaussian_blur", image, kernel_size, sigma)


def gaussian_blur_v2(image: Image.Image, kernel_size: object, sigma: object = None) -> Call:
    return _blurred(f"{V2}.functional._misc", "gaussian_blur_image", image, kernel_size, sigma)


def _blurred(module: str, function: str, image: Image.Image, sizes: object, sigmas: object) -> Call:
    """Only for RGB, because torch sums a grey image's convolution in another order."""
    sizes, sigmas = (
        tuple(given) if isinstance(given, list | tuple) else (given,) * 2 for given in (sizes, sigmas)
    )
    are_plain = list(map(type, sizes + sigmas)) == [int, int, float, float] and len(sizes) == 2
    if not (
        are_plain and image.mode == "RGB" and sizes[0] % 2 and sizes[1] % 2 and min(*sizes, *sigmas) > 0.01
    ):
        return None
    if not _convolves_in_order(module, function, sizes):
        return None
    across = _weights(module, sizes[0], sigmas[0])
    down = across if (sizes[1], sigmas[1]) == (sizes[0], sigmas[0]) else _weights(module, sizes[1], sigmas[1])
    return "gaussian_blur", (across, down), (_step, "blur", "RuntimeBlur", *sizes)


def _weights(module: str, size: int, sigma: float) -> _Weights:
    tensor = sys.modules[module]._get_gaussian_kernel1d(size, sigma, torch.float32, _CPU)
    (address := _Weights(tensor.data_ptr())).tensor = tensor
    return address


@lru_cache(64)
def _convolves_in_order(module: str, function: str, sizes: tuple[int, int]) -> bool:
    """Whether torch adds up row by row, with fused multiply-adds. Bytes would seldom show it, so this uses floats."""
    (width, height), count = sizes, 16
    pixels = (
        np.random.default_rng(0)
        .integers(0, 256, (height + count - 1, width + count - 1, 3))
        .astype(np.float32)
    )
    theirs = getattr(sys.modules[module], function)(
        torch.from_numpy(pixels).permute(2, 0, 1), list(sizes), [3.0] * 2
    )
    kernel = np.outer(*(_weights(module, size, 3.0).tensor.numpy() for size in (height, width)))
    total = np.zeros((count, count, 3), np.float32)
    for (y, x), weight in np.ndenumerate(kernel.astype(np.float64)):
        total = (total + pixels[y : y + count, x : x + count].astype(np.float64) * weight).astype(np.float32)
    return np.array_equal(total, theirs.permute(1, 2, 0).numpy()[height // 2 :, width // 2 :][:count, :count])
