"""Rotations and other warps, against Pillow and torch from one seed."""

import random
import sys
from operator import methodcaller

import numpy as np
import pytest
import torch
from parity import difference, fetched, from_seed, is_fused, step_difference
from PIL import Image
from sample_stores import PICTURE_SIZES, picture
from torch.overrides import TorchFunctionMode
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import fastimg
from fastimg import FastImageDataset, augment
from fastimg.augment.formats import ImageFormat
from fastimg.augment.kernels.jit import IS_X86
from fastimg.augment.planned_image import PlannedImage
from fastimg.hooks.pillow import lazy_image, plan_of
from fastimg.torch.serving.sample_path import install_patches

FILTERS = [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC]


def some_warps(T, rng, channels, interpolation):
    options = {"interpolation": interpolation, "center": rng.choice([None, None, (0, 0), (3.5, 20)])}
    options["fill"] = rng.choice([0, 200, (9, 99, 199)[:channels] if channels > 1 else 7])
    degrees = rng.choice([0, 30, 400, *((angle, angle) for angle in (45, 90, -90, 180))])
    return [
        T.RandomRotation(degrees, expand=options["center"] is None and rng.random() < 0.5, **options),
        T.RandomAffine(
            degrees,
            rng.choice([None, (0.4, 1)]),
            rng.choice([None, (0.3, 3), (2, 2), (0.0001, 0.001)]),
            rng.choice([None, 40, (0, 5, -60, 60)]),
            **options,
        ),
        T.RandomAffine(0, shear=rng.choice([(-70, 70), (0, 0, -70, 70)]), **options),
    ]


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("interpolation", FILTERS)
def test_warps_are_pillows(picture_stores, T, interpolation):
    rng, bound = random.Random(0), int(interpolation != Mode.NEAREST and not IS_X86)
    for seed in range(40):
        channels = rng.choice([1, 3])
        for step in some_warps(T, rng, channels, interpolation):
            assert step_difference(picture_stores[channels], step, seed=seed) <= bound, step


class Ties(TorchFunctionMode):
    """Notes the pixels whose position is halfway between two. torch's choice there depends on the processor."""

    found = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.grid_sample:
            places = (args[1][0].double() + 1) * torch.tensor(args[0].shape[:1:-1]) / 2
            self.found = ((places - places.round()).abs() < 1e-4).any(-1)
        return func(*args, **(kwargs or {}))


def beside_ties(dataset, seed):
    """Each sample, the library's, and which of its pixels are ties."""
    ours, states = from_seed(seed, lambda: fetched(dataset))

    def with_ties(row):
        with Ties() as ties:
            return dataset[row], torch.as_tensor(ties.found)

    theirs, their_states = from_seed(seed, lambda: list(map(with_ties, range(len(dataset)))))
    assert states == their_states
    return [(one, *other) for one, other in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("interpolation", FILTERS[:2])
@pytest.mark.parametrize(("first", "bound"), [(v1.PILToTensor(), 1), (v1.ToTensor(), 1e-4)])
def test_warps_of_tensors_are_torchs(picture_stores, T, interpolation, first, bound):
    rng, fused = random.Random(1), []
    for seed in range(20):
        channels = rng.choice([1, 3])
        plain = FastImageDataset(picture_stores[channels], transform=first)
        for step in some_warps(T, rng, channels, interpolation):
            if step.center is not None and getattr(step, "scale", None) == (0.0001, 0.001):
                continue  # float32 can't place those samples to within a pixel
            dataset = plain.with_transform(v1.Compose([first, step]))
            for ours, theirs, is_tie in beside_ties(dataset, seed):
                assert ours.shape == theirs.shape, step
                gaps = (ours.float() - theirs).abs()
                if interpolation == Mode.NEAREST:
                    assert not (gaps * ~is_tie).any(), step
                else:
                    assert gaps.max() <= bound * max(np.max(step.fill) * (bound < 1), 1), step
            fused.append(is_fused(dataset))
    assert np.mean(fused) > 0.9  # the probe refuses a warp in which most pixels are ties


@pytest.mark.parametrize("image_type", ["pil", "tensor"])
def test_masks_follow_warps_as_in_torchvision(converted, image_type):
    images = [picture(row, size, 3) for row, size in enumerate(PICTURE_SIZES)]
    masks = [image[:, :, 0] // 9 for image in images]
    store, fill = converted({"image": images, "mask": masks}), {tv_tensors.Mask: 255, "others": 3}
    for seed, step in enumerate([
        v2.RandomRotation(180, Mode.BILINEAR, expand=image_type == "tensor", fill=fill),
        v2.RandomAffine(30, (0.2, 0.2), (0.5, 2), 20, Mode.BILINEAR, fill, center=(3, 5)),
    ]):  # fmt: skip
        dataset = FastImageDataset(
            store, transforms=v2.Compose([v2.RandomInvert(1), step]), image_type=image_type
        )
        for (_, ours), (_, theirs), is_tie in beside_ties(dataset, seed):
            assert (type(ours), ours.shape) == (tv_tensors.Mask, theirs.shape)
            assert ((ours == theirs) | is_tie).all()
        assert is_fused(dataset)


@pytest.mark.parametrize("interpolation", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_smooth_warps_round_as_pillow_does_on_ramps(interpolation):
    """On a ramp, a shift by a round amount gives whole levels, so the last bit decides each pixel."""
    ramp = np.add.outer(np.arange(90) * 10, np.arange(110) * 20)[..., None] + [0, 7, 90]
    pixels, real = ramp.astype(np.uint8), Image.fromarray(ramp.astype(np.uint8))
    calls = [
        methodcaller(
            "transform",
            real.size,
            0,
            (*[1, 0, 0, 0, 1][:place], amount, *[0, 0, 0, 1, 0][place:]),
            interpolation,
        )
        for place in (1, 2, 3, 5)
        for amount in (0.1, -0.3, 0.4, 0.5, 2, 1e-20, 3 - 1e-14, -7.25, 1e5)
    ]
    angles = [4.5, 30, 45, 90, 135, *np.random.default_rng(0).uniform(0, 360, 20).tolist()]
    install_patches(len(sys.modules))
    for call in calls + [methodcaller("rotate", angle, interpolation) for angle in angles]:
        ours = call(lazy_image(PlannedImage.of(pixels, ImageFormat("uint8", 3, False)), "RGB"))
        assert plan_of(ours), call
        assert difference(ours, call(real)) <= (not IS_X86), call


def test_a_stores_masks_follow_warps_and_ignore_colour(converted):
    images = [picture(row, (20, 20), 1) for row in range(30)]
    store = converted({"image": images, "mask": images})
    moves = [augment.RandomAffine(40, shear=9), augment.RandomRotation(90), augment.RandomHorizontalFlip()]
    steps = [augment.RandomOrder(moves), augment.RandomInvert(1)]
    (batch,) = fastimg.Loader(store, 30, transform=steps)
    assert np.array_equal(batch["image"], 255 - batch["mask"])
    assert not np.array_equal(batch["mask"], images)
