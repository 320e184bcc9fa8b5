"""Batches with boxes and keypoints are torchvision's, whichever steps are fused and whichever loader serves them."""

import pytest
import torch
from detection_steps import FLIP, SANITIZE
from parity import assert_alike
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2
from user_code import Preset, zipped

import fastimg
from fastimg import FastImageDataset


def without_the_first(image, target):
    boxes = tv_tensors.wrap(target["boxes"][1:], like=target["boxes"])
    return image, {**target, "boxes": boxes, "labels": target["labels"][1:], "note": ["a"]}


def with_masks(image, target):
    return image, {**target, "masks": tv_tensors.Mask(image[:1].expand(len(target["boxes"]), -1, -1))}


def reseeding(image, target):
    torch.set_rng_state(torch.get_rng_state())
    return image, target


class Subclass(FastImageDataset):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        return image, {**target, "index": index}


ARRANGEMENTS = {
    "fused": ([], [], 0),
    "user code between": ([without_the_first], [], 0),
    "user code last": ([], [without_the_first], 0),
    "enclosed": ([v2.RandomApply([FLIP, SANITIZE], 1)], [], 0),
    "replayed": ([reseeding], [], 0),
    "instance masks": ([with_masks, v2.Pad(1)], [], 0),
    "another format": ([v2.ConvertBoundingBoxFormat("XYWH")], [], 3),
    "no clamping": ([v2.SetClampingMode(None)], [], 4),
    "rotated and expanded": ([], [v2.RandomRotation((90, 90), expand=True)], 1),
    "a labels_getter": ([], [v2.SanitizeBoundingBoxes(9, 1, lambda sample: sample[1]["labels"]), FLIP], 1),
    "boxes in float64": ([], [v2.ToDtype({tv_tensors.BoundingBoxes: torch.float64, "others": None})], 1),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_batches_are_the_same_whatever_is_fused(coco_store, name):
    between, last, unfused = ARRANGEMENTS[name]
    steps = v2.Compose([v2.ToImage(), v2.Pad(3), *between, v2.CenterCrop(41), FLIP, SANITIZE, *last])
    keys = ["boxes", "labels", "keypoints"]
    for kind, options in (
        (FastImageDataset, {}),
        (Subclass, {}),
        (FastImageDataset, {"image_type": "tensor"}),
    ):
        dataset = kind(coco_store, transforms=steps, target_keys=keys, **options)
        assert dataset.select([5]).explain().count("per sample  ") == unfused
        for own in (dataset, dataset + dataset):
            images, targets = next(iter(DataLoader(own, 12, collate_fn=zipped)))
            for row in range(len(own)):
                assert_alike(images[row], own[row][0])
                assert_alike(targets[row], own[row][1])


def test_a_preset_around_detection_steps_is_fused(coco_store):
    preset = Preset(v2.Compose([v2.ToImage(), v2.Pad(3), v2.CenterCrop(41), FLIP, SANITIZE]))
    dataset = FastImageDataset(coco_store, transforms=preset)
    assert "fused       CenterCrop" in dataset.explain() and "per sample" not in dataset.explain()
    images, targets = next(iter(DataLoader(dataset, 12, collate_fn=zipped)))
    for row, sample in enumerate(FastImageDataset(coco_store)):
        image, target = preset(*sample)
        assert_alike(images[row], image)
        assert_alike(targets[row], target)


@pytest.mark.parametrize("last", [[], [v2.ToPureTensor()]])
def test_mixed_sizes_come_from_workers_by_handle(coco_store, last):
    steps = v2.Compose([v2.ToImage(), v2.Pad(40), FLIP, v2.ToDtype(torch.float32), SANITIZE, *last])
    dataset = FastImageDataset(coco_store, transforms=steps)
    for loader in (
        DataLoader(dataset, 3, num_workers=1, collate_fn=zipped),
        fastimg.Loader(dataset, 3, collate_fn=zipped),
    ):
        samples = [sample for batch in loader for sample in zip(*batch, strict=True)]
        for row in range(len(coco_store)):
            assert not samples[row][0].is_shared()  # which it would be after a copy into /dev/shm
            assert_alike(samples[row][0], dataset[row][0])
            assert_alike(samples[row][1], dataset[row][1])
