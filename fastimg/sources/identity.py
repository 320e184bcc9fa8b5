"""Telling whether a source has changed: cheaply by its files' stamps, or surely by its content."""

import io
from collections.abc import Iterable
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xxhash
from PIL import Image

from fastimg.format.manifest import digest_of
from fastimg.sources.files import File, file_at, is_folder, open_file, reading, walk
from fastimg.sources.rows import ImageFile, Source, WithOriginal

MOST_HASHED_BYTES = 1 << 30
"""Beyond this, reading a source only to hash it would take longer than users wait for a start."""

_digests_seen: dict[tuple[str, int, str], str] = {}


class Digesting(io.RawIOBase):
    """Hashes a file as somebody else reads it, so that it needn't be read again for that."""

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
            _digests_seen[self._file.path, self._file.size, self._file.stamp] = self._hash.hexdigest()
        return len(content)


def files_under(paths: Iterable[str]) -> list[File]:
    """Names in a second folder start with its number, so that moving a file between two changes them."""
    files: list[File] = []
    for number, path in enumerate(dict.fromkeys(paths)):
        if not is_folder(path):
            files.append(file_at(path))
        else:
            files += (
                [replace(file, name=f"{number}/{file.name}") for file in walk(path)] if number else walk(path)
            )
    return files


def stamp_of(files: list[File]) -> str:
    digest = xxhash.xxh3_128()
    for file in files:
        digest.update(repr((file.path, file.size, file.stamp)).encode())
    return digest.hexdigest()


def content_of(files: list[File]) -> str | None:
    """The same after a touch, a copy or a move. None if it would cost too much."""
    known = [_digests_seen.get((file.path, file.size, file.stamp)) for file in files]
    unread = [file for file, digest in zip(files, known, strict=True) if digest is None]
    if sum(file.size for file in unread) > MOST_HASHED_BYTES or any(
        "://" in f.path and f.size for f in unread
    ):
        return None
    present = [(file, digest) for file, digest in zip(files, known, strict=True) if file.stamp != "missing"]
    return digest_of([(file.name, digest or _hash_file(file)) for file, digest in present])


def rows_digest(source: Source) -> tuple[str, list[str]]:
    """A hash of everything that the source yields, and the image files that its rows point to."""
    digest, linked = xxhash.xxh3_128(), []

    def add(value: Any) -> None:
        if isinstance(value, list | tuple):
            digest.update(b"[%d" % len(value))
            for item in value:
                add(item)
        elif isinstance(value, pa.Array):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, pa.schema([("values", value.type)])) as stream:
                stream.write_batch(pa.record_batch([pa.concat_arrays([value])], ["values"]))
            add(sink.getvalue().to_pybytes())
        elif isinstance(value, np.ndarray) and value.dtype != object:
            add((value.dtype.str, value.shape))
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, Image.Image):
            with reading("an image in memory"):
                add(
                    (
                        value.mode,
                        value.size,
                        value.tobytes(),
                        value.getpalette(None),
                        value.info.get("transparency"),
                    )
                )
        elif isinstance(value, WithOriginal):
            add((value.pixels, value.original))
        else:
            linked.extend([value.path] if isinstance(value, ImageFile) else [])
            content = value if isinstance(value, bytes) else repr(value).encode()
            digest.update(b"%d:" % len(content))
            digest.update(content)

    add([(name, split.fields) for name, split in source.splits.items()])
    for part in source.parts(list(source.splits)):
        for rows in part.read():
            add((part.split, *rows.columns.items(), rows.positions))
    return digest.hexdigest(), linked


def _hash_file(file: File) -> str:
    digest = xxhash.xxh3_128()
    try:
        with open_file(file.path) as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except OSError as error:  # the conversion reports it, if it needs this file at all
        return f"unreadable {error.errno}"
    return digest.hexdigest()
