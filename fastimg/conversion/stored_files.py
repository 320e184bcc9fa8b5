"""Chooses or encodes the file that is stored for an image, with `pixels="original"` or `pixels="jpeg"`."""

import io
from contextlib import suppress
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from fastimg.decoding.decoder import AS_MASK, PLAIN_JPEG, ROTATED, Decoder, conform, flagged_decoder
from fastimg.format.columns import Flags
from fastimg.options import Options

_MAX_JPEG_SIDE = 65_500
_AS_IMAGE_FOLDER = Flags.AS_TORCHVISION | Flags.MAY_BE_TRUNCATED


class Decoded(NamedTuple):
    pixels: np.ndarray
    events: list[str]
    original: bytes | None = None
    is_from_original: bool = False
    """True if `pixels` were decoded from `original`. Otherwise the source gave both, and they may differ."""
    source_size: tuple[int, int] | None = None
    """The height and width before any resize."""


class NotForJpeg(ValueError):
    """JPEG can't hold the image."""


def stored_file(image: Decoded, decoder: Decoder, options: Options) -> tuple[bytes, int]:
    """The file, and its flags."""
    mask = Flags.MASK if AS_MASK in image.events else 0
    if options.pixels == "jpeg" and not mask:
        return _jpeg(image.pixels, options.quality), int(Flags.PLAIN_JPEG)
    if options.pixels == "original" and image.original is not None:
        if image.is_from_original:
            flags = Flags.ROTATED * (ROTATED in image.events) | Flags.AS_TORCHVISION * decoder.as_torchvision
            flags |= Flags.PLAIN_JPEG * (PLAIN_JPEG in image.events)
            return image.original, int(mask | flags | Flags.MAY_BE_TRUNCATED * decoder.allows_truncated)
        for flags in (mask, mask | Flags.ROTATED, mask | _AS_IMAGE_FOLDER):
            if _decodes_to(
                flagged_decoder(flags, decoder.mode, decoder.max_pixels), image.original, image.pixels
            ):
                return image.original, int(flags)
    return lossless_file(image.pixels), int(mask)


def lossless_file(pixels: np.ndarray, palette: tuple[int, ...] | None = None) -> bytes:
    pixels = np.ascontiguousarray(pixels)
    if palette is not None:
        image, file = Image.fromarray(pixels), io.BytesIO()
        # The palette's length sets the file's bit depth, so it must cover every value.
        image.putpalette(bytes(palette).ljust(3 * (int(pixels.max()) + 1), b"\0"))
        image.save(file, "PNG", compress_level=3)
        return file.getvalue()
    if pixels.dtype in (np.uint8, np.uint16) and pixels.shape[2:] <= (4,):
        return bytes(imagecodecs.png_encode(pixels, level=3))
    extra = 0 if pixels.ndim == 3 else None  # left to guess, the encoder would write a page for each row
    return bytes(imagecodecs.tiff_encode(pixels, photometric="minisblack", extrasample=extra))


def _decodes_to(decoder: Decoder, file: bytes, pixels: np.ndarray) -> bool:
    with suppress(Exception):  # decoders raise anything at all for a damaged file
        wanted = np.atleast_3d(pixels)
        decoded = conform(np.atleast_3d(decoder.decode(file, [])), pixels.dtype.name, wanted.shape[2])
        return np.array_equal(decoded, wanted, equal_nan=True)
    return False


def _jpeg(pixels: np.ndarray, quality: int) -> bytes:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype != np.uint8 or channels not in (1, 3):
        has = f"{pixels.dtype} values" if pixels.dtype != np.uint8 else f"{channels} channels"
        remedy = ', or mode="RGB" (--mode) to drop the rest' * (
            channels <= 4 and pixels.dtype in (np.uint8, np.uint16)
        )
        raise NotForJpeg(
            f'it has {has}, and JPEG holds 8-bit grey or RGB. Use pixels="original" or "raw"{remedy}'
        )
    if max(pixels.shape[:2]) > _MAX_JPEG_SIDE:
        raise NotForJpeg(
            f"JPEG holds no side over {_MAX_JPEG_SIDE:,} pixels. max_size= (--max-size) caps them"
        )
    # Subsampled colour would shift a model's output ten times as much.
    subsampling = "444" if channels == 3 else None
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), quality, subsampling=subsampling))
