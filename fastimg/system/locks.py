"""Locks between processes, also on filesystems where `flock` fails, such as Lustre mounted `noflock`."""

import os
import tempfile

from filelock import BaseFileLock, FileLock, SoftFileLease

LEASE_SECONDS = 30.0
_has_flock: dict[int, bool] = {}


def file_lock(path: str, lease_path: str | None = None) -> BaseFileLock:
    """An `flock`, which ends with its process. Where that fails, a lease, which ends when nobody renews it."""
    if has_flock(os.path.dirname(path)):
        return FileLock(path)
    return SoftFileLease(lease_path or f"{path}.lease", lease_duration=LEASE_SECONDS)


def has_flock(folder: str) -> bool:
    """Whether `flock` works on the folder's filesystem."""
    try:
        import fcntl
    except ImportError:  # Windows has locks of its own
        return True
    if (device := os.stat(folder).st_dev) not in _has_flock:
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                _has_flock[device] = False
    return _has_flock.setdefault(device, True)
