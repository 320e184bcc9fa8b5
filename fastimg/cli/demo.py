"""`fastimg demo`: converts, reads and augments the bundled sample, offline and without torch."""

import io
import random
import tempfile
import timeit
from collections.abc import Callable
from importlib.resources import as_file, files
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq
from PIL import Image, ImageOps

import fastimg
from fastimg import augment

_BATCH, _PADDING = 250, 4


def run_demo() -> None:
    sample = files("fastimg") / "sample" / "fashion-mnist.parquet"
    with as_file(sample) as parquet, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        click.echo("Converting a sample of Fashion-MNIST, stored as Hugging Face does: PNGs in parquet.\n")
        path = Path(folder) / "fashion-mnist.zarr"
        click.echo(fastimg.convert(parquet, path, progress=False))
        store = fastimg.open(path)
        pngs = [row["bytes"] for row in pq.read_table(parquet)["image"].to_pylist()]
        _compare_items(store, pngs)
        _compare_epochs(store, pngs)
    click.echo("\nNow your own data: fastimg convert SOURCE DEST")


def _compare_items(store: "fastimg.Store", pngs: list[bytes]) -> None:
    def decode(row: int) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(pngs[row])))

    rows = range(len(store))
    if not all(np.array_equal(store[row]["image"], decode(row)) for row in rows):
        raise click.ClickException("the store's pixels differ from Pillow's")
    click.echo(
        f"\nAll {len(rows):,} images read back equal to Pillow's. Row 0, {store['label'].classes[store[0]['label']]}:\n"
    )
    for line in store[0]["image"][::2]:
        click.echo("    " + "".join(" .:-=+*#%@"[int(value) * 10 // 256] for value in line))

    def decode_each() -> None:
        for row in rows:
            decode(row)

    def read_each() -> None:
        for row in rows:
            store[row]

    click.echo("\nReading each image")
    _print_timings(len(rows), {"Pillow, from the PNGs": decode_each, "store[i]": read_each})


def _compare_epochs(store: "fastimg.Store", pngs: list[bytes]) -> None:
    (mean,), (std,) = store.channel_stats()
    side = store["image"][0].shape[0]

    def with_pillow(png: bytes) -> np.ndarray:
        # Pillow fills what a crop takes from beyond the image with black.
        left, top = random.randint(-_PADDING, _PADDING), random.randint(-_PADDING, _PADDING)
        image = Image.open(io.BytesIO(png)).crop((left, top, left + side, top + side))
        return np.asarray(ImageOps.mirror(image) if random.random() < 0.5 else image)

    def pillow_epoch() -> None:
        order = random.sample(pngs, len(pngs))
        for start in range(0, len(order), _BATCH):
            batch = np.stack([with_pillow(png) for png in order[start : start + _BATCH]])
            _ = (batch.astype(np.float32) / 255 - mean) / std

    steps = [
        augment.RandomCrop(side, padding=_PADDING),
        augment.RandomHorizontalFlip(),
        augment.ToDtype("float32", scale=True),
        augment.Normalize(mean, std),
    ]
    loader = fastimg.Loader(store, _BATCH, shuffle=True, transform=steps, threads=1)

    def fused_epoch() -> None:
        for _ in loader:
            pass

    click.echo("\nA shuffled epoch with a random crop, a flip and normalising, on one core")
    fused_epoch()  # which compiles the kernels, the first time on a machine
    _print_timings(len(store), {"Pillow, from the PNGs": pillow_epoch, "fastimg.Loader": fused_epoch})


def _print_timings(images: int, loops: dict[str, Callable[[], None]]) -> None:
    """Times two loops in turn, and prints their medians."""
    rounds = [[timeit.timeit(loop, number=1) / images for loop in loops.values()] for _ in range(5)]
    (theirs, ours), (slow, fast) = loops, np.median(rounds, axis=0)
    click.echo(f"  {theirs:22}{slow * 1e6:8.2f} µs an image")
    click.echo(f"  {ours:22}{fast * 1e6:8.2f} µs an image, {slow / fast:.0f}× as fast")
