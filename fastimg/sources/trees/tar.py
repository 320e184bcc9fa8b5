"""Tar archives, plain or compressed. A compressed one is read twice: once to list it, once for its images."""

import io
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from fastimg.errors import SourceError
from fastimg.sources.compression import compression_of, decompressed, plain_head
from fastimg.sources.files import File, open_file, read_file, reading
from fastimg.sources.identity import Digesting
from fastimg.sources.rows import Unreadable
from fastimg.sources.signatures import TABLE_EXTENSIONS, extension
from fastimg.sources.trees.members import Container, Member, tidy_name

_BLOCK = tarfile.BLOCKSIZE
_NAME_HEADERS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_PAX_HEADERS = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_MOST_HEADER_BYTES = 16 << 20
# While a stream is listed, what may turn out to be a list of labels is kept, so as to need no third pass.
_MOST_KEPT_BYTES = 256 << 20
_MOST_KEPT_SMALL_FILES = 20_000
_MOST_LINK_STEPS = 8
_MOST_LINK_GROWTH = 100


def accepts(head: bytes) -> bool:
    start = plain_head(head)
    if compression_of(head) and len(start) < _BLOCK:
        return not start  # bzip2 and zstd give nothing until a whole block is in
    try:
        tarfile.TarInfo.frombuf(start[:_BLOCK], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class _Cursor:
    def __init__(self, stream: IO[bytes], can_seek: bool) -> None:
        self.stream = stream
        self._can_seek = can_seek
        self._position = 0

    def read(self, offset: int, size: int) -> bytes:
        """Shorter than `size` at the end of the archive."""
        if self._can_seek:
            self.stream.seek(offset)
            return self.stream.read(size)
        while self._position < offset and (
            skipped := len(self.stream.read(min(offset - self._position, 1 << 20)))
        ):
            self._position += skipped
        content = self.stream.read(size) if self._position == offset else b""
        self._position += len(content)
        return content

    def reaches(self, offset: int) -> bool:
        return (not self._can_seek and self._position >= offset) or bool(self.read(offset - 1, 1))


class Tar(Container):
    def __init__(self, file: File, most_member_bytes: int) -> None:
        self._compression = compression_of(read_file(file.path, 8))
        super().__init__(file.path, most_member_bytes, is_stream=self._compression is not None)
        self._kept: dict[object, bytes] = {}
        self._kept_bytes = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_kept": {}}

    def members(self, file: File, most_metadata_bytes: int) -> list[Member]:
        links: list[tuple[str, str]] = []
        with self._open(file) as cursor:
            members = list(self._members(cursor, 0, None, "", links, most_metadata_bytes))
        return self._with_links(members, links) if links else members

    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        with self._open() as cursor:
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

    @contextmanager
    def _open(self, to_digest: File | None = None) -> Iterator[_Cursor]:
        with reading(self.path, "a tar archive"), open_file(self.path) as raw:
            if self._compression is None:
                yield _Cursor(raw, can_seek=True)
            else:
                counted = io.BufferedReader(Digesting(raw, to_digest), 1 << 20) if to_digest else raw
                with decompressed(counted, self._compression) as stream:
                    yield _Cursor(stream, can_seek=False)

    # `tarfile` keeps every header in memory, and takes a cut-off or damaged one for the archive's end.
    def _members(
        self,
        cursor: _Cursor,
        offset: int,
        stop: int | None,
        prefix: str,
        links: list[tuple[str, str]],
        most_kept: int,
    ) -> Iterator[Member]:
        extended: dict[str, str] = {}
        ended, last = False, "its start"
        while stop is None or offset + _BLOCK <= stop:
            block = cursor.read(offset, _BLOCK)
            offset += _BLOCK
            if not block.strip(b"\0"):  # the end, unless another archive was joined on
                if not block:
                    break
                ended = True
                continue
            try:
                header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            except tarfile.HeaderError as error:
                raise ValueError(f"{error} after {last}") from None
            ended, describes_next = False, header.type in _NAME_HEADERS or header.type in _PAX_HEADERS
            size = header.size if describes_next else int(extended.get("size", header.size))
            size = 0 if header.isdir() or header.islnk() or header.issym() else size
            if size < 0 or (describes_next and size > _MOST_HEADER_BYTES):
                raise ValueError(f"a header after {last} gives the size {size}")
            if header.type in _NAME_HEADERS:
                extended[_NAME_HEADERS[header.type]] = (
                    cursor.read(offset, size).rstrip(b"\0").decode(errors="replace")
                )
            elif describes_next:
                extended |= _pax_records(cursor.read(offset, size))
            else:
                last = prefix + extended.get("path", header.name)
                if header.type == tarfile.GNUTYPE_SPARSE or any(
                    key.startswith("GNU.sparse") for key in extended
                ):
                    raise SourceError(
                        f"{self.path}: {last} is a sparse member; pack the archive without --sparse"
                    )
                target, extended = extended.get("linkpath", header.linkname), {}
                if (name := tidy_name(last)) is None:
                    pass
                elif header.issym() or header.islnk():
                    base = posixpath.dirname(name) if header.issym() else prefix
                    links.append((name, posixpath.normpath(posixpath.join(base, target))))
                elif (
                    header.isreg() and extension(name) == "tar" and not prefix
                ):  # as ImageNet ships its classes
                    yield from self._members(cursor, offset, offset + size, f"{name[:-4]}/", links, most_kept)
                elif header.isreg():
                    yield self._member(cursor, Member(name, size, self, offset), most_kept)
            if size and not cursor.reaches(offset + size):
                raise EOFError(f"it ends inside {last}")
            offset += size + -size % _BLOCK
        if not ended and stop is None:
            self.warnings.append(f"{self.path} has no end marker, so it may be cut off after {last}")

    def _member(self, cursor: _Cursor, member: Member, most_kept: int) -> Member:
        if not self.is_stream:
            return member
        if refusal := self.too_large(member):  # even passing over it would mean inflating it
            raise SourceError(f"{member.full_name}: {refusal.cause}")
        if extension(member.name) in TABLE_EXTENSIONS and member.size <= most_kept:
            has_room = self._kept_bytes + member.size <= _MOST_KEPT_BYTES
            may_be_list = member.size > 4096 or len(self._kept) < _MOST_KEPT_SMALL_FILES
            if (has_room and may_be_list) or posixpath.basename(member.name).lower().startswith("metadata."):
                self._kept[member.place] = cursor.read(member.place, member.size)  # type: ignore[arg-type]
                self._kept_bytes += member.size
        return member

    def _with_links(self, members: list[Member], links: list[tuple[str, str]]) -> list[Member]:
        by_name = {member.name: member for member in members}
        most = _MOST_LINK_GROWTH * (len(members) + len(links))
        for _ in range(_MOST_LINK_STEPS):
            waiting = []
            for name, target in links:
                if target in by_name:
                    found = {name: by_name[target]}
                elif extension(name) or f"{name}/".startswith(f"{target}/"):
                    found = {}
                else:
                    below = (own for own in by_name if own.startswith(f"{target}/"))
                    found = {name + own[len(target) :]: by_name[own] for own in below}
                for alias, member in found.items():
                    by_name[alias] = Member(alias, member.size, self, member.place)
                    members.append(by_name[alias])
                if len(members) > most:  # folders that link to each other double with every link
                    raise SourceError(
                        f"{self.path}: its links to folders, such as {name} -> {target}, "
                        f"repeat its files over {_MOST_LINK_GROWTH} times"
                    )
                waiting += [] if found else [(name, target)]
            links = waiting
        if links:
            name, target = links[0]
            self.warnings.append(
                f"{self.path}: left out {len(links):,} links that lead nowhere, such as {name} -> {target}"
            )
        return members


def _pax_records(content: bytes) -> dict[str, str]:
    records, start = {}, 0
    while content[start : start + 1].isdigit():
        digits = content[start : content.index(b" ", start)]
        if int(digits) <= len(digits):
            raise ValueError("an extended header is damaged")
        key, _, value = content[start + len(digits) + 1 : start + int(digits) - 1].partition(b"=")
        records[key.decode(errors="replace")] = value.decode(errors="replace")
        start += int(digits)
    return records
