"""From an encoded image to its pixels. Pillow defines the right result; faster decoders must match it."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fastimg.conversion import png
from fastimg.conversion.pixels import to_mode
from fastimg.conversion.resizing import new_size, resized
from fastimg.sources.files import not_data

try:
    import simplejpeg
except ModuleNotFoundError:  # it has no wheel for Python 3.15, where Pillow decodes every JPEG
    simplejpeg = None

# Not Pillow's whole list: some of its plugins start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "DIB", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
_KEPT_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_ORIENTATIONS = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}
ROTATED, ANIMATED, AS_MASK, STRAIGHT_ALPHA = "rotated", "animated", "as mask", "straight alpha"


@dataclass(frozen=True)
class Decoder:
    """How the images of one column are decoded."""

    mode: str | None
    exif: bool
    max_pixels: int
    resize: int | tuple[int, int] | None = None
    mask: bool = False
    named_like_mask: bool = False
    """Palette and grey images are taken as masks, and others as ordinary images."""
    as_torchvision: bool = False
    allows_truncated: bool = False

    def decode(self, image: Any, seen: list[str]) -> np.ndarray:
        """Pixels of a file's bytes, a PIL image or an array. What is worth reporting is added to `seen`."""
        if isinstance(image, bytes):
            pixels = self._decode_as_rgb(image) if self.as_torchvision else self._decode_file(image, seen)
        elif isinstance(image, Image.Image):
            pixels = self._pixels_of(image, seen)
        else:
            pixels = _checked_array(image)
        is_mask = self.mask or (self.named_like_mask and pixels.ndim == 2)
        if is_mask:
            seen.append(AS_MASK)
            if (
                pixels.dtype.kind in "iu" and pixels.itemsize > 2
            ):  # class ids fit a type that PIL and the kernels take
                fits = (kind for kind in ("uint8", "int32") if np.array_equal(pixels.astype(kind), pixels))
                pixels = pixels.astype(next(fits, pixels.dtype))
        elif self.mode is not None:
            pixels = to_mode(pixels, self.mode)
        if self.resize is None:
            return pixels
        self._check_size(*new_size(pixels.shape[0], pixels.shape[1], self.resize)[::-1])
        if not is_mask and self.mode is None and pixels.shape[2:] in ((2,), (4,)):
            seen.append(STRAIGHT_ALPHA)
        return resized(pixels, self.resize, nearest=is_mask, premultiply=self.mode is not None)

    def decode_stack(self, images: Any) -> np.ndarray | None:
        """All of `images` in one step, where they are alike and need no further work."""
        if self.resize is not None:
            return None
        stack = images if isinstance(images, np.ndarray) else png.decode_stack(images)
        if (
            stack is None
            or stack.dtype != np.uint8
            or stack.ndim < 3
            or stack.shape[3:] not in ((), (3,), (4,))
        ):
            return None
        own_mode = {(): "L", (3,): "RGB", (4,): "RGBA"}[stack.shape[3:]]
        plain = self.mode in (None, own_mode) and not (self.mask or self.named_like_mask)
        return stack if plain and 0 < stack.shape[1] * stack.shape[2] <= self.max_pixels else None

    def _decode_file(self, data: bytes, seen: list[str]) -> np.ndarray:
        if data.startswith(png.SIGNATURE):
            pixels, orientation = self._decode_png(png.Png(data), seen)
        elif (plain := self._decode_plain_jpeg(data)) is not None:
            pixels, orientation = plain, None
            if self.exif and (b"Exif\0\0" in data or b"ns.adobe.com/xap" in data):
                orientation = _orientation_in(data)
        else:
            with _opened(data) as image:
                self._check_size(*image.size)
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    seen.append(ANIMATED)
                pixels = self._pixels_of(image, seen)
                if image.format == "TIFF" and pixels.ndim == 3:
                    pixels = _whole_depth(image, data, pixels)
                orientation = _orientation(image) if self.exif else None
        if orientation in _ORIENTATIONS:
            seen.append(ROTATED)
            return _ORIENTATIONS[orientation](pixels)
        return pixels

    def _decode_as_rgb(self, data: bytes) -> np.ndarray:
        """As torchvision's `pil_loader`."""
        if (plain := self._decode_plain_jpeg(data)) is not None:
            return plain
        with _opened(data, self.allows_truncated) as image:
            self._check_size(*image.size)
            image.load()
            image.info.pop("transparency", None)  # which Pillow would drop with a warning
            return np.asarray(image.convert("RGB"))

    def _decode_png(self, file: png.Png, seen: list[str]) -> tuple[np.ndarray, int | None]:
        self._check_size(file.header.width, file.header.height)
        if file.is_animated:
            seen.append(ANIMATED)
        pixels = None if self.mode in ("LA", "RGBA") and file.header.depth == 8 else file.decode_direct()
        if pixels is None:
            with _opened(file.for_pillow()) as image:
                pixels = self._pixels_of(image, seen)
        metadata = file.metadata_only() if self.exif else None
        return pixels, None if metadata is None else _orientation_in(metadata)

    def _decode_plain_jpeg(self, data: bytes) -> np.ndarray | None:
        """Grey and YCbCr files with nothing wrong in them. At the least complaint, Pillow decides."""
        if simplejpeg is None:
            return None
        try:
            height, width, colours, subsampling = simplejpeg.decode_jpeg_header(data)
            plain = colours == "Gray" or (colours == "YCbCr" and subsampling in ("444", "422", "420"))
            if not plain or height * width > self.max_pixels:
                return None
            pixels = simplejpeg.decode_jpeg(data, "GRAY" if colours == "Gray" else "RGB", strict=True)
        except (ValueError, KeyError, IndexError):
            return None
        return pixels[:, :, 0] if colours == "Gray" else pixels

    def _pixels_of(self, image: Image.Image, seen: list[str]) -> np.ndarray:
        image.load()
        if (self.mask or self.named_like_mask) and image.mode in ("P", "1"):
            return np.asarray(image) if image.mode == "P" else np.asarray(image.convert("L")) // 255
        if image.mode in ("P", "PA"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        elif self.mode in ("LA", "RGBA") and not self.mask and image.mode in ("1", "L", "RGB"):
            image = image.convert(self.mode)  # turns a transparent colour into alpha
        elif image.mode not in _KEPT_MODES:
            image = image.convert({"1": "L", "La": "LA", "RGBa": "RGBA"}.get(image.mode, "RGB"))
        pixels = np.asarray(image)
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
            return pixels.astype(np.uint16)
        return _checked_array(pixels)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise ValueError(
                f"it has {width:,}×{height:,} pixels, over the limit of {self.max_pixels:,}; "
                "max_pixels= (--max-pixels) raises the limit"
            )


def decoder_versions() -> dict[str, str]:
    return {
        "imagecodecs": imagecodecs.__version__,
        "pillow": Image.__version__,
        "simplejpeg": simplejpeg.__version__ if simplejpeg else "none",
    }


def _checked_array(image: Any) -> np.ndarray:
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (2,), (3,), (4,)) or pixels.dtype.kind not in "buif":
        found = f"{pixels.dtype} of shape {pixels.shape}" if pixels.dtype != object else type(image).__name__
        raise ValueError(f"an image must be (H, W) or (H, W, C) with up to 4 channels, and this is {found}")
    if pixels.size == 0:
        raise ValueError("it has no pixels")
    return pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="), copy=False)


def _whole_depth(tiff: Any, data: bytes, pixels: np.ndarray) -> np.ndarray:
    """All 16 bits of a colour TIFF, of which Pillow's `pixels` are the high 8."""
    if tiff.tag_v2.get(ExifTags.Base.BitsPerSample, (8,))[0] != 16:
        return pixels
    deep = imagecodecs.tiff_decode(data, 0)
    # Pillow has applied the orientation and dropped its tag, so find it by the result.
    for turned in (deep, *(turn(deep) for turn in _ORIENTATIONS.values())):
        if turned.shape == pixels.shape and np.array_equal(turned >> 8, pixels):
            return turned
    return pixels


def _orientation_in(data: bytes) -> int | None:
    try:
        with _opened(data) as image:
            return _orientation(image)
    except Exception:  # unreadable metadata doesn't spoil the pixels
        return None


def _orientation(image: Image.Image) -> int | None:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable metadata doesn't spoil the pixels
        return None


class _PillowSettings:
    """While any thread decodes, Pillow leaves the size limit to us, and treats truncated files as we say."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users = 0
        self._allows_truncated = False

    @contextmanager
    def held(self, allows_truncated: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._allows_truncated == allows_truncated)
            if self._users == 0:
                self._callers = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
                Image.MAX_IMAGE_PIXELS = None
                ImageFile.LOAD_TRUNCATED_IMAGES = self._allows_truncated = allows_truncated
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if self._users == 0:
                    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = self._callers
                    self._changed.notify_all()


_pillow_settings = _PillowSettings()


@contextmanager
def _opened(data: bytes, allows_truncated: bool = False) -> Iterator[Image.Image]:
    with _pillow_settings.held(allows_truncated):
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            raise ValueError(
                not_data(data) or f"it is not a readable image; it starts {data[:12]!r}"
            ) from None
        with image:
            yield image
