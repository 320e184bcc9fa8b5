"""Resizes images during conversion, with the same result as torchvision's `Resize` on a PIL image."""

from functools import lru_cache

import numpy as np
from PIL import Image

from fastimg import augment
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat
from fastimg.augment.program import Program
from fastimg.conversion.events import SHRUNK
from fastimg.decoding.decoder import AS_MASK, STRAIGHT_ALPHA, Decoder
from fastimg.options import Options

_MAX_CLASS_COLOURS = 256


def resize_decoded(pixels: np.ndarray, decoder: Decoder, options: Options, events: list[str]) -> np.ndarray:
    """Applies the resizing options, if there are any, to what `decoder` returned."""
    if not options.resizes:
        return pixels
    height, width = size = new_size(pixels.shape[0], pixels.shape[1], options)
    decoder.check_size(width, height)
    if height < pixels.shape[0] or width < pixels.shape[1]:
        events.append(SHRUNK)
    if AS_MASK not in events and decoder.mode is None and pixels.shape[2:] in ((2,), (4,)):
        events.append(STRAIGHT_ALPHA)
    has_classes = AS_MASK in events or (decoder.named_like_mask and _is_colour_coded(pixels))
    interpolation = "nearest" if has_classes else options.interpolation
    return _resized(pixels, size, interpolation, premultiply=decoder.mode is not None)


def new_size(height: int, width: int, options: Options) -> tuple[int, int]:
    if isinstance(options.resize, tuple):
        size = options.resize
    else:
        size = _scaled(height, width, options.resize, options.max_size)
    return size if options.enlarge else (min(size[0], height), min(size[1], width))


def _scaled(height: int, width: int, shorter: int | None, max_longer: int | None) -> tuple[int, int]:
    short, long = sorted((height, width))
    if shorter is not None:
        short, long = shorter, int(shorter * long / short)
    if max_longer is not None and long > max_longer:
        short, long = max(1, int(max_longer * short / long)), max_longer
    return (long, short) if width <= height else (short, long)


def _resized(
    pixels: np.ndarray, size: tuple[int, int], interpolation: str, *, premultiply: bool
) -> np.ndarray:
    """Without `premultiply`, colour is resized apart from alpha, because packing may still drop the alpha."""
    (height, width), nearest = size, interpolation == "nearest"
    if pixels.shape[:2] == size:
        return pixels
    channels, method = pixels.shape[2] if pixels.ndim == 3 else 1, Image.Resampling[interpolation.upper()]
    if pixels.dtype == np.uint8 and channels <= 4 and (nearest or channels % 2):
        # Photos come in many sizes, and one program serves all that have the same shorter side.
        has_own_shape = _scaled(pixels.shape[0], pixels.shape[1], min(size), None) == size
        program = _program(channels, min(size) if has_own_shape else size, interpolation)
        return program.apply(pixels).reshape(height, width, *pixels.shape[2:])
    if nearest:
        places = np.arange(pixels.shape[0] * pixels.shape[1], dtype=np.int32).reshape(pixels.shape[:2])
        chosen = np.asarray(Image.fromarray(places).resize((width, height), method))
        return pixels.reshape(-1, *pixels.shape[2:])[chosen]
    if pixels.dtype == np.uint8 and premultiply:
        return np.asarray(Image.fromarray(pixels).resize((width, height), method))
    values = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    planes = np.moveaxis(np.atleast_3d(values), 2, 0)
    result = np.dstack(
        [np.asarray(Image.fromarray(plane).resize((width, height), method)) for plane in planes]
    )
    if pixels.dtype.kind != "f":  # bicubic and Lanczos overshoot
        limits = np.iinfo(pixels.dtype)
        result = np.rint(result.astype(np.float64)).clip(limits.min, limits.max)
    return result.astype(pixels.dtype).reshape(height, width, *pixels.shape[2:])


@lru_cache(256)
def _program(channels: int, size: int | tuple[int, int], interpolation: str) -> Program:
    step = augment.Resize(size, interpolation)
    return compile_steps([step], ImageFormat("uint8", channels, planar=False), planar=False)


def _is_colour_coded(pixels: np.ndarray) -> bool:
    """Whether an image has so few colours that they must stand for classes. Tiny images get a lower limit."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
        return False
    limit = min(_MAX_CLASS_COLOURS, pixels.shape[0] * pixels.shape[1] // 4)
    return Image.fromarray(pixels).getcolors(max(limit, 1)) is not None
