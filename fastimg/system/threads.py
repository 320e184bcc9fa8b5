"""Threads: running tasks ahead of their caller, in the background, and across the cores."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Generic, Protocol, TypeVar

from fastimg.errors import UsageError
from fastimg.system.machine import cores_for_this_rank, running_world

TaskT = TypeVar("TaskT")
ResultT_co = TypeVar("ResultT_co", covariant=True)
Result = TypeVar("Result")


class _FutureLike(Protocol[ResultT_co]):
    def result(self) -> ResultT_co: ...

    def cancel(self) -> bool: ...


def run_in_order(
    submit: Callable[[TaskT], _FutureLike[ResultT_co]], tasks: Iterable[TaskT], ahead: Callable[[], int]
) -> Generator[tuple[TaskT, ResultT_co], None, None]:
    """Yields each task with its result, in order, and keeps `ahead()` later tasks running.

    If several tasks fail, the first one's error is raised, whatever the timing. So is an error from iterating `tasks`.
    """
    running: deque[tuple[TaskT, _FutureLike[ResultT_co]]] = deque()
    source, failures = iter(tasks), list[Exception]()

    def top_up() -> None:
        while not failures and len(running) < ahead():
            try:
                task = next(source)
            except StopIteration:
                return
            except Exception as error:
                failures.append(error)
            else:
                running.append((task, submit(task)))

    try:
        top_up()
        while running:
            task, future = running.popleft()
            result = future.result()
            top_up()
            yield task, result
    finally:
        for _, future in running:
            future.cancel()
    if failures:
        raise failures.pop()


class Pending(Generic[Result]):
    """A future. A forked child has none of the threads that would finish it, and so does the work itself."""

    def __init__(self, future: Future[Result], work: Callable[[], Result]) -> None:
        self._future = future
        self._work = work
        self._pid = os.getpid()

    def result(self) -> Result:
        return self._future.result() if self._pid == os.getpid() else self._work()

    def cancel(self) -> bool:
        """False if the work has begun."""
        return self._pid != os.getpid() or self._future.cancel()


class Background:
    """A thread pool. After `stop`, or a fork, it starts again when it is given more work."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = threads
        self._name = name
        self._pool: ThreadPoolExecutor | None = None
        self._pid = 0

    def submit(self, work: Callable[[], Result]) -> Pending[Result]:
        pool = self._pool
        if pool is None or self._pid != os.getpid():
            pool = self._pool = ThreadPoolExecutor(self._threads, self._name)
            self._pid = os.getpid()
        return Pending(pool.submit(work), work)

    def stop(self) -> None:
        """Waits for the work that was submitted and not cancelled."""
        pool, self._pool = self._pool, None
        if pool is not None and self._pid == os.getpid():
            try:
                pool.shutdown()
            except RuntimeError:  # the collector closed a forgotten iterator on one of these very threads
                pool.shutdown(wait=False)


def allowed_threads(sharing: int = 1) -> int:
    """This process's share of the cores, among the ranks on the machine and `sharing` workers of each."""
    if text := os.environ.get("FASTIMG_THREADS"):
        if not text.isdecimal() or int(text) < 1:
            raise UsageError(f"FASTIMG_THREADS must be a whole number of at least 1, not {text!r}")
        return int(text)
    world = running_world()  # which may start after a dataset is made
    return max(1, _cores_for_this_rank(world and world[1]) // sharing)


_cores_for_this_rank = cache(cores_for_this_rank)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "fastimg-kernel")  # threads start only as they are needed


if hasattr(os, "register_at_fork"):  # a child inherits the pool, but none of its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def spread(
    work: Callable[[int, int], None], count: int, allowed: Callable[[], int] | None, least: int
) -> None:
    """Calls `work(start, stop)` on up to `allowed()` threads, over pieces of `range(count)` at least `least` long."""
    threads = min(allowed(), count // least) if allowed and count >= 2 * least else 1
    if threads < 2:
        work(0, count)
        return
    step = max(least, count // (8 * threads))
    starts = iter(list(range(0, count, step)))

    def take_pieces() -> None:
        for start in starts:
            work(start, min(start + step, count))

    helpers = [_pool().submit(take_pieces) for _ in range(threads - 1)]
    try:
        take_pieces()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()
