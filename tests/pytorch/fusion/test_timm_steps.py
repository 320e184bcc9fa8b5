"""timm's pipelines, against timm from one seed."""

import pytest
import timm.data
from parity import difference, image_pairs, largest_difference

from fastimg import FastImageDataset


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interpolation": "bicubic", "crop_pct": 0.95},
        {"crop_mode": "squash", "normalize": False},
        {"is_training": True, "no_aug": True},
        {"is_training": True},
        {"is_training": True, "color_jitter": None, "interpolation": "bicubic", "vflip": 0.5},
        {"is_training": True, "color_jitter": None, "interpolation": "nearest", "use_prefetcher": True},
    ],
    ids=str,
)
def test_timms_pipelines_are_fused_and_match_timm_to_the_bit(noise_stores, options):
    steps = timm.data.create_transform(24, **options).transforms
    for seed in range(5):
        assert {difference(*pair) for pair in image_pairs(noise_stores[3], steps, seed=seed)} == {0}


def test_timms_steps_on_tensors(noise_stores):
    crop = timm.data.RandomResizedCropAndInterpolation((7, 12), interpolation="bicubic")
    for steps, bound in (([timm.data.MaybeToTensor()], 0), ([crop, timm.data.MaybePILToTensor()], 1)):
        both = image_pairs(noise_stores[3], steps, image_type="tensor")
        assert max(difference(*pair) for pair in both) <= bound


def test_timms_other_steps_are_left_to_timm(rgb_store):
    def unfused(transform):
        lines = FastImageDataset(rgb_store, transform=transform, target="label").explain().splitlines()
        return [line.removeprefix("per sample  ") for line in lines if line.startswith("per sample")]

    for options in ({}, {"interpolation": "random", "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25}):
        assert not unfused(timm.data.create_transform(8, is_training=True, **options))
    (erasing,) = unfused(timm.data.create_transform(8, is_training=True, re_prob=1, re_count=99))
    assert "very many" in erasing
    # It doesn't scale, unlike torchvision's of that name.
    assert (
        largest_difference(FastImageDataset(rgb_store, transform=timm.data.ToTensor(), target="label")) == 0
    )
