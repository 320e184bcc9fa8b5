"""The measuring tools run, and report what they should. No speed is asserted."""

import importlib
import itertools
import json
import os
import re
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


@pytest.mark.parametrize(("recipe", "is_large"), [("MoCo", False), ("cifar", True)])
def test_a_recipe_counts_each_image_once(tmp_path, monkeypatch, recipe, is_large):
    importlib.import_module("torch")  # which the command needs
    bench = importlib.import_module("fastimg.cli.bench")
    monkeypatch.setattr(bench, "exceeds_memory", lambda *_: is_large)
    images = [encode(pixels(row, (30 + row, 40, 3))) for row in range(7)]
    convert({"image": images, "note": [None, *"abcdef"]}, tmp_path / "s", keep_encoded=True)
    assert "× that on" in run(tmp_path / "s", "--recipe", recipe).stdout
    monkeypatch.setattr(bench, "_rate", lambda case, _: sum(itertools.islice(case(), 2)))
    result = json.loads(run(tmp_path / "s", "--recipe", recipe, "--batch-size", 5, "--json").stdout)
    expected = {"Pillow and torchvision on the originals, one core": [2] * 3, "Loader": [7] * 3}
    assert (result["recipe"], result["images_per_second"]) == (recipe, expected)


@pytest.mark.parametrize(("recipe", "message"), [("moco", "--mode RGB"), ("mocco", "'deit', 'reference'")])
def test_a_recipe_that_cannot_run_says_why(tmp_path, recipe, message):
    importlib.import_module("torch")  # which the command needs
    convert({"image": [pixels(0)]}, tmp_path / "s")
    done = run(tmp_path / "s", "--recipe", recipe)
    assert (done.exit_code, message in done.stderr) == (1, True)


def test_the_help_names_every_recipe():
    from fastimg.torch.recipes import RECIPES

    assert set(RECIPES) <= set(re.findall(r"\w+", run("--help").stdout))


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
        assert len(own["augmented"]) == 1
    assert "FFCV is missing" in (tmp_path / "out.md").read_text()
    assert "Hugging Face" in (tmp_path / "out.svg").read_text()


def test_publishing_replaces_only_the_tables_that_were_run(tmp_path, monkeypatch, capsys):
    from benchmarks import publish, tables

    monkeypatch.setattr(tables, "RESULTS", tmp_path / "results")
    kept = "<!-- table: other -->\n| old |\n\nThe end.\n"
    (tmp_path / "page.md").write_text(
        f"Before.\n\n<!-- table: unedited-recipes -->\n| old |\n|---|\n\n{kept}"
    )
    times = {"slow": [8, 9, 12], "fast": [2, 3, 2]}
    row = ["A", tables.rate(times["fast"], 6000), tables.speed(times, "slow", "fast")]
    photos = {"A recipe": {"persistent": 3000, "python": 700, "speed": 4}}
    tables.show("unedited-recipes", ["", "Rate", "Speed"], [row], chart=photos)
    publish.publish(tmp_path / "results", tmp_path)
    table = "|  | Rate | Speed |\n|---|---|---|\n| A | 3,000 ±17% | 4× (3–6) |\n"
    assert (
        tmp_path / "page.md"
    ).read_text() == f"Before.\n\n<!-- table: unedited-recipes -->\n{table}\n{kept}"
    assert table in (printed := capsys.readouterr().out) and "other has not been run" in printed
    assert "4×, 3,000 img/s" in (tmp_path / "recipes.svg").read_text()


def test_each_table_has_one_place_in_the_docs():
    code = "".join(path.read_text() for path in (REPO / "benchmarks").rglob("*.py"))
    docs = "".join(path.read_text() for path in (REPO / "docs").rglob("*.md"))
    shown = re.findall(r'tables\.show\(\s*"([\w-]+)"', code)
    others = ["machine", "comparison-mnist", "comparison-cifar", "comparison-photos"]
    assert sorted(re.findall(r"<!-- table: (.*) -->", docs)) == sorted([*shown, *others])
