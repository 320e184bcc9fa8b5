"""Patches of Pillow's `load`, which take an opened file's pixels from the file cache.

`Image.open` is left alone. It reads only the header, so the image's class, metadata and errors are Pillow's own.
Whether the pixels were cached or have just been decoded, they enter the script's image in the same way.
"""

import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import PIL
from PIL import Image
from PIL import ImageFile as pillow

from fastimg import this_run
from fastimg.cache.file_cache import Entry
from fastimg.cache.image_files import ImageFile
from fastimg.hooks.decoders import is_serving, uncached
from fastimg.hooks.importing import when_imported
from fastimg.hooks.patching import Function, patch_method

# The classes whose `load` is known, with the format that opens them.
_FORMATS = {
    f"PIL.{name}ImagePlugin.{name}ImageFile": "JPEG" if name == "Mpo" else name.upper()
    for name in ("Jpeg", "Mpo", "Png", "WebP", "Tiff", "Bmp", "Ppm", "Gif")
}
_UNREAD, _WEBP_FRAME = "_PngImageFile__idat", "_WebPImageFile__loaded"
_DRAFT = ("_mode", "_size", "tile", "decoderconfig")
_ORIENTATION = 0x112
MARK = "_is_cached"
"""The attribute of an image that uses the cache in any run, as it came from a `fastimg.ImageFolder`."""

MakeLazy = Callable[[Image.Image, "Decoded"], object]
lazy_makers: list[MakeLazy] = []
"""Each makes the image lazy and returns what its `load` should, or else returns None."""


class Decoded:
    """The pixels of a file that is known to decode. It no longer needs the file, which a script may now change.

    They are fetched, and kept, only when they are asked for. A pipeline may need only a smaller copy.
    """

    def __init__(self, file: ImageFile, details: list[Any], decode: Callable[[], Image.Image]) -> None:
        self.file, self.details, self._decode = file, details, decode
        self.image: Image.Image | None = None
        """As Pillow has just decoded it."""
        self._is_listed = False
        self._pixels: np.ndarray | None = None

    def take(self, entry: Entry, may_need_file: bool = True) -> bool:
        """False if the file has to be decoded after all."""
        cache = self.file.cache
        if not entry.size:  # only a smaller copy was kept, unless the whole has been added since
            entry = cache.get(entry.key) or entry
        if entry.size:
            self._pixels = cache.view(entry)
            self._is_listed = self._pixels is not None
        else:
            self._is_listed = not may_need_file or bool(self.file.content())
        return self._is_listed

    def pixels(self, keep: bool = True) -> np.ndarray:
        """The bytes of `Image.tobytes`."""
        if self._pixels is not None:
            return self._pixels
        pixels = np.frombuffer(self._decoded().tobytes(), np.uint8)
        if keep:
            self._is_listed, self._pixels, self.image = (
                self.file.keep(self.details, pixels.data),
                pixels,
                None,
            )
        else:
            self.note_that_it_decodes()
        return pixels

    def note_that_it_decodes(self) -> None:
        """With an entry that has no pixels, so that the next `load` needn't find that out."""
        self._is_listed = self._is_listed or self.file.keep(self.details, memoryview(b""))

    def real(self) -> Image.Image:
        """An image of the caller's own."""
        if self._pixels is not None:
            return Image.frombytes(self.details[0], tuple(self.details[1]), self._pixels)  # type: ignore[arg-type]
        image = self._decoded()
        if self.file.cache.is_adding:
            self.pixels()
        self.image = None
        return image

    def _decoded(self) -> Image.Image:
        if self.image is None:
            self.image = self._decode()
            self.file.count(is_hit=False)
        return self.image


def patch_pillow_files(_: object = None) -> None:
    patch_method(pillow.ImageFile, "load", _loading)
    for name in ("WebP", "Tiff"):  # these decode before they get to their parent's method, if they do
        when_imported(f"PIL.{name}ImagePlugin", partial(_patch_plugin, f"{name}ImageFile"))


def _patch_plugin(name: str, module: object) -> None:
    patch_method(getattr(module, name), "load", _loading)


def decoder_name(draft: object = "") -> bytes:
    return f"{_versions()} {pillow.LOAD_TRUNCATED_IMAGES} {draft}".encode()


@cache
def _versions() -> str:
    codecs = sorted((name, value) for name, value in vars(Image.core).items() if name.endswith("_version"))
    return f"Pillow {PIL.__version__} {[codec for codec in codecs if isinstance(codec[1], str)]}"


def _loading(original: Function) -> Function:
    def load(self: Any) -> object:
        attributes = self.__dict__
        if "_im" not in attributes and "_access" in attributes and not self.tile:
            return attributes["_access"](self)
        if attributes.get("_im", self) is not None or not is_serving(MARK in attributes):
            return original(self)
        decoded = None
        # Pillow then meets the same fault in the script's own image, and raises its own error.
        with suppress(Exception):
            decoded = _decoded(self)
        if decoded is None:
            return uncached(partial(original, self))
        uncached(partial(_finish, self, decoded.details[3]))
        access = None
        # A GIF's next frame is drawn on this one, by code that has changed the palette by then.
        for make in lazy_makers if self.format != "GIF" else ():
            access = access or make(self, decoded)
        if access is None:
            self._im = decoded.real().im
            if self.palette and self.mode in ("P", "PA"):
                self.im.putpalette(self.palette.mode, *self.palette.getdata())
        return access or Image.Image.load(self)

    return load


def _decoded(image: Any) -> Decoded | None:
    kind = type(image)
    format = _FORMATS.get(f"{kind.__module__}.{kind.__name__}")
    if format is None or not _is_plain(image, format):
        this_run.images[f"such {image.format} files aren't cached"] += 1
        return None
    draft = {name: getattr(image, name) for name in _DRAFT} if image.decoderconfig else {}
    file, header = _file_of(image.fp, decoder_name(draft or "")), _header(image)
    decode = partial(_decode, format, file, draft, header, later := [])  # type: ignore[var-annotated]
    entry = file.find()
    if entry is not None and entry.details[:3] == header:
        decoded = Decoded(file, entry.details, decode)
        if decoded.take(entry):
            file.count(is_hit=True)
            return decoded
    twin = decode()
    decoded = Decoded(file, [*header, later[0]], decode)
    decoded.image = twin
    file.count(is_hit=False)
    return decoded


def _is_plain(image: Any, format: str) -> bool:
    """Whether this is its only frame or an MPO's first, and Pillow would decode it rather than map it."""
    if image.tell() or (format in ("PNG", "WEBP", "TIFF") and image.is_animated):
        return False
    if format == "TIFF" and image.getexif().get(_ORIENTATION, 1) != 1:  # loading it turns it
        return False
    if format == "GIF" and not image.load_end.__globals__["LOADING_STRATEGY"].name.startswith("RGB_AFTER"):
        return False
    return format == "WEBP" or image.tile[0][0] != "raw" or image.mode not in Image._MAPMODES


def _header(image: Any) -> list[Any]:
    """A script may have edited these, and a file may have changed since it was opened."""
    tiles = image.tile
    return [image.mode, list(image.size), repr((len(tiles), *(tuple(tile) for tile in tiles[:1])))[:200]]


def _file_of(stream: Any, decoder: bytes) -> ImageFile:
    if type(stream) is io.BytesIO:
        return ImageFile(decoder, stream.getvalue)

    def read() -> bytes:
        position = stream.tell()
        try:
            stream.seek(0)
            return stream.read()
        finally:
            stream.seek(position)

    # Other streams may have a descriptor too, but it is that of a whole archive.
    if type(raw := stream.raw if type(stream) is io.BufferedReader else stream) is not io.FileIO:
        return ImageFile(decoder, read)

    def status() -> os.stat_result:
        if not stat.S_ISREG((found := os.fstat(raw.fileno())).st_mode):
            raise OSError("it is no ordinary file")
        return found

    return ImageFile(decoder, lambda: os.pread(raw.fileno(), status().st_size, 0), status)


def _decode(format: str, file: ImageFile, draft: dict[str, Any], header: list[Any], later: list[Any]) -> Any:
    """A twin of the script's image, decoded from the very bytes that name its entry. `later` is for `_finish`."""
    twin: Any = Image.OPEN[format][0](stream := io.BytesIO(file.content()), "")
    vars(twin).update(draft, **({"tile": list(draft["tile"])} if draft else {}))
    if _header(twin) != header:
        raise OSError("it is not the image that was opened")
    ending, load_end = None, twin.load_end

    def noting_end() -> None:
        nonlocal ending
        ending = stream.tell() + vars(twin)[_UNREAD] if format == "PNG" else None
        load_end()

    twin.load_end = noting_end
    try:
        uncached(twin.load)
    finally:
        del twin.load_end
    if _header(twin)[:2] != header[:2] or (format == "WEBP" and _WEBP_FRAME not in vars(twin)):
        raise OSError("loading it does more than is known here")
    later.append(
        {name: twin.info[name] for name in ("timestamp", "duration")} if format == "WEBP" else ending
    )
    return twin


def _finish(image: Any, later: Any) -> None:
    """All that `load` does besides decoding. The plugin's own code does most of it, on a stand-in for the pixels."""
    image.im, image.map = Image.core.new(image.mode, (1, 1)), None
    if image.format == "WEBP":
        vars(image)[_WEBP_FRAME] = 0
        image.info.update(later)
    else:
        image.load_prepare()
    if image.format == "PNG":  # text and EXIF may follow the pixels
        vars(image)[_UNREAD] = 0
        image.fp.seek(later)
    image.tile, image.readonly = [], 0
    image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    if image._exclusive_fp or not getattr(image, "use_load_libtiff", False):
        image.fp = None
    Image.Image.load(image)
