"""The same unedited scripts under `python` and under `fastimg run`, with two workers."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import mnist_data, photo_data, tables
from benchmarks.timing import print_machine, print_target, ratio
from fastimg.cache_settings import cache_folder

# Each script's title, its data, and its target.
SCRIPTS = {
    "pillow": ("Own class, Pillow, torchvision's crop and flip", "photos", 12),
    "hugging_face": ("Hugging Face `datasets` of photos, with `set_transform`", "arrow", 6),
    "joint": ("Own class, joint steps on an image and a PNG mask", "with_masks", 5),
    "albumentations": ("Own class, OpenCV, Albumentations' crop and flip", "photos", 2.5),
    "patches": ("Patches of 2K PNGs, through OpenCV", "pairs", 30),
    "large_photos": ("12-megapixel JPEGs, `Resize(256)` first", "large", 60),
    "mnist": ("torchvision's `MNIST`, with a crop", "mnist", 25),
    "image_folder": ("torchvision's `ImageFolder`, with a crop and a flip", "photos", None),
}
LEAST_WHILE_MISSING = 0.85
CASES = {
    "Speed": ("python", "fastimg"),
    "First epoch": ("python, first", "first"),
    "Cache full": ("python", "full"),
}
RUN = ["-m", "fastimg", "run"]


def mosaic(photos, size, rng):
    """Photos side by side at their own resolution, as enlarging them would make the file quicker to decode."""
    image = Image.new("RGB", size)
    for top in range(0, size[1], 375):
        for left in range(0, size[0], 500):
            image.paste(photos[rng.integers(len(photos))], (left, top))
    return image


def write_data(kind, folder, corpus, arguments):
    paths, rng = sorted(corpus.glob("*/*.jpg")), np.random.default_rng(0)
    if kind == "arrow":
        import datasets

        rows = {
            "image": [{"bytes": path.read_bytes(), "path": None} for path in paths],
            "label": [0] * len(paths),
        }
        features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
        datasets.Dataset.from_dict(rows, features).save_to_disk(folder)
    elif kind == "with_masks":
        shutil.copytree(corpus, folder, dirs_exist_ok=True)
        for path in sorted(folder.glob("*/*.jpg")):
            ids = Image.fromarray(rng.integers(0, 21, (4, 5), np.uint8)).resize(
                (500, 375), Image.Resampling.NEAREST
            )
            ids.putpalette(bytes(range(256)) * 3)
            ids.save(f"{path}.png")
    elif kind == "mnist":
        images, labels = mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0])
        mnist_data.as_torchvision(np.resize(images, (60_000, 28, 28)), np.resize(labels, 60_000), folder)
    photos = photo_data.originals(arguments.photos)
    for number in range({"pairs": arguments.count // 20, "large": arguments.count // 16}.get(kind, 0)):
        if kind == "large":
            mosaic(photos, (4000, 3000), rng).save(folder / f"{number}.jpg", quality=92)
        else:
            (image := mosaic(photos, (2040, 1356), rng)).save(
                folder / f"{number}-large.png", compress_level=1
            )
            image.reduce(4).save(folder / f"{number}-small.png", compress_level=1)


def data(kind, corpus, arguments):
    """Made once, and kept beside the corpus."""
    if not (folder := corpus if kind == "photos" else Path(f"{corpus}-{kind}")).exists():
        shutil.rmtree(unfinished := Path(f"{folder}.part"), ignore_errors=True)
        unfinished.mkdir()
        write_data(kind, unfinished, corpus, arguments)
        unfinished.rename(folder)
    return folder


def epochs(launcher, name, root, count, flags, **variables):
    """From an empty cache."""
    script = Path(__file__).with_name("unedited.py")
    with tempfile.TemporaryDirectory(dir=tables.RESULTS) as cache:
        environment = {"NUMBA_CACHE_DIR": cache_folder(), **os.environ, "FASTIMG_CACHE": cache, **variables}
        command = [sys.executable, *launcher, script, name, root, str(count), *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def measure(name, root, rounds, flags):
    """Seconds for a sample, in each round. Persistent workers change only the later epochs, so only those count."""
    epochs(RUN, name, root, 1, flags)  # compiles the kernels, and brings the files into memory
    times = defaultdict(list)
    for _ in range(rounds):
        plain, fast = epochs([], name, root, 2, flags), epochs(RUN, name, root, 6, flags)
        full = plain if flags else epochs(RUN, name, root, 2, flags, FASTIMG_CACHE_LIMIT="1MB")
        if not plain["digests"] == fast["digests"][:2] == full["digests"]:
            sys.exit(f"{name}: the batches differ")
        measured = {
            "python, first": plain["seconds"][0],
            "python": plain["seconds"][1],
            "first": fast["seconds"][0],
            "fastimg": statistics.mean(fast["seconds"][1:]),
            "full": full["seconds"][1],
        }
        for side, seconds in measured.items():
            times[side].append(seconds / plain["samples"])
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--persistent", action="store_true", help="keep the workers from epoch to epoch")
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "pillow", "opencv-python-headless", "albumentations", "datasets")
    corpus, flags = (
        photo_data.corpus(arguments.photos, arguments.count),
        ["persistent"] * arguments.persistent,
    )
    cases, rows, targets = dict(list(CASES.items())[: 1 if flags else None]), [], []
    for name in arguments.scripts:
        title, kind, least = SCRIPTS[name]
        times = measure(name, data(kind, corpus, arguments), arguments.rounds, flags)
        rates = [tables.rate(times[side]) for side in ("python", "fastimg")]
        rows.append([title, *rates, *(tables.speed(times, *sides) for sides in cases.values())])
        print(*rows[-1], sep=" | ", file=sys.stderr)
        for case, sides in cases.items():
            if goal := least if case == "Speed" else LEAST_WHILE_MISSING:
                targets.append((f"{title}: {case.lower()}", ratio(times, *sides)[0], goal))
    head = ["Script", "`python`, samples/s", "`fastimg run`, samples/s", *cases]
    if flags:
        tables.show("launcher-persistent", head, rows)
    else:
        tables.show("launcher", head, rows)
    for title, speed, least in targets:
        print_target(title, speed, least=least)


if __name__ == "__main__":
    main()
