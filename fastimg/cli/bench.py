"""`fastimg bench`: what a store delivers on this machine, beside decoding its originals."""

import io
import itertools
import json
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np
from PIL import Image

import fastimg
from fastimg import augment
from fastimg.augment.builder import Step
from fastimg.augment.threads import allowed_threads
from fastimg.loading.batches import stored_format
from fastimg.loading.chunks import exceeds_memory
from fastimg.store.columns import describe, row_bytes
from fastimg.store.paging import extent_of, page_in
from fastimg.store.store import Store, image_column, originals_of
from fastimg.units import counted

Case = Callable[[], Iterator[int]]
"""Works without end, and yields the number of images after each step."""
_ROUNDS = 3
_SAMPLE_ROWS = 256
_LEAST_PHOTO_SIDE = 128
_CROP = 224


def run_bench(
    store: Store, column: str | None, batch_size: int | None, seconds: float, as_json: bool
) -> None:
    column = column or image_column(store, "--column")
    images = store[column]
    if images.spec.kind not in ("image", "mask") or images.spec.starts or not len(store):
        raise fastimg.UsageError(f"bench needs rows with one image each, and {store.path} has {images!r}")
    is_photo = row_bytes(images) >= 3 * _LEAST_PHOTO_SIDE**2
    by_chunks = images.files.is_remote or exceeds_memory(store[name] for name in store.columns)
    if not by_chunks and (everything := extent_of(images, 0, len(store) - 1)):
        page_in(everything)
    rows = (
        np.arange(min(len(store), _SAMPLE_ROWS))
        if by_chunks
        else np.random.default_rng(0).permutation(len(store))
    )
    batch_size = batch_size or (64 if is_photo else 256)
    decoding, files = _files(store, column, rows[:_SAMPLE_ROWS].tolist(), is_photo)
    cases = {decoding: lambda: _decode(files)} if files else {}
    cases["store[i]"] = lambda: _visit(store, rows[: 1 << 16].tolist())
    for name, steps in _pipelines(images, is_photo).items():
        options: dict[str, Any] = {"transform": steps, "image": column, "channels_first": bool(steps)}
        cases[f"Loader, {name}"] = _epochs(
            fastimg.Loader(store, batch_size, "chunks" if by_chunks else True, **options), column
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastimg.DataWarning)  # advice about training
        rounds = [
            {name: _rate(case, seconds / _ROUNDS) for name, case in cases.items()} for _ in range(_ROUNDS)
        ]
    result = {
        "path": store.path,
        "split": store.split,
        "rows": len(store),
        "images": describe(images.spec),
        "threads": allowed_threads(),
        "batch_size": batch_size,
        "shuffle": "chunks" if by_chunks else "full",
        "images_per_second": {name: [own[name] for own in rounds] for name in cases},
    }
    click.echo(json.dumps(result, indent=2) if as_json else _table(result, decoding))


def _files(store: Store, column: str, rows: list[int], is_photo: bool) -> tuple[str, list[bytes]]:
    if originals_of(store, column) is not None:
        return "Pillow on the originals, one core", [store.encoded(row, column) for row in rows]
    first, files = store[column][0], []
    kind = "JPEG" if is_photo and first.dtype == np.uint8 and first.shape[2:] in ((), (3,)) else "PNG"
    try:
        for row in rows:
            Image.fromarray(store[column][row]).save(file := io.BytesIO(), kind, quality=90)
            files.append(file.getvalue())
    except (TypeError, OSError):  # pixels that no such file can hold
        files = []
    return f"Pillow on {kind}s made from the store, one core", files


def _pipelines(images: Any, is_photo: bool) -> dict[str, list[Step] | None]:
    pipelines: dict[str, list[Step] | None] = {"as stored": None}
    if (format := stored_format(images)) is not None:
        height, width = images[0].shape[:2]
        size = (_CROP, _CROP) if is_photo else (height, width)
        is_resized = (is_photo or None in images.shape) and format.channels % 2
        if is_resized or None not in images.shape:
            crop = (
                augment.RandomResizedCrop(size)
                if is_resized
                else augment.RandomCrop((height, width), padding=4)
            )
            scaling = [augment.ToDtype("float32", scale=True), augment.Normalize(0.5, 0.25)]
            pipelines[f"{type(crop).__name__}, flip, normalise"] = [
                crop,
                augment.RandomHorizontalFlip(),
                *scaling,
            ]
    if None in images.shape and len(pipelines) > 1:  # as stored, a batch would be views that nobody has read
        del pipelines["as stored"]
    return pipelines


def _decode(files: list[bytes]) -> Iterator[int]:
    for file in itertools.cycle(files):
        np.asarray(Image.open(io.BytesIO(file)))
        yield 1


def _visit(store: Store, rows: list[int]) -> Iterator[int]:
    while True:
        for row in rows:
            store[row]
        yield len(rows)


def _epochs(loader: Any, column: str) -> Case:
    return lambda: (len(batch[column]) for _ in itertools.count() for batch in loader)


def _rate(case: Case, seconds: float) -> float:
    steps, done = case(), 0
    next(steps)  # compiles, and fills the window
    started = time.perf_counter()
    while not done or time.perf_counter() < started + seconds:
        done += next(steps)
    return done / (time.perf_counter() - started)


def _table(result: dict[str, Any], decoding: str) -> str:
    rates, threads = result["images_per_second"], result["threads"]
    place = (
        "shuffled by chunks, from wherever it lies"
        if result["shuffle"] == "chunks"
        else "shuffled, in memory"
    )
    lines = [
        f"{result['path']} [{result['split']}]: {counted(result['rows'], 'row')}, {result['images']}",
        f"Batches of {result['batch_size']} on {counted(threads, 'thread')}, {place}\n",
    ]
    width = max(map(len, rates))
    lines.append(f"  {'':{width}}  {'images/s':>11}  range")
    for name, own in rates.items():
        line = f"  {name:{width}}  {statistics.median(own):11,.0f}  {min(own):,.0f} to {max(own):,.0f}"
        if decoding in rates and name.startswith("Loader"):
            gain = statistics.median(a / (b * threads) for a, b in zip(own, rates[decoding], strict=True))
            line += f"; {gain:,.1f}× decoding alone on {counted(threads, 'core')}"
        lines.append(line)
    if "made from" in decoding:
        lines.append("\nThe store keeps no originals. Larger ones would decode more slowly than these files.")
    return "\n".join(lines)
