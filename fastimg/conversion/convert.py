"""`fastimg.convert`: checks the destination, and runs the job."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastimg.conversion.base import Base
from fastimg.conversion.job import Job
from fastimg.conversion.report import Report
from fastimg.errors import DataWarning, StoreError, UsageError
from fastimg.format.publish import Build
from fastimg.options import Options
from fastimg.sources.detect import open_source
from fastimg.store.files import is_store


def convert(
    source: Any,
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    append: bool = False,
    executor: Any = None,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Decodes `source` once, into a store at `destination`. After a crash, the same call resumes.

    `overwrite` replaces a fastimg store, and `append` adds rows or splits to one, in one step at the end.
    `executor` is a Dask `Client`, a scheduler's address, or a `concurrent.futures.Executor`.
    docs/reference.md lists the sources and the other options.
    """
    started = time.perf_counter()
    parsed = Options.parse(options)
    if overwrite and append:
        raise UsageError("overwrite and append exclude each other")
    build = _build_at(destination, storage_options)
    path = build.destination
    if build.is_local and not os.path.lexists(build.root):  # else a crash may have left it to be put right
        _check_destination(path, overwrite or append)
    with writing(path), build.locked(wait=False):
        exists = build.is_local and _check_destination(path, overwrite or append)
        base = (Base.at(path) if exists else Base()) if append else None
        parsed = Options.parse(base.fit_options(options)) if base else parsed
        opened = open_source(source, parsed)
        for own in map(os.path.realpath, opened.paths if overwrite else ()):
            if own.startswith(path + os.sep) and os.path.exists(own):
                raise UsageError(f"the source {own} lies inside the destination {path}, and would be lost")
        report = Job(base.fit_source(opened, parsed) if base else opened, parsed, build, executor, base).run()
    report.seconds = time.perf_counter() - started
    for warning in report.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return report


def _build_at(destination: Any, storage_options: dict[str, Any] | None) -> Build:
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
        raise UsageError(f"the destination must be a path or a URL, not {destination!r:.80}")
    if "://" in (path := os.fspath(destination).removeprefix("file://")):
        from fastimg.conversion.object_store import PrefixBuild

        return PrefixBuild(path, storage_options)
    return Build(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failure = StoreError(f"can't write {path}: {error}")
        for note in getattr(error, "__notes__", ()):
            failure.add_note(note)
        raise failure from error


def _check_destination(path: str, may_change: bool) -> bool:
    """Returns whether there is a store."""
    if not os.path.lexists(path):
        return False
    if not is_store(path):
        raise UsageError(
            f"{path} already exists and is not a fastimg store, so it is never replaced. Choose a new path."
        )
    if not may_change:
        raise UsageError(
            f"{path} already exists. To replace it, use overwrite=True (--overwrite); "
            "to add to it, append=True (--append)."
        )
    return True
