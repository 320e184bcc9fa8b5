"""Boxes, keypoints and masks under the ops, against torchvision from one seed."""

import random

import numpy as np
import pytest
import torch
from detection_steps import FLIP, SANITIZE, random_detection_step
from helpers import pixels
from parity import assert_alike, joint_pairs
from sample_stores import COCO_SIZES
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2
from user_code import zipped

import fastimg
from fastimg import FastImageDataset, augment

EVERYTHING = ("boxes", "labels", "keypoints", "visibility", "iscrowd")


def all_labels(sample):
    return [sample[1][key] for key in ("labels", "visibility", "iscrowd")]


def test_boxes_and_keypoints_are_torchvisions_to_the_bit(coco_store):
    for seed in range(100):
        rng = random.Random(seed)
        steps = [random_detection_step(rng) for _ in range(rng.randint(1, 5))]
        steps.insert(rng.randint(0, len(steps)), v2.ToImage())
        steps += rng.choice([[], [v2.ToDtype(torch.float32, scale=True)]])
        steps += rng.choice([[], [], [v2.ConvertBoundingBoxFormat(rng.choice(["XYXY", "XYWH", "CXCYWH"]))]])
        steps += rng.choice([[], [v2.ToPureTensor()]])
        for ours, theirs in joint_pairs(coco_store, steps, seed, target_keys=EVERYTHING):
            assert_alike(ours[0], theirs[0])
            assert_alike(ours[1], theirs[1])


@pytest.mark.parametrize("start", [[], [v2.ToImage()]])
def test_boxes_and_keypoints_follow_warps(coco_store, start):
    warps = [
        v2.RandomRotation(180),
        v2.RandomRotation(40, center=(5, 9)),
        v2.RandomAffine(30, (0.2, 0.1), (0.6, 1.5), (-20, 20, -10, 10)),
        v2.RandomAffine(30, center=(20, 3)),
    ]
    for seed, step in enumerate(warps):
        for ours, theirs in joint_pairs(coco_store, [*start, step], seed):
            assert_alike(ours[1], theirs[1], atol=1e-4)


def test_masks_follow_the_steps_that_draw_a_size():
    sizes = [(70, 150), *COCO_SIZES[1:]]
    images, masks = ([pixels(row, (*size, *rest)) for row, size in enumerate(sizes)] for rest in ([3], []))
    store = fastimg.load({"image": images, "mask": masks}, progress=False)
    for seed in range(40):
        rng = random.Random(seed)
        steps = [
            v2.ToImage(),
            *(random_detection_step(rng, with_boxes=False) for _ in range(rng.randint(0, 3))),
        ]
        steps.append(v2.ToDtype({tv_tensors.Mask: rng.choice([torch.int64, torch.int32]), "others": None}))
        for ours, theirs in joint_pairs(store, steps, seed):
            assert_alike(ours[0], theirs[0])
            assert_alike(ours[1], theirs[1])


@pytest.mark.parametrize("start", [[], [v2.ToImage()], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]])
def test_photometric_distortion(coco_store, start):
    for seed in range(6):
        for ours, theirs in joint_pairs(
            coco_store, [*start, v2.RandomPhotometricDistort(), v2.ToImage()], seed
        ):
            gaps = (ours[0].double() - theirs[0].double()).abs()
            assert gaps.max() <= (1e-4 if len(start) == 2 else 3)  # four ops, each within its own bound
            assert gaps.mean() < 0.02
            assert_alike(ours[1], theirs[1])


def test_keypoints_that_are_sanitized_stay_with_their_boxes(coco_store, caplog):
    sanitize = v2.SanitizeBoundingBoxes(3, 1, lambda sample: [*all_labels(sample), sample[1]["keypoints"]])
    steps = [v2.ToImage(), v2.RandomIoUCrop(), sanitize, v2.ToDtype(torch.float32)]
    for ours, theirs in joint_pairs(coco_store, steps, 0, False, target_keys=EVERYTHING):
        assert_alike(ours[1], theirs[1])
        assert len(ours[1]["keypoints"]) == len(ours[1]["boxes"])
    # They are a plain tensor from there on, which torchvision doesn't move.
    late = FastImageDataset(coco_store, transforms=v2.Compose([sanitize, FLIP]), target_keys=EVERYTHING)
    assert_alike(next(iter(DataLoader(late, 6, collate_fn=zipped)))[1][4], late[4][1])
    caplog.clear()
    FastImageDataset(coco_store, transforms=SANITIZE, target_keys=["boxes", "labels", "iscrowd"]).explain()
    assert "drops boxes, but not their 'iscrowd'" in caplog.text
    after_user_code = v2.Compose([lambda *sample: sample, SANITIZE])
    FastImageDataset(coco_store, transforms=after_user_code, target_keys=["boxes", "labels", "id"]).explain()
    assert "drops boxes, but not their 'id'" in caplog.text


def test_steps_that_cannot_work_are_reported(coco_store):
    hopeless = FastImageDataset(coco_store, transforms=v2.RandomIoUCrop(sampler_options=[0.3]))
    with pytest.raises(fastimg.UsageError, match=r"row 0: RandomIoUCrop.*add 1.0 to sampler_options"):
        next(iter(DataLoader(hopeless, 2, collate_fn=zipped)))
    mirrored = FastImageDataset(coco_store, transforms=v2.Pad(2, padding_mode="reflect"))
    with pytest.raises(ValueError, match="not supported with bounding boxes"):
        next(iter(DataLoader(mirrored, 2, collate_fn=zipped)))
    with pytest.raises(fastimg.UsageError, match="needs boxes"):
        fastimg.Loader(fastimg.load({"image": [pixels(0)]}), 1, transform=[augment.RandomIoUCrop()])


def test_over_a_store_boxes_stay_on_their_pixels():
    rng = np.random.default_rng(0)
    images, objects = np.zeros((40, 60, 80), np.uint8), []
    for image in images:
        left, top, right, bottom = rng.integers((5, 5, 45, 35), (30, 22, 75, 55)).tolist()
        image[top:bottom, left:right] = 255
        objects.append(
            {"bbox": [[2, 2, 2.1, 2.1], [left, top, right, bottom]], "category": [1, 2], "name": ["a", "b"]}
        )
    source = {"image": images, "objects": objects}
    store = fastimg.load(source, boxes="objects.bbox", box_format="xyxy", progress=False)
    steps = [
        augment.RandomZoomOut(side_range=(1, 2)),
        augment.RandomVerticalFlip(),
        augment.RandomApply([augment.RandomRotation(60, expand=True)]),
        augment.Resize((100, 100), "nearest"),
        augment.SanitizeBoundingBoxes(),
    ]
    batch = next(iter(fastimg.Loader(store, 40, transform=steps)))
    for image, target in zip(batch["image"], batch["objects"], strict=True):
        ys, xs = image.nonzero()
        np.testing.assert_allclose(
            target["boxes"], [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]], atol=2.5
        )
        assert (target["labels"].tolist(), target["name"]) == ([2], ["b"])
