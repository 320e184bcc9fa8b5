"""Where a conversion's tasks run: on this process's threads, on the caller's executor, or on a Dask cluster."""

import io
import os
import pickle
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import xxhash
from PIL import Image

from fastimg import version
from fastimg.conversion.parts import CorruptScratch, part_file
from fastimg.decoding.decoder import decoder_versions
from fastimg.errors import Error, StoreError, UsageError, import_extra
from fastimg.format.folder import Folder
from fastimg.options import Options
from fastimg.sources.python.values import image_from_state, image_state, with_images_loaded
from fastimg.sources.rows import Field, Part, Rows
from fastimg.system.threads import run_in_order

_CONNECT_SECONDS = 10
_TaskT = TypeVar("_TaskT", bound=Callable[[], object])


class DaskClient(Protocol):
    """The part of `distributed.Client` that a conversion uses. Dask is optional, so it isn't imported."""

    def get_executor(self, *, pure: bool) -> Executor: ...
    def nthreads(self) -> dict[str, int]: ...


AnyExecutor = Executor | DaskClient | str
"""A string is the address or the file of a Dask scheduler."""


def library_versions() -> dict[str, str]:
    """The versions of everything that can change a store's bytes."""
    return {
        **decoder_versions(),
        "fastimg": version.VERSION,
        "numpy": np.__version__,
        "pyarrow": pa.__version__,
    }


class Workers:
    """Runs tasks on threads of this process, and yields their results in order."""

    are_processes = False

    def __init__(self, pool: Executor, count: int) -> None:
        self._pool = pool
        self._count = count

    def count(self) -> int:
        return self._count

    def run(
        self, tasks: Iterable[_TaskT], shared_folder: str | None
    ) -> Generator[tuple[_TaskT, Any], None, None]:
        return run_in_order(self._pool.submit, tasks, lambda: self._count + 2)


class _ProcessWorkers(Workers):
    """Workers in other processes: tasks are pickled, and only files are shared."""

    are_processes = True

    def run(
        self, tasks: Iterable[_TaskT], shared_folder: str | None
    ) -> Generator[tuple[_TaskT, Any], None, None]:
        def submit(task: _TaskT) -> Future[object]:
            return self._pool.submit(_fastimg_task, task, versions, shared_folder)

        versions = library_versions()
        try:
            # Submit more tasks ahead than for threads, as results are taken in order and workers differ in speed.
            yield from run_in_order(submit, tasks, lambda: 4 * self.count() + 2)
        except (Error, OSError):
            raise
        except Exception as error:  # a worker that died again and again, or a scheduler that is gone
            raise StoreError(f"the workers failed: {type(error).__name__}: {error}") from error


class _DaskWorkers(_ProcessWorkers):
    def __init__(self, client: DaskClient) -> None:
        super().__init__(client.get_executor(pure=False), 0)
        self._client = client
        self._asked = -float("inf")

    def count(self) -> int:
        """Workers come and go, as a batch system starts them."""
        if time.monotonic() > self._asked + 2:
            self._count, self._asked = sum(self._client.nthreads().values()), time.monotonic()
        return self._count


@contextmanager
def workers_of(executor: AnyExecutor | None, options: Options) -> Iterator[Workers]:
    with ExitStack() as stack:
        if executor is None:
            executor = stack.enter_context(ThreadPoolExecutor(options.workers, "fastimg-convert"))
        elif isinstance(executor, str):
            executor = stack.enter_context(_connect(executor))
        if isinstance(executor, Executor):
            kind = Workers if isinstance(executor, ThreadPoolExecutor) else _ProcessWorkers
            yield kind(executor, options.workers)
        elif hasattr(executor, "get_executor"):
            cluster = _DaskWorkers(executor)
            if options.progress and not cluster.count():
                print("fastimg: the scheduler has no workers yet; waiting for some", file=sys.stderr)
            yield cluster
        else:
            raise UsageError(
                "executor must be a Dask Client, a scheduler's address or a concurrent.futures.Executor, "
                f"not {executor!r:.80}"
            )


def _connect(address: str) -> AbstractContextManager[DaskClient]:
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


# ---- Sending in-memory rows to another process, through a scratch file instead of the scheduler ----

_MIN_SPOOLED_BYTES = 16


def spool_file(number: int) -> str:
    return part_file(number, "spool")


def sendable(part: Part, fields: list[Field], scratch: Folder, number: int) -> Part:
    """The part in a form that another process can read."""
    if not part.in_memory or part.read_in_other_process is not None:
        return Part(part.split, part.read_in_other_process or part.read)
    outline, content = io.BytesIO(), io.BytesIO()
    _Splitter(outline, content).dump([with_images_loaded(rows, fields) for rows in part.read()])
    scratch.write(spool_file(number), written := content.getvalue())
    spooled = _Spooled(scratch, spool_file(number), xxhash.xxh3_64_intdigest(written), outline.getvalue())
    return replace(part, read=spooled.read)


@dataclass(frozen=True)
class _Spooled:
    """`outline`, the pickle, travels with the task. The file holds only raw bytes, so nothing on disk is unpickled."""

    scratch: Folder
    name: str
    checksum: int
    outline: bytes

    def read(self) -> list[Rows]:
        content = self.scratch.read(self.name)
        if xxhash.xxh3_64_intdigest(content) != self.checksum:
            raise CorruptScratch(self.scratch.path(self.name))
        return _Joiner(self.outline, content).load()


class _Splitter(pickle.Pickler):
    """Pickles into `outline`, but diverts long byte strings to `content`."""

    def __init__(self, outline: IO[bytes], content: IO[bytes]) -> None:
        super().__init__(outline, protocol=4)  # this protocol pickles an array's data as bytes
        self._content = content

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        if type(value) is not bytes or len(value) < _MIN_SPOOLED_BYTES:
            return None
        return self._content.tell(), self._content.write(value)

    def reducer_override(self, value: object) -> Any:
        return (image_from_state, image_state(value)) if isinstance(value, Image.Image) else NotImplemented


class _Joiner(pickle.Unpickler):
    """Undoes `_Splitter`."""

    def __init__(self, outline: bytes, content: bytes) -> None:
        super().__init__(io.BytesIO(outline))
        self._content = content

    def persistent_load(self, place: tuple[int, int]) -> bytes:
        return self._content[place[0] : sum(place)]
