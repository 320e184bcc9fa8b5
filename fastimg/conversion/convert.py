"""`fastimg.convert`: checks the destination, and runs the job."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastimg.conversion.job import Job
from fastimg.conversion.report import Report
from fastimg.errors import DataWarning, StoreError, UsageError
from fastimg.format.publish import Build
from fastimg.options import Options
from fastimg.sources.detect import open_source
from fastimg.store.files import is_store


def convert(
    source: Any, destination: str | os.PathLike[str], *, overwrite: bool = False, **options: Any
) -> Report:
    """Decodes `source` once, into a new store at `destination`.

    `overwrite` replaces a fastimg store, and only once the new one is complete.
    docs/reference.md lists the sources and the other options.
    """
    started = time.perf_counter()
    parsed = Options.parse(options)
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
        raise UsageError(f"the destination must be a path, not {destination!r:.80}")
    if "://" in os.fspath(destination):
        raise UsageError(
            f"the destination {destination} must be a local path. Convert, and then copy the folder there."
        )
    path = os.path.realpath(os.path.expanduser(destination))
    _check_destination(path, overwrite)  # before the source, which may take long to fetch
    opened = open_source(source, parsed)
    for own in map(os.path.realpath, opened.paths):
        if own.startswith(path + os.sep) and os.path.exists(own):
            raise UsageError(f"the source {own} lies inside the destination {path}, and would be lost")
    build = Build(path)
    with writing(path), build.locked(wait=False):
        _check_destination(path, overwrite)
        report = Job(opened, parsed, build).run()
    report.seconds = time.perf_counter() - started
    for warning in report.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return report


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"can't write {path}: {error}") from error


def _check_destination(path: str, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if not is_store(path):
        raise UsageError(
            f"{path} already exists and is not a fastimg store, so it is never replaced. Choose a new path."
        )
    if not overwrite:
        raise UsageError(f"{path} already exists. To replace it, use overwrite=True (--overwrite).")
