"""Runs work in a forked child, in which one file operation fails, or which is killed at some moment."""

import errno
import io
import os
import signal
import sys
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor

import fastimg
from fastimg.conversion import workers
from fastimg.format import folder, publish

FAULTS = ("kill", "ENOSPC", "EIO")
DONE, REFUSED, UNTOUCHED, BROKEN, KILLED = 0, 1, 2, 3, -9
_EVENTS = {
    "open",
    *(
        f"os.{name}"
        for name in ["rename", "link", "mkdir", "remove", "rmdir", "listdir", "scandir", "truncate"]
    ),
}


def forked(work, kill_after=None):
    """How the child ended."""
    if not (child := os.fork()):
        try:
            os._exit(work())
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(BROKEN)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class _OneAtATime(ThreadPoolExecutor):
    """So that operations have the same numbers in every run."""

    def submit(self, task):
        future = Future()
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)
        return future


def on_each_operation(below, step):
    """For good, in this process: calls `step` before each operation on the files below a folder."""

    def audit(event, arguments):
        # Removing a tree uses bare names and descriptors.
        if event in _EVENTS and (not os.path.isabs(path := str(arguments[0])) or path.startswith(str(below))):
            step()

    def stepping(function):
        return lambda *arguments: (step(), function(*arguments))[1]

    class HalfWriting(io.FileIO):
        def write(self, content):
            written = super().write(content[: len(content) // 2])
            step()
            return written + super().write(content[written:])

    def opening(path, mode, **options):
        return io.BufferedWriter(HalfWriting(path, "x")) if mode == "xb" else open(path, mode, **options)

    os.fsync, publish._exchange, folder.open = stepping(os.fsync), stepping(publish._exchange), opening
    workers.ThreadPoolExecutor = _OneAtATime
    sys.addaudithook(audit)


def count_operations(work, below):
    def counting():
        steps = []
        on_each_operation(below, lambda: steps.append(1))
        work()
        os.write(writing, str(len(steps)).encode())
        return DONE

    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        status = forked(counting)
        os.close(writing)
        assert status == DONE
        return int(pipe.read())


def with_fault(work, below, number, fault):
    def failing():
        steps = []

        def step():
            steps.append(1)
            if len(steps) == number + 1:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))

        on_each_operation(below, step)
        try:
            work()
        except fastimg.Error:
            return REFUSED
        return DONE if len(steps) > number else UNTOUCHED

    return forked(failing)
