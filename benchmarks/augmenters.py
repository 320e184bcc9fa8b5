"""The jitter recipe and a MoCo view, against the augmentation libraries. All get decoded pixels and every core."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader
from torchvision import transforms as T

import fastimg
from benchmarks import augmenter_process, photo_data, tables
from benchmarks.peers import drain
from benchmarks.timing import fastest, interleaved, print_machine, print_target, ratio
from fastimg.system.machine import usable_cores
from fastimg.torch.recipes import TO_TENSOR, moco

_MOST_PHOTOS = 2048  # 500 MB, which is far beyond the processor's caches
RECIPES = {
    "jitter": T.Compose(
        [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4), *TO_TENSOR]
    ),
    "MoCo view": moco().transforms[0],
}


def epoch_of(process):
    print(file=process.stdin, flush=True)
    if not process.stdout.readline():
        sys.exit(f"{process.args[2]} failed")


def measure(recipe, work, python, rounds):
    """Seconds for each library's epoch in each round, with its best set-up."""
    cores, sides = usable_cores(), {"fastimg": {}}
    dataset = fastimg.FastImageDataset(work / "photos.zarr", transform=RECIPES[recipe])
    for workers in (0, cores):
        options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
        sides["fastimg"][workers] = partial(drain, DataLoader(dataset, augmenter_process.BATCH, **options))
    interleaved(sides["fastimg"], 1)  # before there are pipes for the workers to inherit
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        for name in augmenter_process.LIBRARIES:
            command = [python, augmenter_process.__file__, name, recipe, work / "photos.npy", str(cores)]
            process = subprocess.Popen(command, env=os.environ | augmenter_process.ENVIRONMENT, **options)
            if version := stack.enter_context(process).stdout.readline().strip():
                sides.setdefault(f"{name.split(',')[0]} {version}", {})[name] = partial(epoch_of, process)
                epoch_of(process)
        return fastest(sides, rounds)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    parser.add_argument("--python", default=sys.executable, help="one with augrs-py, albumentations and DALI")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "numba")
    count = min(arguments.count, _MOST_PHOTOS) // augmenter_process.BATCH * augmenter_process.BATCH
    with tempfile.TemporaryDirectory() as temporary:
        work, corpus = Path(temporary), photo_data.corpus(arguments.photos, arguments.count)
        fastimg.convert(
            corpus, work / "photos.zarr", resize=photo_data.SHORTER_SIDE, limit=count, progress=False
        )
        np.save(work / "photos.npy", fastimg.open(work / "photos.zarr")["image"][:])
        results = {recipe: measure(recipe, work, arguments.python, arguments.rounds) for recipe in RECIPES}
    rows = {name: [name] for name in results["jitter"]}
    for times in results.values():
        for name, row in rows.items():
            row += [
                tables.rate(times[name], count),
                tables.speed(times, name, "fastimg") * (name != "fastimg"),
            ]
    head = ["Library", "Jitter, img/s", "fastimg's speed", "A MoCo view, img/s", "fastimg's speed"]
    tables.show("augmenters", head, rows.values())
    for recipe, times in results.items():
        if gains := [ratio(times, name, "fastimg")[0] for name in times if name != "fastimg"]:
            print_target(f"{recipe}, against the fastest", min(gains), least=2.5)


if __name__ == "__main__":
    main()
