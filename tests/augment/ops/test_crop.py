"""Random crops, against torchvision and timm from one seed."""

import pytest
import timm.data
from parity import difference, pairs
from torchvision import transforms as v1
from torchvision.transforms import v2

from fastimg import FastImageDataset


@pytest.mark.parametrize(
    "step",
    [
        *(T.RandomCrop(size) for T in (v1, v2) for size in (14, (20, 9), (9, 24), (20, 24))),
        *(T.RandomResizedCrop(5, scale=(0.9, 1), ratio=(1.3, 2)) for T in (v1, v2)),
        v1.RandomResizedCrop(5, ratio=(0.21, 4.7)),
        timm.data.RandomResizedCropAndInterpolation(5, interpolation="random"),
        timm.data.RandomResizedCropAndInterpolation(5, scale=(0.9, 1), ratio=(1.3, 2)),
    ],
    ids=str,
)
def test_boxes_are_drawn_as_the_library_draws_them(rgb_store, step):
    dataset = FastImageDataset(rgb_store, transform=step, target=None)
    assert max(difference(*pair) for pair in pairs(dataset, list(range(32)) * 25)) == 0
