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
from fastimg.access.store import Store
from fastimg.augment.builder import Step
from fastimg.errors import printable
from fastimg.loading.batches import stored_format
from fastimg.loading.chunks import exceeds_memory
from fastimg.store.base_store import originals_of
from fastimg.store.columns.base import Column, decoded_row_bytes, describe
from fastimg.store.paging import page_in
from fastimg.store.roles import image_column
from fastimg.system.threads import allowed_threads
from fastimg.system.units import counted

Case = Callable[[], Iterator[int]]
"""Starts an endless loop, which yields the number of images after each step."""
_ROUNDS = 3
_SAMPLE_ROWS = 256
_MIN_PHOTO_SIDE = 128
_CROP = 224


def run_bench(
    store: Store,
    column: str | None,
    batch_size: int | None,
    seconds: float,
    as_json: bool,
    recipe: str | None,
) -> None:
    column = column or image_column(store, "--column")
    images = store[column]
    if images.spec.kind not in ("image", "mask") or images.spec.starts or not len(store):
        raise fastimg.UsageError(f"bench needs rows with one image each, and {store.path} has {images!r}")
    is_photo = decoded_row_bytes(images) >= 3 * _MIN_PHOTO_SIDE**2
    by_chunks = images.files.is_remote or exceeds_memory(store[name] for name in store.columns)
    if not by_chunks and (everything := images.extent(0, len(store) - 1)):
        page_in(everything)
    rows = (
        np.arange(min(len(store), _SAMPLE_ROWS))
        if by_chunks
        else np.random.default_rng(0).permutation(len(store))
    )
    batch_size = batch_size or (64 if is_photo else 256)
    decoding, files = _files(store, column, rows[:_SAMPLE_ROWS].tolist(), is_photo)
    shuffle = "chunks" if by_chunks else True
    if recipe is None:
        cases = {decoding: lambda: _decode(files, np.asarray)} if files else {}
        cases["store[i]"] = lambda: _visit(store, rows[: 1 << 16].tolist())
        for name, steps in _pipelines(images, is_photo).items():
            options: dict[str, Any] = {"transform": steps, "image": column, "channels_first": bool(steps)}
            cases[f"Loader, {name}"] = _epochs(fastimg.Loader(store, batch_size, shuffle, **options), column)
    else:
        transform, loader = _recipe_loader(store, column, recipe, batch_size, shuffle)
        decoding = decoding.replace("Pillow", "Pillow and torchvision")
        cases = {decoding: lambda: _decode(files, lambda image: transform(image.convert("RGB")))}
        cases["Loader"] = _epochs(loader, column)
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
        "recipe": recipe,
        "threads": allowed_threads(),
        "batch_size": batch_size,
        "shuffle": "chunks" if by_chunks else "full",
        "images_per_second": {name: [rates[name] for rates in rounds] for name in cases},
    }
    click.echo(json.dumps(result, indent=2) if as_json else _table(result, decoding))


def _files(store: Store, column: str, rows: list[int], is_photo: bool) -> tuple[str, list[bytes]]:
    """The baseline's label and the files that it decodes: the originals, or else the rows encoded anew."""
    if originals_of(store, column) is not None:
        originals = (store.encoded(row, column) for row in rows)
        return "Pillow on the originals, one core", [file for file in originals if isinstance(file, bytes)]
    first, files = store[column][0], []
    kind = "JPEG" if is_photo and first.dtype == np.uint8 and first.shape[2:] in ((), (3,)) else "PNG"
    try:
        for row in rows:
            Image.fromarray(store[column][row]).save(file := io.BytesIO(), kind, quality=90)
            files.append(file.getvalue())
    except (TypeError, OSError):  # pixels that no such file can hold
        files = []
    return f"Pillow on {kind}s made from the store, one core", files


def _pipelines(images: Column, is_photo: bool) -> dict[str, list[Step] | None]:
    pipelines: dict[str, list[Step] | None] = {"as stored": None}
    if (format := stored_format(images)) is not None and format.is_picture:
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
            name = f"{type(crop).__name__}, flip, normalise"
            pipelines[name] = [crop, augment.RandomHorizontalFlip(), *scaling]
    if None in images.shape and len(pipelines) > 1:  # such a batch is only views, so no pixel is read
        del pipelines["as stored"]
    return pipelines


def _recipe_loader(
    store: Store, column: str, recipe: str, batch_size: int, shuffle: bool | str
) -> tuple[Callable[[Image.Image], object], "fastimg.Loader"]:
    from fastimg.torch.recipes import named_recipe

    transform, images = named_recipe(recipe), store[column]
    if (images.spec.role, images.dtype, images.spec.channels) != ("image", np.uint8, 3):
        raise fastimg.UsageError(
            f"the recipes take RGB images, and {store.path} has {describe(images.spec)}. Convert with --mode RGB"
        )
    others = [name for name in store.columns if name != column]
    dataset = fastimg.FastImageDataset(store.remove_columns(others), transform=transform, as_dict=True)
    return transform, fastimg.Loader(dataset, batch_size, shuffle)


def _decode(files: list[bytes], use: Callable[[Image.Image], object]) -> Iterator[int]:
    for file in itertools.cycle(files):
        use(Image.open(io.BytesIO(file)))
        yield 1


def _visit(store: Store, rows: list[int]) -> Iterator[int]:
    while True:
        for row in rows:
            store[row]
        yield len(rows)


def _epochs(loader: "fastimg.Loader", column: str) -> Case:
    def rows(images: Any) -> int:
        is_views = isinstance(images, list) and not isinstance(loader.dataset, Store)
        return len(images[0] if is_views else images)

    return lambda: (rows(batch[column]) for _ in itertools.count() for batch in loader)


def _rate(case: Case, seconds: float) -> float:
    steps, done = case(), 0
    next(steps)  # compiles, and fills the window
    started = time.perf_counter()
    while not done or time.perf_counter() < started + seconds:
        done += next(steps)
    return done / (time.perf_counter() - started)


def _table(result: dict[str, Any], decoding: str) -> str:
    rates, threads = result["images_per_second"], result["threads"]
    is_by_chunks = result["shuffle"] == "chunks"
    place = "shuffled by chunks, from wherever it lies" if is_by_chunks else "shuffled, in memory"
    title = f"{result['path']} [{result['split']}]: {counted(result['rows'], 'row')}, {result['images']}"
    lines = [printable(title)]
    if result["recipe"]:
        lines.append(f"The {result['recipe']} recipe. An image counts once, however many views it has.")
    lines.append(f"Batches of {result['batch_size']} on {counted(threads, 'thread')}, {place}\n")
    width = max(map(len, rates))
    lines.append(f"  {'':{width}}  {'images/s':>11}  range")
    for name, samples in rates.items():
        line = f"  {name:{width}}  {statistics.median(samples):11,.0f}  {min(samples):,.0f} to {max(samples):,.0f}"
        if decoding in rates and name.startswith("Loader"):
            gain = statistics.median(a / (b * threads) for a, b in zip(samples, rates[decoding], strict=True))
            against = "that" if result["recipe"] else "decoding alone"
            line += f"; {gain:,.1f}× {against} on {counted(threads, 'core')}"
        lines.append(line)
    if "made from" in decoding:
        lines.append("\nThe store keeps no originals. Larger ones would decode more slowly than these files.")
    return "\n".join(lines)
