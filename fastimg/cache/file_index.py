"""The file cache's index: a hash table in one sparse file, which any number of processes use without a lock.

A slot is only a hint. Its reader checks `proof` against what the slot points to, so a torn, lost or outdated slot
is a cache miss and never a wrong result.
"""

import os
from collections.abc import Callable
from struct import Struct
from typing import NamedTuple

_SLOT = Struct("<8sQQdII")
_TAG_BYTES = 8
_BUCKET_BYTES = 8 * _SLOT.size
_SEGMENTS = Struct("<" + 8 * "16xQ16x")  # those of a bucket's slots
_EMPTY = bytes(_SLOT.size)
# A key goes into the first table whose bucket has room. So the file grows with its entries, and nothing ever moves.
_BUCKETS = [256 * 8**table for table in range(7)]
_TABLES = [(sum(_BUCKETS[:table]), buckets) for table, buckets in enumerate(_BUCKETS)]


class Slot(NamedTuple):
    tag: bytes
    """The start of the key."""
    proof: int
    """A hash of the whole key and the entry's trailer."""
    segment: int
    checked: float
    """When the entry was last seen to be right."""
    offset: int
    length: int
    """With `offset`, where the trailer lies in the segment."""


def find(index: int, key: bytes) -> Slot | None:
    """`index` is the file's descriptor."""
    tag, hashed = key[:_TAG_BYTES], int.from_bytes(key[_TAG_BYTES:])
    for first, buckets in _TABLES:
        bucket = os.pread(index, _BUCKET_BYTES, (first + hashed % buckets) * _BUCKET_BYTES)
        if (start := bucket.find(tag)) % _SLOT.size == 0 and start + _SLOT.size <= len(bucket):
            return tuple.__new__(Slot, _SLOT.unpack_from(bucket, start))  # its own constructor is Python
        if len(bucket) < _BUCKET_BYTES or bucket.endswith(_EMPTY):
            break
    return None


def insert(
    index: int, key: bytes, fields: tuple[int, int, float, int, int], exists: Callable[[int], bool]
) -> None:
    """`fields` follow the tag. It takes the key's own slot, an empty one, or one whose segment has gone."""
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
