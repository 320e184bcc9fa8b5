"""Tar archives, plain or compressed. A compressed one is read twice: once to list it, and once for its
images.

`tarfile` parses the headers, but this module iterates over them, because `tarfile` would keep every header in
memory and would treat damage as the end of the archive.
"""

import io
import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Self, cast

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.file_types import TABLE_EXTENSIONS, extension
from fastimg.sources.files import (
    File,
    compression_of,
    decompressed,
    decompressed_head,
    open_file,
    prefetch,
    read_file,
    reading,
)
from fastimg.sources.identity import HashingReader
from fastimg.sources.rows import Unreadable
from fastimg.sources.trees.containers import Container, Member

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
        """Parses only the name and size of a plain header. Parsing owners and times takes a third of a conversion."""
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


_Links = list[tuple[str, str]]
"""Each link's name, and its target."""
_WHAT = "a tar archive"
_BLOCK = tarfile.BLOCKSIZE
# Files that may be lists of labels are kept in memory while a stream is listed, to avoid a third pass.
_MAX_KEPT_BYTES = 256 << 20
_MAX_KEPT_SMALL_FILES = 20_000
_MAX_HEADER_SPAN = 4 * _BLOCK
_MAX_LINK_STEPS = 8
_MAX_LINK_GROWTH = 100


def accepts(head: bytes) -> bool:
    start = decompressed_head(head)
    if compression_of(head) and len(start) < _BLOCK:
        return not start  # bzip2 and zstd give nothing until a whole block is in
    try:
        tarfile.TarInfo.frombuf(start[:_BLOCK], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class Tar(Container):
    def __init__(self, file: File, options: Options) -> None:
        self._compression = compression_of(read_file(file.path, 8))
        is_stream = self._compression is not None
        super().__init__(file.path, options.max_member_bytes, is_stream, encoding=options.encoding)
        self._kept: dict[object, bytes] = {}
        self._kept_bytes = 0
        self._header_bytes = _MAX_HEADER_SPAN
        """The smallest header seen. Fetching that much before each member merges neighbours into one request."""

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_kept": {}}

    def members(self, file: File, most_metadata_bytes: int) -> list[Member]:
        links: _Links = []
        with self._open(file) as cursor:
            members = list(self._members(Headers(cursor, 0, None), "", links, most_metadata_bytes))
        return self._with_links(members, links) if links else members

    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        with self._open() as cursor:
            if not self.is_stream:
                members = list(members)
                spans = (self._span(member) for member in members if not self.too_large(member))
                prefetch(cursor.stream, spans)
            place, content = None, b""
            for member in members:
                if (refusal := self.too_large(member)) is not None:
                    yield refusal
                    continue
                if member.place != place:  # links share their target's place
                    place, kept = member.place, self._kept.get(member.place)
                    content = cursor.read(place, member.size) if kept is None else kept  # type: ignore[arg-type]
                if len(content) < member.size:
                    raise EOFError(f"it ends inside {member.name}")
                yield content

    def _span(self, member: Member) -> tuple[int, int]:
        assert isinstance(member.place, int)
        return member.place - self._header_bytes, member.place + member.size + -member.size % _BLOCK

    @contextmanager
    def _open(self, to_digest: File | None = None) -> Iterator[Cursor]:
        whole = to_digest is not None or self.is_stream  # a pass over all of it is too much to keep
        with reading(self.path, _WHAT), open_file(self.path, keep=not whole, read_ahead=whole) as raw:
            if self._compression is None:
                yield Cursor(raw, can_seek=True)
            else:
                hashed = io.BufferedReader(HashingReader(raw, to_digest), 1 << 20) if to_digest else raw
                with decompressed(hashed, self._compression) as stream:
                    yield Cursor(stream, can_seek=False)

    def _members(self, headers: Headers, prefix: str, links: _Links, max_kept: int) -> Iterator[Member]:
        for header in headers:
            if header.issparse():
                advice = "pack the archive without --sparse"
                raise SourceError(f"{self.path}: {header.name} is a sparse member; {advice}")
            if (name := self.member_name(prefix + header.name)) is None:
                continue
            if header.isreg() and not prefix and name[-4:].lower() == ".tar":  # as ImageNet ships its classes
                inner = Headers(headers.cursor, header.offset_data, header.offset_data + header.size)
                yield from self._members(inner, f"{name[:-4]}/", links, max_kept)
            elif header.isreg():
                self._header_bytes = min(self._header_bytes, header.offset_data - header.offset)
                member = Member(name, header.size, self, header.offset_data)
                if self.is_stream:
                    self._check_and_keep(headers.cursor, member, max_kept)
                yield member
            elif header.issym() or header.islnk():
                base = posixpath.dirname(name) if header.issym() else prefix
                links.append((name, posixpath.normpath(posixpath.join(base, self.decoded(header.linkname)))))
        if not headers.has_end_marker and not prefix:
            self.warnings.append(f"{self.path} has no end marker, so it may be cut off after {headers.last}")

    def _check_and_keep(self, cursor: Cursor, member: Member, max_kept: int) -> None:
        """Checks a member of a stream, and keeps its content if it may be a list of labels."""
        if refusal := self.too_large(member):  # even passing over it would mean inflating it
            raise SourceError(f"{member.full_name}: {refusal.cause}")
        if extension(member.name) in TABLE_EXTENSIONS and member.size <= max_kept:
            has_room = self._kept_bytes + member.size <= _MAX_KEPT_BYTES
            may_be_list = member.size > 4096 or len(self._kept) < _MAX_KEPT_SMALL_FILES
            if (has_room and may_be_list) or posixpath.basename(member.name).lower().startswith("metadata."):
                self._kept[member.place] = cursor.read(member.place, member.size)  # type: ignore[arg-type]
                self._kept_bytes += member.size

    def _with_links(self, members: list[Member], links: _Links) -> list[Member]:
        """Adds a member for each link to a file, and for each file below a linked folder."""
        by_name = {member.name: member for member in members}
        max_members = _MAX_LINK_GROWTH * (len(members) + len(links))
        for _ in range(_MAX_LINK_STEPS):
            unresolved = []
            for name, target in links:
                if target in by_name:
                    aliases = {name: by_name[target]}
                elif extension(name) or f"{name}/".startswith(f"{target}/"):
                    aliases = {}
                else:
                    below = (path for path in by_name if path.startswith(f"{target}/"))
                    aliases = {name + path[len(target) :]: by_name[path] for path in below}
                for alias, member in aliases.items():
                    by_name[alias] = Member(alias, member.size, self, member.place)
                    members.append(by_name[alias])
                if len(members) > max_members:  # folders that link to each other double with every link
                    raise SourceError(
                        f"{self.path}: its links to folders, such as {name} -> {target}, "
                        f"repeat its files over {_MAX_LINK_GROWTH} times"
                    )
                unresolved += [] if aliases else [(name, target)]
            links = unresolved
        if links:
            name, target = links[0]
            self.warnings.append(
                f"{self.path}: left out {len(links):,} links that lead nowhere, such as {name} -> {target}"
            )
        return members
