"""The recipes that people train with, through torch's `DataLoader`, against torchvision's own datasets."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

import fastimg
from benchmarks import photo_data
from benchmarks.peers import drain
from benchmarks.recipe_steps import PHOTO_RECIPES, cifar
from benchmarks.timing import interleaved, print_machine, print_target, ratio
from fastimg.units import usable_cores


class InMemory:
    """As torchvision's CIFAR10 serves its images."""

    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), 0


def compare(title, ours, theirs, batch_size, rows, rounds):
    """The ratio of each side's best worker count. `rows` has each side's rows in a round."""
    cores, cases, counts = usable_cores(), {}, {}
    for name, dataset, count, workers in (
        *(("fastimg", ours, rows[0], workers) for workers in (0, cores)),
        *(("torchvision", theirs, rows[1], workers) for workers in (cores, 2 * cores)),
    ):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(dataset, batch_size, sampler=RandomSampler(dataset, num_samples=count), **options)
        cases[name, workers], counts[name, workers] = partial(drain, loader), count
    interleaved(cases, 1)
    times = {case: [one / counts[case] for one in own] for case, own in interleaved(cases, rounds).items()}
    medians = {case: statistics.median(own) for case, own in times.items()}
    fast, slow = (
        min((case for case in cases if case[0] == name), key=medians.get)
        for name in ("fastimg", "torchvision")
    )
    middle, low, high = ratio(times, slow, fast)
    rates = "; ".join(
        f"{name}, {workers} workers {1 / medians[name, workers]:,.0f}/s" for name, workers in cases
    )
    print(f"  {title:24}{middle:6.1f}× ({low:.1f}-{high:.1f})   {rates}", flush=True)
    return middle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "timm", "pillow", "numba")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        corpus = photo_data.make_corpus(arguments.photos, work / "corpus", arguments.count)
        fastimg.convert(corpus, work / "photos.zarr", resize=photo_data.SHORTER_SIDE, progress=False)
        gains = []
        for title, make in PHOTO_RECIPES.items():
            ours, theirs = (
                fastimg.FastImageDataset(work / "photos.zarr", transform=make()),
                ImageFolder(corpus, make()),
            )
            rows = (1024, 256) if title == "DINO" else (4096, 512)
            gains.append(compare(title, ours, theirs, 32 if title == "DINO" else 64, rows, arguments.rounds))
        print_target("the geometric mean", statistics.geometric_mean(gains), least=20)
        print_target("the least", min(gains), least=12)

        photos = fastimg.open(work / "photos.zarr")["image"]
        images = np.stack(
            [photos[row % len(photos)][row % 200 :, row % 300 :][:32, :32] for row in range(50_000)]
        )
        fastimg.convert(
            {"image": images, "label": np.zeros(len(images), int)}, work / "small.zarr", progress=False
        )
        ours = fastimg.FastImageDataset(work / "small.zarr", transform=cifar())
        gain = compare("CIFAR", ours, InMemory(images, cifar()), 256, (50_000, 5120), arguments.rounds)
        print_target("CIFAR size, with TrivialAugmentWide and erasing", gain, least=60)


if __name__ == "__main__":
    main()
