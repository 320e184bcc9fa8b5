"""Reads TIFFs that Pillow would change or refuse: those with extra bands, or samples that aren't 8-bit unsigned."""

import io
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import TiffImagePlugin as tags

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY, _RGB = 1, 2
_UNSIGNED = 1
_SEPARATE_PLANES = 2
_UNSPECIFIED_BAND = 0
_ORIENTATION = 274


class Tiff(NamedTuple):
    """What the tags say of a file's first page."""

    width: int
    height: int
    bands: int
    bits: int
    is_planar: bool
    orientation: int
    is_raw: bool
    """Read its samples unchanged with `samples`, instead of with Pillow."""
    has_pages: bool
    """A further page has the same size, unlike a thumbnail or an overview."""

    @classmethod
    def of(cls, data: bytes) -> "Tiff":
        page = tags.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
        file = io.BytesIO(data)

        def next_size() -> tuple[int, int]:
            file.seek(page.next)
            page.load(file)
            return int(page.get(tags.IMAGEWIDTH, 0)), int(page.get(tags.IMAGELENGTH, 0))

        size = next_size()
        bands, depths = page.get(tags.SAMPLESPERPIXEL, 1), set(page.get(tags.BITSPERSAMPLE, (1,)))
        colours = {_GREY: 1, _RGB: 3}.get(page.get(tags.PHOTOMETRIC_INTERPRETATION, _GREY))
        is_planar = page.get(tags.PLANAR_CONFIGURATION) == _SEPARATE_PLANES and bands > 1
        extra = page.get(tags.EXTRASAMPLES, ())
        is_picture = (
            depths == {8}
            and set(page.get(tags.SAMPLEFORMAT, (_UNSIGNED,))) == {_UNSIGNED}
            and (
                bands == colours
                or (bands - 1 == colours and _UNSPECIFIED_BAND not in extra and not is_planar)
            )
        )
        is_raw = colours is not None and len(depths) == 1 and depths <= {8, 16, 32, 64} and not is_picture
        orientation = page.get(_ORIENTATION, 1)
        has_pages = 0 < page.next < len(data) and next_size() == size
        return cls(*size, bands, max(depths), is_planar, orientation, is_raw, has_pages)

    def samples(self, data: bytes) -> np.ndarray:
        pixels = imagecodecs.tiff_decode(data, 0)
        pixels = np.moveaxis(pixels, 0, -1) if self.is_planar else pixels
        if pixels.shape != (self.height, self.width, self.bands)[: 2 + (self.bands > 1)]:
            raise ValueError(
                f"its tags give {self.height}×{self.width}×{self.bands} samples, and it has {pixels.shape}"
            )
        return pixels
