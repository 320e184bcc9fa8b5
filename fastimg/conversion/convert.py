"""`fastimg.convert`: checks the destination, and runs the job."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from fastimg.conversion.append import ExistingStore
from fastimg.conversion.dry_run import sampled_report
from fastimg.conversion.job import Job
from fastimg.conversion.report import Report
from fastimg.conversion.workers import AnyExecutor
from fastimg.errors import DataWarning, StoreError, UsageError
from fastimg.format.publish import Build
from fastimg.network.filesystems import StorageOptions, is_url
from fastimg.options import ConvertOptions, Options, shows_options
from fastimg.sources.detect import open_source
from fastimg.sources.remote import Session
from fastimg.store.files import is_store


@shows_options
def convert(
    source: object,
    destination: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    append: bool = False,
    dry_run: bool = False,
    executor: AnyExecutor | None = None,
    storage_options: StorageOptions | None = None,
    source_storage_options: StorageOptions | None = None,
    **options: Unpack[ConvertOptions],
) -> Report:
    """Decodes `source` once, into a store at `destination`. After a crash, the same call resumes.

    Args:
        source: A folder, archive, table, URL or Hub id; a list of those, or a dict with one for each split; or a
            Python object such as a dataset, a `Store` or a dict of columns.
        destination: A new path, or a fresh prefix of an object store.
        overwrite: Replace a fastimg store, once the new one is complete.
        append: Add rows or splits to a store, in one step at the end.
        dry_run: Only report what would be written. It needs no destination.
        executor: A Dask `Client`, a scheduler's address or a `concurrent.futures.Executor`, in place of threads.
        storage_options: For fsspec: for the destination if that is a URL, and otherwise for the source.
        source_storage_options: For fsspec, for the source in either case.
        split: Only this split or a slice such as "train[:10%]", or the name for a source that has none.
        columns: Only these columns.
        pixels: "raw" (the default) stores decoded pixels, "original" the source's files, and "jpeg" new JPEGs.
        quality: The JPEG quality for `pixels="jpeg"`; by default 95.
        keep_encoded: Also keep the original files, byte for byte.
        mode: A Pillow mode for every image that is not a mask.
        resize: The shorter side, or `(height, width)`.
        enlarge: False lets `resize` only shrink.
        max_size: A limit on the longer side.
        interpolation: The filter for resizing; by default "bilinear". Masks always get "nearest".
        masks: Columns that hold class ids.
        classes: Class names, in the order of their labels.
        metadata: A list or table that selects, orders and labels image files.
        layout: A path pattern such as "{split}/{label}/*.jpg", or a dict with one for each column.
        annotations: COCO JSON, or a folder of Pascal VOC XML or YOLO text; or a dict with one for each split.
        boxes: Where a table's boxes are, such as "objects.bbox", or four columns as in "xmin,ymin,xmax,ymax".
        box_format: What their numbers mean: "xyxy", "xywh" or "cxcywh", after "relative_" if they are fractions.
        encoding: The text encoding of lists, texts and file names that are not Unicode.
        limit: Only this many rows, spread over each split.
        exif: False leaves EXIF orientation unapplied.
        on_error: "raise" (the default) or "skip", for an unreadable image or a faulty annotation.
        shuffle: A seed: store the rows in a random order.
        config: The config of a Hub dataset.
        revision: A branch, tag or commit of a Hub dataset.
        token: A Hub token; by default `HF_TOKEN` or your saved login.
        max_pixels: The most pixels in one image; by default 250 million.
        max_member_bytes: The most bytes in one file of a folder or archive; by default 2 GiB.
        max_metadata_bytes: The most bytes in a list or table of labels; by default 2 GiB.
        workers: Threads; by default one for each core.
        progress: False shows no progress on stderr.

    Example:
        report = fastimg.convert("photos", "photos.zarr", resize=256, shuffle=0)
        print(report)
    """
    started = time.perf_counter()
    is_upload = is_url(str(destination).removeprefix("file://"))
    given: dict[str, object] = {**options}
    given["storage_options"] = source_storage_options or (None if is_upload else storage_options)
    parsed = Options.parse(given)
    given |= {"metadata": parsed.metadata}  # an iterator can be read only once
    if overwrite and append:
        raise UsageError("overwrite and append exclude each other")
    with Session(parsed.credentials(), "source_storage_options" if is_upload else "storage_options").active():
        if dry_run:
            path = "" if destination is None else _build_at(destination, storage_options).destination
            if path and not is_url(path) and _check_destination(path, overwrite or append) and append:
                parsed = ExistingStore.at(path).fit_options(given)
            report = sampled_report(source, parsed, path)
        else:
            report = _write(
                source, _build_at(destination, storage_options), given, executor, overwrite, append
            )
    report.seconds = time.perf_counter() - started
    for warning in report.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return report


def _write(
    source: object,
    build: Build,
    options: dict[str, object],
    executor: AnyExecutor | None,
    overwrite: bool,
    append: bool,
) -> Report:
    path = build.destination
    # Refuse early, unless a build folder exists: after a crash, taking the lock first repairs the destination.
    if build.is_local and not os.path.lexists(build.root):
        _check_destination(path, overwrite or append)
    with writing(path), build.locked(wait=False):
        exists = build.is_local and _check_destination(path, overwrite or append)
        existing = (ExistingStore.at(path) if exists else ExistingStore()) if append else None
        parsed = existing.fit_options(options) if existing else Options.parse(options)
        opened = open_source(source, parsed)
        for source_path in map(os.path.realpath, opened.paths if overwrite else ()):
            if source_path.startswith(path + os.sep) and os.path.exists(source_path):
                raise UsageError(
                    f"the source {source_path} lies inside the destination {path}, and would be lost"
                )
        if existing:
            opened = existing.fit_source(opened, parsed)
        return Job(opened, parsed, build, executor, existing).run()


def _build_at(destination: object, storage_options: StorageOptions | None) -> Build:
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
        raise UsageError(f"the destination must be a path or a URL, not {destination!r:.80}")
    if is_url(path := os.fspath(destination).removeprefix("file://")):
        from fastimg.conversion.object_store import PrefixBuild

        return PrefixBuild(path, storage_options)
    return Build(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns an OSError into a StoreError that names `path`."""
    try:
        yield
    except OSError as error:
        failure = StoreError(f"can't write {path}: {error}")
        for note in getattr(error, "__notes__", ()):
            failure.add_note(note)
        raise failure from error


def _check_destination(path: str, may_change: bool) -> bool:
    """Raises if `path` must not be written. Returns whether it already holds a store."""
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
