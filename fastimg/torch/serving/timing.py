"""Measures where an accelerated run's time goes: waiting for batches, and which of the script's lines make them."""

import sys
from collections import defaultdict
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from fastimg.hooks.patching import Function
from fastimg.hooks.pickling import call_in_parent
from fastimg.system import this_run
from fastimg.torch.report import is_user_code

Line = tuple[str, int] | None
"""A file and a line number, or None for time outside the script's code."""

_MAX_EVENTS = 200  # a few samples are enough, and tracing slows them down
line_shares: dict[Line, float] = defaultdict(float)


class Loops:
    """The seconds that all loops over loaders have taken, and how many of those they waited for data."""

    waiting = total = 0.0
    _counted_until = 0.0

    @classmethod
    def timed(cls, owner: Any, work: Function) -> object:
        """Times `iter(loader)` or `next(iterator)`. The time since the last batch was spent in the loop's body."""
        started, iterator = perf_counter(), owner
        try:
            result = work(owner)
            iterator = owner if hasattr(owner, "__next__") else result
            return result
        finally:
            now = perf_counter()
            # A loop within another, such as validation, must not count twice.
            cls.total += now - max(getattr(owner, "_fastimg_time", started), cls._counted_until)
            cls.waiting += now - max(started, cls._counted_until)
            cls._counted_until = now
            if hasattr(iterator, "__next__") and hasattr(iterator, "__dict__"):
                iterator._fastimg_time = now


class LineTimer:
    """A context that times each line of user code, including the libraries that the line calls."""

    def __enter__(self) -> None:
        self._seconds: dict[Line, float] = defaultdict(float)
        self._lines: list[Line] = [None]
        self._added, self._events = this_run.images[this_run.ADDED], 0
        self._is_tracing = sys.gettrace() is None  # else a debugger is at work
        if self._is_tracing:
            self._since = perf_counter()
            sys.settrace(self._trace)

    def __exit__(self, *_: object) -> None:
        self._stop()
        total = sum(self._seconds.values())
        if total and this_run.images[this_run.ADDED] == self._added:  # filling the cache is slow only once
            add = partial(_add_shares, {line: seconds / total for line, seconds in self._seconds.items()})
            add() if get_worker_info() is None else call_in_parent(add)

    def _stop(self) -> None:
        if self._is_tracing and sys.gettrace() == self._trace:
            sys.settrace(None)
            self._seconds[self._lines[-1]] += perf_counter() - self._since
        self._is_tracing = False

    def _trace(self, frame: FrameType, event: str, _: object) -> Function | None:
        if event == "call" and not is_user_code(frame):
            return None
        self._seconds[self._lines[-1]] += perf_counter() - self._since
        if event == "return":
            self._lines.pop()
        else:
            self._lines[len(self._lines) - (event != "call") :] = [(frame.f_code.co_filename, frame.f_lineno)]
        self._events, self._since = self._events + 1, perf_counter()
        if self._events > _MAX_EVENTS and (len(self._lines) == 1 or self._events > 10 * _MAX_EVENTS):
            self._stop()
        return self._trace


def _add_shares(shares: dict[Line, float]) -> None:
    for line, share in shares.items():
        line_shares[line] += share
