"""Decodes an image file to its pixels. Pillow defines the right result, and faster decoders must match it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from fastimg.decoding import jpeg, png, tiff
from fastimg.decoding.pillow import opened
from fastimg.format.columns import Flags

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
_WithOrientation = tuple[np.ndarray, int | None]
"""Pixels, and the EXIF orientation that has not been applied to them."""
# Events that decoding appends to its `events` list. A conversion counts and reports them.
ROTATED, ANIMATED, AS_MASK, STRAIGHT_ALPHA = "rotated", "animated", "as mask", "straight alpha"
PAGES, LOST_DEPTH, OPAQUE, BLANK = "pages", "lost depth", "opaque", "blank"
PALETTE = "palette "
"""The prefix of an event that ends in a mask's colours, in hex."""
PLAIN_JPEG = "plain JPEG"
SIDES_SWAPPED = "sides swapped"
_UNAPPLIED = "unapplied orientation "
# Pillow cuts these formats to 8 bits in silence. The patterns match the headers of deeper files.
_DEEP = {
    "PPM": rb"P[36](\s+(#.*\s+)*\d+){2}\s+(#.*\s+)*(25[6-9]|2[6-9]\d|[3-9]\d\d|\d{4,})\s",
    "AVIF": rb"(?s).*?av1C\x81.[\x40-\x7f\xc0-\xff]",
    "JPEG2000": rb"(?s).*?\xff\x4f\xff\x51.{38}[\x08-\x25\x88-\xa5]",
}


@dataclass(frozen=True)
class Decoder:
    """How the images of one column are decoded."""

    mode: str | None
    exif: bool
    max_pixels: int
    mask: bool = False
    named_like_mask: bool = False
    """Palette and grey images are taken as masks, and others as ordinary images."""
    as_torchvision: bool = False
    allows_truncated: bool = False
    notes_orientation: bool = False
    """Without `exif`, a file's orientation is still read, for `unapplied_orientation`."""

    @property
    def _reads_exif(self) -> bool:
        return self.exif or self.notes_orientation

    def decode(self, image: object, events: list[str]) -> np.ndarray:
        """Pixels of a file's bytes, a PIL image or an array. What is worth reporting is added to `events`."""
        if isinstance(image, bytes):
            decode = self._decode_as_rgb if self.as_torchvision else self._decode_file
            pixels, orientation = decode(image, events)
            if self.exif:
                pixels = _upright(pixels, orientation, events)
            elif orientation is not None and orientation != 1 and 0 <= orientation < 1 << 16:
                events.append(f"{_UNAPPLIED}{orientation}")
        elif isinstance(image, Image.Image):
            pixels = self._pixels_of(image, events)
        else:
            pixels = _checked_array(image)
        is_mask = self.mask or (self.named_like_mask and pixels.ndim == 2)
        if is_mask:
            events.append(AS_MASK)
            if pixels.shape[2:] == (2,) and (pixels[..., 1] == 255).all():
                events.append(OPAQUE)
            # Wide class ids are narrowed to a type that PIL and the kernels take, if they fit.
            if pixels.dtype.kind in "iu" and pixels.itemsize > 2:
                fits = (kind for kind in ("uint8", "int32") if np.array_equal(pixels.astype(kind), pixels))
                pixels = pixels.astype(next(fits, pixels.dtype))
        elif self.mode is not None:
            pixels = _to_mode(pixels, self.mode)
        return pixels

    def decode_stack(self, images: np.ndarray | Sequence[object]) -> np.ndarray | None:
        """Decodes all of `images` in one call if they are alike and need no conversion. Otherwise None."""
        stack = images if isinstance(images, np.ndarray) else png.decode_stack(images)
        if (
            stack is None
            or stack.dtype != np.uint8
            or stack.ndim < 3
            or stack.shape[3:] not in ((), (3,), (4,))
        ):
            return None
        stack_mode = {(): "L", (3,): "RGB", (4,): "RGBA"}[stack.shape[3:]]
        plain = self.mode in (None, stack_mode) and not (self.mask or self.named_like_mask)
        return stack if plain and 0 < stack.shape[1] * stack.shape[2] <= self.max_pixels else None

    def _decode_file(self, data: bytes, events: list[str]) -> _WithOrientation:
        if data.startswith(png.SIGNATURE):
            return self._decode_png(png.Png(data), events)
        if data.startswith(tiff.SIGNATURES):
            return self._decode_tiff(data, events)
        if (plain := self._decode_plain_jpeg(data, events)) is not None:
            return plain
        with opened(data) as image:
            self.check_size(*image.size)
            if image.format != "MPO" and getattr(image, "is_animated", False):
                events.append(ANIMATED)
            pixels = self._pixels_of(image, events)
            deep = _DEEP.get(str(image.format))
            if deep and pixels.dtype == np.uint8 and self.mode is None and re.match(deep, data[:4096]):
                events.append(LOST_DEPTH)
            return pixels, _orientation(image) if self._reads_exif else None

    def _decode_as_rgb(self, data: bytes, events: list[str]) -> _WithOrientation:
        """Decodes as torchvision's `pil_loader` does."""
        if (plain := self._decode_plain_jpeg(data, events)) is not None:
            return plain
        with opened(data, self.allows_truncated) as image:
            self.check_size(*image.size)
            image.load()
            image.info.pop("transparency", None)  # which Pillow would drop with a warning
            rgb = image.convert("RGB")
            return np.asarray(rgb), _orientation(rgb) if self._reads_exif else None

    def _decode_png(self, file: png.Png, events: list[str]) -> _WithOrientation:
        self.check_size(file.header.width, file.header.height)
        if file.is_animated:
            events.append(ANIMATED)
        pixels = None if self.mode in ("LA", "RGBA") and file.header.depth == 8 else file.decode_direct()
        if pixels is None:
            with opened(file.for_pillow()) as image:
                pixels = self._pixels_of(image, events)
        metadata = file.metadata_only() if self._reads_exif else None
        return pixels, None if metadata is None else _orientation_in(metadata)

    def _decode_tiff(self, data: bytes, events: list[str]) -> _WithOrientation:
        """Pillow turns a TIFF upright whatever `exif` says, and so does this."""
        file = tiff.Tiff.of(data)
        self.check_size(file.width, file.height, file.bands)
        if file.has_pages:
            events.append(PAGES)
        if file.is_raw:
            return _upright(_checked_array(file.samples(data)), file.orientation, events), None
        with opened(data) as image:
            self.check_size(*image.size)
            pixels = self._pixels_of(image, events)
        if file.bits > 8 * pixels.itemsize and self.mode is None:
            events.append(LOST_DEPTH)
        return pixels, None

    def _decode_plain_jpeg(self, data: bytes, events: list[str]) -> _WithOrientation | None:
        if (pixels := jpeg.decode_plain(data, self.max_pixels)) is None:
            return None
        events.append(PLAIN_JPEG)
        may_have_one = self._reads_exif and (b"Exif\0\0" in data or b"ns.adobe.com/xap" in data)
        return pixels, _orientation_in(data) if may_have_one else None

    def _pixels_of(self, image: Image.Image, events: list[str]) -> np.ndarray:
        image.load()
        if (self.mask or self.named_like_mask) and image.mode in ("P", "1"):
            if image.mode == "P" and (palette := image.getpalette()):
                events.append(PALETTE + bytes(palette).hex())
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

    def check_size(self, width: int, height: int, bands: int = 1) -> None:
        if width * height * -(-bands // 4) > self.max_pixels:  # every four bands count as a pixel
            raise ValueError(
                f"it has {width:,}×{height:,} pixels, over the limit of {self.max_pixels:,}; "
                "max_pixels= (--max-pixels) raises the limit"
            )


def unapplied_orientation(events: list[str]) -> int:
    """The EXIF orientation that a decoded image still has. 1 is upright."""
    return next((int(event.removeprefix(_UNAPPLIED)) for event in events if event.startswith(_UNAPPLIED)), 1)


def decoder_versions() -> dict[str, str]:
    return {
        "imagecodecs": imagecodecs.__version__,
        "pillow": Image.__version__,
        "simplejpeg": jpeg.VERSION,
    }


def _checked_array(image: object) -> np.ndarray:
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        described = (
            f"{pixels.dtype} of shape {pixels.shape}" if pixels.dtype != object else type(image).__name__
        )
        raise ValueError(f"an image must be (H, W) or (H, W, C), and this is {described}")
    if pixels.size == 0:
        raise ValueError("it has no pixels")
    return pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="), copy=False)


def _upright(pixels: np.ndarray, orientation: int | None, events: list[str]) -> np.ndarray:
    if orientation not in _ORIENTATIONS:
        return pixels
    events.append(ROTATED)
    if orientation > 4 and pixels.shape[0] != pixels.shape[1]:
        events.append(SIDES_SWAPPED)
    return _ORIENTATIONS[orientation](pixels)


def _orientation_in(data: bytes) -> int | None:
    try:
        with opened(data) as image:
            return _orientation(image)
    except Exception:  # unreadable metadata doesn't spoil the pixels
        return None


def _orientation(image: Image.Image) -> int | None:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable metadata doesn't spoil the pixels
        return None


# ---- Changing channels and depth, as Pillow's `convert` does ----


def _to_mode(pixels: np.ndarray, mode: str) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        raise ValueError(f"it has {pixels.shape[2]} bands, so there is no telling which make mode={mode!r}")
    if mode == "I;16":
        if pixels.dtype == np.uint16 and pixels.ndim == 2:
            return pixels
        if pixels.dtype == np.uint8:
            return _to_mode(pixels, "L").astype(np.uint16)
        raise ValueError(
            f"mode='I;16' is for grey images, and this is {pixels.dtype} of shape {pixels.shape}"
        )
    if pixels.dtype == np.uint16:
        pixels = _high_bytes(pixels)
    if pixels.dtype != np.uint8:
        raise ValueError(f"its {pixels.dtype} values have no known range to scale to mode={mode!r}")
    if (pixels.shape[2] if pixels.ndim == 3 else 1) == len(mode):
        return pixels
    return np.asarray(Image.fromarray(pixels).convert(mode))


def conform(pixels: np.ndarray, dtype: str, channels: int) -> np.ndarray:
    """Gives channels-last images their column's channels and dtype: drops alpha, repeats grey, cuts depth."""
    given = pixels.shape[-1]
    if given != channels and channels > 4:  # a blank mask
        pixels = pixels[..., [0] * channels]
    elif given != channels:
        colour = [0, 1, 2] if given >= 3 else [0] * (3 if channels >= 3 else 1)
        pixels = pixels[..., colour + ([given - 1] if channels in (2, 4) else [])]
    if pixels.dtype == np.uint16 and dtype == "uint8":
        return _high_bytes(pixels)
    return pixels.astype(dtype, copy=False)


def _high_bytes(pixels: np.ndarray) -> np.ndarray:
    # Pillow scales 16-bit colour like this; 16-bit grey it would clip to white.
    return (pixels >> 8).astype(np.uint8)


# ---- Decoding a store's own files, to the same pixels that they gave during conversion ----

_PLAIN, _ROTATED = int(Flags.PLAIN_JPEG), int(Flags.ROTATED)  # an enum's operators take microseconds


class StoredDecoder:
    """Fills contiguous arrays of the column's dtype and channels, and refuses a file of another size."""

    def __init__(self, mode: str | None, dtype: str, channels: int, max_pixels: int) -> None:
        self._dtype = dtype
        self._channels = channels
        self._is_rgb = (dtype, channels) == ("uint8", 3) and mode in (None, "RGB")
        limit = max_pixels * -(-channels // 4)
        self._decoders = {flags: flagged_decoder(flags, mode, limit) for flags in range(~Flags(0) + 1)}

    def decode(self, content: bytes, flags: int, target: np.ndarray, rows: int) -> None:
        """Only the first `rows` of the target have to be filled."""
        if flags not in self._decoders:
            raise ValueError(f"its flags are {flags}")
        if self._is_rgb and flags & (_PLAIN | _ROTATED) == _PLAIN and jpeg.decode_rows(content, target, rows):
            return
        pixels = self._decoders[flags].decode(content, [])
        if pixels.shape[:2] != target.shape[:2]:
            actual, wanted = ("{}×{}".format(*array.shape) for array in (pixels, target))
            raise ValueError(f"it has {actual} pixels, and the index says {wanted}")
        if pixels.dtype != target.dtype or pixels.shape != target.shape:
            pixels = conform(np.atleast_3d(pixels), self._dtype, self._channels).reshape(target.shape)
        target[...] = pixels

    def decode_stack(self, files: list[bytes], flags: list[int], targets: np.ndarray) -> bool:
        """Decodes all files in one call if they are small PNGs with one header. Returns whether it did."""
        stack = None if any(flags) or len(files) < 2 else self._decoders[0].decode_stack(files)
        if stack is None or (stack.shape, stack.dtype) != (targets.shape, targets.dtype):
            return False
        targets[...] = stack
        return True


def flagged_decoder(flags: int, mode: str | None, max_pixels: int) -> Decoder:
    return Decoder(
        mode,
        exif=bool(flags & Flags.ROTATED),
        max_pixels=max_pixels,
        mask=bool(flags & Flags.MASK),
        as_torchvision=bool(flags & Flags.AS_TORCHVISION),
        allows_truncated=bool(flags & Flags.MAY_BE_TRUNCATED),
    )
