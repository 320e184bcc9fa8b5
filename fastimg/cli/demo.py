"""`fastimg demo`: the whole job on the sample in the package, offline and without torch."""

import io
import tempfile
import timeit
from importlib.resources import as_file, files
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import fastimg


def run_demo() -> None:
    sample = files("fastimg") / "sample" / "fashion-mnist.parquet"
    with as_file(sample) as parquet, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        click.echo("Converting a sample of Fashion-MNIST, stored as Hugging Face does: PNGs in parquet.\n")
        path = Path(folder) / "fashion-mnist.zarr"
        click.echo(fastimg.convert(parquet, path, progress=False))
        _compare(fastimg.open(path), [row["bytes"] for row in pq.read_table(parquet)["image"].to_pylist()])
    click.echo("\nNow your own data: fastimg convert SOURCE DEST")


def _compare(store: "fastimg.Store", pngs: list[bytes]) -> None:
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

    rounds = [
        [timeit.timeit(loop, number=1) / len(rows) for loop in (decode_each, read_each)] for _ in range(5)
    ]
    slow, fast = np.median(rounds, axis=0)
    click.echo(f"\n  decoding each PNG  {slow * 1e6:8.2f} µs an image")
    click.echo(f"  store[i]           {fast * 1e6:8.2f} µs an image, {slow / fast:.0f}× as fast")
