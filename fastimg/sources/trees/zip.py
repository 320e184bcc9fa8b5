"""Zip archives."""

import bz2
import lzma
import struct
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO

from fastimg.errors import SourceError
from fastimg.sources.files import File, open_file, reading
from fastimg.sources.rows import Unreadable
from fastimg.sources.trees.members import Container, Member, tidy_name

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED, _UTF8 = 0x1, 0x800


def accepts(head: bytes) -> bool:
    return head.startswith((_SIGNATURE, b"PK\x05\x06"))


class Zip(Container):
    def __init__(self, file: File, most_member_bytes: int) -> None:
        super().__init__(file.path, most_member_bytes)

    def members(self, file: File, most_metadata_bytes: int) -> list[Member]:
        with (
            reading(self.path, "a zip archive"),
            open_file(self.path) as raw,
            zipfile.ZipFile(raw) as archive,
        ):
            entries = archive.infolist()
            archive.NameToInfo.clear()
        members = []
        while entries:  # each entry is freed as its member is made, as there can be millions
            entry = entries.pop()
            if not entry.filename.endswith(("/", "\\")) and (name := tidy_name(_name(entry))):
                if entry.flag_bits & _ENCRYPTED:
                    raise SourceError(f"{self.path}: {name} is encrypted; unpack the archive first")
                place = entry.header_offset, entry.compress_size, entry.compress_type, entry.CRC
                members.append(Member(name, entry.file_size, self, place))
        return members[::-1]

    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        # Each worker opens the file alone: a ZipFile would parse the whole directory again.
        with reading(self.path, "a zip archive"), open_file(self.path) as raw:
            for member in members:
                try:
                    content = self.too_large(member) or _extract(raw, member)
                except Exception as error:  # each compression method has errors of its own
                    content = Unreadable(f"its zip entry is damaged or unsupported ({error})")
                yield content


def _extract(raw: IO[bytes], member: Member) -> bytes:
    entry = zipfile.ZipInfo(member.name)
    assert isinstance(member.place, tuple)
    offset, entry.compress_size, entry.compress_type, entry.CRC = member.place
    entry.file_size = member.size
    raw.seek(offset)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))
    if signature != _SIGNATURE:
        raise ValueError("it has no header")
    raw.seek(name_bytes + extra_bytes, 1)
    method, most_packed = entry.compress_type, 2 * member.size + 1024
    if method not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA) and (
        method != zipfile.ZIP_DEFLATED or entry.compress_size > most_packed
    ):
        return zipfile.ZipExtFile(raw, "r", entry).read(member.size + 1)  # type: ignore[call-overload]
    from zlib_ng import zlib_ng  # twice as fast as the zlib that zipfile uses

    # zipfile puts no limit on what bzip2 and LZMA unpack to, whatever size the entry states.
    packed = raw.read(min(entry.compress_size, most_packed))
    if method == zipfile.ZIP_DEFLATED:
        content = zlib_ng.decompressobj(-15).decompress(packed, member.size + 1)
    elif method == zipfile.ZIP_BZIP2:
        content = bz2.BZ2Decompressor().decompress(packed, member.size + 1)
    else:  # as a .lzma file: the properties, a dictionary no larger than needed, and an unknown size
        header = struct.pack("<BIq", packed[4], min(int.from_bytes(packed[5:9], "little"), member.size), -1)
        content = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(header + packed[9:], member.size)
    if (len(content), zlib_ng.crc32(content)) != (member.size, entry.CRC):
        raise ValueError("its checksum is wrong")
    return content


def _name(entry: zipfile.ZipInfo) -> str:
    """macOS and many Linux tools write UTF-8 without setting its flag."""
    try:
        return entry.filename if entry.flag_bits & _UTF8 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename
