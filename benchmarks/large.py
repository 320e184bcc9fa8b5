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
import time
import urllib.request
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import fastimg
from benchmarks import mnist_data, photo_data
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
    seconds = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n{title}: {size / 2**30:.1f} GiB, {rows:,} rows, a window of {window} chunks")
    print(f"  the disk reads {size / seconds['disk'] / 1e6:.0f} MB/s")
    print(f"  a cold full shuffle gives {some / seconds['full']:,.0f} img/s")
    for name, make in makers.items():
        gain = ratio(times, "full", name)[0] * rows / some
        print(f"  {name}: {rows / seconds[name]:,.0f} img/s, {gain:.1f}× a full shuffle")
        print_target("share of the disk's rate", ratio(times, "disk", name)[0], least=0.8)
        evict(path)
        resident = []
        read = bytes_read(
            resident.append(resident_bytes(path))
            for n, _ in enumerate(make())
            if n % (rows // batch_size // 40) == 0
        )
        print_target("most resident, in windows", max(resident) / (window * CHUNK_BYTES), most=2)
        print_target("bytes read, in stores", read / size, most=1.1)
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        evict(path)
        read = sum(pool.map(partial(rank_bytes, path, batch_size, window // 4), range(4), 1))
    print_target("bytes read by four ranks, in stores", read / size, most=1.2)


@contextmanager
def served(folder, latency):
    command = [sys.executable, "-m", "benchmarks.file_server", str(folder), str(latency)]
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
        times = interleaved({"near": partial(epoch, near), "far": partial(epoch, far)}, rounds + 1, empty)
        before = int(urllib.request.urlopen(f"{far}/sent").read())
        epoch(far)
        again = int(urllib.request.urlopen(f"{far}/sent").read()) - before
    rate = len(fastimg.open(path)) / statistics.median(times["near"])
    print(f"\nOver HTTP on loopback, into an empty cache: {rate:,.0f} img/s")
    print_target(
        "share of that rate with 30 ms added to each request", ratio(times, "near", "far")[0], least=0.8
    )
    print_target("bytes downloaded by a second epoch", again, most=0, unit="")


def start(work):
    fastimg.convert({"image": np.zeros((10**8, 1, 1), np.uint8)}, work / "long", progress=False)
    store, started = fastimg.open(work / "long"), time.perf_counter()
    next(iter(fastimg.Loader(store, 256, "chunks")))
    print("\n100 million rows")
    print_target("time to the first batch", time.perf_counter() - started, most=1, unit=" s")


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
    for sizing, windows in ((layout.SIZING, (1, 4, 16)), (layout.Sizing(60 * 784), (4, 16, 64, 256))):
        layout.SIZING, usual = sizing, layout.SIZING
        for name, seed in (("sorted", None), ("shuffled", 0)):
            fastimg.convert(
                (images[order], labels[order]), work / name, shuffle=seed, overwrite=True, progress=False
            )
        layout.SIZING = usual
        chunks = fastimg.open(work / "sorted")["image"].spec.data.chunks
        print(f"\nTest accuracy after 2 epochs, mean of 3 seeds; {chunks} chunks")
        print(f"  {'':14}sorted by class   after --shuffle")
        orders = {
            "no shuffle": {},
            **{f"chunks={k}": {"shuffle": "chunks", "chunks": k} for k in windows},
            "full shuffle": {"shuffle": True},
        }
        for title, how in orders.items():
            means = [
                statistics.mean(accuracy(work / name, test, seed, **how) for seed in range(3))
                for name in ("sorted", "shuffled")
            ]
            print(f"  {title:14}{means[0]:14.1f}%{means[1]:17.1f}%")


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
        if {"cold", "remote"} & set(arguments.only):
            columns = rng.integers(0, 256, (600_000, 32, 32, 3), np.uint8), rng.integers(0, 10, 600_000)
            fastimg.convert(columns, work / "small", progress=False)
            del columns
        if "cold" in arguments.only:
            cold("Random pixels of CIFAR's size", work / "small", 256, arguments.rounds)
            corpus = photo_data.make_corpus(arguments.photos, work / "corpus", arguments.count)
            fastimg.convert(
                [corpus, corpus], work / "photos", resize=photo_data.SHORTER_SIDE, shuffle=0, progress=False
            )
            cold("Photos", work / "photos", 64, arguments.rounds)
        if "remote" in arguments.only:
            remote(work / "small", work, arguments.rounds)
        if "start" in arguments.only:
            start(work)
        if "quality" in arguments.only:
            quality(mnist_data.find_data(arguments.idx)[0], work)


if __name__ == "__main__":
    main()
