"""Resizing, against Pillow and torch."""

import random

import numpy as np
import pytest
from helpers import pixels
from parity import assert_as_unfused, difference, image_pairs, largest_difference
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from fastimg import FastImageDataset, augment
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", [Mode.BILINEAR, Mode.BICUBIC])
@pytest.mark.parametrize("floats", [False, True])
def test_resizing_tensors(noise_stores, T, antialias, mode, floats):
    rng = random.Random(0)
    for seed in range(24):
        size, kind = (rng.randint(1, 130), rng.randint(2, 130)), rng.choice([T.Resize, T.RandomResizedCrop])
        steps = [v1.ToTensor()] if floats else [T.RandomVerticalFlip(), T.Pad(seed % 2)]
        steps += [kind(size, interpolation=mode, antialias=antialias), T.RandomHorizontalFlip()]
        options = {"image_type": "pil" if floats else "tensor", "channels_last": seed % 3 == 0}
        for ours, theirs in image_pairs(noise_stores[1 + seed % 4], steps, seed=seed, **options):
            assert difference(ours, theirs) <= (1e-5 if floats else 1), steps


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_nearest_resizing_of_tensors_breaks_ties_as_torch_does(converted, T, channels):
    rng = random.Random(0)
    store = converted({"image": [pixels(side, (side, 20 - side, channels)) for side in range(2, 19, 2)]})
    for size in [
        (97, 50),
        (97, 31),
        (97, 32),
        *((rng.randrange(1, 250, 2), rng.randrange(1, 99)) for _ in range(40)),
    ]:
        for mode in (Mode.NEAREST, Mode.NEAREST_EXACT):
            assert_as_unfused(store, T.Compose([T.PILToTensor(), T.Resize(size, mode)]))


@pytest.mark.parametrize("interpolation", [Mode.LANCZOS, Mode.BOX])
def test_more_filters_are_pillows(picture_stores, interpolation):
    rng = random.Random(0)
    for _ in range(40):
        step = v1.Resize((rng.randint(1, 90), rng.randint(1, 90)), interpolation)
        dataset = FastImageDataset(picture_stores[rng.choice([1, 3])], transform=step)
        assert largest_difference(dataset) == 0, step


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos", "box"])
def test_resizing_black_and_white_at_any_scale_is_pillows(name):
    """These give the largest sums, which the kernel holds in 16 bits."""
    rng, format = np.random.default_rng(0), ImageFormat("uint8", 1, False)
    for _ in range(150):
        old, new = (int(np.exp(rng.uniform(0, 7))) for _ in range(2))
        image = np.where(rng.random((old, 40)) < rng.random((1, 40)) * 1.3, 255, 0).astype(np.uint8)
        ours = compile_steps([augment.Resize((new, 40), name)], format, planar=False).apply(image)
        theirs = Image.fromarray(image).resize((40, new), Image.Resampling[name.upper()])
        np.testing.assert_array_equal(ours.reshape(new, 40), theirs, str((old, new)))
