"""`help()` teaches the API, and docs/reference/api.md agrees with it."""

import dataclasses
import inspect
import re
import textwrap
import warnings
from importlib.resources import files

import numpy as np
import pytest
import torch
import torchvision
from helpers import REPO, encode, pack, pixels
from torch.utils.data import DataLoader

import fastimg
from fastimg import augment, cli
from fastimg.options import ConvertOptions, ImageOptions, LoadOptions, Options

REFERENCE = (REPO / "docs/reference/api.md").read_text(encoding="utf-8")


def public():
    """Each public class, function, method and property that fastimg defines, by name."""
    for module in (fastimg, augment):
        for name in dir(module):
            try:
                value = getattr(module, name)
            except ImportError as error:
                pytest.skip(str(error), allow_module_level=True)
            if name.startswith("_") or not getattr(value, "__module__", "").startswith("fastimg"):
                continue
            yield f"{module.__name__}.{name}".removeprefix("fastimg."), value
            parents = value.__mro__ if inspect.isclass(value) and module is fastimg else ()
            members = {
                member: attribute
                for parent in reversed(parents)
                if parent.__module__.startswith("fastimg")
                for member, attribute in vars(parent).items()
                if not member.startswith("_")
                and (inspect.isfunction(attribute) or isinstance(attribute, property))
            }
            yield from ((f"{name}.{member}", attribute) for member, attribute in members.items())


PUBLIC = dict(public())
CALLABLE = {name: value for name, value in PUBLIC.items() if not isinstance(value, property)}


def arguments(name):
    """Those that users pass. They make no errors, and get a `Store` from `open`."""
    value = PUBLIC[name]
    if name == "Store" or (inspect.isclass(value) and issubclass(value, BaseException)):
        return []
    return [own for own in inspect.signature(value).parameters if own != "self" and not own.startswith("_")]


def section(name, title):
    found = re.search(rf"^(?:{title}):\n((?: {{4}}.*\n|\n)*)", f"{inspect.getdoc(PUBLIC[name])}\n", re.M)
    return textwrap.dedent(found[1]) if found else ""


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_has_the_arguments_and_no_others(name):
    assert PUBLIC[name].__doc__
    if name in CALLABLE and name != "Store":
        hints = ImageOptions if name == "ImageFolder" else LoadOptions
        described = set(re.findall(r"^([*\w]+):", section(name, "Args|Attributes"), re.M))
        options = set(hints.__annotations__) if "**options" in described else set()
        assert described - {"**options"} | options == set(arguments(name))


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("help")
    fastimg.convert(
        files("fastimg") / "sample" / "fashion-mnist.parquet", folder / "mnist.zarr", progress=False
    )
    photos = {f"{'ab'[row % 2]}/{row}.jpg": encode(pixels(row, (30, 40, 3)), "JPEG") for row in range(4)}
    pack(folder / "photos", photos, "folder")
    return folder


@pytest.mark.parametrize("name", CALLABLE)
def test_the_example_runs(name, workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    example = section(name, "Example")
    assert example
    dataset = fastimg.FastImageDataset("mnist.zarr", transform=torchvision.transforms.ToTensor())
    names = {"fastimg": fastimg, "np": np, "torch": torch, "torchvision": torchvision, "augment": augment}
    names |= {
        "T": torchvision.transforms,
        "DataLoader": DataLoader,
        "store": dataset.store,
        "dataset": dataset,
    }
    names |= {"loader": fastimg.Loader(dataset, 256), "sampler": fastimg.ChunkShuffleSampler(dataset)}
    with warnings.catch_warnings():  # which an example may change
        exec(example, names)


def test_every_option_is_in_the_signatures_and_is_a_flag():
    options = {field.name for field in dataclasses.fields(Options)} - {"given"}
    assert set(ConvertOptions.__annotations__) | {"storage_options"} == options
    for name in ("convert", "load", "FastImageDataset"):
        assert options <= set(arguments(name))
    assert {flag.name for flag in cli.convert.params} - {"paths"} == set(arguments("convert")) - {
        "source",
        "destination",
    }


def part_of_reference(name):
    top = name.partition(".")[0]
    titles = dict.fromkeys(("convert", "load", "Report"), "Converting")
    title = (titles | {"open": "Store", "accelerate": "Accelerating"}).get(top, top)
    return re.search(
        rf"^## {'Errors' if top.endswith(('Error', 'Warning')) else title}\n(.*?)(?=^## |\Z)",
        REFERENCE,
        re.M | re.S,
    )[1]


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.startswith("augment.")])
def test_the_reference_names_it_with_its_arguments(name):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", part_of_reference(name)))))
    assert name.rpartition(".")[2] in words
    if name in CALLABLE:
        options = set() if name == "convert" else set(LoadOptions.__annotations__)
        assert set(arguments(name)) - options <= words


@pytest.mark.parametrize("name", ["convert", "FastImageDataset", "Loader", "ChunkShuffleSampler"])
def test_the_reference_has_no_argument_that_is_gone(name):
    tables = re.findall(
        r"^\| (?:Option|Argument|For `convert` alone) \|.*\n((?:\|.*\n)+)", part_of_reference(name), re.M
    )
    listed = {
        word for cell in re.findall(r"^\|([^|]+)", "".join(tables), re.M) for word in re.findall(r"\w+", cell)
    }
    assert listed and listed <= set(arguments(name))


def test_the_manual_names_every_step_and_command():
    page = (REPO / "docs/reference/transforms.md").read_text(encoding="utf-8")
    steps = [name.removeprefix("augment.") for name in PUBLIC if name.startswith("augment.")]
    assert steps and [step for step in steps if not re.search(rf"\b{step}\b", page)] == []
    assert set(re.findall(r"^\| `fastimg (\w+)", REFERENCE, re.M)) == set(cli.main.commands)
