"""Drives `tarfile` header by header. On its own it keeps every header in memory, and takes damage for the end."""

import re
import tarfile
from collections.abc import Iterator
from typing import IO, Self, cast

_MAX_HEADER_BYTES = 16 << 20
_OCTAL = re.compile(rb"([0-7]+)[\0 ]*")


class Cursor:
    """Reads at any offset of a file, or at rising offsets of a stream."""

    def __init__(self, stream: IO[bytes], can_seek: bool) -> None:
        self.stream = stream
        self._can_seek = can_seek
        self._position = 0

    def read(self, offset: int, size: int) -> bytes:
        """Shorter than `size` at the end of the archive."""
        if self._can_seek:
            self.stream.seek(offset)
            return self.stream.read(size)
        while (gap := offset - self._position) > 0 and (skipped := len(self.stream.read(min(gap, 1 << 20)))):
            self._position += skipped
        content = self.stream.read(size) if self._position == offset else b""
        self._position += len(content)
        return content

    def reaches(self, offset: int) -> bool:
        return (not self._can_seek and self._position >= offset) or bool(self.read(offset - 1, 1))


class _Damaged(Exception):
    pass


class _Header(tarfile.TarInfo):
    __slots__ = ()

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        """Of a plain header, reads only the name and size. Owners and times took a third of a conversion."""
        kind = bytes(buf[156:157])
        size, checksum = _OCTAL.fullmatch(buf[124:136]), _OCTAL.fullmatch(buf[148:156])
        has_whole_name = len(buf) == tarfile.BLOCKSIZE and not buf[345]
        if not (kind in (tarfile.REGTYPE, tarfile.XHDTYPE) and has_whole_name and size and checksum):
            return super().frombuf(buf, encoding, errors)
        if int(checksum[1], 8) != sum(buf[:148] + buf[156:].rstrip(b"\0"), 8 * ord(" ")):
            return super().frombuf(buf, encoding, errors)
        header = cls(buf[:100].partition(b"\0")[0].decode(encoding, errors))
        header.type, header.size = kind, int(size[1], 8)
        return header

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:  # type: ignore[override]
        headers = cast(Headers, archive.fileobj)
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # Zeros end an archive, unless another was joined on.
            if headers.last_block.strip(b"\0"):
                raise _Damaged(f"{error} after {headers.last}") from None
            headers.has_end_marker |= bool(headers.last_block)
            raise


class Headers:
    """Iterates over the headers between two offsets, and acts as the file that `tarfile` reads them from."""

    def __init__(self, cursor: Cursor, start: int, stop: int | None) -> None:
        self.cursor, self._position, self._stop = cursor, start, stop
        self.last, self.last_block, self.has_end_marker = "its start", b"", False

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        file = cast(IO[bytes], self)
        archive = tarfile.TarFile(fileobj=file, tarinfo=_Header, ignore_zeros=True, encoding="utf-8")
        while (header := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if header.size < 0 or archive.offset < header.offset_data:
                raise _Damaged(f"a header after {self.last} gives the size {header.size}")
            self.last, self.has_end_marker = header.name, False
            yield header
            if header.size and header.isreg() and not self.cursor.reaches(header.offset_data + header.size):
                raise EOFError(f"it ends inside {self.last}")
            self._position = archive.offset  # which spares `tarfile` a seek that a stream can't make

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise _Damaged(f"a header after {self.last} gives the size {size}")
        size = size if self._stop is None else max(min(size, self._stop - self._position), 0)
        self.last_block = self.cursor.read(self._position, size)
        self._position += len(self.last_block)
        return self.last_block
