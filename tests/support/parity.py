"""Comparing fastimg's batches with a library's own, from one seed."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import fastimg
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


def image_pairs(store, steps, seed=0, **options):
    """The images of `pairs`, for steps that see only the image."""
    dataset = fastimg.FastImageDataset(store, transform=v2.Compose(steps), target="label", **options)
    return ((ours[0], theirs[0]) for ours, theirs in pairs(dataset, seed=seed))


def joint_pairs(store, steps, seed, must_fuse=True, **options):
    """The samples of `pairs`, for steps that see the image and its target."""
    dataset = fastimg.FastImageDataset(store, transforms=v2.Compose(steps), **options)
    return pairs(dataset, seed=seed, must_fuse=must_fuse)


def step_difference(store, step, image_type="pil", rows=None, seed=0, **options):
    """The largest for one step, which draws three times for each row."""
    dataset = fastimg.FastImageDataset(store, transform=step, image_type=image_type, **options)
    return largest_difference(dataset, np.tile(range(len(store)) if rows is None else rows, 3), seed)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def whole_batch(dataset, **options):
    return next(iter(DataLoader(dataset, batch_size=len(dataset), **options)))


def assert_as_unfused(store, transform, **options):
    ours, theirs = (
        whole_batch(fastimg.FastImageDataset(store, transform=transform, target=None, fuse=fuse, **options))
        for fuse in (True, False)
    )
    assert_equal(ours, theirs)


def assert_alike(ours, theirs, atol=0):
    """In type, attributes and values."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for key in theirs:
            assert_alike(ours[key], theirs[key], atol)
    elif isinstance(theirs, torch.Tensor):
        assert vars(ours) == vars(theirs)
        torch.testing.assert_close(ours.data, theirs.data, rtol=0, atol=atol)
    else:
        assert ours == theirs


@contextmanager
def counting_kernels():
    """Gives a list with the number of images of each call to the executor, in this process."""
    counts, execute = [], kernels().execute

    def counting(*arguments):
        counts.append(arguments[-1] - arguments[-2])
        return execute(*arguments)

    with mock.patch.object(kernels(), "execute", counting):
        yield counts
