"""Erasing, against torchvision and timm from one seed."""

import pytest
import torch
from parity import difference, pairs
from timm.data.random_erasing import RandomErasing as TimmErasing
from torchvision import transforms as v1
from torchvision.transforms import v2

import fastimg
from fastimg import FastImageDataset
from fastimg.augment.kernels.jit import rounds_as_torch


@pytest.mark.parametrize(
    ("step", "dtype", "bound"),
    [
        *((T.RandomErasing(0.9, (0.001, 0.6), value="random"), torch.float32, 1e-5) for T in (v1, v2)),
        (v2.RandomErasing(1, value="random"), torch.float16, 2**-8),
        (v2.RandomErasing(1, value="random"), torch.bfloat16, 2**-5),
        (v2.RandomErasing(1, (0.9, 1)), torch.float32, 0),
        (TimmErasing(0.8, device="cpu"), torch.float32, 0),
        (TimmErasing(0.8, 0.001, mode="pixel", max_count=3, device="cpu"), torch.float32, 1e-5),
        (TimmErasing(0.8, mode="rand", min_count=2, device="cpu"), torch.float32, 1e-5),
    ],
)
def test_erasing_has_the_librarys_boxes_and_noise(noise_stores, step, dtype, bound):
    for seed, channels in enumerate((1, 3)):
        steps = v2.Compose([v2.ToImage(), v2.ToDtype(dtype), v2.ToPureTensor(), step])
        dataset = FastImageDataset(noise_stores[channels], transform=steps, target=None)
        assert max(difference(*pair) for pair in pairs(dataset, list(range(8)) * 12, seed)) <= (
            0 if rounds_as_torch() else bound
        )


def test_a_loaders_own_noise_is_standard_normal(rgb_store):
    steps = v1.Compose([v1.ToTensor(), v1.Normalize([-100], [1]), v1.RandomErasing(1, value="random")])
    dataset = FastImageDataset(rgb_store, transform=steps, target=None)
    (images,) = fastimg.Loader(dataset, 320, sampler=[0] * 320, seed=0)
    noise = images[images < 50].double()
    assert len(noise.unique()) > 0.99 * len(noise) > 40_000
    assert [float((noise**power).mean()) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.1)
