"""Memory for batches. Fresh pages cost more to touch than a kernel costs to run, so it is reused."""

import weakref
from collections import deque

import numpy as np

_LEAST_RECYCLED_BYTES = 1 << 20  # malloc reuses smaller blocks well enough


class Buffers:
    def __init__(self, most_idle: int = 2) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=most_idle)

    def __call__(self, size: int) -> np.ndarray:
        """`size` bytes, which come back only when no array or tensor made from them is left."""
        if size < _LEAST_RECYCLED_BYTES:
            return np.empty(size, np.uint8)
        try:
            while not size + 64 <= len(memory := self._idle.pop()) <= 4 * size:
                pass
        except IndexError:
            memory = np.empty(size + 64, np.uint8)
        # Through a memoryview, so that every later view refers to `lease` and not to `memory`.
        lease = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % 64)
        weakref.finalize(lease, self._idle.append, memory).atexit = False
        return lease
