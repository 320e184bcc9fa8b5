"""`explain()` reports what real batches did, and a script that loses fusion is told once."""

import copy

import numpy as np
import pytest
import torch
from parity import Passing, fetched, generator_states
from PIL import Image
from sample_stores import labelled_store
from torch.utils.data import DataLoader
from torchvision import transforms as T

from fastimg import FastImageDataset, Loader
from fastimg.torch import report

ROWS = 10


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return labelled_store(tmp_path_factory.mktemp("explain"), ROWS, (24, 30, 3))


@pytest.fixture(autouse=True)
def nothing_told(monkeypatch):
    monkeypatch.setattr(report, "_told", set())


def crop():
    return T.Compose([T.CenterCrop(8), T.ToTensor()])


LOADERS = {
    "no workers": lambda dataset: DataLoader(dataset, 4),
    "two workers": lambda dataset: DataLoader(dataset, 4, num_workers=2),
    "Loader": lambda dataset: Loader(dataset, 4),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_it_counts_the_samples_of_each_path(store, loader):
    dataset = FastImageDataset(store, transform=crop())
    list(LOADERS[loader](dataset))
    for _ in range(2):
        list(LOADERS[loader](Passing(dataset)))
    assert dataset.explain().splitlines() == [
        "fused       CenterCrop(size=(8, 8))",
        "fused       ToTensor()",
        "Samples: 10 on the batch path and 20 on the sample path.",
    ]


class ThroughNumPy(Passing):
    def __getitem__(self, index):
        image, label = self.dataset[index]
        if index % 2:
            image = Image.fromarray(np.array(image)[::-1])
        return T.functional.to_tensor(image), label


@pytest.mark.parametrize("loader", LOADERS)
def test_a_wrapper_that_loses_fusion_is_told_once_with_the_line(store, loader, caplog):
    dataset = FastImageDataset(store, transform=T.CenterCrop(8))
    for _ in range(2):
        list(LOADERS[loader](ThroughNumPy(dataset)))
    number = ThroughNumPy.__getitem__.__code__.co_firstlineno + 3
    line = f"test_explain.py, line {number}: image = Image.fromarray(np.array(image)[::-1])"
    assert len(caplog.messages) == 1 and line in caplog.text
    assert ("num_workers" in caplog.text) == (loader != "two workers")
    assert f"per sample  {line}: it needs the pixels of a PIL image [0.5 a sample]" in dataset.explain()


def test_a_script_that_is_fused_is_told_nothing(store, caplog):
    dataset = FastImageDataset(store, transform=T.Compose([crop(), lambda tensor: tensor * 2]))
    fetched(dataset)
    assert "your code" in dataset.explain() and not caplog.messages


def test_a_step_with_no_line_is_named(store, caplog):
    fetched(FastImageDataset(store, transform=T.Compose([T.CenterCrop(8), np.array, T.ToTensor()])))
    assert "not fused: array: it needs the pixels" in caplog.text


def test_the_two_lines_of_a_step_that_is_sometimes_lost_stay_together(store):
    dataset = FastImageDataset(store, transform=T.Compose([T.RandomPerspective(), T.ToTensor()]))
    fetched(dataset, list(range(ROWS)) * 5)
    assert [line[12:20] for line in dataset.explain().splitlines()[:3]] == [
        "RandomPe",
        "RandomPe",
        "ToTensor",
    ]


def test_a_deep_copy_has_a_report_of_its_own(store):
    dataset = FastImageDataset(store, transform=crop())
    fetched(copied := copy.deepcopy(dataset))
    assert "trial" in dataset.explain() and "trial" not in copied.explain()


def test_a_trial_leaves_no_trace(store, caplog):
    dataset = FastImageDataset(store, transform=T.Compose([T.RandomPerspective(1), T.RandomCrop(8)]))
    torch.rand(1)
    before, text = generator_states(), dataset.explain()
    assert "per sample  RandomPerspective" in text and "Samples in a trial: 8" in text
    assert generator_states() == before and not caplog.messages
    fetched(dataset)
    assert "Samples: 10 on the sample path." in dataset.explain() and len(caplog.messages) == 1


def test_a_new_transform_starts_a_new_report(store):
    dataset = FastImageDataset(store, transform=T.RandomPerspective(1))
    fetched(dataset)
    dataset.transform = crop()
    fetched(dataset)
    assert "Perspective" not in dataset.explain() and "Samples: 10 on the batch path." in dataset.explain()


@pytest.mark.parametrize("option", ["fuse", "batched"])
def test_it_says_when_fusion_is_off(store, option):
    dataset = FastImageDataset(store, transform=crop(), **{option: False})
    assert dataset.explain() == f"Nothing is fused, because {option}=False."
