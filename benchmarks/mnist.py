"""`for i in range(n): data[i]` under `timeit`: torchvision's MNIST, Hugging Face and fastimg."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
from torch.utils.data import DataLoader, Subset
from torchvision.transforms import Compose, Normalize, PILToTensor, ToTensor

import fastimg
from benchmarks import mnist_data, tables
from benchmarks.peers import drain
from benchmarks.timing import fastest, interleaved, per_image, print_machine, print_target, ratio
from fastimg.system.machine import usable_cores

HF, HF_MEMORY = "Hugging Face, on disk", "Hugging Face, `keep_in_memory`"
TORCHVISION, TORCHVISION_TENSORS = "torchvision's `MNIST`", "torchvision's `MNIST`, with `PILToTensor`"
STORE, DATASET, TENSORS = "`Store`", "`FastImageDataset`", '`FastImageDataset`, `image_type="tensor"`'
LIMIT, LOOP = "A bare array view", "torch's own loop, with batches that are ready"


def visit(data, rows):
    for i in rows:
        data[i]


def read_pixels(data, rows):
    key = "image" if isinstance(data[0], dict) else 0
    return sum(int(np.asarray(data[i][key]).sum()) for i in rows)


def check_same(name, samples, images, labels):
    pairs = ((own["image"], own["label"]) if isinstance(own, dict) else own for own in samples)
    pixels, targets = zip(
        *((np.asarray(image).reshape(-1, 28, 28), np.ravel(label)) for image, label in pairs), strict=True
    )
    if not (
        np.array_equal(np.concatenate(pixels), images) and np.array_equal(np.concatenate(targets), labels)
    ):
        sys.exit(f"{name} returns other pixels or labels than the IDX files hold")


def measure(images, labels, work, rounds):
    count, path = len(images), work / "data.zarr"
    hugging_face = mnist_data.as_hugging_face(images, labels)
    hugging_face.save_to_disk(work / "saved")
    hugging_face.to_parquet(work / "data.parquet")
    fastimg.convert(work / "data.parquet", path, progress=False)
    sides = {
        HF: datasets.load_from_disk(work / "saved"),
        HF_MEMORY: datasets.load_from_disk(work / "saved", keep_in_memory=True),
        TORCHVISION_TENSORS: mnist_data.as_torchvision(images, labels, work, transform=PILToTensor()),
        TORCHVISION: mnist_data.as_torchvision(images, labels, work),
        DATASET: fastimg.FastImageDataset(path),
        TENSORS: fastimg.FastImageDataset(path, image_type="tensor"),
        STORE: fastimg.open(path),
    }
    counts = dict.fromkeys([*sides, LIMIT], count)
    counts |= dict.fromkeys((HF, HF_MEMORY, TORCHVISION_TENSORS), -(-count // 10))  # these would take minutes
    for name, data in sides.items():
        own = counts[name]
        check_same(name, map(data.__getitem__, range(own)), images[:own], labels[:own])
    check_same(f"a DataLoader over {DATASET}", DataLoader(sides[DATASET], 256), images, labels)
    print("All return the same pixels and labels.")

    def timed(loop, rows, sides):
        cases = {name: partial(loop, data, rows[: counts[name]]) for name, data in sides.items()}
        return per_image(interleaved(cases, rounds), counts)

    in_order = timed(visit, range(count), sides | {LIMIT: images})
    shuffled = timed(visit, np.random.default_rng(0).permutation(count).tolist(), sides | {LIMIT: images})
    summed = timed(read_pixels, range(count), sides)

    def microseconds(times, name):
        return tables.rounded(1e6 * statistics.median(times[name])) if name in times else ""

    rows = [
        [
            name,
            microseconds(in_order, name),
            tables.speed(in_order, TORCHVISION, name),
            microseconds(shuffled, name),
            microseconds(summed, name),
        ]
        for name in in_order
    ]
    head = [f"{count:,} images", "`data[i]`, µs", "Speed", "Shuffled, µs", "Summing every pixel, µs"]
    tables.show("reading", head, rows)
    for ours, theirs, least in (
        (STORE, TORCHVISION, 35),
        (STORE, HF_MEMORY, 250),
        (DATASET, TORCHVISION, 3),
        (TENSORS, TORCHVISION, 5),
    ):
        print_target(f"{ours} against {theirs}", ratio(in_order, theirs, ours)[0], least=least)


class Ready:
    """A dataset whose batch is made already, so that an epoch of it is only torch's own loop."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitems__(self, rows):
        return rows


def measure_epochs(images, labels, work, rounds):
    """Shuffled, in batches of 256, with each side's best number of workers."""
    steps = Compose([ToTensor(), Normalize((0.286,), (0.353,))])
    theirs = Subset(
        mnist_data.as_torchvision(images, labels, work, transform=steps), range(-(-len(images) // 4))
    )
    ours, options = (
        fastimg.FastImageDataset(work / "data.zarr", transform=steps),
        {"batch_size": 256, "shuffle": True},
    )
    loaders = {
        TORCHVISION: {
            workers: DataLoader(theirs, num_workers=workers, persistent_workers=workers > 0, **options)
            for workers in (0, usable_cores(), 2 * usable_cores())
        },
        DATASET: {0: DataLoader(ours, **options)},
        LOOP: {0: DataLoader(Ready(len(images)), collate_fn=len, **options)},
    }
    sides = {
        side: {key: partial(drain, loader) for key, loader in own.items()} for side, own in loaders.items()
    }
    fastest(sides, 1)  # starts the workers, and loads the kernels
    times = per_image(
        fastest(sides, rounds)[0], {TORCHVISION: len(theirs), DATASET: len(ours), LOOP: len(ours)}
    )
    rows = [[name, tables.rate(times[name]), tables.speed(times, TORCHVISION, name)] for name in times]
    tables.show("reading-epoch", ["A shuffled epoch", "img/s", "Speed"], rows)
    print_target("an epoch against torchvision", ratio(times, TORCHVISION, DATASET)[0], least=150)
    print(f"  torch's own loop is {ratio(times, LOOP, DATASET)[0]:.0%} of fastimg's epoch")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="use only the first ROWS images")
    arguments = parser.parse_args()
    folder, name = mnist_data.find_data(arguments.idx)
    images, labels = (values[: arguments.rows] for values in mnist_data.read_idx_folder(folder))
    print_machine("torch", "torchvision", "datasets", "pillow", "numpy")
    print(f"Data: {name}; {arguments.rounds} rounds")
    with tempfile.TemporaryDirectory() as work:
        measure(images, labels, Path(work), arguments.rounds)
        measure_epochs(images, labels, Path(work), arguments.rounds)


if __name__ == "__main__":
    main()
