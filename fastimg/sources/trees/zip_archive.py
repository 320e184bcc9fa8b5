"""Zip archives. The directory is parsed once, and workers then read entries by their offsets."""

import bisect
import bz2
import lzma
import struct
from collections.abc import Iterable, Iterator
from typing import IO
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZipExtFile, ZipFile, ZipInfo

from fastimg.errors import SourceError
from fastimg.network.filesystems import is_url
from fastimg.sources.files import open_file, prefetch, reading
from fastimg.sources.remote import Unreachable
from fastimg.sources.rows import Unreadable
from fastimg.sources.trees.containers import Container, Member

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED, _UTF8 = 0x1, 0x800
_DEFLATE64 = 9
_MAX_HEADER_BYTES = 1 << 17


def accepts(head: bytes) -> bool:
    return head.startswith((_SIGNATURE, b"PK\x05\x06"))


class Zip(Container):
    def members(self) -> list[Member]:
        with reading(self.path, "a zip archive"), open_file(self.path) as raw, ZipFile(raw) as archive:
            entries = archive.infolist()
            archive.NameToInfo.clear()
        # Only the next entry shows where one ends, since its own header may be longer than the directory's.
        starts = []
        if is_url(self.path):
            starts = [*sorted(entry.header_offset for entry in entries), archive.start_dir]
        members = []
        while entries:  # each entry is freed as its member is made, as there can be millions
            entry = entries.pop()
            if not entry.filename.endswith(("/", "\\")) and (name := self.member_name(_name(entry), "cp437")):
                if entry.flag_bits & _ENCRYPTED:
                    raise SourceError(f"{self.path}: {name} is encrypted; unpack the archive first")
                if entry.compress_type == _DEFLATE64:
                    raise SourceError(
                        f"{self.path}: {name} is packed with Deflate64, as Windows packs large files, which "
                        "fastimg doesn't read. Unpack the archive first, with unzip or 7z"
                    )
                place = entry.header_offset, entry.compress_size, entry.compress_type, entry.CRC
                stop = starts[bisect.bisect(starts, entry.header_offset, hi=len(starts) - 1)] if starts else 0
                members.append(Member(name, entry.file_size, self, (*place, stop)))
        return members[::-1]

    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        # Each worker opens the file alone: a ZipFile would parse the whole directory again.
        with reading(self.path, "a zip archive"), open_file(self.path, read_ahead=False) as raw:
            members = list(members)
            prefetch(raw, (_span(member) for member in members if not self.too_large(member)))
            for member in members:
                try:
                    content = self.too_large(member) or _extract(raw, member)
                except Unreachable:
                    raise
                except Exception as error:  # each compression method has errors of its own
                    content = Unreadable(f"its zip entry is damaged or unsupported ({error})")
                yield content


def _span(member: Member) -> tuple[int, int]:
    assert isinstance(member.place, tuple)
    start, packed_size, _, _, stop = member.place
    return start, min(stop, start + packed_size + _MAX_HEADER_BYTES)


def _extract(raw: IO[bytes], member: Member) -> bytes:
    entry = ZipInfo(member.name)
    assert isinstance(member.place, tuple)
    offset, entry.compress_size, entry.compress_type, entry.CRC, _ = member.place
    entry.file_size = member.size
    raw.seek(offset)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))
    if signature != _SIGNATURE:
        raise ValueError("it has no header")
    raw.seek(name_bytes + extra_bytes, 1)
    method, max_packed = entry.compress_type, 2 * member.size + 1024
    if method not in (ZIP_BZIP2, ZIP_LZMA) and (method != ZIP_DEFLATED or entry.compress_size > max_packed):
        return ZipExtFile(raw, "r", entry).read(member.size + 1)  # type: ignore[call-overload]
    from zlib_ng import zlib_ng  # twice as fast as the zlib that zipfile uses

    # zipfile puts no limit on what bzip2 and LZMA unpack to, whatever size the entry states.
    packed = raw.read(min(entry.compress_size, max_packed))
    if method == ZIP_DEFLATED:
        content = zlib_ng.decompressobj(-15).decompress(packed, member.size + 1)
    elif method == ZIP_BZIP2:
        content = bz2.BZ2Decompressor().decompress(packed, member.size + 1)
    else:  # as a .lzma file: the properties, a dictionary no larger than needed, and an unknown size
        header = struct.pack("<BIq", packed[4], min(int.from_bytes(packed[5:9], "little"), member.size), -1)
        content = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(header + packed[9:], member.size)
    if (len(content), zlib_ng.crc32(content)) != (member.size, entry.CRC):
        raise ValueError("its checksum is wrong")
    return content


def _name(entry: ZipInfo) -> str:
    """macOS and many Linux tools write UTF-8 without setting its flag."""
    is_text = entry.flag_bits & _UTF8 or entry.filename != entry.orig_filename  # from a Unicode extra field
    return entry.filename if is_text else entry.filename.encode("cp437").decode(errors="surrogateescape")
