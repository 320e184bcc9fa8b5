"""Where a conversion's tasks run: on this process's threads, or on somebody's executor or Dask cluster."""

import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from fastimg import version
from fastimg.decoding.decoder import decoder_versions
from fastimg.errors import Error, StoreError, UsageError, import_extra
from fastimg.options import Options
from fastimg.system.threads import run_in_order

_CONNECT_SECONDS = 10
TaskT = TypeVar("TaskT", bound=Callable[[], object])


def library_versions() -> dict[str, str]:
    """All that may change a store's bytes."""
    return {
        **decoder_versions(),
        "fastimg": version.VERSION,
        "numpy": np.__version__,
        "pyarrow": pa.__version__,
    }


class ThreadWorkers:
    are_other_processes = False

    def __init__(self, pool: Executor, count: int) -> None:
        self._pool = pool
        self._count = count

    def count(self) -> int:
        return self._count

    def run(
        self, tasks: Iterable[TaskT], shared_folder: str | None
    ) -> Generator[tuple[TaskT, Any], None, None]:
        return run_in_order(self._pool.submit, tasks, lambda: self._count + 2)


class ProcessWorkers(ThreadWorkers):
    """Workers in other processes: tasks are pickled, and only files are shared."""

    are_other_processes = True

    def run(
        self, tasks: Iterable[TaskT], shared_folder: str | None
    ) -> Generator[tuple[TaskT, Any], None, None]:
        def submit(task: TaskT) -> Future[object]:
            return self._pool.submit(_fastimg_task, task, versions, shared_folder)

        versions = library_versions()
        try:
            # Further ahead than threads, as results are taken in order and workers differ in speed.
            yield from run_in_order(submit, tasks, lambda: 4 * self.count() + 2)
        except (Error, OSError):
            raise
        except Exception as error:  # a worker that died again and again, or a scheduler that is gone
            raise StoreError(f"the workers failed: {type(error).__name__}: {error}") from error


class DaskWorkers(ProcessWorkers):
    def __init__(self, client: Any) -> None:
        super().__init__(client.get_executor(pure=False), 0)
        self._client = client
        self._asked = -float("inf")

    def count(self) -> int:
        """Workers come and go, as a batch system starts them."""
        if time.monotonic() > self._asked + 2:
            self._count, self._asked = sum(self._client.nthreads().values()), time.monotonic()
        return self._count


@contextmanager
def workers_of(executor: Any, options: Options) -> Iterator[ThreadWorkers]:
    with ExitStack() as stack:
        if executor is None:
            executor = stack.enter_context(ThreadPoolExecutor(options.workers, "fastimg-convert"))
        elif isinstance(executor, str):
            executor = stack.enter_context(_connect(executor))
        if isinstance(executor, Executor):
            yield (ThreadWorkers if isinstance(executor, ThreadPoolExecutor) else ProcessWorkers)(
                executor, options.workers
            )
        elif hasattr(executor, "get_executor"):
            cluster = DaskWorkers(executor)
            if options.progress and not cluster.count():
                print("fastimg: the scheduler has no workers yet; waiting for some", file=sys.stderr)
            yield cluster
        else:
            raise UsageError(
                "executor must be a Dask Client, a scheduler's address or a concurrent.futures.Executor, "
                f"not {executor!r:.80}"
            )


def _connect(address: str) -> Any:
    distributed = import_extra("distributed", "dask", "converting on a cluster")
    place = {"scheduler_file" if address.endswith(".json") else "address": address}
    try:
        return distributed.Client(**place, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"can't reach a Dask scheduler at {address}: {error}") from error


def _fastimg_task(task: Callable[[], object], versions: dict[str, str], shared_folder: str | None) -> object:
    """Runs on a worker, where its name labels the task."""
    installed = library_versions()
    if mismatches := [
        f"{name} {installed.get(name)}, not {versions[name]}"
        for name in versions
        if installed.get(name) != versions[name]
    ]:
        raise UsageError(f"a worker has {'; '.join(mismatches)}. Install the same versions everywhere.")
    if shared_folder is not None and not os.path.isdir(shared_folder):
        raise StoreError(
            f"a worker can't see {shared_folder}. The destination must be on a filesystem that all workers "
            "have at that path, or on an object store."
        )
    return task()
