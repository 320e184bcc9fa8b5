"""Runs independent tasks on a pool, a few at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

Task = TypeVar("Task", bound=Callable[[], Any])


def run_in_order(
    submit: Callable[[Task], Future[Any]], tasks: Iterable[Task], ahead: Callable[[], int]
) -> Iterator[tuple[Task, Any]]:
    """Each task with its result. Of several failures, the earliest is raised, whatever the timing."""
    running: deque[tuple[Task, Future[Any]]] = deque()
    source = iter(tasks)
    failure: Exception | None = None
    try:
        while True:
            while failure is None and len(running) < ahead():
                try:
                    task = next(source)
                except StopIteration:
                    break
                except Exception as error:
                    failure = error
                else:
                    running.append((task, submit(task)))
            if not running:
                break
            task, future = running.popleft()
            yield task, future.result()
    finally:
        for _, future in running:
            future.cancel()
    if failure is not None:
        raise failure
