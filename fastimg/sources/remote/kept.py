"""Pieces of remote files that will be read again, in one temporary file."""

import bisect
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO


class Kept:
    def __init__(self) -> None:
        self._pieces: dict[str, list[tuple[int, int, int]]] = {}
        """For each URL, in order: a piece's start and stop, and its offset in the temporary file."""
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()

    def add(self, url: str, start: int, write: Callable[[IO[bytes]], object]) -> int:
        """Saves what `write` writes as the bytes of `url` from `start` on, and returns their number."""
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="fastimg-")  # noqa: SIM115
                # Not OnDrop: in a reference cycle, the file could be collected unclosed before that runs.
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, os.SEEK_END)
            write(self._file)
            size = self._file.seek(0, os.SEEK_END) - offset
            bisect.insort(self._pieces.setdefault(url, []), (start, start + size, offset))
            return size

    def first_within(self, url: str, start: int, stop: int) -> int:
        """The first kept byte from `start` on, or `stop` if there is none before it."""
        pieces = self._from(url, start)
        return min(max(pieces[0][0], start), stop) if pieces else stop

    def read(self, url: str, start: int, stop: int) -> bytes:
        """The kept bytes from `start` on, up to `stop` or the end of their piece. Empty if there are none."""
        with self._lock:
            for piece_start, piece_stop, offset in self._from(url, start):
                if piece_start <= start and self._file is not None:
                    self._file.seek(offset + start - piece_start)
                    return self._file.read(min(stop, piece_stop) - start)
        return b""

    def _from(self, url: str, start: int) -> list[tuple[int, int, int]]:
        """The first piece that ends after `start`, as a list of one or none."""
        pieces = self._pieces.get(url, [])
        return pieces[(index := bisect.bisect_right(pieces, start, key=lambda piece: piece[1])) : index + 1]
