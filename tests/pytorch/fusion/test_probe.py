"""Only what agrees with its library is fused, whatever has happened to the library or to the translation."""

import random
from types import FunctionType

import numpy as np
import pytest
import torch
from helpers import pixels
from parity import Passing, difference, fetched, from_seed, generator_states, is_fused, largest_difference
from PIL import Image, ImageOps
from sample_stores import labelled_store
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from fastimg import FastImageDataset, augment
from fastimg.torch.fusion import pillow_calls, pipeline, translator
from fastimg.torch.fusion.segment import Segment
from fastimg.torch.fusion.steps import V1
from fastimg.torch.parts import PIL_PARTS

ROWS = 10


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return labelled_store(tmp_path_factory.mktemp("probe"), ROWS, (24, 30, 3))


def around(step):
    return T.Compose([T.RandomCrop(20), step, T.ToTensor()])


def kinds_of_lines(dataset):
    """After it has been compared with the library on both paths."""
    assert largest_difference(dataset, must_fuse=False) == 0
    return [line[:12].strip() for line in dataset.explain().splitlines()[:3]]


def as_the_librarys(function):
    """As if a new release had that code, which nothing but its results tells from the old."""
    return FunctionType(function.__code__, vars(T.transforms))


OTHER_VERSIONS = {
    "another draw": lambda self, img: F.hflip(img) if torch.rand(2)[1] < self.p else img,
    "one more draw": lambda self, img: F.hflip(img) if torch.rand(2)[0] < self.p else img,
    "another generator": lambda self, img: F.hflip(img) if __import__("random").random() < self.p else img,
    "other pixels": lambda self, img: F.vflip(img) if torch.rand(1) < self.p else img,
    "another mode": lambda self, img: (F.hflip(img) if torch.rand(1) < self.p else img).convert("RGBA"),
}


@pytest.mark.parametrize("change", OTHER_VERSIONS)
def test_a_step_that_another_version_has_changed_runs_in_its_library(store, monkeypatch, change):
    dataset = FastImageDataset(store, transform=around(T.RandomHorizontalFlip()))
    assert kinds_of_lines(dataset) == ["fused"] * 3
    monkeypatch.setattr(T.RandomHorizontalFlip, "forward", as_the_librarys(OTHER_VERSIONS[change]))
    dataset.transform = dataset.transform  # which starts a new report
    assert largest_difference(dataset, must_fuse=False) == 0
    fused = [line for line in dataset.explain().splitlines() if line.startswith("fused")]
    assert "RandomCrop" in fused[0] and not any("fused       RandomHorizontalFlip" in line for line in fused)


def test_an_attribute_that_another_version_lacks(store, monkeypatch):
    step = T.RandomInvert()
    step.chance = vars(step).pop("p")
    forward = as_the_librarys(lambda self, img: F.invert(img) if torch.rand(1) < self.chance else img)
    monkeypatch.setattr(T.RandomInvert, "forward", forward)
    dataset = FastImageDataset(store, transform=around(step))
    assert largest_difference(dataset, must_fuse=False) == 0
    assert (
        "fused       RandomCrop" in dataset.explain() and "fused       RandomInvert" not in dataset.explain()
    )


@pytest.mark.parametrize("wrong", [augment.RandomVerticalFlip(), augment.CenterCrop(900), None])
def test_a_wrong_translation_is_never_used(store, monkeypatch, wrong):
    key = V1, "RandomPerspective"
    monkeypatch.setitem(translator._TRANSLATIONS, key, lambda step, translator: translator.add(wrong))
    monkeypatch.setattr(T.RandomPerspective, "__call__", T.RandomPerspective.__call__, raising=False)
    dataset = FastImageDataset(store, transform=around(T.RandomPerspective(p=1)))
    assert kinds_of_lines(dataset) == ["fused", "per sample", "per sample"]  # a line for each path
    assert "fused       ToTensor" in dataset.explain()
    assert ("on a probe" if wrong else "translating it raises") in dataset.explain()


def test_a_wrong_translation_of_a_call_to_pillow_is_never_used(store, monkeypatch):
    monkeypatch.setattr(pillow_calls, "invert", pillow_calls.equalize)
    monkeypatch.setattr(pipeline, "_programs", {})
    dataset = FastImageDataset(store, transform=around(lambda image: ImageOps.invert(image)))
    assert largest_difference(dataset, must_fuse=False) == 0
    assert "needs the pixels" in dataset.explain()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (T.RandomHorizontalFlip, "forward"),
        (F, "hflip"),
        (Image.Image, "transpose"),
        (T.Compose, "__call__"),
        (torch, "rand"),
        (FastImageDataset, "__getitem__"),
    ],
)
def test_a_scripts_patch_is_followed_and_never_probed(store, monkeypatch, owner, name):
    dataset = FastImageDataset(store, transform=around(T.RandomHorizontalFlip(1)))
    fetched(dataset), fetched(Passing(dataset))
    calls, original = [], getattr(owner, name)

    def patched(*arguments):
        calls.append(name)
        return original(*arguments)

    monkeypatch.setattr(owner, name, patched)
    assert largest_difference(dataset, must_fuse=False) == 0
    assert len(calls) == 3 * ROWS  # the library's own run, and the two paths


def test_a_global_forward_hook_is_run(store):
    dataset = FastImageDataset(store, transform=T.Compose([T.ToTensor(), T.Normalize([1], [2])]))
    before = fetched(dataset)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, result: result * 2):
        assert difference(fetched(dataset), [(image * 2, label) for image, label in before]) == 0


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Passing])
def test_batches_keep_their_type_where_the_script_asks_for_that(store, wrap):
    dataset = FastImageDataset(store, transform=v2.Compose([v2.CenterCrop(9), v2.ToImage()]))
    for name, kind in (("Tensor", torch.Tensor), ("TVTensor", tv_tensors.Image), ("Tensor", torch.Tensor)):
        with tv_tensors.set_return_type(name):
            assert {type(images) for images, _ in torch.utils.data.DataLoader(wrap(dataset), 4)} == {kind}
    assert is_fused(dataset)


def test_a_parent_class_that_comes_after_the_librarys(store):
    class Inverting(torch.nn.Module):
        def __call__(self, image):
            return ImageOps.invert(super().__call__(image))

    class Both(T.RandomHorizontalFlip, Inverting):
        pass

    images = FastImageDataset(store, transform=Both(0))
    assert images[0][0] == ImageOps.invert(FastImageDataset(store)[0][0])
    assert kinds_of_lines(FastImageDataset(store, transform=around(Both())))[0] == "fused"


def test_a_step_whose_repr_is_broken(store):
    class Flip(T.RandomHorizontalFlip):
        def __repr__(self):
            raise KeyError

    assert kinds_of_lines(FastImageDataset(store, transform=around(Flip()))) == ["fused"] * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_user_code_runs_once_for_each_sample_and_never_on_a_probe(store, tmp_path, workers):
    def noting(image):
        with open(tmp_path / "calls", "a") as calls:
            print(image.size, file=calls)
        return image

    inner = T.RandomChoice([T.Lambda(noting), T.RandomOrder([noting]), T.RandomApply([noting], 1)])
    dataset = FastImageDataset(store, transform=T.Compose([noting, around(inner)]))
    list(torch.utils.data.DataLoader(dataset, 4, num_workers=workers))
    assert (tmp_path / "calls").read_text().splitlines() == ["(30, 24)", "(20, 20)"] * ROWS
    assert "fused       RandomCrop" in dataset.explain()


def test_the_probe_leaves_every_generator_as_it_was():
    import timm.data

    steps = timm.data.create_transform(16, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.5)

    def draws(between):
        torch.randn(1), random.gauss(), np.random.randn()  # each keeps a second normal value
        between()
        return generator_states(), torch.randn(1).item(), random.gauss(), np.random.randn()

    found = []
    probing = lambda: found.append(pipeline.Pipeline(steps).segment(0, PIL_PARTS["RGB"]))  # noqa: E731
    assert from_seed(1, lambda: draws(probing)) == from_seed(1, lambda: draws(lambda: None))
    assert isinstance(found[0], Segment) and found[0].stop == len(steps.transforms)


def test_another_kind_of_numpy_generator_is_left_to_its_library(store):
    import timm.data

    policy = timm.data.rand_augment_transform("rand-m9", {})
    dataset, before = FastImageDataset(store, transform=around(policy)), np.random.get_bit_generator()
    fetched(dataset)

    def run(work):
        np.random.set_bit_generator(np.random.PCG64(1)), torch.manual_seed(1), random.seed(1)
        return work(), np.random.rand()

    try:
        ours, theirs = run(lambda: fetched(dataset)), run(lambda: [dataset[row] for row in range(ROWS)])
    finally:
        np.random.set_bit_generator(before)
    assert difference(ours, theirs) == 0


def test_a_crop_that_is_larger_than_the_probe(converted):
    store = converted({"image": [pixels(row, (300, 310, 3)) for row in range(3)], "label": range(3)})
    steps = T.Compose([T.RandomCrop(290), T.ToTensor()])
    assert largest_difference(FastImageDataset(store, transform=steps)) == 0
