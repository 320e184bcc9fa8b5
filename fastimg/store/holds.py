"""Marks a store in the cache as in use, for as long as any process has it open."""

import os
from contextlib import suppress
from functools import partial

from fastimg.system.finalizers import OnDrop

try:
    import fcntl
except ImportError:  # Windows refuses by itself to move a folder with mapped files
    fcntl = None  # type: ignore[assignment]


class Hold:
    """A lock on a file beside the store. The system drops it when its process ends, however that happens."""

    def __init__(self, store: str, *, create: bool = False, exclusive: bool = False) -> None:
        """Without `create`, a store that has no such file isn't in the cache, and nothing is held."""
        self.path = f"{store}.use"
        self._closer: OnDrop | None = None
        self.is_taken = fcntl is None
        with suppress(OSError):
            if create:
                os.makedirs(os.path.dirname(store), exist_ok=True)
            while not self.is_taken:
                self.release()
                descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)
                self._closer = OnDrop(partial(os.close, descriptor))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
                self.is_taken = os.fstat(descriptor).st_nlink > 0  # else it was pruned while we waited

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._closer = None
