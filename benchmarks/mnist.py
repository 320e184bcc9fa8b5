"""Reading and converting MNIST-size images: Hugging Face, torchvision and fastimg."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import PILToTensor

import fastimg
from benchmarks import mnist_data
from benchmarks.memory import convert_watched
from benchmarks.timing import interleaved, print_machine, print_target, print_times, ratio

HF, HF_MEMORY, TORCHVISION = "Hugging Face, on disk", "Hugging Face, keep_in_memory", "torchvision"
TORCHVISION_TENSORS = "torchvision, PILToTensor"
STORE, DATASET, TENSORS = "fastimg store", "FastImageDataset", 'FastImageDataset, image_type="tensor"'
CONVERT, COMMAND = "fastimg.convert, synced to disk", "fastimg convert, as a new process"


def visit(data, rows):
    for i in rows:
        data[i]


def read_pixels(data, key):
    return sum(int(np.asarray(data[i][key]).sum()) for i in range(len(data)))


def epoch(data):
    for _ in DataLoader(data, batch_size=256, shuffle=True):
        pass


def check_same(name, pairs, images, labels):
    pixels, targets = zip(
        *((np.asarray(image).reshape(-1, 28, 28), np.ravel(label)) for image, label in pairs), strict=True
    )
    if not (
        np.array_equal(np.concatenate(pixels), images) and np.array_equal(np.concatenate(targets), labels)
    ):
        sys.exit(f"{name} returns other pixels or labels than the IDX files hold")


def as_pair(item):
    return (item["image"], item["label"]) if isinstance(item, dict) else item


def measure(images, labels, work, rounds):
    count, parquet, path = len(images), work / "data.parquet", work / "data.zarr"
    hugging_face = mnist_data.as_hugging_face(images, labels)
    hugging_face.save_to_disk(work / "saved")
    hugging_face.to_parquet(parquet)
    fastimg.convert(parquet, path, progress=False)
    items = {
        HF: datasets.load_from_disk(work / "saved"),
        HF_MEMORY: datasets.load_from_disk(work / "saved", keep_in_memory=True),
        TORCHVISION: mnist_data.as_torchvision(images, labels, work),
        TORCHVISION_TENSORS: mnist_data.as_torchvision(images, labels, work, transform=PILToTensor()),
        STORE: fastimg.open(path),
        DATASET: fastimg.FastImageDataset(path),
        TENSORS: fastimg.FastImageDataset(path, image_type="tensor"),
    }
    batched = {name: items[name].with_format("torch") for name in (HF, HF_MEMORY)}
    batched |= {name: items[name] for name in (TORCHVISION_TENSORS, DATASET)}
    for name, data in items.items():
        check_same(name, (as_pair(data[i]) for i in range(count)), images, labels)
    for name, data in batched.items():
        check_same(
            f"a DataLoader over {name}", map(as_pair, DataLoader(data, batch_size=256)), images, labels
        )
    print("All return the same pixels and labels, as items and as batches.")

    command = [sys.executable, "-m", "fastimg", "convert", parquet, work / "again.zarr", "--overwrite"]
    cases = {name: partial(visit, data, range(count)) for name, data in items.items()}
    cases["a bare array view (the limit)"] = partial(visit, images, range(count))
    cases[CONVERT] = partial(fastimg.convert, parquet, work / "again.zarr", overwrite=True, progress=False)
    cases[COMMAND] = partial(subprocess.run, command, check=True, capture_output=True)
    in_order = interleaved(cases, rounds)
    print_times("for i in range(n): data[i], and converting the parquet file", in_order, count, TORCHVISION)

    order = np.random.default_rng(0).permutation(count).tolist()
    main = {name: items[name] for name in (HF, HF_MEMORY, TORCHVISION, STORE, DATASET)}
    shuffled = interleaved({name: partial(visit, data, order) for name, data in main.items()}, rounds)
    print_times("The same loop, shuffled", shuffled, count, TORCHVISION)

    keys = {name: "image" if isinstance(data[0], dict) else 0 for name, data in main.items()}
    summed = interleaved(
        {name: partial(read_pixels, data, keys[name]) for name, data in main.items()}, rounds
    )
    print_times("Reading every pixel: np.asarray(image).sum()", summed, count, TORCHVISION)

    epochs = interleaved({name: partial(epoch, data) for name, data in batched.items()}, rounds)
    print_times("A shuffled DataLoader epoch, batch 256, no workers", epochs, count, TORCHVISION_TENSORS)

    datasets.concatenate_datasets([hugging_face] * 10).to_parquet(work / "tenfold.parquet")
    runs = [
        [convert_watched(file, work / "again.zarr") for file in (parquet, work / "tenfold.parquet")]
        for _ in range(rounds)
    ]

    print("\nTargets, set for 60,000 images")
    print_target("store[i] against torchvision", ratio(in_order, TORCHVISION, STORE)[0], least=35)
    print_target(
        "store[i] against Hugging Face",
        min(ratio(in_order, hf, STORE)[0] for hf in (HF, HF_MEMORY)),
        least=250,
    )
    print_target("PIL items against torchvision", ratio(in_order, TORCHVISION, DATASET)[0], least=3)
    print_target(
        "tensor items against torchvision's tensors",
        ratio(in_order, TORCHVISION_TENSORS, TENSORS)[0],
        least=5,
    )
    print_target(
        "tensor items against torchvision's PIL items", ratio(in_order, TORCHVISION, TENSORS)[0], least=5
    )
    print_target(
        "DataLoader epoch against torchvision", ratio(epochs, TORCHVISION_TENSORS, DATASET)[0], least=150
    )
    print_target("converting against one Hugging Face pass", ratio(in_order, CONVERT, HF)[0], most=0.2)
    print_target(
        "converting ten times the rows", statistics.median(ten[0] / one[0] for one, ten in runs), most=11
    )
    print_target("peak memory for ten times the rows", max(ten[1] for _, ten in runs), most=1024, unit=" MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, help="use only the first ROWS images")
    arguments = parser.parse_args()
    folder, name = mnist_data.find_data(arguments.idx)
    images, labels = (values[: arguments.rows] for values in mnist_data.read_idx_folder(folder))
    torch.manual_seed(0)
    print_machine("torch", "torchvision", "datasets", "pillow", "numpy")
    print(f"Data: {name}, {len(images):,} images; {arguments.rounds} rounds")
    with tempfile.TemporaryDirectory() as work:
        measure(images, labels, Path(work), arguments.rounds)


if __name__ == "__main__":
    main()
