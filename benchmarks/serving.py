"""What a script brings along: worker processes, `a + b`, a subclass, and `ImageFolder` with its import changed."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import transforms as T

import fastimg
from benchmarks import mnist_data, photo_data
from benchmarks.timing import interleaved, print_machine, print_target, print_times, ratio
from benchmarks.transforms import PHOTO_STEPS
from fastimg.places import cache_folder

PLAIN = "no workers"


class WithIndex(fastimg.FastImageDataset):
    def __getitem__(self, index):
        return (*super().__getitem__(index), index)


def stacking(samples):
    return torch.stack([image for image, _ in samples]), torch.tensor([label for _, label in samples])


def epoch(loader):
    """Reads a value from each page of each batch, so that memory which isn't mapped yet shows its cost."""
    for batch in loader:
        batch[0].numpy().reshape(-1)[::1024].sum()


def time_epochs(title, loaders, rounds, against):
    cases = {name: partial(epoch, loader) for name, loader in loaders.items()}
    interleaved(cases, 1)  # starts the persistent workers
    times = interleaved(cases, rounds)
    print_times(title, times, len(loaders[against].dataset), against)
    return lambda name, base=against: ratio(times, base, name)[0]


def workers(count, persistent=True):
    return {"num_workers": count, "persistent_workers": persistent}


def photos(corpus, work, rounds):
    fastimg.convert(corpus, work / "photos.zarr", resize=photo_data.SHORTER_SIDE, progress=False)
    plain = fastimg.FastImageDataset(work / "photos.zarr", transform=PHOTO_STEPS)
    subclass = WithIndex(work / "photos.zarr", transform=PHOTO_STEPS)
    joined = plain.select(slice(0, None, 2)) + plain.select(slice(1, None, 2))
    folder = fastimg.ImageFolder(corpus, PHOTO_STEPS, resize=photo_data.SHORTER_SIDE, progress=False)
    full_size = fastimg.ImageFolder(corpus, PHOTO_STEPS, progress=False)
    loader = partial(DataLoader, batch_size=64, shuffle=True)
    loaders = {
        PLAIN: loader(plain),
        "2 persistent workers": loader(plain, **workers(2)),
        "4 persistent workers": loader(plain, **workers(4)),
        "2 workers, started each epoch": loader(plain, **workers(2, False)),
        "4 workers, started each epoch": loader(plain, **workers(4, False)),
        "a + b": loader(joined),
        "a + b, 2 persistent workers": loader(joined, **workers(2)),
        "subclass": loader(subclass),
        "subclass, 2 persistent workers": loader(subclass, **workers(2)),
        "own collate_fn, 2 persistent workers": loader(plain, collate_fn=stacking, **workers(2)),
        "ImageFolder(resize=256), 2 persistent": loader(folder, **workers(2)),
        "ImageFolder, full size, 2 persistent": loader(full_size, **workers(2)),
        "torchvision, 2 persistent workers": loader(
            torchvision.datasets.ImageFolder(corpus, PHOTO_STEPS), **workers(2)
        ),
    }
    speed = time_epochs("Photos: RandomResizedCrop(224), flip, normalise; batch 64", loaders, rounds, PLAIN)
    for name, least in (
        ("2 persistent workers", 0.7),
        ("4 persistent workers", 0.7),
        ("a + b", 0.7),
        ("subclass", 0.5),
    ):
        print_target(f"{name}, against a plain dataset with none", speed(name), least=least)


def small(images, labels, work, rounds):
    steps = [
        T.RandomCrop(28, padding=4),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize((0.286,), (0.353,)),
    ]
    theirs = mnist_data.as_torchvision(images, labels, work, transform=T.Compose(steps))
    fastimg.convert(theirs.raw_folder, work / "small.zarr", split="train", progress=False)
    ours = fastimg.FastImageDataset(work / "small.zarr", transform=T.Compose(steps))
    loader = partial(DataLoader, batch_size=256, shuffle=True)
    loaders = {
        "torchvision, 2 persistent workers": loader(theirs, **workers(2)),
        "torchvision, 2 workers, started each epoch": loader(theirs, **workers(2, False)),
        PLAIN: loader(ours),
        "2 persistent workers": loader(ours, **workers(2)),
        "2 workers, started each epoch": loader(ours, **workers(2, False)),
        "a + b": loader(ours.select(slice(0, len(ours) // 2)) + ours.select(slice(len(ours) // 2, None))),
        "subclass": loader(WithIndex(work / "small.zarr", transform=T.Compose(steps))),
    }
    title = "MNIST size: RandomCrop(padding=4), flip, normalise; batch 256"
    speed = time_epochs(title, loaders, rounds, "torchvision, 2 persistent workers")
    for name in ("2 persistent workers", "2 workers, started each epoch"):
        print_target(f"{name}, on both sides", speed(name, f"torchvision, {name}"), least=30)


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
    print_times("A string column, shuffled; batch 256", interleaved(cases, rounds), 51_200, "100,000 rows")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["photos", "small", "strings"])
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "pillow", "numba")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder()))  # the kernels stay where they are
        os.environ["FASTIMG_CACHE"] = str(work / "cache")
        if arguments.only in (None, "photos"):
            photos(
                photo_data.make_corpus(arguments.photos, work / "corpus", arguments.count),
                work,
                arguments.rounds,
            )
        if arguments.only in (None, "small"):
            small(*mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0]), work, arguments.rounds)
        if arguments.only in (None, "strings"):
            strings(work, arguments.rounds)


if __name__ == "__main__":
    main()
