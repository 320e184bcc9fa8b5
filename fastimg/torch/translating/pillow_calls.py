"""The calls to Pillow that have kernels. Each function takes Pillow's arguments, and gives what to note, or None."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Integral, Real
from typing import Any

from PIL import Image, ImageFilter

from fastimg import augment
from fastimg.augment.builder import Step
from fastimg.augment.distribution import Distribution
from fastimg.torch.recording.paths import Call
from fastimg.torch.translating.translator import filter_name

Note = tuple[Call, int] | None
"""The call, and the arguments that vary from sample to sample, packed into 64 bits."""

_MAX_AMOUNT = 1 << 20
_MAX_SIDE = 1 << 15  # so that four sides fit into 64 bits
_MAX_VARIANTS = 256
_GIVEN = Distribution.given()
_DOUBLE, _LONG = struct.Struct("d"), struct.Struct("q")
_AFFINE_ENTRIES = (None, "shear_x", "shift_x", "shear_y", None, "shift_y")
_calls: dict[tuple[object, ...], Call] = {}


def _note(name: str, make: Callable[..., Step], bits: int, *arguments: object) -> Note:
    """Equal arguments give the same `Call`."""
    key = name, *arguments
    if key not in _calls and len(_calls) < _MAX_VARIANTS:
        _calls[key] = Call(name, make(*arguments))
    return (_calls[key], bits) if key in _calls else None


def _with_amount(name: str, make: Callable[..., Step], amount: object, *arguments: object) -> Note:
    if not (isinstance(amount, int | float) and abs(amount) < _MAX_AMOUNT):
        return None
    return _note(name, make, _LONG.unpack(_DOUBLE.pack(amount))[0], *arguments)


def _packed(numbers: Sequence[object]) -> int | None:
    sides = [int(number) for number in numbers if isinstance(number, Integral)]
    fits = len(sides) == len(numbers) and 0 <= min(sides) <= max(sides) < _MAX_SIDE
    return sum(side << 16 * place for place, side in enumerate(sides)) if fits else None


def _adjust(file: str, op: str) -> Step:
    from importlib import import_module

    from fastimg.augment.ops.adjustment import Adjust

    return Adjust(getattr(import_module(f"fastimg.augment.ops.{file}"), op), _GIVEN)


def _move(entry: str, resample: int, fill: Any, expand: bool = False, center: Any = None) -> Step:
    from fastimg.augment.ops.affine import Move
    from fastimg.augment.ops.warp import Convention

    convention, options = Convention.ROTATE if entry == "angle" else Convention.TIMM, {entry: _GIVEN}
    return Move(convention, filter_name(resample), fill, expand=expand, center=center, **options)  # type: ignore[arg-type]


def _is_colour(image: Image.Image, colour: object) -> bool:
    """Pillow reads a lone number as red, unless the image is grey."""
    if type(colour) is tuple:
        return len(colour) == len(image.mode) and all(type(level) is int for level in colour)
    return colour is None or (type(colour) is int and (colour == 0 or image.mode == "L"))


def convert(image: Image.Image, mode: str) -> Note:
    return _note(f"convert({mode!r})", augment.Grayscale, 0, len(mode)) if mode in ("L", "RGB") else None


def filter(image: Image.Image, filter: object) -> Note:
    radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
    is_plain = isinstance(radius, int | float) and 0 <= radius <= _max_radius()
    return (
        _with_amount("ImageFilter.GaussianBlur", _adjust, radius, "box_blur", "BoxBlurs")
        if is_plain
        else None
    )


@cache
def _max_radius() -> int:
    from fastimg.augment.ops.box_blur import MAX_RADIUS

    return MAX_RADIUS


def transpose(image: Image.Image, method: int) -> Note:
    from fastimg.augment.ops.flip import Mirror

    is_flip = method in (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)
    return _note("transpose", Mirror, 0, method == Image.Transpose.FLIP_LEFT_RIGHT) if is_flip else None


def crop(image: Image.Image, box: object) -> Note:
    from fastimg.augment.ops.crop import GivenCrop

    if not (
        isinstance(box, tuple | list)
        and len(box) == 4
        and all(isinstance(edge, Real) and math.isfinite(edge) for edge in box)
    ):
        return None
    left, top, right, bottom = (int(round(edge)) for edge in box)  # noqa: RUF046, as NumPy's floats may stay floats
    is_inside = left < right <= image.width and top < bottom <= image.height
    bits = _packed([top, left, bottom - top, right - left]) if is_inside else None
    return None if bits is None else _note("crop", GivenCrop, bits)


def resize(image: Image.Image, size: Any, resample: int | None = None) -> Note:
    from fastimg.augment.ops.resize import GivenResize

    bits = _packed(size[::-1]) if isinstance(size, tuple | list) and len(size) == 2 else None
    if bits is None or not all(size) or not isinstance(resample, int | None):
        return None
    return _note("resize", GivenResize, bits, "bicubic" if resample is None else filter_name(resample))


def rotate(
    image: Image.Image, angle: float, resample: int = 0, expand: bool = False, center: Any = None,
    translate: None = None, fillcolor: object = None,
) -> Note:  # fmt: skip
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
) -> Note:
    """A shear or a shift along one axis, as copies of RandAugment make them."""
    is_affine = method == Image.Transform.AFFINE and isinstance(data, tuple | list) and len(data) == 6
    if not (
        is_affine and tuple(size) == image.size and _is_colour(image, fillcolor) and isinstance(resample, int)
    ):
        return None
    changed = [place for place, usual in enumerate((1, 0, 0, 0, 1, 0)) if data[place] != usual] or [1]
    entry = _AFFINE_ENTRIES[changed[0]] if len(changed) == 1 else None
    return _with_amount("transform", _move, data[changed[0]], entry, resample, fillcolor) if entry else None


def solarize(image: Image.Image, threshold: float = 128) -> Note:
    return _with_amount("ImageOps.solarize", _adjust, threshold, "levels", "Solarize")


def invert(image: Image.Image) -> Note:
    return _with_amount("ImageOps.invert", _adjust, 0, "levels", "Solarize")


def posterize(image: Image.Image, bits: int) -> Note:
    is_plain = isinstance(bits, int) and 1 <= bits <= 8
    return _with_amount("ImageOps.posterize", _adjust, bits, "levels", "Posterize") if is_plain else None


def autocontrast(image: Image.Image) -> Note:
    return _with_amount("ImageOps.autocontrast", _adjust, 0, "levels", "Autocontrast")


def equalize(image: Image.Image) -> Note:
    return _with_amount("ImageOps.equalize", _adjust, 0, "levels", "Equalize")


def expand(image: Image.Image, border: object = 0, fill: object = 0) -> Note:
    is_plain = (
        (type(border) is int or (type(border) is tuple and len(border) > 1))
        and fill is not None
        and _is_colour(image, fill)
    )
    return _note("ImageOps.expand", augment.Pad, 0, border, fill) if is_plain else None


def enhance(name: str, factor: float) -> Note:
    return _with_amount(
        f"ImageEnhance.{name}", _adjust, factor, "colour", "Saturation" if name == "Color" else name
    )


def adjust_hue(image: Image.Image, hue_factor: float) -> Note:
    is_plain = isinstance(hue_factor, int | float) and abs(hue_factor) <= 0.5 and image.mode == "RGB"
    return _with_amount("adjust_hue", _adjust, hue_factor, "hue", "PillowHue") if is_plain else None
