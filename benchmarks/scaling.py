"""The unedited scripts with more and more workers: alone, and where there is a GPU also feeding a model."""

import argparse
import os
import tempfile
from functools import partial

import torch

from benchmarks import photo_data, tables
from benchmarks.launcher import RECIPES, Script
from benchmarks.timing import Measured, interleaved, print_machine
from fastimg.machine import usable_cores

HEAD = ["Workers", "`python`, img/s", "`fastimg run`, img/s", "Speed"]
TITLES = {next(iter(spellings)): title for title, spellings in RECIPES.items()}


def rows_for(title, plain, fast, batches, arguments):
    """`batches` gives each side's epoch for a number of workers."""
    for workers in arguments.workers:
        plain.workers = fast.workers = workers
        sides = {"python": plain, "fastimg": fast}
        cases = {
            side: partial(sides[side].epoch, True, count)
            for side, count in zip(sides, batches(workers), strict=True)
        }
        plain.epoch(True, workers), cases["fastimg"]()  # starts the workers
        times = interleaved(cases, arguments.rounds)
        row = [title, workers, *map(tables.rate, times.values()), tables.speed(times, "python", "fastimg")]
        print(*row, sep=" | ", flush=True)
        yield row
        title = ""


def training(plain, fast, arguments):
    for model in arguments.models:
        plain.model = fast.model = model
        alone = {"model": lambda: Measured(plain.ask("model alone", False, 40))}
        alone["model"]()
        rate = tables.rate(interleaved(alone, arguments.rounds)["model"])
        title = f"{model}, which alone takes {rate} img/s"
        yield from rows_for(title, plain, fast, lambda workers: (3 * workers, 80), arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    counts = [count for count in (1, 2, 4, 8, 16, 32) if count <= usable_cores()]
    parser.add_argument("--workers", type=int, nargs="+", default=counts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scripts", nargs="*", choices=TITLES, default=["timm_default", "moco"])
    parser.add_argument("--models", nargs="*", default=["resnet18", "resnet50"] * torch.cuda.is_available())
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "timm", "pillow", "numba")
    corpus, rows = photo_data.corpus(arguments.photos, arguments.count), []
    with tempfile.TemporaryDirectory(dir=tables.RESULTS) as cache:
        for name in arguments.scripts + [None] * bool(arguments.models):
            with (
                Script(name or "timm_default", corpus) as plain,
                Script(name or "timm_default", corpus, cache) as fast,
            ):
                fast.workers = plain.workers = max(arguments.workers)
                fast.epoch(False), os.sync()
                if plain.digest() != fast.digest():
                    raise SystemExit("the batches differ")
                if name is None:
                    tables.show("scaling-training", ["Model", *HEAD], list(training(plain, fast, arguments)))
                else:
                    rows += rows_for(
                        TITLES[name], plain, fast, lambda workers: (3 * workers, 40 * workers), arguments
                    )
    if rows:
        tables.show("scaling", ["Recipe", *HEAD], rows)


if __name__ == "__main__":
    main()
