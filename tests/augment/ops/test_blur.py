"""Gaussian blur, against torchvision from one seed."""

import numpy as np
import pytest
from parity import step_difference
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

from fastimg import FastImageDataset


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("image_type", ["pil", "tensor"])
def test_gaussian_blur(picture_stores, T, image_type):
    for seed, step in enumerate([T.GaussianBlur(23), T.GaussianBlur((3, 9), (0.01, 9)), T.GaussianBlur(1)]):
        assert step_difference(picture_stores[1 + seed % 2 * 2], step, image_type, np.arange(3, 8), seed) <= 1
    with pytest.raises(RuntimeError, match=r"(?s)Padding size.*on row 0"):
        next(iter(DataLoader(FastImageDataset(picture_stores[3], transform=T.GaussianBlur(3)))))
