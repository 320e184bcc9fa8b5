"""Builds a store beside its destination, and moves it in only when it is complete."""

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastimg.errors import StoreError
from fastimg.format.folder import Folder, sync_folder
from fastimg.format.manifest import ROOT

_DELETED_LAST = {"lock", "publishing"}
_MAX_TRIES = 1000
_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS


def build_folder(destination: str) -> str:
    parent, name = os.path.split(destination)
    return os.path.join(parent, f".{name}.building")


class Build:
    """A hidden sibling of `destination`, held by one writer at a time. In it:

    lock
    run-KEY-RANDOM/   store/, scratch/ and passing/ (half-written files): the work so far
    publishing        a copy of the new root, from just before the swap until all else is removed
    swap-RANDOM/      the new store just before the swap, and the old one after it
    old/              the old store, between two renames where the system can't swap in one step
    """

    store: Folder
    scratch: Folder
    is_local = True

    def __init__(self, destination: str) -> None:
        self.destination = destination
        self.root = build_folder(destination)
        self._lock_path, self._publishing, self._set_aside = (
            os.path.join(self.root, name) for name in ("lock", "publishing", "old")
        )

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[None]:
        from filelock import Timeout

        from fastimg.system import locks

        tries = 0
        while True:
            try:
                _make_folder(os.path.dirname(self.root))
                os.makedirs(self.root, exist_ok=True)
                lock = locks.file_lock(self._lock_path, f"{self.root}.lease")
                # Without flock, the lock is a lease, whose holder is known to be dead only after a full term.
                timeout = 0 if locks.has_flock(self.root) else 1.2 * locks.LEASE_SECONDS
                descriptor = os.open(self._lock_path, os.O_CREAT | os.O_RDWR, 0o666)
            except (FileNotFoundError, FileExistsError):  # the last holder is removing the folder
                if (tries := tries + 1) > _MAX_TRIES:  # or else it can never be made
                    raise
                continue
            try:
                lock.acquire(timeout=-1 if wait else timeout)
                # The last holder deletes the lock file, and a lock on a deleted file excludes nobody.
                if os.path.samestat(os.fstat(descriptor), os.stat(self._lock_path)):
                    break
            except Timeout:
                raise StoreError(
                    f"another process is writing {self.destination}; wait for it to finish"
                ) from None
            except FileNotFoundError:
                pass
            finally:
                os.close(descriptor)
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

    def begin(self, key: str) -> bool:
        """Takes over the unfinished work that has this key, and drops any other. Returns whether there was some.

        The work gets a new path, which shuts out whatever may still be running from the last attempt.
        """
        run, resumed = self._new_path(f"run-{key}"), False
        for earlier in self._paths("run"):
            if not resumed and os.path.basename(earlier).startswith(f"run-{key}-"):
                os.rename(earlier, run)
                resumed = True
            else:
                _remove(earlier)
        temporary = os.path.join(run, "passing")
        _remove(temporary)
        os.makedirs(temporary, exist_ok=True)
        self.store = Folder(os.path.join(run, "store"), temporary)
        self.scratch = Folder(os.path.join(run, "scratch"), temporary, durable=False)
        return resumed

    def discard(self) -> None:
        """What can't be removed now, as on NFS while a reader has it open, is left for the next writer."""
        self._restore()
        for name in set(os.listdir(self.root)) - _DELETED_LAST:
            _remove(os.path.join(self.root, name))
        if set(os.listdir(self.root)) == _DELETED_LAST:
            os.unlink(self._publishing)

    def publish(self, root: bytes | None = None) -> None:
        """`root` is the store's `zarr.json`, which is written last."""
        if root is not None:
            self.store.write(ROOT, root)
            Folder(self.root, self.store.temporary_folder).write("publishing", root)
        self.store.sync()
        # In two steps, so that the old store never lies where a resume would take it for finished work.
        os.rename(self.store.root, swap := self._new_path("swap"))
        sync_folder(os.path.dirname(self.store.root))
        if not os.path.lexists(self.destination):
            os.rename(swap, self.destination)
        elif not _exchange(swap, self.destination):
            os.rename(self.destination, self._set_aside)
            try:
                os.rename(swap, self.destination)
            finally:
                self._restore()
        sync_folder(os.path.dirname(self.destination))
        with suppress(OSError):  # the store is in place, and the next writer removes what is left
            self.discard()

    def _new_path(self, kind: str) -> str:
        return os.path.join(self.root, f"{kind}-{secrets.token_hex(4)}")

    def _paths(self, kind: str) -> list[str]:
        return [
            os.path.join(self.root, name) for name in os.listdir(self.root) if name.startswith(f"{kind}-")
        ]

    def _restore(self) -> None:
        """Puts the old store back if the new one never arrived, or else renames it to be deleted."""
        if os.path.exists(self._set_aside):
            os.rename(
                self._set_aside,
                self._new_path("gone") if os.path.lexists(self.destination) else self.destination,
            )

    def _recover(self) -> None:
        """Finishes or undoes a `publish` that was cut short."""
        self._restore()
        if (root := _content(self._publishing)) is None:
            return
        if _content(os.path.join(self.destination, ROOT)) == root:
            sync_folder(os.path.dirname(self.destination))
            self.discard()
        for swap in self._paths("swap"):
            stores = [os.path.join(run, "store") for run in self._paths("run")]
            if (
                len(stores) == 1
                and not os.path.exists(stores[0])
                and _content(os.path.join(swap, ROOT)) == root
            ):
                os.rename(swap, stores[0])
            _remove(swap)
        _remove(self._publishing)


def _content(path: str) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return file.read()
    return None


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        os.unlink(path)


def _make_folder(path: str) -> None:
    """A store is durable only if the folders above it are."""
    if not os.path.isdir(path) and (parent := os.path.dirname(path)) != path:
        _make_folder(parent)
        os.makedirs(path, exist_ok=True)
        sync_folder(parent)


def _exchange(first: str, second: str) -> bool:
    """Swaps two folders in one step, if the system and the filesystem can."""
    if os.name != "posix":
        return False
    libc, first_path, second_path = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(first_path, second_path, _EXCHANGE) == 0)
    return (
        hasattr(libc, "renameat2")
        and libc.renameat2(_AT_FDCWD, first_path, _AT_FDCWD, second_path, _EXCHANGE) == 0
    )
