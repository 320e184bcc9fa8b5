"""The recipes from a store resized to 256, and on small images, against torchvision's own datasets."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from other_recipes import OTHER_RECIPES
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import fastimg
from benchmarks import photo_data, tables
from benchmarks.peers import drain
from benchmarks.recipe_steps import PHOTO_RECIPES
from benchmarks.timing import fastest, per_image, print_machine, print_target, ratio
from fastimg.system.machine import usable_cores
from fastimg.torch.recipes import cifar

CIFAR = "CIFAR size: TrivialAugmentWide and erasing"


class InMemory:
    """As torchvision's CIFAR10 and MNIST serve their images."""

    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), 0


@dataclass
class Sample:
    """An epoch of `count` random rows."""

    length: int
    count: int

    def __iter__(self):
        return iter(RandomSampler(range(self.length), num_samples=self.count))


def compare(ours, theirs, batch_size, rows, rounds):
    """Seconds an image in each round, and the best worker count, for each side. `rows` has each side's epoch."""
    cores, sides = usable_cores(), {"fastimg": {}, "torchvision": {}}
    counts = dict(zip(sides, rows, strict=True))
    for side, dataset, worker_counts in (
        ("fastimg", ours, (0, cores)),
        ("torchvision", theirs, (cores, 2 * cores)),
    ):
        for workers in worker_counts:
            # Each worker's first batch is slow, so a short epoch comes before those that are timed.
            sampler = Sample(len(dataset), max(workers, 1) * batch_size * (4 if side == "fastimg" else 1))
            loader = DataLoader(
                dataset, batch_size, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
            )
            drain(loader)
            sampler.count = counts[side]
            sides[side][workers] = partial(drain, loader)
    times, workers = fastest(sides, rounds)
    return per_image(times, counts), workers


def small_cases(photos, work):
    """Each with its two datasets."""
    normalised = T.Compose([T.ToTensor(), T.Normalize((0.286,), (0.353,))])
    colour, labels = photo_data.small_crops(photos, 50_000)
    for title, images, transform in (
        (CIFAR, colour, cifar()),
        ("MNIST size: ToTensor and Normalize", colour[:, :28, :28, 1].copy(), normalised),
    ):
        fastimg.convert({"image": images, "label": labels}, path := work / title[:5], progress=False)
        yield title, fastimg.FastImageDataset(path, transform=transform), InMemory(images, transform)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--all", action="store_true", help="also the recipes that the targets leave out")
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "timm", "pillow", "numba")
    corpus, results = photo_data.corpus(arguments.photos, arguments.count), {}
    with tempfile.TemporaryDirectory() as temporary:
        store = photo_data.make_store(corpus, Path(temporary, "photos.zarr"))
        for title, make in (PHOTO_RECIPES | (OTHER_RECIPES if arguments.all else {})).items():
            print(title, file=sys.stderr)
            ours = fastimg.FastImageDataset(store, transform=make())
            size, rows = (32, (1024, 256)) if "DINO" in title else (64, (4096, 512))
            results[title] = compare(ours, ImageFolder(corpus, make()), size, rows, arguments.rounds)
        for title, ours, theirs in small_cases(arguments.photos, Path(temporary)):
            results[title] = compare(ours, theirs, 256, (50_000, 5120), arguments.rounds)
    report(results)


def report(results):
    rows, gains = {}, {}
    for title, (times, workers) in results.items():
        rates = [f"{tables.rate(times[side])}, {workers[side] or 'no'} workers" for side in times]
        rows[title] = [title, *rates, tables.speed(times, "torchvision", "fastimg")]
        gains[title] = ratio(times, "torchvision", "fastimg")[0]
    photos = [gains[title] for title in PHOTO_RECIPES]
    mean = statistics.geometric_mean(photos)
    lines = [*map(rows.pop, PHOTO_RECIPES), ["The geometric mean of those", "", "", tables.factor(mean)]]
    tables.show(
        "recipes", ["Recipe", "fastimg, img/s", "torchvision, img/s", "Speed"], [*lines, *rows.values()]
    )
    print_target("the geometric mean", mean, least=20)
    print_target("the least", min(photos), least=12)
    print_target(CIFAR, gains[CIFAR], least=60)


if __name__ == "__main__":
    main()
