"""Each script in examples/ runs on a little data, and learns."""

import json
import re
import runpy
import socket
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import REPO, python
from PIL import Image

import fastimg

EXAMPLES = REPO / "examples"
SAMPLE = REPO / "fastimg" / "sample" / "fashion-mnist.parquet"
COLOURS = np.array([[200, 60, 60], [60, 200, 60], [60, 60, 200]])


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, which saves importing torch for each."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, torch's threads spend their time waiting for each other
    yield run
    torch.set_num_threads(threads)


def figures(name, output):
    return [float(figure) for figure in re.findall(rf"{name} (\d+\.\d+)", output)]


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def noisy(rng, classes):
    """A picture in which each pixel has about the colour of its class."""
    return COLOURS[classes] + rng.integers(-50, 50, (*classes.shape, 3))


def test_mnist(run, tmp_path):
    sample = fastimg.load(SAMPLE, progress=False)
    splits = {"train": sample.select(slice(1500)), "test": sample.select(slice(1500, None))}
    fastimg.convert(splits, tmp_path / "mnist.zarr", progress=False)
    assert figures("test accuracy", run("mnist.py", tmp_path / "mnist.zarr"))[0] > 0.5


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 96), ("val", 30)):
        for row in range(count):
            classes = np.full(rng.integers(40, 60, 2), row % 3)
            save(noisy(rng, classes), tmp_path / "photos" / split / f"class{row % 3}" / f"{row}.jpg")
    return tmp_path / "photos"


def test_imagenet_differs_from_torchvisions_only_in_its_import(run, photos, tmp_path):
    script = (EXAMPLES / "imagenet.py").read_text()
    (tmp_path / "before.py").write_text(
        script.replace("from fastimg import", "from torchvision.datasets import")
    )
    arguments = photos, "--size=32", "--batch-size=16", "--workers=2", "--lr=0.01"
    output, before = (run(name, *arguments, "--epochs=3") for name in ("imagenet.py", tmp_path / "before.py"))
    assert len(figures("loss", output)) == 7 and figures("loss", output) == figures("loss", before)
    assert figures("accuracy", output)[-1] > 0.6


def test_timm_finetune(run, photos, tmp_path):
    with tarfile.open(tmp_path / "photos.tar", "w") as archive:
        archive.add(photos, "photos")
    output = run("timm_finetune.py", tmp_path / "photos.tar", "--size", 32, "--epochs", 3, "--from-scratch")
    assert "fused" in output
    assert "per sample" not in output
    assert figures("accuracy", output)[-1] > 0.6


def test_segmentation(run, tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 64), ("val", 8)):
        for row in range(count):
            # Patches at random, so that a mask that moved otherwise than its image would teach nothing.
            mask = rng.integers(0, 3, (4, 4 + row % 3)).repeat(8, 0).repeat(8, 1)
            save(noisy(rng, mask), tmp_path / split / "images" / f"{row}.png")
            save(mask, tmp_path / split / "masks" / f"{row}.png")
    output = run("segmentation.py", tmp_path, "--classes", 3, "--size", 24)
    assert "fused" in output
    assert "per sample" not in output
    assert figures("mean IoU", output)[-1] > 0.8


def test_detection(run, tmp_path):
    rng, images, objects = np.random.default_rng(0), [], []
    for row in range(32):
        classes = np.zeros(rng.integers(48, 64, 2), int)
        left, top, width, height = rng.integers((0, 0, 16, 16), (20, 20, 28, 28)).tolist()
        classes[top : top + height, left : left + width] = label = 1 + row % 2
        save(noisy(rng, classes), tmp_path / "images" / f"{row}.jpg")
        images.append({"id": row, "file_name": f"{row}.jpg"})
        objects += [
            {"id": row, "image_id": row, "category_id": label, "bbox": [left, top, width, height]}
        ] * (row > 0)
    categories = [{"id": 1, "name": "green"}, {"id": 2, "name": "blue"}]
    (tmp_path / "a.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    output = run("detection.py", tmp_path / "images", tmp_path / "a.json", "--size=48", "--steps=40")
    first, *_, last = figures("loss", output)
    assert "per sample" not in output and last < 0.8 * first


def test_hf_trainer(run):
    assert figures("test accuracy", run("hf_trainer.py", SAMPLE, "--rows", 1000, "--epochs", 2))[0] > 0.2


def run_apart(name, *arguments, **options):
    command = [str(EXAMPLES / name), *map(str, arguments)]
    code = f"import runpy; sys.argv = {command!r}; runpy.run_path(sys.argv[0], run_name='__main__')"
    return python(code, **options)


def test_lightning_ddp():
    """The ranks are started together, as a cluster would. Lightning's own launcher starts them in turn."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def rank(number):
        return run_apart(
            "lightning_ddp.py",
            SAMPLE,
            "--rows=1000",
            LOCAL_RANK=str(number),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
            OMP_NUM_THREADS="1",
        )

    with ThreadPoolExecutor(2) as pool:
        output, _ = pool.map(rank, range(2))
    assert output.count(" 1000 rows, 1000 distinct") == 3
    first, _, last = figures("loss", output)
    assert last < 0.8 * first


def test_numpy_only():
    output = run_apart("numpy_only.py", SAMPLE, without=["torch", "torchvision"])
    assert figures("test accuracy", output)[-1] > 0.6
