"""Looking an image file up in the file cache.

An entry's key is a hash of the decoder and the file's content. So that a run reads each file only once, it also adds
an alias: a second key, made from the file's stamp (its inode, size and times).
"""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest

from fastimg.cache.file_cache import Entry, FileCache, file_cache
from fastimg.system import this_run

_Content = bytes | memoryview
_NO_WAITING = getattr(os, "O_NONBLOCK", 0)  # for a pipe
_SETTLING_SECONDS = 2  # a file's times tick this slowly on some filesystems, so a second edit may not show


def _stamp(status: os.stat_result) -> bytes | None:
    if time.time() - max(status.st_mtime, status.st_ctime) < _SETTLING_SECONDS:
        return None
    return b"%d %d %d %d %d" % (
        status.st_dev,
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )


def _read_path(path: str | bytes) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _status_of_path(path: str | bytes) -> os.stat_result:
    """Through an open file: only then is its permission checked, and only then does NFS ask its server."""
    descriptor = os.open(path, os.O_RDONLY | _NO_WAITING)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _alias(decoder: bytes, stamp: bytes) -> bytes:
    return xxh3_128_digest(decoder + stamp, 1)


def find_entry(cache: FileCache, decoder: bytes, path: str) -> Entry | None:
    """`ImageFile.at(decoder, path).find()`, with a fast path for a file that this run has read before."""
    if (stamp := _stamp(_status_of_path(path))) and (entry := cache.get(_alias(decoder, stamp), True)):
        return entry
    return file.find() if (file := ImageFile.at(decoder, path)) else None


class ImageFile:
    """Its methods raise `OSError` where the file can't be read."""

    __slots__ = ("_content", "_counted_as", "_path", "_read", "_stamp", "_status", "cache", "decoder", "key")

    def __init__(
        self,
        decoder: bytes,
        read: Callable[[], _Content],
        status: Callable[[], os.stat_result] | None = None,
        path: str | bytes = "",
    ) -> None:
        """`decoder` identifies everything besides the file that the pixels depend on."""
        self.cache, self.decoder, self._read, self._status = file_cache(), decoder, read, status
        self._stamp = None if status is None else _stamp(status())
        self._content: _Content | None = None
        self._counted_as, self._path = "", path
        self.key = b""
        """Known after `find`."""

    @classmethod
    def at(cls, decoder: bytes, path: object) -> "ImageFile | None":
        """None for all but a readable, ordinary file. Opening a pipe would disturb it."""
        with suppress(OSError, ValueError, TypeError):
            name = os.fspath(path)  # type: ignore[call-overload]
            if stat.S_ISREG(os.stat(name).st_mode):
                return cls(decoder, partial(_read_path, name), partial(_status_of_path, name), name)
        return None

    def content(self) -> _Content:
        """The bytes that `key` is a hash of. They are read once."""
        if self._content is None:
            content = self._read()
            if self._stamp and not self.is_unchanged():
                raise OSError("it has just been changed")
            self._content = content
        return self._content

    def find(self, may_read: bool = True) -> Entry | None:
        if self._stamp and (entry := self.cache.get(_alias(self.decoder, self._stamp), is_alias=True)):
            self.key = entry.key
            return entry
        if self._status and not may_read:
            return None
        self.key = self._key_of(self.content())
        if entry := self.cache.get(self.key):
            self._add_alias(entry)
        return entry

    def is_unchanged(self) -> bool:
        """Whether the file still has the content that `key` stands for."""
        if self._stamp and self._status:
            return _stamp(self._status()) == self._stamp
        return self._status is None or self._key_of(self._read()) == self.key

    def keep(self, details: list[Any], pixels: memoryview, key: bytes | None = None) -> None:
        """Adds the decoded pixels to the cache. Pass `key` for something derived from them, such as a resized copy."""
        path = self._path and self.cache.is_adding and os.path.abspath(os.fsencode(self._path))
        place, version = path and xxh3_128_digest(self.decoder + path, 2), int.from_bytes(self.key[:8])
        if place:
            self.cache.note_version(place, version, None)
        if (entry := self.cache.put(key or self.key, details, pixels)) and key is None:
            self._add_alias(entry)
        if entry and place:
            self.cache.note_version(place, version, entry)
        if entry is None and self._counted_as == this_run.ADDED:
            self.count(is_hit=False)

    def count(self, is_hit: bool) -> None:
        """Counts this file in the run's summary. A later call corrects an earlier one."""
        if self._counted_as:
            this_run.images[self._counted_as] -= 1
        self._counted_as = this_run.HIT if is_hit else self.cache.problem or this_run.ADDED
        this_run.images[self._counted_as] += 1

    def _key_of(self, content: _Content) -> bytes:
        digest = xxh3_128(self.decoder)
        digest.update(content)
        return digest.digest()

    def _add_alias(self, entry: Entry) -> None:
        if self._stamp:
            self.cache.link(_alias(self.decoder, self._stamp), entry)
