"""Trains one small CNN through torchvision and through fastimg, and compares accuracy and wall time."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms as T

import fastimg
from benchmarks import mnist_data
from benchmarks.timing import print_machine

PLAIN = [T.ToTensor(), T.Normalize((0.286,), (0.353,))]
AUGMENTED = T.Compose([T.RandomCrop(28, padding=2), T.RandomHorizontalFlip(), *PLAIN])


def train(training, test, seed, epochs):
    started = time.perf_counter()
    torch.manual_seed(seed)
    layers = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    loader, optimizer = DataLoader(training, 128, shuffle=True), torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        right = sum(
            int((model(images).argmax(1) == labels).sum()) for images, labels in DataLoader(test, 1000)
        )
    return 100 * right / len(test), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    folder, name = mnist_data.find_data(arguments.idx)
    print_machine("torch", "torchvision")
    print(f"Data: {name}; {arguments.epochs} epochs")
    with tempfile.TemporaryDirectory() as work:
        fastimg.convert(folder, Path(work, "store"), progress=False)
        datasets = {"torchvision": [], "fastimg": []}
        for split, prefix, transform in (("train", "train", AUGMENTED), ("test", "t10k", T.Compose(PLAIN))):
            arrays = mnist_data.read_idx_folder(folder, [prefix])
            datasets["torchvision"].append(mnist_data.as_torchvision(*arrays, work, transform=transform))
            datasets["fastimg"].append(fastimg.FastImageDataset(Path(work, "store"), split, transform))
        results = {name: [] for name in datasets}
        for seed in range(arguments.seeds):
            for name, pair in datasets.items():
                results[name].append(train(*pair, seed, arguments.epochs))
    for name, runs in results.items():
        accuracies, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        mean = statistics.mean(accuracies)
        print(f"  {name:12} accuracy {mean:.2f}% ({each}), {statistics.median(seconds):.1f} s a run")


if __name__ == "__main__":
    main()
