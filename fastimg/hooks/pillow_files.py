"""Patches of Pillow's `open` and `load`, which take a file's pixels from the file cache.

The image's class, metadata and errors are Pillow's own: Pillow parses the header, unless it is a JPEG's that is cached.
The pixels enter the script's image in the same way on a cache hit and on a miss.

A cache entry's `details` are the mode, the size, a summary of the tiles, what `_finish` needs, and the JPEG header.
"""

import io
import json
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
import PIL
from PIL import Image
from PIL import ImageFile as pillow

from fastimg.cache.file_cache import Entry
from fastimg.cache.image_files import ImageFile
from fastimg.hooks.decoders import uncached, uses_file_cache
from fastimg.hooks.patching import Function, patch_function, patch_method, when_imported
from fastimg.system import this_run

# ---- Cached JPEG headers ----
# What Pillow has parsed is kept as JSON, because parsing a header again would take a fifth of a sample's time.


Header = tuple[int, str]
"""The header's end in the file, and the image's attributes. These omit the size, so that most files share them."""

_MAX_LENGTH = 16 << 10
_LEFT_OUT = ("fp", "filename", "_exclusive_fp", "_size", "tile")
_PLUGIN = "PIL.JpegImagePlugin"
_PLAIN = {type(None), bool, int, float, str}
# JSON lacks these types, so each is an object whose only key is a tag.
_TAGS: dict[type, str] = {tuple: "()", bytes: "b", dict: "{}"}
_MAKERS: dict[str, Function] = {"()": tuple, "b": bytes.fromhex, "{}": dict}


class _Last:
    header = "", ""
    """The `repr` and the JSON of the last file's attributes, which the next file's usually equal."""


def _header_of(image: Any) -> Header | None:
    """The header of a newly opened image. None unless it is an ordinary JPEG, which opens without a warning."""
    if image.format != "JPEG" or "mp" in image.info or image.tile != _tiles(image.size, image.tile[0][3]):
        return None
    attributes = {name: value for name, value in vars(image).items() if name not in _LEFT_OUT}
    if (last := _Last.header)[0] != (shown := repr(state := [attributes, image.tile[0][3]])):
        try:
            last = _Last.header = shown, json.dumps(_tagged(state), separators=(",", ":"))
        except KeyError:
            return None
    text = last[1]
    return (image.fp.tell(), text) if len(text) <= _MAX_LENGTH else None


def has_stock_jpeg_plugin() -> bool:
    """Whether Pillow's plugin is loaded, and no other has been registered in its place."""
    return _PLUGIN in sys.modules and Image.OPEN["JPEG"][0] is sys.modules[_PLUGIN].jpeg_factory


def _open_from_header(header: Header, size: tuple[int, int], stream: BinaryIO, filename: str) -> Image.Image:
    """Builds what `Image.open` would return. The image owns the stream if it has a filename."""
    Image._decompression_bomb_check(size)
    stream.seek(header[0])
    shared, containers, arguments = _parsed(header[1])
    image = object.__new__(sys.modules[_PLUGIN].JpegImageFile)
    image.__dict__ = own = shared.copy()
    own.update(fp=stream, filename=filename, _exclusive_fp=bool(filename))
    own["_size"], own["tile"] = size, _tiles(size, arguments)
    for name in containers:
        own[name] = own[name].copy()
    own["quantization"] = {number: table.copy() for number, table in own["quantization"].items()}
    return image


def info_of(header: Header) -> dict[str | tuple[int, int], object]:
    """The image's `info`. Many images share this dict, so it must not be changed."""
    return _parsed(header[1])[0]["info"]


def _tiles(size: tuple[int, int], arguments: tuple[object, ...]) -> list[object]:
    return [pillow._Tile("jpeg", (0, 0, *size), 0, arguments)]


def _tagged(value: Any) -> object:
    """A container or bytes in a form that JSON can hold. Raises `KeyError` for anything but plain data."""
    kind = type(value)
    if kind is list:
        return [item if type(item) in _PLAIN else _tagged(item) for item in value]
    tag, items = _TAGS[kind], map(list, value.items()) if kind is dict else value
    return {tag: value.hex() if kind is bytes else _tagged(list(items))}


@lru_cache(256)
def _parsed(text: str) -> tuple[dict[str, Any], list[str], tuple[object, ...]]:
    """The attributes, the names of those that a script can edit in place, and the decoder's arguments."""
    attributes, arguments = json.loads(
        text, object_pairs_hook=lambda pairs: _MAKERS[pairs[0][0]](pairs[0][1])
    )
    attributes = {sys.intern(name): value for name, value in attributes.items()}
    return attributes, [name for name, value in attributes.items() if type(value) in (list, dict)], arguments


# ---- Opening and loading ----


# The classes whose `load` is known, with the format that opens them.
_FORMATS = {
    f"PIL.{name}ImagePlugin.{name}ImageFile": "JPEG" if name == "Mpo" else name.upper()
    for name in ("Jpeg", "Mpo", "Png", "WebP", "Tiff", "Bmp", "Ppm", "Gif")
}
_UNREAD, _WEBP_FRAME = "_PngImageFile__idat", "_WebPImageFile__loaded"
_DRAFT = ("_mode", "_size", "tile", "decoderconfig")
_ORIENTATION = 0x112
_MAX_SMALL_PIXELS = 128 * 128  # smaller images are cached whole at once, as a second entry would cost more
_JPEG_ENDINGS = (".jpg", ".jpeg", ".JPG", ".JPEG")
_FOUND = "_found"  # the attribute in which `open` leaves `load` the entry that it has found
MARK = "_is_cached"
"""Marks an image that came from a `fastimg.ImageFolder`, and so uses the cache even outside `fastimg run`."""

MakeLazy = Callable[[Image.Image, "Decoded"], object]
lazy_makers: list[MakeLazy] = []
"""Each makes the image lazy and returns what its `load` should, or else returns None."""


class Decoded:
    """The pixels of a file that is known to decode. They stay available even if the script now changes the file.

    They are decoded and cached only on demand, because a pipeline may need only a resized copy.
    """

    def __init__(self, file: ImageFile, details: list[Any], decode: Callable[[], Image.Image]) -> None:
        self.file, self.details, self._decode = file, details, decode
        self.image: Image.Image | None = None
        """Pillow's result, while it has been decoded and not yet cached."""
        self._pixels: np.ndarray | None = None

    def take(self, entry: Entry) -> bool:
        """Maps the entry's pixels, or else reads the file for later. False if the entry can't be used."""
        cache = self.file.cache
        if not entry.size:  # its pixels may have been added since, under another name
            entry = cache.get(entry.key) or entry
        if entry.size:
            self._pixels = cache.view(entry)
            return self._pixels is not None
        return bool(self.file.content())

    @property
    def is_cached(self) -> bool:
        return self._pixels is not None

    def pixels(self, keep: bool = True) -> np.ndarray:
        """The bytes of `Image.tobytes`."""
        if self._pixels is not None:
            return self._pixels
        pixels = np.frombuffer(self._decoded().tobytes(), np.uint8)
        if keep:
            self.file.keep(self.details, pixels.data)
            self._pixels, self.image = pixels, None
        return pixels

    def real(self) -> Image.Image:
        """A new, ordinary image, which the caller may change."""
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
    patch_function(Image.open, _opening)
    for name in ("WebP", "Tiff"):  # these decode before they get to their parent's method, if they do
        when_imported(f"PIL.{name}ImagePlugin", partial(_patch_plugin, f"{name}ImageFile"))


def _patch_plugin(name: str, module: object) -> None:
    if hasattr(
        module, name
    ):  # or else the module is still being imported, and this is called again after that
        patch_method(getattr(module, name), "load", _loading)


def decoder_name(draft: object = "") -> bytes:
    return f"{_versions()} {pillow.LOAD_TRUNCATED_IMAGES} {draft}".encode()


@cache
def _versions() -> str:
    codecs = sorted((name, value) for name, value in vars(Image.core).items() if name.endswith("_version"))
    return f"Pillow {PIL.__version__} {[codec for codec in codecs if isinstance(codec[1], str)]}"


def _opening(original: Function) -> Function:
    def open(*arguments: object, **options: object) -> object:
        image = (
            _cached_jpeg(arguments[0]) if len(arguments) == 1 and not options and uses_file_cache() else None
        )
        return original(*arguments, **options) if image is None else image

    return open


def _cached_jpeg(source: Any) -> object:
    """Opens a JPEG from its cached header. None leaves the file, and any error in it, to Pillow."""
    name, stream, image = os.fspath(source) if isinstance(source, (str, PurePath)) else "", source, None
    try:
        if not (_looks_like_jpeg(source, name) and has_stock_jpeg_plugin()):
            return None
        if name:
            stream = open(name, "rb", io.DEFAULT_BUFFER_SIZE)  # noqa: SIM115
        file = _file_of(stream, decoder_name())
        if (entry := file.find(may_read=False)) and (header := entry.details[4]):
            image = _open_from_header(header, tuple(entry.details[1]), stream, name)
            vars(image)[_FOUND] = file, entry, _load_inputs(image)
    except (OSError, ValueError):
        pass
    finally:
        if image is None and stream is not source:
            stream.close()
    return image


def cached_rgb_jpeg(path: str) -> Decoded | None:
    """Looks a file up without calling Pillow. None if opening it and converting it to RGB might do more."""
    file = ImageFile.at(decoder_name(), path)
    if not (
        file
        and (entry := file.find(may_read=False))
        and is_plain_rgb(details := entry.details)
        and details[4]
    ):
        return None
    decoded = Decoded(file, details, partial(_decode, "JPEG", file, {}, details[:3], []))
    return decoded if decoded.take(entry) else None


def is_plain_rgb(details: list[Any]) -> bool:
    """Whether a cache entry is RGB, and small enough that Pillow would neither warn of it nor refuse it."""
    return details[0] == "RGB" and details[1][0] * details[1][1] <= (Image.MAX_IMAGE_PIXELS or np.inf)


def _looks_like_jpeg(source: object, name: str) -> bool:
    if name:
        return name.endswith(_JPEG_ENDINGS) and os.path.isfile(name)  # opening a pipe would disturb it
    if type(source) is io.BytesIO:
        return source.getvalue().startswith(b"\xff\xd8")
    return type(source) is io.BufferedReader and str(getattr(source, "name", "")).endswith(_JPEG_ENDINGS)


def _load_inputs(image: Any) -> tuple[object, ...]:
    """Everything that decides what `load` decodes. A script may change any of it after `open`."""
    source = image.fp.getvalue() if type(image.fp) is io.BytesIO else image.fp
    return source, image._mode, image._size, *image.tile, image.decoderconfig, pillow.LOAD_TRUNCATED_IMAGES


def _loading(original: Function) -> Function:
    def load(self: Any) -> object:
        attributes = self.__dict__
        if "_im" not in attributes and "_access" in attributes and not self.tile:
            return attributes["_access"](self)
        if attributes.get("_im", self) is not None or not uses_file_cache(MARK in attributes):
            return original(self)
        decoded = None
        # Pillow then meets the same fault in the script's own image, and raises its own error.
        with suppress(Exception):
            decoded = _decoded(self)
        if decoded is None:
            return uncached(partial(original, self))
        _finish(self, decoded.details[3])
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
    kind, (file, entry, as_opened) = type(image), vars(image).pop(_FOUND, (None, None, None))
    if file and as_opened == _load_inputs(image) and file.is_unchanged():
        format, draft, header = "JPEG", {}, entry.details[:3]
    elif (format := _FORMATS.get(f"{kind.__module__}.{kind.__name__}", "")) and _is_plain(image, format):
        draft = {name: getattr(image, name) for name in _DRAFT} if image.decoderconfig else {}
        file, header = _file_of(image.fp, decoder_name(draft or "")), _header(image)
        entry = file.find()
    else:
        this_run.images[f"such {image.format} files aren't cached"] += 1
        return None
    decode = partial(_decode, format, file, draft, header, later := [])  # type: ignore[var-annotated]
    if entry is not None and entry.details[:3] == header:
        decoded = Decoded(file, entry.details, decode)
        if decoded.take(entry):
            file.count(is_hit=True)
            return decoded
    twin = decode()
    decoded = Decoded(file, [*header, *later], decode)
    decoded.image = twin
    file.count(is_hit=False)
    if twin.width * twin.height <= _MAX_SMALL_PIXELS and file.cache.is_adding:
        decoded.pixels()
    else:  # its pixels may never be wanted whole, and an entry without them tells `load` that the file decodes
        file.keep(decoded.details, memoryview(b""))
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


def _header(image: pillow.ImageFile) -> list[object]:
    """The mode, size and tiles, to compare: a script may edit them, and a file may change after `open`."""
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

    path = "" if isinstance(raw.name, int) else os.fspath(raw.name)
    return ImageFile(decoder, lambda: os.pread(raw.fileno(), status().st_size, 0), status, path)


def _decode(
    format: str, file: ImageFile, draft: dict[str, Any], header: list[object], later: list[object]
) -> Image.Image:
    """Decodes a second copy of the script's image, from the very bytes that the cache key is a hash of.

    Appends the last two `details` to `later`: what `_finish` needs, and the JPEG header.
    """
    twin: Any = Image.OPEN[format][0](stream := io.BytesIO(file.content()), "")
    jpeg_header = _header_of(twin) if file.cache.is_adding else None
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
    timing = {name: twin.info[name] for name in ("timestamp", "duration")} if format == "WEBP" else None
    later += timing or ending, jpeg_header
    return twin


def _finish(image: Any, later: Any) -> None:
    """Does everything that `load` does besides decoding."""
    if image.format != "JPEG":
        uncached(partial(_finish_in_plugin, image, later))
    image.tile, image.readonly, image.map = [], 0, None
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    if image._exclusive_fp or not getattr(image, "use_load_libtiff", False):
        image.fp = None


def _finish_in_plugin(image: Any, later: Any) -> None:
    """Runs the plugin's own `load_prepare` and `load_end`, on a 1×1 stand-in for the pixels."""
    image.im = Image.core.new(image.mode, (1, 1))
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
    Image.Image.load(image)


if this_run.is_accelerated:
    patch_pillow_files()
