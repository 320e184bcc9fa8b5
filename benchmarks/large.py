"""Data larger than memory: cold epochs, remote stores, and what a chunked shuffle costs in accuracy. Linux only."""

import argparse
import itertools
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import urllib.request
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import fastimg
from benchmarks import SUPPORT, mnist_data, photo_data, tables
from benchmarks.disk import evict, read_in_order, resident_bytes
from benchmarks.peers import drain
from benchmarks.timing import interleaved, print_machine, print_target, ratio
from fastimg.augment import CenterCrop

CHUNK_BYTES = 2 << 20


def loader(path, batch_size, shuffle="chunks", **options):
    steps = [CenterCrop(224)] if batch_size == 64 else None
    return fastimg.Loader(fastimg.open(path), batch_size, shuffle, seed=0, transform=steps, **options)


def bytes_read(batches):
    before = psutil.Process().io_counters().read_bytes
    drain(batches)
    return psutil.Process().io_counters().read_bytes - before


def rank_bytes(path, batch_size, window, rank):
    return bytes_read(loader(path, batch_size, chunks=window, rank=rank, world_size=4))


def with_dataloader(path, batch_size, window):
    from torch.utils.data import DataLoader
    from torchvision import transforms

    dataset = fastimg.FastImageDataset(
        path, transform=transforms.CenterCrop(224) if batch_size == 64 else None
    )
    return DataLoader(dataset, batch_size, sampler=fastimg.ChunkShuffleSampler(dataset, window))


def cold(title, path, batch_size, rounds):
    size, rows = (
        sum(shard.stat().st_size for shard in Path(path, "train", "image").rglob("c.*")),
        len(fastimg.open(path)),
    )
    window = size // 10 // CHUNK_BYTES
    makers = {
        "Loader": partial(loader, path, batch_size, chunks=window),
        "DataLoader": partial(with_dataloader, path, batch_size, window),
    }
    # A store that really exceeds memory never warms up, so a full shuffle is timed only while this one is cold.
    some = size // 4 // CHUNK_BYTES

    def full_shuffle():
        store = fastimg.open(path).select(np.random.default_rng().choice(rows, some, replace=False))
        drain(fastimg.Loader(store, 1))

    cases = {"disk": partial(read_in_order, path), "full": full_shuffle}
    cases |= {name: lambda make=make: drain(make()) for name, make in makers.items()}
    interleaved(cases, 1)
    times = interleaved(cases, rounds, partial(evict, path))
    print(f"{title}: {size / 2**30:.1f} GiB, {rows:,} rows, a window of {window} chunks")
    print(f"  the disk reads {size / statistics.median(times['disk']) / 1e6:.0f} MB/s")
    lines = []
    for name, make in makers.items():
        evict(path)
        resident = []
        read = bytes_read(
            resident.append(resident_bytes(path))
            for n, _ in enumerate(make())
            if n % max(1, rows // batch_size // 40) == 0
        )
        gain, windows = ratio(times, "full", name)[0] * rows / some, max(resident) / (window * CHUNK_BYTES)
        cells = (
            tables.speed(times, "disk", name),
            tables.factor(gain),
            f"{windows:.1f} windows",
            f"{read / size:.2f}×",
        )
        lines.append([f"{title}, `{name}`", *cells])
        print_target(f"{name}'s share of the disk's rate", ratio(times, "disk", name)[0], least=0.8)
        print_target("most resident, in windows", windows, most=2)
        print_target("bytes read, in stores", read / size, most=1.1)
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        evict(path)
        read = sum(pool.map(partial(rank_bytes, path, batch_size, window // 4), range(4), 1))
    print_target("bytes read by four ranks, in stores", read / size, most=1.2)
    return [*lines, [f"{title}, four ranks together", "", "", "", f"{read / size:.2f}×"]]


@contextmanager
def served(folder, latency, rate=0):
    command = [sys.executable, SUPPORT / "file_server.py", str(folder), str(latency), str(rate)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()


def remote(path, work, rounds):
    os.environ["FASTIMG_CACHE"] = str(work / "cache")

    def empty():
        shutil.rmtree(work / "cache" / "remote", ignore_errors=True)
        os.sync()

    def epoch(address):
        drain(fastimg.Loader(fastimg.open(f"{address}/{path.name}"), 256, "chunks", chunks=32))

    with served(path.parent, 0) as near, served(path.parent, 0.03) as far:
        epoch(path.parent)  # loads the kernels
        fastimg.open(f"{near}/{path.name}")[0]  # and this imports what reading over HTTP needs
        times = interleaved({"near": partial(epoch, near), "far": partial(epoch, far)}, rounds, empty)
        before = int(urllib.request.urlopen(f"{far}/sent").read())
        epoch(far)
        again = int(urllib.request.urlopen(f"{far}/sent").read()) - before
    rows = [
        ["Into an empty cache", f"{tables.rate(times['near'], len(fastimg.open(path)))} img/s"],
        ["With 30 ms added to each request", f"{tables.speed(times, 'near', 'far')} that rate"],
        ["Chunks downloaded by a second epoch", f"{again:,} bytes"],
    ]
    tables.show("remote", ["CIFAR-size rows over HTTP on loopback", ""], rows)
    print_target(
        "share of the rate with 30 ms added to each request", ratio(times, "near", "far")[0], least=0.8
    )
    print_target("bytes downloaded by a second epoch", again, most=0, unit="")


def start(work):
    fastimg.convert({"image": np.zeros((10**8, 1, 1), np.uint8)}, work / "long", progress=False)
    store = fastimg.open(work / "long")
    (seconds,) = interleaved({"first": lambda: next(iter(fastimg.Loader(store, 256, "chunks")))}, 1)["first"]
    tables.show(
        "long",
        ["A chunked shuffle of", "Time to the first batch"],
        [["100 million rows", f"{seconds:.1f} s"]],
    )
    print_target("time to the first batch", seconds, most=1, unit=" s")


def accuracy(train, test, seed, **order):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    )
    batches = fastimg.Loader(fastimg.FastImageDataset(train), 256, seed=seed, **order)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 2 * len(batches))
    for images, labels in itertools.chain(batches, batches):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimizer.step()
        schedule.step()
    return 100 * float((model(torch.tensor(test[0]) / 255).argmax(1) == torch.tensor(test[1])).float().mean())


def quality(folder, work):
    from fastimg.format import layout

    (images, labels), test = mnist_data.read_idx_folder(folder), mnist_data.read_idx_folder(folder, ["t10k"])
    order = np.argsort(labels, kind="stable")
    warnings.simplefilter("ignore", fastimg.DataWarning)
    # Small chunks give this small set as many as a large store has, so that wide windows can be tried.
    with mock.patch.object(layout, "SIZING", layout.Sizing(60 * 784)):
        for name, seed in (("sorted", None), ("shuffled", 0)):
            fastimg.convert((images[order], labels[order]), work / name, shuffle=seed, progress=False)
    orders = {
        "No shuffle": {},
        **{f"{count} chunks": {"shuffle": "chunks", "chunks": count} for count in (4, 16, 64, 256)},
        "Full shuffle": {"shuffle": True},
    }

    def mean(name, how):
        return f"{statistics.mean(accuracy(work / name, test, seed, **how) for seed in range(3)):.1f}%"

    rows = [[title, mean("sorted", how), mean("shuffled", how)] for title, how in orders.items()]
    tables.show("shuffle-quality", ["Window", "Sorted by class", "After `convert --shuffle`"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["cold", "remote", "start", "quality"])
    arguments = parser.parse_args()
    print_machine("numpy", "fsspec")
    with tempfile.TemporaryDirectory() as temporary:
        work, rng = Path(temporary), np.random.default_rng(0)

        def random_store(rows):
            columns = rng.integers(0, 256, (rows, 32, 32, 3), np.uint8), rng.integers(0, 10, rows)
            fastimg.convert(columns, path := work / f"random-{rows}", progress=False)
            return path

        if "cold" in arguments.only:
            rows = cold("CIFAR-size rows", random_store(600_000), 256, arguments.rounds)
            photos = photo_data.make_store(
                photo_data.corpus(arguments.photos, arguments.count), work / "once"
            )
            fastimg.convert([photos, photos], work / "photos", shuffle=0, progress=False)
            rows += cold("Photos", work / "photos", 64, arguments.rounds)
            head = [
                "Cold epoch",
                "Of the disk's rate",
                "Against a full shuffle",
                "Most resident",
                "Bytes read",
            ]
            tables.show("cold", head, rows)
        if "remote" in arguments.only:
            remote(random_store(150_000), work, arguments.rounds)
        if "start" in arguments.only:
            start(work)
        if "quality" in arguments.only:
            quality(mnist_data.find_data(arguments.idx)[0], work)


if __name__ == "__main__":
    main()
