"""Slots and their descriptors, with no `DataLoader` around them."""

import errno
import gc
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from helpers import mapped_slots

from fastimg.loading import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def sender(monkeypatch):
    """In a Python like conda's."""
    for name in ("memfd_create", "pidfd_open"):
        monkeypatch.delattr(os, name, raising=False)
    with closing(memory.Sender()) as sender:
        yield sender


def open_slots():
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own descriptor
            found |= {int(link.name)} if "memfd:fastimg" in os.readlink(link) else set()
    return found


def test_bytes_are_shared_without_the_functions_in_os(sender):
    assert memory.can_share()
    sent = sender.allocate(5000)
    handle = sender.handle(sent.ctypes.data, 5000)
    received = memory.receive(handle)
    sent[:] = 7
    assert received.tolist() == [7] * 5000
    assert not os.get_inheritable(handle.descriptor)


# Classes, as pytest keeps its parameters, and an instance's traceback would keep the slot mapped.
@pytest.mark.parametrize("error", [OSError, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(("owner", "step"), [(os, "posix_fallocate"), (memory, "_map"), (memory, "advise")])
def test_a_slot_that_fails_leaves_nothing_behind(sender, monkeypatch, owner, step, error):
    def fail(*_):
        raise error

    before, mapped = open_slots(), mapped_slots()
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(owner, step, fail)
        sender.allocate(5000)
    assert open_slots() == before
    gc.collect()
    assert mapped_slots() <= mapped
    assert len(sender.allocate(5000)) == 5000
    assert len(open_slots() - before) == 1


def test_a_refusal_by_the_kernel_keeps_its_cause():
    with pytest.raises(OSError) as caught:
        memory._new_memfd("too long" * 100)
    assert caught.value.errno == errno.EINVAL


def test_a_dying_sender_is_waited_for(sender):
    with subprocess.Popen(["sleep", "0.3"]) as process:
        try:
            memory._wait_for_end(process.pid, seconds=0)
        except OSError:
            pytest.skip("needs pidfd_open, from Linux 5.3")
        with pytest.raises(FileNotFoundError):
            memory.receive(memory.Handle(process.pid, "gone", 999, 1, 998, 1, 0, 1))
        assert process.poll() == 0
