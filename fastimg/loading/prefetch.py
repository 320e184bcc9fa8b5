"""The threaded loop: prepares batches ahead of the caller, and hands them over in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from fastimg.augment.program import Draws

_TASK_BYTES = 4 << 20  # of stored rows, which a window of chunks has to hold for longer
_TASK_RESULT_BYTES = 16 << 20


def batches_per_task(stored_bytes: int, result_bytes: int) -> int:
    """Handing work to a thread costs more than a small batch does, so those go several at a time."""
    return max(1, min(64, _TASK_BYTES // max(stored_bytes, 1), _TASK_RESULT_BYTES // max(result_bytes, 1)))


class BatchSource(Protocol):
    def batches_per_task(self, batch_size: int) -> int: ...

    def prepare(self, draws: Draws, batch_size: int) -> list[Callable[[], Any]]:
        """Runs on a thread. For each batch, returns what is left to do on the caller's thread."""


class Threads:
    """A pool that can be stopped at any time, and starts again if it is given more work."""

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self._name = name
        self._pool: ThreadPoolExecutor | None = None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        pool = self._pool = self._pool or ThreadPoolExecutor(self.count, self._name)
        return pool.submit(function, *arguments)

    def stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            try:
                pool.shutdown()
            except RuntimeError:  # the collector closed a forgotten iterator on one of these very threads
                pool.shutdown(wait=False)


def prefetched(
    source: BatchSource, tasks: Iterator[Draws], batch_size: int, threads: Threads, ahead: int
) -> Generator[Any, None, None]:
    waiting: deque[Future[Any]] = deque()

    def top_up() -> None:
        while len(waiting) < ahead and (draws := next(tasks, None)) is not None:
            waiting.append(threads.submit(source.prepare, draws, batch_size))

    try:
        top_up()
        while waiting:
            batches = deque(waiting.popleft().result())
            top_up()
            while batches:
                yield batches.popleft()()  # no reference stays here, so a dropped batch's memory is reused
    finally:
        for future in waiting:
            future.cancel()
        threads.stop()
