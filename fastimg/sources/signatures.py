"""Telling images from other files, by their first bytes or their name."""

import re
from typing import Any

from fastimg.sources.rows import ImageFile

IMAGE_EXTENSIONS = frozenset(
    "png apng jpg jpeg jpe jfif mpo bmp dib gif webp tif tiff ppm pgm pbm pnm avif jp2 j2k".split()  # noqa: SIM905
)
_SIGNATURE = re.compile(
    rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|BM....\0\0\0\0|RIFF....WEBP|II[*+]\0|MM\0[*+]"
    rb"|P[1-6]\s+[#\d]|....ftypavi[fs]|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
)


def extension(name: str) -> str:
    stem, _, ending = name.rpartition("/")[2].rpartition(".")
    return ending.lower() if stem else ""


def looks_like_image(value: Any) -> bool:
    if isinstance(value, ImageFile):
        return extension(value.path) in IMAGE_EXTENSIONS
    return isinstance(value, bytes) and _SIGNATURE.match(value) is not None
