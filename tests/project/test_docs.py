"""The manual's examples run, and its links lead somewhere.

A page's `python` blocks run in order in one namespace, in a folder that has a small version of each input that the page
names. The tutorial and the how-to pages also run the commands that make or show a store. A `py` block is not run.
"""

import json
import os
import re
import shlex
import struct
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from helpers import REPO
from PIL import Image

import fastimg

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]
WALKTHROUGHS = [REPO / "docs/tutorial.md", *(REPO / "docs/how-to").glob("*.md")]
SAMPLE = files("fastimg") / "sample" / "fashion-mnist.parquet"
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def save(path, pixels=NOISE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def sample_store():
    fastimg.convert(SAMPLE, "mnist.zarr")


def fashion_mnist():
    """With its IDX files in place, torchvision downloads nothing."""
    sample, raw = fastimg.load(SAMPLE), Path("data/FashionMNIST/raw")
    raw.mkdir(parents=True)
    for split, rows in {"train": sample[:500], "t10k": sample[500:600]}.items():
        for name, values in {"images": rows["image"], "labels": rows["label"].astype(np.uint8)}.items():
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            (raw / f"{split}-{name}-idx{values.ndim}-ubyte").write_bytes(header + values.tobytes())


def photos():
    for split in ("train", "val"):
        for row in range(8):
            save(f"photos/{split}/{('cat', 'dog')[row % 2]}/{row}.jpg", NOISE + row)


def numbered_classes():
    for number in (1, 2, 10):
        save(f"numbered/{number}/0.jpg", NOISE + number)


def scenes():
    mask = np.zeros(NOISE.shape[:2], np.uint8)
    mask[10:30, 20:50] = 1
    for split in ("train", "val"):
        for row in range(4):
            save(f"scenes/{split}/images/{row}.jpg", NOISE + row)
            save(f"scenes/{split}/masks/{row}.png", mask)


def coco():
    images = [{"id": row, "file_name": f"{row}.jpg", "height": 48, "width": 64} for row in range(4)]
    box = {"category_id": 1, "bbox": [20, 10, 30, 20], "segmentation": [[20, 10, 50, 10, 50, 30]]}
    objects = [{"id": row, "image_id": row, **box} for row in range(4)]
    for row in range(4):
        save(f"coco/train2017/{row}.jpg", NOISE + row)
    Path("coco/instances_train2017.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]})
    )


def competition():
    for row in range(10):
        save(f"train_images/{row}.jpg", NOISE + row)
        save(f"test_images/{row + 10}.jpg", NOISE + row)
    Path("train.csv").write_text(
        "image_id,label,fold\n" + "".join(f"{n}.jpg,{n % 2},{n % 5}\n" for n in range(10))
    )
    Path("sample_submission.csv").write_text(
        "image_id,label\n" + "".join(f"{n}.jpg,0\n" for n in range(10, 20))
    )


INPUTS = {
    '"mnist.zarr"': sample_store,
    "FashionMNIST(": fashion_mnist,
    '"photos': photos,
    " photos ": photos,
    '"numbered"': numbered_classes,
    " scenes ": scenes,
    "coco/train2017": coco,
    "train_images": competition,
}
"""What a page's code says, and the function that makes the files it needs."""


def steps_of(page):
    """Each block of Python, and each command to run, as (language, code)."""
    steps = []
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M):
        if language == "python":
            steps.append((language, code))
        elif language == "sh" and page in WALKTHROUGHS:
            commands = re.findall(r"^fastimg (?:convert|info|preview|verify) .*", code, re.M)
            steps += [(language, command) for command in commands]
    return steps


def name_of(page):
    return page.relative_to(REPO).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if steps_of(page)], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = steps_of(page)
    for make in {make for name, make in INPUTS.items() if any(name in code for _, code in steps)}:
        make()
    namespace = {"__name__": "__main__"}
    shell = dict(os.environ)  # the reader's shell inherits nothing from their Python
    for number, (language, code) in enumerate(steps, 1):
        if language == "python":
            exec(compile(code, f"<{name_of(page)}, step {number}>", "exec"), namespace)
        else:
            command = [sys.executable, "-W", "error", "-m", *shlex.split(code, comments=True)]
            subprocess.run(command, env=shell, check=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        text = path.read_text(encoding="utf-8") if anchor else ""
        headings = [
            re.sub(r"[^\w-]", "", line.lower().replace(" ", "-"))
            for line in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"


def test_each_guarantee_names_a_test_that_exists():
    named = re.findall(
        r"`(\w+/test_\w+\.py)(?:::(\w+))?`", (REPO / "docs/reference/guarantees.md").read_text()
    )
    assert len(named) > 10
    for file, test in named:
        assert f"def {test or 'test_'}" in (REPO / "tests" / file).read_text()
