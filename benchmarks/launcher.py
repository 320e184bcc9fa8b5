"""The same unedited scripts under `python` and under `fastimg run`, with two workers, on the same pixels."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import mnist_data, photo_data, tables
from benchmarks.script_data import data
from benchmarks.timing import Measured, interleaved, print_machine, print_target, ratio
from fastimg.system.cache_settings import cache_folder

# Each recipe's scripts, with how they write it. The first is the headline's, and is as in `fastimg.torch.recipes`.
RECIPES = {
    "timm's default": {
        "timm_default": "`create_transform`",
        "timm_bytes": "timm's dataset, uint8 and `fast_collate`",
        "timm_written_out": "torchvision's steps, bicubic, in an own class",
    },
    "DeiT": {
        "deit": "`create_transform`",
        "deit_after_split": "The same, applied after `random_split`",
        "deit_written_out": "torchvision's `RandAugment` and `RandomErasing`",
    },
    "torchvision's reference": {
        "reference": "A preset class",
        "reference_channels_last": "The same with `PILToTensor` and `ConvertImageDtype`",
        "reference_v2": "v2's `Compose`",
        "reference_tensors": "v2 on tensors, in a preset class",
    },
    "MoCo's two views": {"moco": "Pillow's blur", "moco_torchvisions_blur": "`GaussianBlur(23)`"},
    "DINO's multi-crop": {"dino": "Pillow's blur", "dino_stacked": "`GaussianBlur(9)`, and a `collate_fn`"},
    "Evaluation": {
        "evaluation": "`weights.transforms()`",
        "evaluation_written_out": "`Resize` and `CenterCrop`",
        "evaluation_timm": "`create_transform`, in an own class",
    },
}
# Each script's title and its data.
SHAPES = {
    "image_folder": ("`ImageFolder`, with a crop and a flip", "photos"),
    "with_index": ("A subclass that adds the index", "photos"),
    "after_split": ("The transform applied after `random_split`", "photos"),
    "concatenated": ("`ConcatDataset`", "photos"),
    "pillow": ("Own class, Pillow", "photos"),
    "hugging_face": ("Hugging Face `datasets`, `set_transform` and `torch.stack`", "arrow"),
    "joint": ("Own class, joint steps on an image and a PNG mask", "with_masks"),
    "albumentations": ("Own class, OpenCV, Albumentations' crop and flip", "photos"),
    "patches": ("Patches of 2K PNGs, through OpenCV", "pairs"),
    "large_photos": ("12-megapixel JPEGs, `Resize(256)` first", "large"),
    "mnist": ("torchvision's `MNIST`, with a crop", "mnist"),
}
FILLING = ("image_folder", "pillow", "hugging_face", "joint", "albumentations", "patches", "large_photos")
SCRIPT = Path(__file__).with_name("unedited") / "main.py"
WORKERS = 2
RUN = ["-m", "fastimg", "run"]
HEAD = ["`python`, samples/s", "`fastimg run`, samples/s", "Speed", "With new workers each epoch"]


class Script:
    """A process that runs one script. Without a `cache`, that is under plain Python."""

    def __init__(self, name, root, cache=None, **variables):
        launcher, self._log = [] if cache is None else RUN, tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = {
            "NUMBA_CACHE_DIR": cache_folder(),
            **os.environ,
            "FASTIMG_CACHE": cache or "",
            **variables,
        }
        command = [sys.executable, *launcher, SCRIPT, name, root, str(WORKERS)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._log.close()

    def _ask(self, *question):
        print(json.dumps(question), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(self._log.read())
        return json.loads(answer)

    def epoch(self, is_persistent, batches=None):
        """Seconds for a sample."""
        return Measured(self._ask("time", is_persistent, batches))

    def digest(self):
        return self._ask("digest", False, 2)


def measure(name, root, cache, arguments):
    """Plain Python's epoch is cut short. Its workers persist, so that it pays nothing for that."""
    with Script(name, root) as plain, Script(name, root, cache) as fast:
        fast.epoch(False)  # fills the cache, and compiles the kernels
        if plain.digest() != fast.digest():
            sys.exit(f"{name}: the batches differ")
        plain.epoch(True, WORKERS), fast.epoch(True)
        os.sync()  # or the system writes the new entries during the first rounds
        cases = {
            "python": partial(
                plain.epoch, True, {"mnist": 32, "large_photos": 1, "patches": 2}.get(name, 4) * WORKERS
            ),
            "persistent": partial(fast.epoch, True),
            "restarted": partial(fast.epoch, False),
        }
        times = interleaved(cases, arguments.rounds)
    print(name, *cells(times), sep=" | ", file=sys.stderr)
    return times


def cells(times):
    rates = (tables.rate(times[side]) for side in ("python", "persistent"))
    return [*rates, *(tables.speed(times, "python", side) for side in ("persistent", "restarted"))]


def recipes(corpus, cache, arguments):
    rows, headline = [], {}
    for title, spellings in RECIPES.items():
        for place, (name, spelling) in enumerate(spellings.items()):
            if name in arguments.scripts:
                times = measure(name, corpus, cache, arguments)
                rows.append(["" if place else f"**{title}**", spelling, *cells(times)])
                headline |= {} if place else {title: times}
    if not headline:
        return
    gains, restarted = (
        [ratio(times, "python", side)[0] for times in headline.values()]
        for side in ("persistent", "restarted")
    )
    means = [tables.factor(statistics.geometric_mean(own)) for own in (gains, restarted)]
    chart = {
        title: {side: 1 / statistics.median(own) for side, own in times.items()} | {"speed": gain}
        for (title, times), gain in zip(headline.items(), gains, strict=True)
    }
    rows.append(["**Geometric mean**", "Of each recipe's first line", "", "", *means])
    tables.show("unedited-recipes", ["Recipe", "Written with", *HEAD], rows, chart=chart)
    print_target("the geometric mean", statistics.geometric_mean(gains), least=20)
    print_target("the least", min(gains), least=15)
    for title, times in headline.items():
        print_target(
            f"new workers against persistent, {title}", ratio(times, "persistent", "restarted")[0], least=0.6
        )


def shapes(corpus, cache, arguments):
    rows = [
        [title, *cells(measure(name, data(kind, corpus, arguments), cache, arguments))]
        for name, (title, kind) in SHAPES.items()
        if name in arguments.scripts
    ]
    if rows:
        tables.show("unedited-shapes", ["Script", *HEAD], rows)


def filling(corpus, _, arguments):
    """Whole epochs with new workers, each timed once."""
    rows = []
    for name in (name for name in FILLING if name in arguments.scripts):
        (title, kind), times = SHAPES[name], {}
        for case, limit in (("python", None), ("first", "8GiB"), ("full", "1MB")):
            with ExitStack() as stack:
                cache = limit and stack.enter_context(tempfile.TemporaryDirectory(dir=tables.RESULTS))
                root, variables = data(kind, corpus, arguments), {"FASTIMG_CACHE_LIMIT": limit or ""}
                script = stack.enter_context(Script(name, root, cache, **variables))
                if case == "full":
                    script.epoch(False, 2)  # loads the kernels
                times[case] = [script.epoch(False)]
        rows.append([title, *(tables.speed(times, "python", case) for case in ("first", "full"))])
    if rows:
        tables.show("unedited-filling", ["Script", "First epoch", "Cache full"], rows)


def starting(corpus, _, arguments):
    """From the command to the end of one batch, with nothing cached or compiled, and then with both."""
    rows = []
    for title, (name, *_) in RECIPES.items():
        if name in arguments.scripts:
            seconds = []
            with tempfile.TemporaryDirectory(dir=tables.RESULTS) as empty:
                for cache in (empty, empty, None):
                    started = time.perf_counter()
                    with Script(name, corpus, cache, NUMBA_CACHE_DIR=empty) as script:
                        script.epoch(False, 1)
                        seconds.append(time.perf_counter() - started)
            rows.append([title, *(f"{own:.0f}" for own in seconds)])
            print_target(f"the first batch, {title}", seconds[0], most=30, unit=" s")
    if rows:
        tables.show(
            "unedited-starting", ["Seconds to the first batch", "Compiling", "Compiled", "`python`"], rows
        )


def main():
    parts = {part.__name__: part for part in (recipes, shapes, filling, starting)}
    names = [*(name for spellings in RECIPES.values() for name in spellings), *SHAPES]
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tables", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--scripts", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "timm", "pillow", "numba")
    corpus = photo_data.corpus(arguments.photos, arguments.count)
    with tempfile.TemporaryDirectory(dir=tables.RESULTS) as cache:
        for name in arguments.tables:
            parts[name](corpus, cache, arguments)


if __name__ == "__main__":
    main()
