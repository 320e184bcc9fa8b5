"""PNG decoding, for the cases where a library is faster or more exact than Pillow."""

import logging
import os
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import imagecodecs
import numpy as np
import pyarrow as pa
from zlib_ng import zlib_ng as zlib

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PALETTE = 3
_CHANNELS = {0: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}
_HEADER_END = 33
_PIXEL_CHUNKS = (b"IHDR", b"IDAT")
_ORIENTATION_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_INTERLACE_PASSES = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_MAX_STACKED_BYTES = 16384

# libpng says this of every interlaced file, and then decodes it correctly.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace handling" not in record.getMessage())


def _chunk_pieces(kind: bytes, content: bytes) -> tuple[bytes, ...]:
    checksum = zlib.crc32(content, zlib.crc32(kind))
    return struct.pack(">I", len(content)), kind, content, struct.pack(">I", checksum)


def _chunk(kind: bytes, content: bytes) -> bytes:
    return b"".join(_chunk_pieces(kind, content))


_END = _chunk(b"IEND", b"")


class PngHeader(NamedTuple):
    width: int
    height: int
    depth: int
    colour: int
    interlaced: int

    @classmethod
    def of(cls, data: bytes) -> "PngHeader":
        if len(data) < _HEADER_END or data[8:16] != b"\0\0\0\rIHDR":
            raise ValueError("the PNG header is cut off or damaged")
        header = cls(*struct.unpack_from(">IIBBxxB", data, 16))
        if header.colour not in _CHANNELS or header.chunk() != data[8:_HEADER_END] or 0 in header[:2]:
            raise ValueError("the PNG header is damaged")
        return header

    @property
    def channels(self) -> int:
        return _CHANNELS[self.colour]

    @property
    def is_direct(self) -> bool:
        """The file holds whole samples, with no palette to look them up in."""
        return self.depth >= 8 and self.colour != _PALETTE

    def chunk(self) -> bytes:
        return _chunk(b"IHDR", struct.pack(">IIBBxxB", *self))

    def inflated_bytes(self) -> int:
        total = 0
        for left, top, across, down in _INTERLACE_PASSES if self.interlaced else ((0, 0, 1, 1),):
            width, height = len(range(left, self.width, across)), len(range(top, self.height, down))
            total += height * (1 + (width * self.channels * self.depth + 7) // 8) if width else 0
        return total


class Png:
    """A PNG file, taken apart so that profiles and text, which change no pixel, can't upset a decoder."""

    def __init__(self, data: bytes) -> None:
        self.header = PngHeader.of(data)
        self._chunks: list[tuple[bytes, memoryview]] = []
        view, start = memoryview(data), len(SIGNATURE)
        while start + 8 <= len(data) and (kind := data[start + 4 : start + 8]) != b"IEND":
            stop = start + 12 + int.from_bytes(data[start : start + 4], "big")
            self._chunks.append((kind, view[start:stop]))
            start = stop

    @property
    def is_animated(self) -> bool:
        return any(int.from_bytes(chunk[8:12], "big") > 1 for chunk in self._only([b"acTL"]))

    def decode_direct(self) -> np.ndarray | None:
        """The pixels, or None where Pillow should decide."""
        header = self.header
        if not header.is_direct or (header.depth == 8 and header.channels == 2):
            return None
        bare = b"".join((SIGNATURE, *self._only(_PIXEL_CHUNKS), _END))
        if header.depth == 16:  # Pillow would cut colour to 8 bits, so there is no falling back
            return imagecodecs.png_decode(bare)
        try:
            return imagecodecs.spng_decode(bare)
        except (RuntimeError, ValueError):
            return None

    def for_pillow(self) -> bytes:
        """The file without its metadata, after the checks that Pillow leaves out."""
        expected, inflater = self.header.inflated_bytes(), zlib.decompressobj()
        stream = b"".join(chunk[8 : 8 + int.from_bytes(chunk[:4], "big")] for chunk in self._only([b"IDAT"]))
        if len(inflater.decompress(stream, expected + 1)) < expected:
            raise ValueError("the PNG is truncated")
        for chunk in (palette := self._only((b"PLTE", b"tRNS"))):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big"):
                raise ValueError("the PNG's palette is damaged")
        return b"".join([SIGNATURE, self.header.chunk(), *palette, _chunk(b"IDAT", stream), _END])

    def metadata_only(self) -> bytes | None:
        """A one-pixel PNG with the chunks that can give an orientation, if there are any."""
        if not (chunks := self._only(_ORIENTATION_CHUNKS)):
            return None
        pixel = _chunk(b"IDAT", zlib.compress(b"\0\0"))
        return b"".join((SIGNATURE, PngHeader(1, 1, 8, 0, 0).chunk(), *chunks, pixel, _END))

    def _only(self, kinds: Collection[bytes]) -> list[memoryview]:
        return [chunk for kind, chunk in self._chunks if kind in kinds]


def decode_stack(files: Sequence[object]) -> np.ndarray | None:
    """Decodes many small 8-bit PNGs with the same header into one array. None for any other files.

    A decoder call for each costs mostly set-up, and threads then queue for the GIL. Instead, one
    call inflates them all, and another undoes their row filters as if they were one tall image.
    """
    first = files[0]
    if type(first) is not bytes or not first.startswith(SIGNATURE):
        return None
    try:
        header = PngHeader.of(first)
    except ValueError:
        return None
    if header.depth != 8 or not header.is_direct or header.interlaced:
        return None
    if header.inflated_bytes() > _MAX_STACKED_BYTES:
        return None
    start = first[:_HEADER_END]
    streams = [
        file[41:-16]
        for file in files
        if type(file) is bytes
        and file.startswith(start + (len(file) - 57).to_bytes(4, "big", signed=True) + b"IDAT")
        and file.endswith(_END)
    ]
    if len(streams) < len(files):
        return None

    # Whole rows of random bytes follow each image, and show that each inflated to exactly its size.
    # They are then zeroed, which is what a PNG filter expects above the next image's first row.
    line = 1 + header.width * header.channels
    marker = os.urandom(line * -(-16 // line))
    separator = zlib.compress(marker, 0)
    rows = np.empty((len(files), header.height * line + len(marker)), np.uint8)
    tall = header._replace(height=rows.size // line)
    try:
        with pa.CompressedInputStream(pa.BufferReader(separator.join([*streams, b""])), "gzip") as inflated:
            if inflated.readinto(rows.reshape(-1)) != rows.size or inflated.read(1):
                return None
        if (rows[:, -len(marker) :] != np.frombuffer(marker, np.uint8)).any():
            return None
        rows[:, -len(marker) :] = 0
        stored = _chunk_pieces(b"IDAT", zlib.compress(rows.data, 0))
        pixels = imagecodecs.png_decode(b"".join((SIGNATURE, tall.chunk(), *stored, _END)))
    except (OSError, RuntimeError, ValueError):
        return None
    return pixels.reshape(len(files), -1, *pixels.shape[1:])[:, : header.height]
