"""Detects whether a source has changed: cheaply from its files' stamps, or reliably from its content.

A stamp is a file's modification times, or its ETag or the like if it is remote.
"""

import io
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xxhash
from PIL import Image

from fastimg.errors import unsigned
from fastimg.format.manifest import digest_of
from fastimg.network.filesystems import is_url
from fastimg.sources.files import File, file_at, is_folder, open_file, reading, walk
from fastimg.sources.python.values import image_state
from fastimg.sources.rows import ImageFile, Rows, Source, WithOriginal

_MAX_HASHED_BYTES = 1 << 30
"""Reading more than this only to hash it would delay the start too much."""

_digests_seen: dict[File, str] = {}
"""Hashes from `HashingReader`. The keys have no name, as a file's name depends on the source's root."""


class HashingReader(io.RawIOBase):
    """Wraps a file and hashes it as it is read, so that `content_of` needn't read it again."""

    def __init__(self, raw: IO[bytes], file: File) -> None:
        self._raw = raw
        self._file = file
        self._hash = xxhash.xxh3_128()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._raw.read(len(buffer))
        buffer[: len(content)] = content
        self._hash.update(content)
        if not content:
            _digests_seen[replace(self._file, name="")] = self._hash.hexdigest()
        return len(content)


def files_under(paths: Iterable[str]) -> list[File]:
    """The files at or below the paths.

    Names in each folder after the first start with its number, so that moving a file between folders changes
    them.
    """
    files: list[File] = []
    for number, path in enumerate(dict.fromkeys(paths)):
        if not is_folder(path):
            files.append(file_at(path))
        elif number:
            files += [replace(file, name=f"{number}/{file.name}") for file in walk(path)]
        else:
            files += walk(path)
    return files


def status_of(files: list[File]) -> str:
    """A hash of the files' paths, sizes, stamps and inodes. It reads no content, but may change with a new mount."""
    return _hash_of((unsigned(file.path), file.size, file.stamp, file.inode) for file in files)


def stamp_of(files: list[File]) -> str:
    """A hash of the files' paths, sizes and stamps, which stays the same from one mount to the next.

    Renaming a folder doesn't change its files' stamps, so swapping two folders could go unnoticed. Where
    files in different folders have the same size and stamp, the content of one in each folder is hashed too.
    """
    lines: list[object] = [(unsigned(file.path), file.size, file.stamp) for file in files]
    alike: dict[tuple[int, str], dict[str, File]] = {}
    for file in (file for file in files if file.inode):
        alike.setdefault((file.size, file.stamp), {}).setdefault(file.path.rpartition(os.sep)[0], file)
    lookalikes = {
        folder: file for group in alike.values() if len(group) > 1 for folder, file in group.items()
    }
    if compared := list(lookalikes.values()):
        lines.append(content_of(compared) or status_of(compared))
    return _hash_of(lines)


def _hash_of(lines: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for line in lines:
        digest.update(repr(line).encode())
    return digest.hexdigest()


def content_of(files: list[File]) -> str | None:
    """A hash of names and content, which survives a touch, a copy or a move. None if it would cost too much."""
    known = [_digests_seen.get(replace(file, name="")) if _digests_seen else None for file in files]
    unread = [file for file, digest in zip(files, known, strict=True) if digest is None]
    has_remote = any("://" in file.path and file.size for file in unread)
    if has_remote or sum(file.size for file in unread) > _MAX_HASHED_BYTES:
        return None
    present = [(file, digest) for file, digest in zip(files, known, strict=True) if file.stamp != "missing"]
    return digest_of([(file.name, digest or _hash_file(file)) for file, digest in present])


def rows_digest(source: Source) -> tuple[str, list[str]]:
    """A hash of everything that the source yields, and the image files that its rows point to."""
    digest = _RowHash()
    digest.add([(name, split.fields) for name, split in source.splits.items()])
    for part in source.parts(list(source.splits)):
        digest.add_rows(part.split, part.read())
    return digest.hash.hexdigest(), digest.linked


def part_digest(split: str | None, pieces: Iterable[Rows]) -> str:
    """A hash of some rows, and of the stamps of the files that they point to."""
    digest = _RowHash()
    digest.add_rows(split, pieces)
    digest.add(stamp_of(list(map(file_at, digest.linked))))
    return digest.hash.hexdigest()


def cheap_identity(source: Source) -> tuple[object, bool]:
    """Identifies a source without reading its rows.

    Returns a JSON value, or None if that is impossible, and whether the value changes with every change to
    the data.
    """
    identity = source.identity()
    if identity is None and not source.is_only_files:
        return None, False
    is_covered = identity is not None and source.is_only_files
    files = files_under(path for path in source.paths if is_url(path) or not is_covered)
    is_whole = identity is not None and not source.links_files and all(file.stamp for file in files)
    return [identity, stamp_of(files)], is_whole


class _RowHash:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.linked: list[str] = []

    def add_rows(self, split: str | None, pieces: Iterable[Rows]) -> None:
        for rows in pieces:
            self.add((split, *rows.columns.items(), rows.positions))

    def add(self, value: object) -> None:
        if isinstance(value, bytes):
            self.hash.update(b"%d:" % len(value))
            self.hash.update(value)
        elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
            self.hash.update(b"[%d" % len(value))
            for item in value:
                self.add(item)
        elif isinstance(value, pa.Array):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, pa.schema([("values", value.type)])) as stream:
                stream.write_batch(pa.record_batch([pa.concat_arrays([value])], ["values"]))
            self.add(sink.getvalue().to_pybytes())
        elif isinstance(value, np.ndarray):
            self.add(f"{value.dtype.str}{value.shape}".encode())
            self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, Image.Image):
            with reading("an image in memory"):
                self.add(image_state(value))
        elif isinstance(value, WithOriginal):
            self.add((value.pixels, value.original))
        else:
            self.linked += [value.path] if isinstance(value, ImageFile) else []
            self.add(repr(value).encode())


def _hash_file(file: File) -> str:
    digest = xxhash.xxh3_128()
    try:
        with open_file(file.path) as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except OSError as error:  # the conversion reports it, if it needs this file at all
        return f"unreadable {error.errno}"
    return digest.hexdigest()
