"""Epochs with transforms, and `Loader` against other fast loaders."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import fastimg
from benchmarks import mnist_data, peers, photo_data
from benchmarks.memory import run_watched
from benchmarks.peers import drain, installed
from benchmarks.timing import interleaved, print_machine, print_target, print_times, ratio
from fastimg.units import usable_cores

LOADER, DATALOADER = "fastimg.Loader", "FastImageDataset in DataLoader"
PHOTO_STEPS = T.Compose(
    [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(peers.MEAN, peers.STD)]
)


def against_best(times, peer, ours):
    """The ratio to the fastest of the set-ups whose name starts with `peer`."""
    best = min(
        (name for name in times if name.startswith(peer)), key=lambda name: statistics.median(times[name])
    )
    return ratio(times, best, ours)[0]


def small_transforms(images, labels, work, rounds):
    plain = [T.ToTensor(), T.Normalize((0.286,), (0.353,))]
    pipelines = {
        "ToTensor, Normalize": (plain, 100),
        "RandomCrop(padding=4), flip, ToTensor, Normalize": (
            [T.RandomCrop(28, padding=4), T.RandomHorizontalFlip(), *plain],
            150,
        ),
    }
    for title, (steps, target) in pipelines.items():
        theirs = mnist_data.as_torchvision(images, labels, work, transform=T.Compose(steps))
        ours = fastimg.FastImageDataset(work / "small.zarr", transform=T.Compose(steps))
        loaders = {
            "torchvision": DataLoader(theirs, 256, shuffle=True),
            f"torchvision, {usable_cores()} workers": DataLoader(
                theirs, 256, shuffle=True, num_workers=usable_cores()
            ),
            DATALOADER: DataLoader(ours, 256, shuffle=True),
            LOADER: fastimg.Loader(ours, 256, shuffle=True),
        }
        drain(loaders[DATALOADER])
        times = interleaved({name: partial(drain, loader) for name, loader in loaders.items()}, rounds)
        print_times(f"{title}; batch 256", times, len(images), "torchvision")
        print_target(
            "the same DataLoader, against torchvision",
            ratio(times, "torchvision", DATALOADER)[0],
            least=target,
        )


def small_uint8(images, labels, work, rounds):
    def take():
        order = np.random.default_rng().permutation(len(images))
        for start in range(0, len(order), 256):
            rows = order[start : start + 256]
            images.take(rows, axis=0), labels.take(rows)

    images, labels = images.copy(), labels.astype(np.int64)
    on_store = f"{LOADER} over a Store"
    cases = {
        "np.take loop": take,
        LOADER: partial(
            drain, fastimg.Loader(fastimg.FastImageDataset(work / "small.zarr"), 256, shuffle=True)
        ),
        on_store: partial(drain, fastimg.Loader(fastimg.open(work / "small.zarr"), 256, shuffle=True)),
    }
    if installed("turboloader"):
        from turboloader import ArrayDataLoader

        cases["TurboLoader"] = partial(drain, ArrayDataLoader(images, labels, batch_size=256, shuffle=True))
    if installed("ffcv"):
        for threads, loader in peers.ffcv_arrays(work / "small.beton", images, labels, 256).items():
            cases[f"FFCV, {threads} threads"] = partial(drain, loader)
    if installed("tensordict"):
        cases["tensordict"] = peers.tensordict_epoch(work / "tensordict", images, labels, 256)
    interleaved(cases, 2)
    times = interleaved(cases, 10 * rounds)
    print_times("A shuffled uint8 epoch; batch 256", times, len(images), "np.take loop")
    for ours in (LOADER, on_store):
        print_target(f"{ours}, time against np.take", ratio(times, ours, "np.take loop")[0], most=1.5)
        for peer in ("TurboLoader", "FFCV", "tensordict"):
            if any(name.startswith(peer) for name in times):
                print_target(f"{ours} against {peer}", against_best(times, peer, ours), least=1)


def photos(corpus, work, rounds):
    fastimg.convert(corpus, work / "photos.zarr", resize=photo_data.SHORTER_SIDE, progress=False)
    ours, folder = (
        fastimg.FastImageDataset(work / "photos.zarr", transform=PHOTO_STEPS),
        ImageFolder(corpus, PHOTO_STEPS),
    )
    loaders = {LOADER: fastimg.Loader(ours, 64, shuffle=True), DATALOADER: DataLoader(ours, 64, shuffle=True)}
    if installed("ffcv"):
        peers.ffcv_write_photos(work / "photos.beton", corpus)
        loaders["FFCV"] = peers.ffcv_photos(work / "photos.beton", 64)
    if installed("turboloader"):
        loaders["TurboLoader"] = peers.turboloader_photos(
            work / "photos.tbl", photo_data.make_tar(corpus, work / "photos.tar"), 64
        )
    for name, loader in loaders.items():
        batches = [tuple(batch[0].shape) for batch in loader]  # also warms up compilers and caches
        assert (batches[0], sum(shape[0] for shape in batches)) == ((64, 3, 224, 224), len(ours)), name
    for workers in sorted({0, usable_cores(), usable_cores() + 1, 2 * usable_cores()}):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loaders[f"ImageFolder, {workers} workers"] = DataLoader(folder, 64, shuffle=True, **options)
    times = interleaved({name: partial(drain, loader) for name, loader in loaders.items()}, rounds)
    title = "Photos: RandomResizedCrop(224), flip, normalise to float32; batch 64"
    print_times(title, times, len(ours), f"ImageFolder, {usable_cores()} workers")
    for name in (LOADER, DATALOADER):
        for peer, target in (("ImageFolder", 20), ("FFCV", 3), ("TurboLoader", 3)):
            if any(other.startswith(peer) for other in times):
                print_target(f"{name} against {peer}", against_best(times, peer, name), least=target)


def start_and_memory(work):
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
for epoch in range(100):
    print((max(own_bytes() for _ in loader) - before) / 2**20)
""")
    seconds, *memory = map(float, printed.split())
    batch = 64 * 3 * 224 * 224 * 4 / 2**20
    print("\nStart-up and memory, on the photos")
    print_target("first batch in a new process, after importing torch", seconds, most=2, unit=" s")
    print(
        f"  peak memory added: {max(memory[:10]):.0f} MiB in epochs 1-10, {max(memory[-10:]):.0f} MiB in epochs 91-100"
    )
    print(
        f"  a batch is {batch:.0f} MiB; {usable_cores() + 1} are prefetched, one is handed over and one is in use"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["transforms", "uint8", "photos"])
    arguments = parser.parse_args()
    folder, name = mnist_data.find_data(arguments.idx)
    images, labels = mnist_data.read_idx_folder(folder)
    print_machine("torch", "torchvision", "pillow", "numba")
    print(f"Data: {name}, {len(images):,} images; {arguments.count:,} photos; {arguments.rounds} rounds")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        fastimg.convert(
            mnist_data.as_torchvision(images, labels, work).raw_folder,
            work / "small.zarr",
            split="train",
            progress=False,
        )
        if arguments.only in (None, "transforms"):
            small_transforms(images, labels, work, arguments.rounds)
        if arguments.only in (None, "uint8"):
            small_uint8(images, labels, work, arguments.rounds)
        if arguments.only in (None, "photos"):
            photos(
                photo_data.make_corpus(arguments.photos, work / "corpus", arguments.count),
                work,
                arguments.rounds,
            )
            start_and_memory(work)


if __name__ == "__main__":
    main()
