"""The file cache on disk: decoded images by key, within a budget, for all of one user's processes.

Each process appends entries to a segment file of its own. An entry is its pixels and then a trailer, so that cutting a
segment off takes the trailer first. Nothing is synced: a run checks an entry's checksum when it first uses it.
Whatever goes wrong here is a cache miss.
"""

import json
import mmap
import os
import secrets
import shutil
import stat
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from fastimg.system import this_run
from fastimg.system.cache_settings import cache_folder, cache_limit
from fastimg.system.eviction import CacheItem, evict, files_in, remove_file, total_bytes
from fastimg.system.finalizers import OnDrop
from fastimg.system.machine import memory_bytes
from fastimg.system.memory_maps import map_range
from fastimg.system.units import format_bytes

# ---- The index ----
# A hash table in one sparse file, which any number of processes use without a lock. A slot is only a hint: its reader
# checks `proof` against what the slot points to, so a torn, lost or outdated slot is a cache miss, not a wrong result.


_SLOT = Struct("<8sQQdII")
_TAG_BYTES = 8
_BUCKET_BYTES = 8 * _SLOT.size
_SEGMENTS = Struct("<" + 8 * "16xQ16x")  # those of a bucket's slots
_EMPTY = bytes(_SLOT.size)
# A key goes into the first table whose bucket has room. So the file grows with its entries, and nothing ever moves.
_BUCKETS = [256 * 8**table for table in range(7)]
_TABLES = [(sum(_BUCKETS[:table]), buckets) for table, buckets in enumerate(_BUCKETS)]


class _Slot(NamedTuple):
    tag: bytes
    """The start of the key."""
    proof: int
    """A hash of the whole key and the entry's trailer."""
    segment: int
    checked: float
    """When the entry's checksum was last verified."""
    offset: int
    length: int
    """With `offset`, where the trailer lies in the segment."""


def _find_slot(index: int, key: bytes) -> _Slot | None:
    """`index` is the file's descriptor."""
    tag, hashed = key[:_TAG_BYTES], int.from_bytes(key[_TAG_BYTES:])
    for first, buckets in _TABLES:
        bucket = os.pread(index, _BUCKET_BYTES, (first + hashed % buckets) * _BUCKET_BYTES)
        if (start := bucket.find(tag)) % _SLOT.size == 0 and start + _SLOT.size <= len(bucket):
            return tuple.__new__(_Slot, _SLOT.unpack_from(bucket, start))  # its own constructor is Python
        if len(bucket) < _BUCKET_BYTES or bucket.endswith(_EMPTY):
            break
    return None


def _write_slot(
    index: int, key: bytes, fields: tuple[int, int, float, int, int], exists: Callable[[int], bool]
) -> None:
    """Writes a slot's `fields` after the tag. It reuses the key's slot, an empty one, or one of a removed segment."""
    tag, hashed = key[:_TAG_BYTES], int.from_bytes(key[_TAG_BYTES:])
    for first, buckets in _TABLES:
        place = (first + hashed % buckets) * _BUCKET_BYTES
        bucket = os.pread(index, _BUCKET_BYTES, place).ljust(_BUCKET_BYTES, b"\0")
        if (start := bucket.find(tag)) % _SLOT.size:
            segments = _SEGMENTS.unpack(bucket)
            if not (gone := [0] if 0 in segments else [own for own in set(segments) if not exists(own)]):
                continue
            start = min(map(segments.index, gone)) * _SLOT.size
        os.pwrite(index, _SLOT.pack(tag, *fields), place + start)
        return


# ---- The cache ----


IS_SUPPORTED = hasattr(os, "preadv")  # Windows decodes as usual
_SUFFIX, INDEX = ".segment", "index-1"
FULL, UNWRITABLE = "the cache is full", "the cache can't be written"
_TRAILER = Struct("<QQ16s")  # the pixels' size and checksum, and the key; JSON follows
_ALIGNMENT = 64
_SEGMENT_BYTES = 256 << 20
_MAX_ENTRY_BYTES = 1 << 30
_MIN_GROWTH, _MAX_GROWTH = 64 << 10, 16 << 20
_MIN_SHARED_BYTES = 64 << 10  # a smaller entry is quicker to read than to map
_MIN_PRIVATE_BYTES = 2 << 20  # from here on, copying costs more than the faults of a mapping
_MAX_PRIVATE_MAPPINGS = 4096  # the system limits a process's mappings, and a script may keep every array
_MAX_OPENED = 32  # and its open files
_REFRESH_SECONDS, _RETRY_SECONDS = 5, 60
_parse_json = json.JSONDecoder().raw_decode


class Entry(NamedTuple):
    key: bytes
    """The key that it was added under, also when it was found by an alias."""
    details: list[Any]
    """JSON that the decoder's hook stored with the pixels, such as their shape."""
    size: int
    segment: int
    stop: int
    """Where the pixels end, and the trailer starts."""
    trailer: bytes


def files_folder() -> str:
    return os.path.join(cache_folder(), f"files-{os.geteuid()}" if IS_SUPPORTED else "files")


def list_segments() -> list[CacheItem]:
    return [file for file in files_in(files_folder(), allocated=IS_SUPPORTED) if file.path.endswith(_SUFFIX)]


def remove_segment(segment: CacheItem) -> bool:
    """This is safe at any time: a run that uses the segment decodes its files again. The index goes with the last."""
    is_gone = remove_file(segment)
    with suppress(OSError):
        if os.listdir(folder := os.path.dirname(segment.path)) == [INDEX]:
            os.unlink(os.path.join(folder, INDEX))
    return is_gone


def _budget(folder: str) -> int:
    """The cache's size limit. The default depends on memory, as raw pixels that don't fit in it are slow to read."""
    room, limit = (
        total_bytes(files_in(folder, allocated=True)) + shutil.disk_usage(folder).free,
        cache_limit(),
    )
    return int(min(memory_bytes() / 2, room / 5) if limit is None else min(limit, room * 0.9))


class FileCache:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.problem: str | None = None
        """Why entries aren't being added."""
        self._index: _Descriptor | None = None
        self._mappings: dict[int, np.ndarray] = {}
        self._private: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._opened: dict[int, _Descriptor] = {}
        self._touched: set[int] = set()
        self._existing: set[int] = set()
        self._next_refresh = self._next_try = 0.0
        self.forget_writer()

    def forget_writer(self) -> None:
        """A forked child needs a segment of its own."""
        self._lock = threading.Lock()
        self._writer: _Descriptor | None = None
        self._segment = self._used = self._reserved = 0

    def get(self, key: bytes, is_alias: bool = False) -> Entry | None:
        """An alias is valid only in the run that made it."""
        now = time.time()
        try:
            if now > self._next_refresh or self._index is None:
                self._refresh(now)
            if (index := self._index) is None or (slot := _find_slot(index.number, key)) is None:
                return None
            is_checked = this_run.started <= slot.checked <= now
            if (is_alias and not is_checked) or not _TRAILER.size < slot.length < 1 << 16:
                return None
            segment = self._opened.get(slot.segment) or self._open(slot.segment)
            trailer = os.pread(segment.number, slot.length, slot.offset)
        except OSError:
            return None
        if xxh3_64_intdigest(key + trailer) != slot.proof:
            return None
        size, checksum, own_key = _TRAILER.unpack_from(trailer)
        details = _parse_json(trailer[_TRAILER.size :].decode())[0]
        entry = tuple.__new__(Entry, (own_key, details, size, slot.segment, slot.offset, trailer))
        if not is_checked:
            if (pixels := self.view(entry)) is None or xxh3_64_intdigest(pixels.data) != checksum:
                return None
            self.link(key, entry)
        return entry

    def view(self, entry: Entry) -> np.ndarray | None:
        """The entry's bytes, which must not be written to."""
        if entry.size >= _MIN_SHARED_BYTES:
            mapping = self._mappings.get(entry.segment)
            if mapping is None or len(mapping) < entry.stop:
                with suppress(OSError):  # mapped beyond its end, as it may still grow
                    size = max(_SEGMENT_BYTES, entry.stop)
                    mapping = self._mappings[entry.segment] = map_range(
                        self._path(entry.segment), 0, size, mmap.ACCESS_READ
                    )
            if mapping is not None and len(mapping) >= entry.stop:
                return mapping[entry.stop - entry.size : entry.stop]
        pixels = np.empty(entry.size, np.uint8)
        return pixels if self.read_into(entry, pixels) else None

    def array(self, entry: Entry, shape: list[int], dtype: str) -> np.ndarray | None:
        """An array that the caller may write to. A large one is mapped copy-on-write, so a crop reads only its part."""
        if entry.size >= _MIN_PRIVATE_BYTES and len(self._private) < _MAX_PRIVATE_MAPPINGS:
            before = (start := entry.stop - entry.size) % mmap.ALLOCATIONGRANULARITY
            with suppress(OSError):
                mapping = map_range(
                    self._path(entry.segment), start - before, before + entry.size, mmap.ACCESS_COPY
                )
                self._private[id(mapping)] = mapping
                return np.ndarray(shape, dtype, mapping, before)
        array = np.empty(shape, dtype)
        return array if self.read_into(entry, array) else None

    def read_into(self, entry: Entry, array: np.ndarray) -> bool:
        try:
            segment = self._opened.get(entry.segment) or self._open(entry.segment)
            return os.preadv(segment.number, [array.data], entry.stop - entry.size) == entry.size
        except OSError:
            return False

    def link(self, key: bytes, entry: Entry) -> None:
        """Points the key at an entry whose checksum has been verified."""
        proof = xxh3_64_intdigest(key + entry.trailer)
        fields = proof, entry.segment, time.time(), entry.stop, len(entry.trailer)
        with suppress(OSError):
            if (index := self._index) is not None:
                _write_slot(index.number, key, fields, self._exists)

    @property
    def is_adding(self) -> bool:
        return self.problem is None or time.time() > self._next_try

    def put(self, key: bytes, details: list[Any], pixels: memoryview) -> Entry | None:
        """Returns None if the entry wasn't added."""
        if not self.is_adding or pixels.nbytes > _MAX_ENTRY_BYTES:
            return None
        trailer = _TRAILER.pack(pixels.nbytes, xxh3_64_intdigest(pixels), key) + json.dumps(details).encode()
        size = pixels.nbytes + len(trailer)
        with self._lock:
            try:
                if (writer := self._room_for(size + -size % _ALIGNMENT)) is None:
                    return None
                if os.pwritev(writer.number, [pixels, trailer], self._used) != size:
                    raise OSError("its disk is full")
            except OSError as error:
                message = (
                    f"{self.folder} can't be written ({error.strerror or error}), so new files are decoded"
                )
                self._stop_adding(UNWRITABLE, f"{message} as usual. FASTIMG_CACHE chooses another folder.")
                return None
            entry = Entry(key, details, pixels.nbytes, self._segment, self._used + pixels.nbytes, trailer)
            self._used, self.problem = self._used + size + -size % _ALIGNMENT, None
        self.link(key, entry)
        return entry

    def note_version(self, place: bytes, version: int, entry: Entry | None) -> None:
        """Tracks edited files. Call it before `put` with no entry, and afterwards with one. `place` is the path's key.

        A segment is removed once half of it is old versions. It can't be removed in part, as it may be mapped.
        """
        with suppress(OSError):
            if (index := self._index) is None:
                return
            # These slots point to no entry: their `offset` holds a number of bytes.
            if entry is not None:
                _write_slot(index.number, place, (version, entry.segment, 0, entry.size, 0), self._exists)
            elif (old := _find_slot(index.number, place)) and old.proof != version:
                tally = _find_slot(index.number, key := xxh3_128_digest(b"%d" % old.segment))
                replaced = old.offset + (tally.offset if tally else 0)
                _write_slot(index.number, key, (0, old.segment, 0, replaced, 0), self._exists)
                if 2 * replaced >= os.stat(path := self._path(old.segment)).st_blocks * 512:
                    os.unlink(path)
                    self._next_refresh = 0

    def _path(self, segment: int) -> str:
        return f"{self.folder}/{segment:016x}{_SUFFIX}"

    def _open(self, segment: int) -> "_Descriptor":
        file = _Descriptor(self._path(segment), os.O_RDONLY)
        if segment not in self._touched:
            self._touched.add(segment)
            with suppress(OSError):
                os.utime(file.number)  # its last use
        if len(self._opened) < _MAX_OPENED:
            self._opened[segment] = file
        return file

    def _exists(self, segment: int) -> bool:
        if segment not in self._existing and os.path.exists(self._path(segment)):
            self._existing.add(segment)
        return segment in self._existing

    def _refresh(self, now: float, create: bool = False) -> None:
        """Notices what has been pruned. A mapping would keep a removed segment's room on the disk."""
        self._next_refresh, self._touched, self._existing = now + _REFRESH_SECONDS, set(), set()
        self._mappings = {number: own for number, own in list(self._mappings.items()) if self._exists(number)}
        self._index, self._opened = None, {}
        if create:
            os.makedirs(self.folder, 0o700, exist_ok=True)
        status, path = os.stat(self.folder), os.path.join(self.folder, INDEX)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise OSError("it is not private to this user")
        try:
            self._index = _Descriptor(path, os.O_RDWR | os.O_CREAT * create)
        except OSError:
            if create:
                raise
            self._index = _Descriptor(path, os.O_RDONLY)

    def _room_for(self, size: int) -> "_Descriptor | None":
        """Reserves room by lengthening the segment before writing, so processes can't exceed the limit together."""
        if self._index is None or self._writer is None or not os.fstat(self._index.number).st_nlink:
            self._refresh(time.time(), create=True)
        is_gone = self._writer is not None and not os.fstat(self._writer.number).st_nlink
        if self._writer is not None and not is_gone and self._used + size <= self._reserved:
            return self._writer
        limit = _budget(self.folder)
        # The segment is the unit of eviction, so a small cache has small ones.
        if self._writer is None or is_gone or self._used + size > min(_SEGMENT_BYTES, limit // 8):
            self._end_segment()
            self._segment = secrets.randbits(64) | 1
            self._writer = _Descriptor(self._path(self._segment), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        growth = min(max(self._used, _MIN_GROWTH), _MAX_GROWTH, limit // 32, _SEGMENT_BYTES - self._used)
        wanted = self._used + max(size, growth)
        os.ftruncate(self._writer.number, wanted)
        if size > limit or (excess := self._evict(limit)) > wanted - self._used - size:
            self._end_segment()
            self._stop_adding(
                FULL,
                "the cache of decoded files is full, so other files are decoded as usual. To raise its limit"
                f" of {format_bytes(limit)}, set FASTIMG_CACHE_LIMIT to a size such as 100GiB.",
            )
            return None
        self._reserved = wanted - excess
        os.ftruncate(self._writer.number, self._reserved)
        return self._writer

    def _evict(self, limit: int) -> int:
        """Removes segments that nobody has used since this run began, and returns the bytes still over the limit.

        An epoch reads every file once, so evicting what this run uses would only lose hits.
        """

        def is_in_use(file: CacheItem) -> bool:
            return file.last_use >= this_run.started or file.path.endswith(INDEX)

        if removed := evict(files := files_in(self.folder), limit, is_in_use=is_in_use):
            self._next_refresh = 0
        return max(total_bytes(files) - total_bytes(removed) - limit, 0)

    def _end_segment(self) -> None:
        with suppress(OSError):
            if self._writer is not None and self._used:
                os.ftruncate(self._writer.number, self._used)
            elif self._writer is not None:
                os.unlink(self._path(self._segment))
        self._writer, self._used, self._reserved = None, 0, 0

    def _stop_adding(self, problem: str, message: str) -> None:
        self._end_segment()
        self.problem, self._next_try = problem, time.time() + _RETRY_SECONDS
        this_run.notice(problem, message)


class _Descriptor:
    """An open file that closes when the last thread has dropped it."""

    __slots__ = ("_closer", "number")

    def __init__(self, path: str, flags: int) -> None:
        self.number = os.open(path, flags, 0o600)
        self._closer = OnDrop(partial(os.close, self.number))


_caches: dict[str | None, FileCache] = {}


def file_cache() -> FileCache:
    """The one that the environment names now."""
    if (found := _caches.get(named := os.environ.get("FASTIMG_CACHE"))) is None:
        _caches.clear()
        found = _caches[named] = FileCache(files_folder())
    return found


def _after_fork_in_child() -> None:
    for own in _caches.values():
        own.forget_writer()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
