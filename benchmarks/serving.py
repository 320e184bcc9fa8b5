"""What a script brings along: worker processes, `a + b`, a subclass, and `ImageFolder` with its import changed."""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms as T

import fastimg
from benchmarks import mnist_data, photo_data, tables
from benchmarks.memory import run_watched
from benchmarks.timing import interleaved, per_image, print_machine, print_target, ratio
from fastimg.system.cache_settings import cache_folder
from fastimg.torch.recipes import TO_TENSOR

PLAIN = "No workers"
SUBCLASS = "A subclass that adds the index"
PHOTO_STEPS = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *TO_TENSOR])


class WithIndex(fastimg.FastImageDataset):
    def __getitem__(self, index):
        return (*super().__getitem__(index), index)


def stacking(samples):
    return torch.stack([image for image, _ in samples]), torch.tensor([label for _, label in samples])


def epoch(loader):
    """Reads a value from each page of each batch, so that memory which isn't mapped yet shows its cost."""
    for batch in loader:
        batch[0].numpy().reshape(-1)[::1024].sum()


def time_epochs(loaders, rounds):
    cases = {}
    for name, loader in loaders.items():
        if loader.persistent_workers:
            epoch(loader)  # starts them
        elif not loader.num_workers:
            # After another case has forked, this process's first write to each page is slow.
            cases[name, "untimed"] = partial(epoch, loader)
        cases[name] = partial(epoch, loader)
    times = interleaved(cases, rounds)
    return per_image(
        {name: times[name] for name in loaders}, {name: len(own.sampler) for name, own in loaders.items()}
    )


def workers(count, persistent=True):
    return {"num_workers": count, "persistent_workers": persistent}


def photos(corpus, work, rounds):
    plain = fastimg.FastImageDataset(work / "photos.zarr", transform=PHOTO_STEPS)
    subclass = WithIndex(work / "photos.zarr", transform=PHOTO_STEPS)
    joined = plain.select(slice(0, None, 2)) + plain.select(slice(1, None, 2))
    folder = fastimg.ImageFolder(corpus, PHOTO_STEPS, resize=photo_data.SHORTER_SIDE, progress=False)
    full_size = fastimg.ImageFolder(corpus, PHOTO_STEPS, pixels="raw", progress=False)
    loader = partial(DataLoader, batch_size=64, shuffle=True)
    loaders = {
        PLAIN: loader(plain),
        "2 persistent workers": loader(plain, **workers(2)),
        "4 persistent workers": loader(plain, **workers(4)),
        "2 workers, started each epoch": loader(plain, **workers(2, False)),
        "4 workers, started each epoch": loader(plain, **workers(4, False)),
        "`a + b`": loader(joined),
        "`a + b`, 2 persistent workers": loader(joined, **workers(2)),
        SUBCLASS: loader(subclass),
        "That subclass, 2 persistent workers": loader(subclass, **workers(2)),
        "A `collate_fn` that calls `torch.stack`, 2 persistent workers": loader(
            plain, collate_fn=stacking, **workers(2)
        ),
        "`fastimg.ImageFolder` with `resize=256`, 2 persistent workers": loader(folder, **workers(2)),
        "`fastimg.ImageFolder` stored at full size, 2 persistent workers": loader(full_size, **workers(2)),
    }
    times = time_epochs(loaders, rounds)
    rows = [[name, tables.speed(times, PLAIN, name)] for name in loaders if name != PLAIN]
    tables.show("workers-photos", ["Photos", "Against a plain dataset with no workers"], rows)
    for name, least in (
        ("2 persistent workers", 0.7),
        ("4 persistent workers", 0.7),
        ("`a + b`", 0.7),
        (SUBCLASS, 0.5),
    ):
        print_target(name, ratio(times, PLAIN, name)[0], least=least)


def small(images, labels, work, rounds):
    steps = T.Compose(
        [T.RandomCrop(28, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize((0.286,), (0.353,))]
    )
    theirs = mnist_data.as_torchvision(images, labels, work, transform=steps)
    fastimg.convert(theirs.raw_folder, work / "small.zarr", split="train", progress=False)
    ours, half = fastimg.FastImageDataset(work / "small.zarr", transform=steps), len(images) // 2
    loader = partial(DataLoader, batch_size=256, shuffle=True)
    loaders = {
        PLAIN: loader(ours),
        "2 persistent workers": loader(ours, **workers(2)),
        "2 workers, started each epoch": loader(ours, **workers(2, False)),
        "`a + b`": loader(ours.select(slice(0, half)) + ours.select(slice(half, None))),
        SUBCLASS: loader(WithIndex(work / "small.zarr", transform=steps)),
    }
    # Its workers stay, so a short epoch gives torchvision's best rate.
    some = RandomSampler(theirs, num_samples=min(len(theirs), 10_240))
    times = time_epochs(
        loaders | {"torchvision": DataLoader(theirs, 256, sampler=some, **workers(2))}, rounds
    )
    rows = [[name, tables.speed(times, PLAIN, name)] for name in loaders if name != PLAIN]
    tables.show("workers-small", ["MNIST size", "Against a plain dataset with no workers"], rows)
    for name in ("2 persistent workers", "2 workers, started each epoch"):
        print_target(f"{name}, against torchvision with 2", ratio(times, "torchvision", name)[0], least=30)


def start(work):
    printed, _ = run_watched(f"""
import time, torch, torchvision.transforms as T
from benchmarks.memory import own_bytes
started = time.perf_counter()
import fastimg
steps = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.25])])
loader = fastimg.Loader(fastimg.FastImageDataset({str(work / "photos.zarr")!r}, transform=steps), 64, shuffle=True)
before = own_bytes()
next(iter(loader))
print(time.perf_counter() - started)
for epoch in range(30):
    print((max(own_bytes() for _ in loader) - before) / 2**20)
""")
    seconds, *memory = map(float, printed.split())
    growth = round(max(memory[-10:]) - max(memory[:10]))
    rows = [
        ["The first batch, after importing torch", f"{seconds:.1f} s"],
        ["Change in peak memory from epochs 1–10 to epochs 21–30", f"{growth:,} MiB"],
    ]
    tables.show("start", ["`Loader` on the photos, in a new process", ""], rows)
    print_target("the first batch", seconds, most=2, unit=" s")


def strings(work, rounds):
    def read(column, batches):
        for rows in batches:
            column[rows]

    cases, rng = {}, np.random.default_rng(0)
    for count in (100_000, 2_000_000):
        captions = {"caption": [f"a photo of thing number {row}" for row in range(count)]}
        fastimg.convert(captions, work / f"{count}.zarr", progress=False)
        batches = rng.permutation(count)[:51_200].reshape(-1, 256)
        cases[f"{count:,} rows"] = partial(read, fastimg.open(work / f"{count}.zarr")["caption"], batches)
    interleaved(cases, 1)
    rows = [
        [name, tables.rounded(1e6 * statistics.median(own) / 51_200, 2)]
        for name, own in interleaved(cases, rounds).items()
    ]
    tables.show("strings", ["A string column, shuffled", "µs a row"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["photos", "start", "small", "strings"])
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "pillow", "numba")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder()))  # the kernels stay where they are
        os.environ["FASTIMG_CACHE"] = str(work / "cache")
        if arguments.only in (None, "photos", "start"):
            corpus = photo_data.corpus(arguments.photos, arguments.count)
            photo_data.make_store(corpus, work / "photos.zarr")
        if arguments.only in (None, "photos"):
            photos(corpus, work, arguments.rounds)
        if arguments.only in (None, "start"):
            start(work)
        if arguments.only in (None, "small"):
            small(*mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0]), work, arguments.rounds)
        if arguments.only in (None, "strings"):
            strings(work, arguments.rounds)


if __name__ == "__main__":
    main()
