"""The threaded loop: prepares batches ahead of the caller, and hands them over in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol

from fastimg.augment.plan import Request
from fastimg.loading.background import Background, Pending

CollateFn = Callable[[list[Any]], Any]
Job = Callable[[], list[Callable[[], Any]]]
"""Runs on a thread. For each batch, it returns what is left to do on the caller's thread."""


class Task(NamedTuple):
    request: Request
    batches: list[slice]
    """The places of each batch in the request."""


class BatchSource(Protocol):
    """Both methods are called on the caller's thread, for each task, and go by the dataset as it is then."""

    def batches_per_task(self, batch_size: int) -> int: ...

    def job(self, task: Task) -> Job: ...


class Ready:
    """A batch with nothing left to do."""

    __slots__ = ("batch",)

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __call__(self) -> Any:
        return self.batch


def prefetched(jobs: Iterator[Job], threads: Background, ahead: int) -> Generator[Any, None, None]:
    waiting: deque[Pending[list[Callable[[], Any]]]] = deque()

    def top_up() -> None:
        while len(waiting) < ahead and (job := next(jobs, None)) is not None:
            waiting.append(threads.submit(job))

    try:
        top_up()
        while waiting:
            batches = deque(waiting.popleft().result())
            top_up()
            while batches:
                yield batches.popleft()()  # no reference stays here, so a dropped batch's memory is reused
    finally:
        for pending in waiting:
            pending.cancel()
        threads.stop()
