"""The measuring tools run, and report what they should. No speed is asserted."""

import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import REPO, convert, encode, pixels, varied

from fastimg.cli import main


def run(*arguments):
    return CliRunner().invoke(
        main, ["bench", *map(str, arguments), "--seconds", "0.03"], catch_exceptions=False
    )


@pytest.mark.parametrize(
    ("make", "options", "cases"),
    [
        (pixels, {"keep_encoded": True}, ["the originals", "store[i]", "as stored", "RandomCrop"]),
        (varied, {}, ["PNGs made from", "store[i]", "RandomResizedCrop"]),
        (
            lambda row: pixels(row, (130, 140, 3)),
            {},
            ["JPEGs made from", "store[i]", "as stored", "RandomResizedCrop"],
        ),
        (lambda row: pixels(row, dtype=np.uint16), {}, ["PNGs made from", "store[i]", "as stored"]),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_bench(tmp_path, monkeypatch, make, options, cases, is_large):
    monkeypatch.setattr(importlib.import_module("fastimg.cli.bench"), "exceeds_memory", lambda *_: is_large)
    convert({"image": [encode(make(row)) for row in range(20)]}, tmp_path / "s", **options)
    result = json.loads(run(tmp_path / "s", "--json").stdout)
    assert result["shuffle"] == ("chunks" if is_large else "full")
    for case, (name, rates) in zip(cases, result["images_per_second"].items(), strict=True):
        assert (case in name, len(rates), min(rates) > 0) == (True, 3, True)
    assert "× decoding alone" in run(tmp_path / "s").stdout


def test_bench_needs_images(tmp_path):
    convert({"n": [1]}, tmp_path / "s")
    done = run(tmp_path / "s")
    assert (done.exit_code, "no image column" in done.stderr) == (1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_comparison_writes_its_results_and_names_what_is_missing(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "photo.png").write_bytes(encode(pixels(0, (375, 500, 3))))
    code = """
from benchmarks.comparison import __main__, libraries, stations
stations._LEAST_SECONDS, libraries.Ffcv.package = 0.01, "not-installed"
__main__.main()"""
    arguments = (
        "--photos . --corpora cifar --rows 300 --rounds 1 --out out --only fastimg datasets not-installed"
    )
    environment = {**os.environ, "PYTHONPATH": str(REPO)}
    subprocess.run(
        [sys.executable, "-c", code, *arguments.split()], cwd=tmp_path, env=environment, check=True
    )
    libraries = json.loads((tmp_path / "out.json").read_text())["corpora"]["CIFAR size"]["libraries"]
    assert list(libraries) == ["fastimg, Loader", "fastimg, DataLoader", "Hugging Face"]
    for own in libraries.values():
        assert set(own) == {"convert", "disk", "setups", "memory", "items", "plain", "augmented"}
    assert "FFCV is missing" in (tmp_path / "out.md").read_text()
    assert "Hugging Face" in (tmp_path / "out.svg").read_text()
