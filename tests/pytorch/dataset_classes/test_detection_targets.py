"""The boxes, keypoints and masks in a dataset's samples."""

import pickle

import numpy as np
import pytest
import torch
from detection_steps import FLIP
from helpers import pixels, warns
from parity import assert_alike, is_fused
from PIL import Image
from sample_stores import COCO_SIZES
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from user_code import zipped

import fastimg
from fastimg import FastImageDataset, augment


def test_items_are_those_of_torchvisions_wrapper(coco_store, coco_folder):
    from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2

    theirs = wrap_dataset_for_transforms_v2(CocoDetection(coco_folder / "images", coco_folder / "coco.json"))
    ours = FastImageDataset(coco_store, target_keys=["image_id", "boxes", "labels"])
    for row in range(1, len(coco_store)):
        assert ours[row][0].tobytes() == theirs[row][0].tobytes()
        assert_alike(ours[row][1], theirs[row][1])
    empty = ours[0][1]
    assert (empty["boxes"].shape, empty["labels"].shape, empty["labels"].dtype) == ((0, 4), (0,), torch.int64)
    assert list(FastImageDataset(coco_store)[1][1]) == [
        "image_id",
        "boxes",
        "labels",
        "keypoints",
        "visibility",
    ]
    assert FastImageDataset(coco_store, target_keys="all")[1][1]["iscrowd"].tolist() == [0, 1]
    assert type(FastImageDataset(coco_store, image_type="numpy")[1][1]["boxes"]) is np.ndarray
    assert_alike(pickle.loads(pickle.dumps(ours.select([4, 2])))[-1][1], theirs[2][1])
    assert len(ours.targets) == len(COCO_SIZES) and ours.classes[5] == "c5"
    with pytest.raises(fastimg.UsageError, match="names 'masks', but the objects have only"):
        FastImageDataset(coco_store, target_keys=["boxes", "masks"])
    with pytest.raises(fastimg.UsageError, match=r"collate_fn=lambda batch: tuple\(zip"):
        next(iter(DataLoader(FastImageDataset(coco_store, transforms=v2.Resize((8, 8))), 6)))


def test_v2_steps_get_tv_tensors_beside_an_array(coco_store):
    steps = v2.Compose([v2.ToImage(), FLIP])
    dataset = FastImageDataset(coco_store, transforms=steps, target_keys="boxes", image_type="numpy")
    expected = FastImageDataset(coco_store, transforms=steps, target_keys="boxes")[3][1]
    assert_alike(dataset[3][1], expected)
    assert_alike(next(iter(DataLoader(dataset, 6, collate_fn=zipped)))[1][3], expected)


def test_boxes_that_are_left_behind_get_a_warning(coco_store):
    columns = {
        "image": [pixels(0)] * 2,
        "objects": [{"bbox": [[1, 1, 2, 2]], "category": [1]}] * 2,
        "label": [0, 1],
    }
    unmarked = fastimg.load(columns, progress=False)

    def first_batch(source, **options):
        return next(iter(DataLoader(FastImageDataset(source, **options), 2, collate_fn=list)))

    for options in (
        {"transform": FLIP, "target": "objects"},
        {"transforms": FLIP, "target": "objects"},
        {"transform": lambda image: FLIP(image), "as_dict": True},
    ):
        with warns(r"RandomHorizontalFlip.* moves the image, but not 'objects.bbox'.*boxes='objects.bbox'"):
            first_batch(unmarked, **options)
    with warns("moves the image, but not 'objects.bbox'"):
        fastimg.Loader(unmarked, 2, transform=[augment.Resize(3)])
    with warns("not the boxes in column 'objects'.*transforms="):
        first_batch(coco_store, transform=FLIP)
    # Warnings are errors here, and none of these leaves a box behind.
    first_batch(unmarked, transform=FLIP, target="label")
    first_batch(unmarked, transform=v2.ColorJitter(0.5), target="objects")
    first_batch(coco_store, transform=v2.ToImage())


def test_palette_masks_come_back_in_mode_p(tmp_path):
    mask = Image.fromarray(pixels(0, (20, 30)) % 3 * 7)
    mask.putpalette(pixels(1, (768,)).tobytes())
    for name, image in (("images", Image.fromarray(pixels(0, (20, 30, 3)))), ("masks", mask)):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "a.png")
    ours = FastImageDataset(tmp_path)[0][1]
    assert (ours.mode, ours.getpalette(), ours.tobytes()) == ("P", mask.getpalette(), mask.tobytes())
    steps = v2.Compose([v2.Resize((33, 47)), v2.PILToTensor()])
    for options, place in (
        ({"target_transform": steps}, 1),
        ({"image": "mask", "target": "image", "transform": steps}, 0),
    ):
        assert torch.equal(
            next(iter(DataLoader(FastImageDataset(tmp_path, **options))))[place][0], steps(mask)
        )
    joint = FastImageDataset(tmp_path, transforms=steps)
    assert is_fused(joint)
    assert next(iter(DataLoader(joint)))[1].unique().tolist() == [0, 7, 14]
