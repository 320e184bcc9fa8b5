"""The eviction rule of all the caches: the least recently used item goes first, and items in use are skipped."""

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar


@dataclass
class CacheItem:
    path: str
    bytes: int
    last_use: float


Item = TypeVar("Item", bound=CacheItem)


def files_in(folder: str, *, allocated: bool = False) -> list[CacheItem]:
    """A file's last use is its modification time. With `allocated`, the holes of a sparse file don't count."""
    files = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # another process has just removed it
                if entry.is_file():
                    status = entry.stat()
                    size = status.st_blocks * 512 if allocated else status.st_size
                    files.append(CacheItem(entry.path, size, status.st_mtime))
    return files


def total_bytes(items: Sequence[CacheItem]) -> int:
    return sum(item.bytes for item in items)


def remove_file(item: CacheItem) -> bool:
    """Whether the file is gone."""
    try:
        with suppress(FileNotFoundError):
            os.unlink(item.path)
    except OSError:
        return False
    return True


def evict(
    items: Sequence[Item],
    max_bytes: float = math.inf,
    *,
    last_used_by: float = -math.inf,
    is_in_use: Callable[[Item], bool] = lambda _: False,
    remove: Callable[[Item], bool] = remove_file,
) -> list[Item]:
    """Removes items until the rest fit in `max_bytes` and were used after `last_used_by`. Returns those removed.

    `is_in_use` is asked again after each removal, as one item may be all that uses another. `remove` is tried once.
    """
    queue, total = deque(sorted(items, key=lambda item: item.last_use)), total_bytes(items)
    skipped, removed = list[Item](), list[Item]()
    while queue and (total > max_bytes or queue[0].last_use <= last_used_by):
        if is_in_use(item := queue.popleft()):
            skipped.append(item)
        elif remove(item):
            removed.append(item)
            total -= item.bytes
            queue.extendleft(reversed(skipped))
            skipped.clear()
    return removed
