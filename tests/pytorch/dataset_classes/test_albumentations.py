"""A dataset calls an Albumentations `Compose` as a script's own class would, and masks and boxes follow."""

import albumentations as A
import numpy as np
import pytest
import torch
from helpers import encode, pixels
from torch.utils.data import DataLoader

import fastimg

IMAGES = np.stack([pixels(row, (20, 30, 3)) for row in range(4)])
MASKS = IMAGES[..., 0] % 5
OBJECTS = [
    {"bbox": [[1, 2, 5, 6], [20, 2, 28, 9], [12, 10, 25, 18]], "category": [7, 8, 9], "note": list("abc")},
    {"bbox": [[1, 1, 4, 4]], "category": [1], "note": ["d"]},
    {"bbox": [], "category": [], "note": []},
]


def steps(*last):
    return A.Compose([A.RandomCrop(12, 12), A.HorizontalFlip(), A.RandomBrightnessContrast(), *last], seed=3)


def with_boxes(transform, **options):
    source = {"image": IMAGES[:3], "objects": OBJECTS}
    return fastimg.FastImageDataset(
        source, transform=transform, boxes="objects.bbox", box_format="xyxy", progress=False, **options
    )


def test_batches_are_those_of_calling_it():
    own, source = steps(A.Normalize(), A.ToTensorV2()), {"image": IMAGES, "label": [3, 2, 1, 0]}
    dataset = fastimg.FastImageDataset(source, transform=steps(A.Normalize(), A.ToTensorV2()), progress=False)
    images, labels = next(iter(DataLoader(dataset, 4)))
    assert torch.equal(images, torch.stack([own(image=image)["image"] for image in IMAGES]))
    assert labels.tolist() == [3, 2, 1, 0]
    assert dataset.with_transform(None)[0][0].size == (30, 20)


@pytest.mark.parametrize("argument", ["transform", "transforms"])
def test_a_mask_follows(argument):
    own, source = steps(), {"image": IMAGES, "mask": MASKS}
    dataset = fastimg.FastImageDataset(source, masks=["mask"], progress=False, **{argument: steps()})
    for row, (image, mask) in enumerate(dataset):
        made = own(image=IMAGES[row], mask=MASKS[row])
        assert np.array_equal(image, made["image"]) and np.array_equal(mask, made["mask"])
    assert row == 3


def test_every_mask_of_a_dict_follows():
    source = {"image": IMAGES, "parts": MASKS, "things": MASKS + 1}
    sample = fastimg.FastImageDataset(
        source, masks=["parts", "things"], transform=steps(), as_dict=True, progress=False
    )[0]
    expected = steps()(image=IMAGES[0], mask=MASKS[0])["mask"]
    assert np.array_equal(sample["parts"], expected) and np.array_equal(sample["things"], expected + 1)


@pytest.mark.parametrize("label_fields", [None, ["classes"]])
def test_a_dropped_box_takes_its_values_along(label_fields):
    settings = A.BboxParams("pascal_voc", label_fields=label_fields)
    crop = A.Compose([A.Crop(10, 0, 30, 20), A.ToTensorV2()], bbox_params=settings)
    some, cut_off, empty = (target for _, target in with_boxes(crop, target_keys="all"))
    assert torch.allclose(some["boxes"], torch.tensor([[10.0, 2, 18, 9], [2, 10, 15, 18]]))
    assert (some["labels"].tolist(), some["note"]) == ([8, 9], ["b", "c"])
    assert some["boxes"].canvas_size == (20, 20)
    for target in cut_off, empty:
        assert (target["boxes"].shape, target["labels"].shape) == ((0, 4), (0,))


@pytest.mark.parametrize("settings", [None, A.BboxParams("coco")])
def test_boxes_never_stay_behind(settings):
    with pytest.raises(fastimg.Error, match="pascal_voc"):
        with_boxes(A.Compose([A.HorizontalFlip()], bbox_params=settings))[0]


def test_each_image_of_a_list(converted):
    store = converted({"frames": [[encode(image) for image in IMAGES[:3]]], "label": [1]})
    frames, _ = fastimg.FastImageDataset(store, transform=A.Compose([A.HorizontalFlip(p=1)]))[0]
    np.testing.assert_array_equal(frames, IMAGES[:3, :, ::-1])
