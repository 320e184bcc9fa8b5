"""The threaded loop: prepares batches ahead of the caller, and hands them over in order."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.loading.memory import Buffers
from fastimg.system.threads import Background, run_in_order

_MAX_PREFETCHED_BYTES = 1 << 30

CollateFn = Callable[[list[Any]], object]
BatchJob = Callable[[], list[Callable[[], object]]]
"""Runs on a thread, and returns a function for each batch, which finishes it on the caller's thread."""


class Task(NamedTuple):
    """The work that a thread gets at once: one batch, or several small ones."""

    request: Request
    batches: list[slice]
    """The places of each batch in the request."""


class BatchSource(Protocol):
    """Where a `Loader` gets batches. The caller's thread calls both methods for each task, so edits take effect."""

    buffers: Buffers

    def batches_per_task(self, batch_size: int) -> int: ...

    def job(self, task: Task, resources: Resources) -> BatchJob: ...


class Ready:
    """Stands in for the finishing function of a batch that is already complete."""

    __slots__ = ("batch",)

    def __init__(self, batch: object) -> None:
        self.batch = batch

    def __call__(self) -> object:
        return self.batch


class PrefetchLimit:
    """Decides how many tasks are made ahead. If memory allows fewer than one per thread, threads share a task."""

    def __init__(self, threads: int, ahead: int | None, allocate: Callable[[int], np.ndarray]) -> None:
        self.max_ahead = ahead or threads + 1
        self.ahead = ahead or min(threads + 1, 3)  # until a task has shown its size
        self.resources = Resources(self._counting_allocate, self._threads_for_task)
        self._threads, self._is_fixed, self._allocate = threads, ahead is not None, allocate
        self._task = threading.local()
        self._largest = 1

    def run(self, job: BatchJob) -> list[Callable[[], object]]:
        self._task.bytes = 0
        batches = job()
        self._largest = max(self._largest, self._task.bytes)
        del self._task.bytes
        if not self._is_fixed:
            self.ahead = min(self.max_ahead, max(2, _MAX_PREFETCHED_BYTES // self._largest))
        return batches

    def _counting_allocate(self, size: int) -> np.ndarray:
        if hasattr(self._task, "bytes"):
            self._task.bytes += size
        return self._allocate(size)

    def _threads_for_task(self) -> int:
        """Outside a task, this is the caller's thread finishing a batch after user code, which may use them all."""
        return -(-self._threads // self.ahead) if hasattr(self._task, "bytes") else self._threads


def prefetched(
    jobs: Iterator[BatchJob], threads: Background, limit: PrefetchLimit
) -> Generator[object, None, None]:
    results = run_in_order(lambda job: threads.submit(partial(limit.run, job)), jobs, lambda: limit.ahead)
    try:
        with closing(results):
            for _, batches in results:
                batches.reverse()
                while batches:
                    yield batches.pop()()  # no reference stays here, so a dropped batch's memory is reused
    finally:
        threads.stop()
