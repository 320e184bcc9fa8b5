"""Resizing at conversion, with the result of torchvision's `Resize` on the PIL image."""

from functools import cache

import numpy as np
from PIL import Image

from fastimg import augment
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat
from fastimg.augment.program import Program


def new_size(height: int, width: int, wanted: int | tuple[int, int]) -> tuple[int, int]:
    if isinstance(wanted, tuple):
        return wanted
    return (
        (int(wanted * height / width), wanted) if width <= height else (wanted, int(wanted * width / height))
    )


def resized(
    pixels: np.ndarray, wanted: int | tuple[int, int], *, nearest: bool, premultiply: bool
) -> np.ndarray:
    """Without `premultiply`, colour doesn't depend on alpha, which may yet be dropped from the column."""
    height, width = new_size(pixels.shape[0], pixels.shape[1], wanted)
    if pixels.shape[:2] == (height, width):
        return pixels
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype == np.uint8 and (nearest or channels % 2):
        return _program(channels, wanted, nearest).apply(pixels).reshape(height, width, *pixels.shape[2:])
    if nearest:
        places = np.arange(pixels.shape[0] * pixels.shape[1], dtype=np.int32).reshape(pixels.shape[:2])
        chosen = np.asarray(Image.fromarray(places).resize((width, height), Image.Resampling.NEAREST))
        return pixels.reshape(-1, *pixels.shape[2:])[chosen]
    if pixels.dtype == np.uint8 and premultiply:
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
    planes = np.moveaxis(
        np.atleast_3d(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)), 2, 0
    )
    images = [Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes]
    result = np.dstack([np.asarray(image) for image in images])
    rounded = np.rint(result) if pixels.dtype.kind != "f" else result
    return rounded.astype(pixels.dtype).reshape(height, width, *pixels.shape[2:])


@cache
def _program(channels: int, size: int | tuple[int, int], nearest: bool) -> Program:
    step = augment.Resize(size, "nearest" if nearest else "bilinear")
    return compile_steps([step], ImageFormat("uint8", channels, planar=False), planar=False)
