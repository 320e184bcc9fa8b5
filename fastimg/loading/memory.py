"""Memory for batches: recycled within a process, and shared with worker processes."""

import ctypes
import mmap
import os
import secrets
import select
import sys
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from fastimg.system.finalizers import lend
from fastimg.system.memory_maps import HUGE_PAGE, advise, map_range

# ---- Within a process ----
# Touching fresh pages costs more than running a kernel, so memory is reused.


_MIN_RECYCLED_BYTES = 1 << 20  # malloc reuses smaller blocks well enough
_MAX_IDLE = 4
_ALIGNMENT = 64


def _is_good_fit(capacity: int, size: int) -> bool:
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
                if _is_good_fit(len(memory := self._idle.pop()), size):
                    return memory
                self._idle.appendleft(memory)
        return None


# ---- Between processes ----
# A worker fills a slot of shared memory and its parent reads it. Only a handle is sent between them.
#
# A slot is a memfd: it needs no room in /dev/shm, and it is gone with its last mapping, however the processes end.
# The receiver opens it through /proc. Its first page has a byte that retires it, and a byte for each handle that is
# out, which the receiver clears when it has dropped every view.


_HEADER = 4096
_RETIRED = 0  # the offset in the header of the byte that retires a slot; the other bytes are handles' flags
_FREE, _SENT, _RECEIVED = range(3)
_MAX_AGE = 192
"""A slot that has gone unused for this many allocations is given up, which bounds files and idle memory."""
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # glibc has a function for it only from 2.36


class Handle(NamedTuple):
    """Locates bytes in a slot. It is valid for one `receive`, and only while its sender is alive."""

    pid: int
    sender: str
    lifeline: int
    """The sender's end of a pipe, which closes when it dies."""
    slot: int
    descriptor: int
    flag: int
    start: int
    stop: int


def _open_with_libc(function: str, *arguments: bytes | int) -> int:
    """A new file descriptor. conda's Python is built for old systems, so its `os` lacks these functions."""
    typed = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    if (descriptor := getattr(ctypes.CDLL(None, use_errno=True), function)(*typed)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def _new_memfd(name: str) -> int:
    return _open_with_libc("memfd_create", name.encode(), _MFD_CLOEXEC)


def can_share() -> bool:
    """Whether there are memfds, and /proc shows this process's files to its parent."""
    if sys.platform != "linux":
        return False
    try:
        os.close(_new_memfd("fastimg"))
        return (
            os.readlink("/proc/self") == str(os.getpid()) and os.stat("/proc/self/fd").st_uid == os.geteuid()
        )
    except (AttributeError, OSError):
        return False


def _map(path: str) -> np.ndarray:
    return map_range(path, 0, os.stat(path).st_size, mmap.ACCESS_WRITE)


def _slot_name(sender: str, number: int) -> str:
    return f"fastimg-{sender}-{number}"


class _Slot:
    def __init__(self, sender: str, number: int, size: int) -> None:
        self.number = self.last_used = number
        self.descriptor = _new_memfd(_slot_name(sender, number))
        try:
            os.ftruncate(self.descriptor, size := _HEADER + size + -size % mmap.PAGESIZE)
            self.memory = _map(f"/proc/self/fd/{self.descriptor}")
            # Huge pages are made and freed several times as quickly. Each needs a small one to start from.
            for start in range(0, size, HUGE_PAGE):
                os.posix_fallocate(self.descriptor, start, 1)
            advise(self.memory, "MADV_COLLAPSE")
            os.posix_fallocate(self.descriptor, 0, size)
            advise(self.memory, "MADV_POPULATE_WRITE")  # a quarter quicker than a fault for each page
        except BaseException:
            os.close(self.descriptor)  # a worker outlives a failed batch, and would keep its pages
            raise
        self.address = self.memory.ctypes.data
        self.header = self.memory[:_HEADER].data
        self.flags = 1
        """How much of the header has been used."""
        self.is_lent = False

    def is_free(self) -> bool:
        return not self.is_lent and not any(self.header[: self.flags])


class Sender:
    """A worker's end: it owns the slots."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._slots: list[_Slot] = []
        self._allocations = 0
        self._lock = threading.Lock()
        reading, self._lifeline = os.pipe()
        os.close(reading)

    def allocate(self, size: int) -> np.ndarray:
        """`size` bytes, which are reused only when no process has a view of them."""
        with self._lock:
            self._allocations += 1
            self._drop_old_slots()
            free = (
                slot
                for slot in self._slots
                if _is_good_fit(len(slot.memory) - _HEADER, size) and slot.is_free()
            )
            if (slot := next(free, None)) is None:
                self._slots.append(slot := _Slot(self._name, self._allocations, size))
            slot.is_lent, slot.last_used, slot.flags = True, self._allocations, 1
            return lend(slot.memory[_HEADER : _HEADER + size], partial(setattr, slot, "is_lent", False))

    def handle(self, address: int, size: int) -> Handle | None:
        """A handle for bytes that the caller holds. None unless they came from `allocate`, and a flag is left."""
        with self._lock:
            for slot in self._slots:
                start = address - slot.address
                if _HEADER <= start <= len(slot.memory) - size and slot.flags < _HEADER:
                    flag, slot.flags = slot.flags, slot.flags + 1
                    slot.header[flag] = _SENT
                    where = slot.number, slot.descriptor, flag, start, start + size
                    return Handle(os.getpid(), self._name, self._lifeline, *where)
        return None

    def close(self) -> None:
        for descriptor in (self._lifeline, *(slot.descriptor for slot in self._slots)):
            os.close(descriptor)
        self._slots = []

    def _drop_old_slots(self) -> None:
        for slot in list(self._slots):
            is_old = slot.header[_RETIRED] or slot.last_used < self._allocations - _MAX_AGE
            if is_old and _SENT not in slot.header[1 : slot.flags]:  # else the receiver has yet to open it
                slot.header[_RETIRED] = 1
                self._slots.remove(slot)
                os.close(slot.descriptor)


class _Receiver:
    """Keeps slots mapped from one batch to the next, as mapping costs about as much as making a batch."""

    def __init__(self) -> None:
        self._senders: dict[str, dict[int, np.ndarray]] = {}
        self._lock = threading.Lock()

    def receive(self, handle: Handle) -> np.ndarray:
        with self._lock:
            slots = self._senders.get(handle.sender)
            if slots is None:
                lifeline = os.open(f"/proc/{handle.pid}/fd/{handle.lifeline}", os.O_RDONLY)
                slots = self._senders[handle.sender] = {}
                forget = partial(self._forget_at_death, handle.sender, lifeline)
                threading.Thread(target=forget, name="fastimg-worker-watch", daemon=True).start()
            if (memory := slots.get(handle.slot)) is None:
                path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
                if f"{_slot_name(handle.sender, handle.slot)} " not in os.readlink(path):
                    raise FileNotFoundError(
                        f"worker process {handle.pid} ended before its batch was received"
                    )
                memory = slots[handle.slot] = _map(path)
            header = memory[:_HEADER].data
            header[handle.flag] = _RECEIVED
            for number in [number for number, other in slots.items() if other[_RETIRED]]:
                del slots[number]
            return lend(memory[handle.start : handle.stop], partial(header.__setitem__, handle.flag, _FREE))

    def before_fork(self) -> None:
        """Retires the slots that are in use: a child inherits their views, and one flag can't track two processes."""
        self._lock.acquire()
        for slots in self._senders.values():
            for memory in slots.values():
                if (memory[1:_HEADER] == _RECEIVED).any():
                    memory[_RETIRED] = 1

    def after_fork_in_parent(self) -> None:
        self._lock.release()

    def after_fork_in_child(self) -> None:
        for slots in self._senders.values():
            slots.clear()
        self._senders.clear()
        self._lock.release()

    def _forget_at_death(self, sender: str, lifeline: int) -> None:
        with suppress(OSError), open(lifeline, "rb", buffering=0) as pipe:
            pipe.read()
        with self._lock:
            del self._senders[sender]


_receiver = _Receiver()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_receiver.before_fork,
        after_in_parent=_receiver.after_fork_in_parent,
        after_in_child=_receiver.after_fork_in_child,
    )


def receive(handle: Handle) -> np.ndarray:
    """Maps the handle's bytes. The sender doesn't reuse them while any view of them is alive."""
    try:
        return _receiver.receive(handle)
    except FileNotFoundError:
        # A killed worker's files go before it does. Once it has ended, torch reports that, with its signal.
        with suppress(OSError):
            _wait_for_end(handle.pid, seconds=2)
        raise


def _wait_for_end(pid: int, seconds: float) -> None:
    with open(_open_with_libc("syscall", _SYS_PIDFD_OPEN, pid, 0), "rb", buffering=0) as process:
        ending = select.poll()  # `select` refuses descriptors from 1024 up
        ending.register(process, select.POLLIN)
        ending.poll(1000 * seconds)
