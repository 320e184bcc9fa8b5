"""Comparing fastimg's batches with a library's own, from one seed."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from fastimg.augment.program import kernels


class Passing:
    """A wrapper that changes nothing, and so only sends a dataset down the sample path."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def generator_states():
    numpy_state = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), numpy_state[1].tolist(), numpy_state[2:]


def from_seed(seed, work):
    """Its result, and the generators' states after it."""
    torch.default_generator.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    return work(), generator_states()


def fetched(dataset, rows=None):
    """The samples of one batch. The loader has a generator of its own, so that only the samples draw."""
    rows = range(len(dataset)) if rows is None else list(map(int, rows))
    return next(
        iter(DataLoader(dataset, len(rows), sampler=rows, collate_fn=list, generator=torch.Generator()))
    )


def is_fused(dataset):
    """Whether its batches so far ran kernels, and left nothing to a library."""
    kinds = {line[:12].strip() for line in dataset.explain().splitlines()}
    return "fused" in kinds and "per sample" not in kinds


def pairs(dataset, rows=None, seed=0, must_fuse=True):
    """Each sample from the batch path and from the sample path, beside the library's from the same seed."""
    rows = range(len(dataset)) if rows is None else list(map(int, rows))
    theirs, their_states = from_seed(seed, lambda: [dataset[row] for row in rows])
    for source in (dataset, Passing(dataset)):
        ours, states = from_seed(seed, lambda source=source: fetched(source, rows))
        assert states == their_states, dataset
        assert not must_fuse or is_fused(dataset), dataset.explain()
        yield from zip(ours, theirs, strict=True)


def difference(ours, theirs):
    """The largest in any value, once everything else is seen to be alike."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        return difference(list(ours.values()), list(theirs.values()))
    if isinstance(theirs, list | tuple):
        return max([0, *(difference(*pair) for pair in zip(ours, theirs, strict=True))])
    if isinstance(theirs, Image.Image):
        assert (ours.mode, ours.getpalette(), ours.info) == (theirs.mode, theirs.getpalette(), theirs.info)
        return difference(np.array(ours), np.array(theirs))
    if isinstance(theirs, np.ndarray):
        return difference(torch.tensor(ours.copy()), torch.tensor(theirs.copy()))
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape, vars(ours)) == (theirs.dtype, theirs.shape, vars(theirs))
        gaps = (ours.data.double() - theirs.data.double()).abs()
        return float(gaps.nan_to_num(np.inf).max()) if gaps.numel() else 0
    assert ours == theirs
    return 0


def largest_difference(dataset, rows=None, seed=0, must_fuse=True):
    return max(difference(*pair) for pair in pairs(dataset, rows, seed, must_fuse))


@contextmanager
def counting_kernels():
    """Gives a list with the number of images of each call to the executor, in this process."""
    counts, execute = [], kernels().execute

    def counting(*arguments):
        counts.append(arguments[-1] - arguments[-2])
        return execute(*arguments)

    with mock.patch.object(kernels(), "execute", counting):
        yield counts
