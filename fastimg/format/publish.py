"""Builds a store beside its destination, and moves it in only when it is complete."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastimg.errors import StoreError
from fastimg.format.folder import Folder, sync_folder

_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS


def build_folder(destination: str) -> str:
    parent, name = os.path.split(destination)
    return os.path.join(parent, f".{name}.building")


class Build:
    """A hidden sibling of `destination`, held by one writer at a time."""

    def __init__(self, destination: str) -> None:
        self.destination = destination
        self.root = build_folder(destination)
        self.store = Folder(os.path.join(self.root, "store"))
        self.scratch = Folder(os.path.join(self.root, "scratch"), durable=False)
        self._set_aside = os.path.join(self.root, "old")
        self._lock_path = os.path.join(self.root, "lock")

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[None]:
        from filelock import FileLock, Timeout

        while True:
            try:
                os.makedirs(self.root, exist_ok=True)
                witness = os.open(self._lock_path, os.O_CREAT | os.O_RDWR, 0o666)
            except (FileNotFoundError, FileExistsError):  # the last holder is removing the folder
                if os.path.isfile(self.root) or os.path.isfile(os.path.dirname(self.root)):
                    raise
                continue
            lock = FileLock(self._lock_path)
            try:
                lock.acquire(blocking=wait)
                # The last holder deletes the lock file, and a lock on a deleted file excludes nobody.
                if os.path.samestat(os.fstat(witness), os.stat(self._lock_path)):
                    break
            except Timeout:
                raise StoreError(
                    f"another process is writing {self.destination}; wait for it to finish"
                ) from None
            except FileNotFoundError:
                pass
            finally:
                os.close(witness)
            lock.release()
        try:
            self._recover()
            yield
        finally:
            with suppress(OSError):
                if os.listdir(self.root) == ["lock"]:
                    os.unlink(self._lock_path)
                    os.rmdir(self.root)
            lock.release()

    def discard(self, *, keep_scratch: bool = False) -> None:
        self._recover()
        for folder in (self.store.root, self._set_aside, *([] if keep_scratch else [self.scratch.root])):
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self) -> None:
        self.store.sync()
        if not os.path.lexists(self.destination):
            os.rename(self.store.root, self.destination)
        elif not _exchange(self.store.root, self.destination):
            os.rename(self.destination, self._set_aside)
            try:
                os.rename(self.store.root, self.destination)
            finally:
                self._recover()
        sync_folder(os.path.dirname(self.destination))
        self.discard()

    def _recover(self) -> None:
        """Puts the old store back after a crash between the two renames."""
        if os.path.exists(self._set_aside) and not os.path.lexists(self.destination):
            os.rename(self._set_aside, self.destination)


def _exchange(first: str, second: str) -> bool:
    """Swaps two folders in one step, if the system and the filesystem can."""
    if os.name != "posix":
        return False
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(one, other, _EXCHANGE) == 0)
    return hasattr(libc, "renameat2") and libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE) == 0
