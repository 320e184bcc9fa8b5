"""What Pillow has read from a JPEG's header, as JSON. Pillow takes a fifth of a sample's time to read it again."""

import json
import sys
from functools import lru_cache
from typing import Any, BinaryIO

from PIL import Image, ImageFile

Header = tuple[int, str]
"""Where it ends in the file, and the image's attributes. These leave out its size, so that most files share them."""

_MAX_LENGTH = 16 << 10
_LEFT_OUT = ("fp", "filename", "_exclusive_fp", "_size", "tile")
_PLUGIN = "PIL.JpegImagePlugin"
_PLAIN = {type(None), bool, int, float, str}
# JSON lacks these types, so each is an object whose only key is a tag.
_TAGS: dict[type, str] = {tuple: "()", bytes: "b", dict: "{}"}
_MAKERS: dict[str, Any] = {"()": tuple, "b": bytes.fromhex, "{}": dict}


class _Last:
    header = "", ""
    """The `repr` and the JSON of the last file's attributes, which the next file's usually equal."""


def header_of(image: Any) -> Header | None:
    """For an image that has just been opened. None unless it is an ordinary JPEG, which opens without a warning."""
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


def is_pillows_own() -> bool:
    """Whether Pillow's plugin is loaded, and no other has been registered in its place."""
    return _PLUGIN in sys.modules and Image.OPEN["JPEG"][0] is sys.modules[_PLUGIN].jpeg_factory


def opened(header: Header, size: tuple[int, int], stream: BinaryIO, filename: str) -> Any:
    """What `Image.open` gives. It owns the stream if it has a filename."""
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


def info_of(header: Header) -> dict[Any, Any]:
    """It is shared, and must not be changed."""
    return _parsed(header[1])[0]["info"]


def _tiles(size: tuple[int, int], arguments: Any) -> list[Any]:
    return [ImageFile._Tile("jpeg", (0, 0, *size), 0, arguments)]


def _tagged(value: Any) -> object:
    """For a container, or bytes. Raises `KeyError` if it has other than plain data."""
    kind = type(value)
    if kind is list:
        return [item if type(item) in _PLAIN else _tagged(item) for item in value]
    tag, items = _TAGS[kind], map(list, value.items()) if kind is dict else value
    return {tag: value.hex() if kind is bytes else _tagged(list(items))}


@lru_cache(256)
def _parsed(text: str) -> tuple[dict[str, Any], list[str], object]:
    """The attributes, the names of those that a script can edit in place, and the decoder's arguments."""
    attributes, arguments = json.loads(
        text, object_pairs_hook=lambda pairs: _MAKERS[pairs[0][0]](pairs[0][1])
    )
    attributes = {sys.intern(name): value for name, value in attributes.items()}
    return attributes, [name for name, value in attributes.items() if type(value) in (list, dict)], arguments
