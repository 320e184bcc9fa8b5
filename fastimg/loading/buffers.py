"""Memory for batches. Fresh pages cost more to touch than a kernel costs to run, so it is reused."""

from collections import deque
from contextlib import suppress
from functools import partial

import numpy as np

from fastimg.system.finalizers import lend

_MIN_RECYCLED_BYTES = 1 << 20  # malloc reuses smaller blocks well enough
_MAX_IDLE = 4
_ALIGNMENT = 64


def is_good_fit(capacity: int, size: int) -> bool:
    """Whether a buffer holds `size` bytes without wasting too much."""
    return size <= capacity <= 4 * size


class Buffers:
    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=_MAX_IDLE)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()

    def allocate(self, size: int) -> np.ndarray:
        """`size` bytes, which return to the pool when no array or tensor made from them is left."""
        if size < _MIN_RECYCLED_BYTES:
            return np.empty(size, np.uint8)
        memory = self._take_idle(size)
        if memory is None:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % _ALIGNMENT :]
        return lend(memory[:size], partial(self._idle.append, memory))

    def _take_idle(self, size: int) -> np.ndarray | None:
        with suppress(IndexError):  # another thread was faster
            for _ in range(len(self._idle)):
                if is_good_fit(len(memory := self._idle.pop()), size):
                    return memory
                self._idle.appendleft(memory)
        return None
