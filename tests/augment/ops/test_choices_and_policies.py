"""The steps that choose among others, such as RandomApply and RandAugment, against their library from one seed."""

import numpy as np
import pytest
import timm.data
import torch
from helpers import pixels
from parity import from_seed, largest_difference, pairs
from PIL import Image
from timm.data import auto_augment as timm_policies
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import fastimg
from fastimg import FastImageDataset, augment
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat, Images
from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.hooks.generators import this_thread


def timm_rand(config, **hparams):
    return timm_policies.rand_augment_transform(
        config, {"translate_const": 7, "img_mean": (9, 99, 199), **hparams}
    )


class OwnInit(v1.RandomApply):
    def __init__(self):
        super().__init__(torch.nn.ModuleList([v1.RandomInvert(), v1.RandomHorizontalFlip()]), p=0.8)


def choosing_steps(T):
    some = [
        T.RandomSolarize(90, 0.7),
        T.Compose([T.RandomInvert(1), T.RandomVerticalFlip()]),
        T.RandomPosterize(2, 1),
    ]
    return [
        T.RandomApply(some, 0.3),
        T.RandomChoice([*some, torch.nn.Identity()], [1, 0, 5, 2]),
        T.RandomOrder(some),
        T.RandomApply([T.RandomChoice([T.RandomApply(some), T.RandomGrayscale(0.5)])]),
        T.ColorJitter((1.9, 1.9), (0.5, 0.5), (2, 2), (0.2, 0.2)),
        T.RandAugment(1, 17, interpolation=Mode.BICUBIC, fill=(1, 2, 3)),
        T.RandAugment(2, 3, 5),
        T.TrivialAugmentWide(4, Mode.BILINEAR),
        T.AutoAugment(T.AutoAugmentPolicy.SVHN, fill=128),
    ]


@pytest.mark.parametrize(
    "step",
    [
        *choosing_steps(v1),
        *choosing_steps(v2),
        *(v1.Compose([v1.PILToTensor(), T.TrivialAugmentWide(4, Mode.BILINEAR)]) for T in (v1, v2)),
        v2.Compose([v2.ToImage(), v2.RandAugment(1, 17, fill=7)]),
        v1.Compose([v1.ToTensor(), v2.RandAugment(1, 17, interpolation=Mode.BILINEAR)]),
        OwnInit(),
        v1.ColorJitter(0.4, 0, 0.4, 0.1),
        v2.RandomChannelPermutation(),
        timm_rand("rand-m9-mstd3-inc1-n2-p1"),
        timm_rand("rand-m9-mstd101-n1-p1"),
        timm_policies.auto_augment_transform("3a", {}),
        timm_policies.auto_augment_transform("v0-mstd0.5", {"translate_const": 7}),
        timm_policies.AugmentOp("GaussianBlurRand", 1, 7),
        timm_rand("rand-m7-n1-inc1"),
        timm_rand("rand-m4-n1-p0.9", interpolation=Image.Resampling.NEAREST),
        timm_rand("rand-m10-n2-inc1", interpolation=Image.Resampling.BICUBIC),
        timm_policies.rand_augment_transform(
            "rand-m8-n2-p1", {}, {"Invert": 1, "Desaturate": 3, "GaussianBlur": 2, "Rotate": 0}
        ),
        timm_policies.auto_augment_transform("original", {"translate_const": 7, "img_mean": (1, 2, 3)}),
        timm.data.RandomResizedCropAndInterpolation(9, (1, 1), (21 / 18, 21 / 18), "random"),
    ],
    ids=lambda step: f"{type(step).__module__.split('.')[-2:][0]}.{type(step).__name__}",
)
def test_choices_and_amounts_are_the_librarys(one_picture, step):
    near = []
    for ours, theirs in pairs(FastImageDataset(one_picture, transform=step), [0] * 300):
        gaps = np.abs(np.asarray(ours).astype(float) - np.asarray(theirs))
        near.append(np.mean(gaps <= (1 if np.asarray(ours).dtype == np.uint8 else 1e-4)))
    # After a smooth warp, a second op may widen a difference of one level in a few pixels.
    assert min(near) > 0.9 and np.mean(np.equal(near, 1)) > 0.97


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("width", [331, 662, 1000])
def test_relative_shifts_are_truncated_as_in_torchvision(converted, T, width):
    store = converted({"image": [pixels(0, (2, width))]})
    for step in (
        T.AutoAugment(T.AutoAugmentPolicy.CIFAR10),
        *(T.RandAugment(1, level) for level in (1, 7, 30)),
    ):
        assert largest_difference(FastImageDataset(store, transform=step), [0] * 60) == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            augment.RandAugment(1, 17, interpolation="bilinear"),
            v2.RandAugment(1, 17, interpolation=Mode.BILINEAR),
        ),
        (augment.AutoAugment(), v2.AutoAugment()),
        *(
            (augment.AutoAugment(name), v2.AutoAugment(v2.AutoAugmentPolicy(name)))
            for name in ("cifar10", "svhn")
        ),
        (augment.TrivialAugmentWide(3), v2.TrivialAugmentWide(3)),
        (augment.RandomApply([augment.RandomEqualize()]), v2.RandomApply([v2.RandomEqualize()])),
    ],
)
def test_numpy_users_have_the_same_steps(one_picture, ours, theirs):
    program = compile_steps([ours], ImageFormat("uint8", 3, False), planar=False)
    images, image = (
        Images.of([one_picture["image"][0]] * 200, program.source),
        Image.fromarray(one_picture["image"][0]),
    )
    plan, _ = from_seed(
        0, lambda: program.plan(images.sizes, Request.of(np.arange(200), 0, this_thread.generators))
    )
    expected, _ = from_seed(0, lambda: np.array([theirs(image) for _ in range(200)]))
    gaps = np.abs(program.execute(plan, images, Resources()).astype(int) - expected)
    assert (gaps <= 1).mean() > 0.995  # torchvision's magnitudes are rounded to float32, and these aren't


def test_a_loaders_own_draws_have_the_right_chances(one_picture):
    steps = [
        augment.RandomChoice([augment.Identity(), augment.RandomInvert(1)], [1, 3]),
        augment.RandomVerticalFlip(0.3),
    ]
    (batch,) = fastimg.Loader(one_picture.select([0] * 8000), 8000, transform=steps, seed=0)
    image = one_picture["image"][0]
    outcomes = image, image[::-1], 255 - image, 255 - image[::-1]
    shares = [(batch["image"] == outcome).all((1, 2, 3)).mean() for outcome in outcomes]
    assert shares == pytest.approx([0.175, 0.075, 0.525, 0.225], abs=0.02)
