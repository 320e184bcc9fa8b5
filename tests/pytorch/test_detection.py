"""Boxes and keypoints against torchvision itself, from one seed."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import pixels, warns
from parity import is_fused, pairs
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import fastimg
from fastimg import FastImageDataset, augment

SIZES = [(40, 56), (61, 33), (48, 48), (25, 70), (90, 81), (37, 44)]
ROWS = np.arange(len(SIZES))
EVERYTHING = ("boxes", "labels", "keypoints", "visibility", "iscrowd")


def zipped(batch):
    return tuple(zip(*batch, strict=True))


def write_coco(folder):
    """Row `n` has `2 * n` objects. Some reach outside the image, or are thinner than a pixel."""
    rng, images, objects = np.random.default_rng(0), [], []
    (folder / "images").mkdir()
    for row, (height, width) in enumerate(SIZES):
        Image.fromarray(pixels(row, (height, width, 3))).save(folder / "images" / f"{row}.png")
        images.append({"id": 100 + row, "file_name": f"{row}.png", "height": height, "width": width})
        for number in range(2 * row):
            corner = rng.uniform(-0.05, 0.6, 2) * (width, height)
            size = rng.uniform(0.2, 0.5, 2) * (width, height) if number != 3 else np.array([0.5, 9])
            points = np.c_[corner + size * rng.random((3, 2)), [2, 1, 2]]
            objects.append(
                {
                    "id": len(objects),
                    "image_id": 100 + row,
                    "category_id": 3 + 2 * number,
                    "iscrowd": number % 2,
                }
                | {"bbox": [*corner, *size], "keypoints": points.ravel().tolist()}
            )
    categories = [{"id": label, "name": f"c{label}"} for label in range(3, 30, 2)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(content))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_coco(folder := tmp_path_factory.mktemp("detection"))
    fastimg.convert(folder / "images", folder / "store", annotations=folder / "coco.json", progress=False)
    return folder


@pytest.fixture(scope="module")
def store(folder):
    return fastimg.open(folder / "store")


def all_labels(sample):
    return [sample[1][key] for key in ("labels", "visibility", "iscrowd")]


def assert_alike(ours, theirs, atol=0):
    """In type, attributes and values."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for key in theirs:
            assert_alike(ours[key], theirs[key], atol)
    elif isinstance(theirs, torch.Tensor):
        assert vars(ours) == vars(theirs)
        torch.testing.assert_close(ours.data, theirs.data, rtol=0, atol=atol)
    else:
        assert ours == theirs


def fused_and_reference(store, steps, seed, must_fuse=True, **options):
    return pairs(
        FastImageDataset(store, transforms=v2.Compose(steps), **options), seed=seed, must_fuse=must_fuse
    )


def geometry(rng, with_boxes=True):
    size, nearest = (rng.randint(20, 80), rng.randint(20, 80)), v2.InterpolationMode.NEAREST
    fill = {tv_tensors.Mask: 255, "others": (9, 99, 199)}
    steps = [
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.Pad(rng.choice([0, 3, [0, 2, 5, 1]]), fill),
        v2.RandomCrop(rng.choice([size, SIZES[2]]), rng.choice([None, 2]), pad_if_needed=True, fill=fill),
        v2.CenterCrop(size),
        v2.Resize(rng.choice([size, size[0]]), nearest),
        v2.RandomResizedCrop(size, interpolation=nearest),
        v2.RandomZoomOut(fill, (1, 2)),
        v2.RandomResize(20, 90, nearest),
        v2.ScaleJitter(size, (0.5, 2), nearest),
        v2.RandomShortestSize([24, 48, 60], rng.choice([None, 70]), nearest),
    ]
    for_boxes = [
        *[v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes(rng.choice([1, 4]), rng.choice([1, 60]))] * 2,
        v2.ClampBoundingBoxes(),
        v2.ClampKeyPoints(),
    ]
    return rng.choice(steps + for_boxes * with_boxes)


def test_boxes_and_keypoints_are_torchvisions_to_the_bit(store):
    for seed in range(100):
        rng = random.Random(seed)
        steps = [geometry(rng) for _ in range(rng.randint(1, 5))]
        steps.insert(rng.randint(0, len(steps)), v2.ToImage())
        steps += rng.choice([[], [v2.ToDtype(torch.float32, scale=True)]])
        steps += rng.choice([[], [], [v2.ConvertBoundingBoxFormat(rng.choice(["XYXY", "XYWH", "CXCYWH"]))]])
        steps += rng.choice([[], [v2.ToPureTensor()]])
        for ours, theirs in fused_and_reference(store, steps, seed, target_keys=EVERYTHING):
            assert_alike(ours[0], theirs[0])
            assert_alike(ours[1], theirs[1])


@pytest.mark.parametrize("start", [[], [v2.ToImage()]])
def test_boxes_and_keypoints_follow_warps(store, start):
    warps = [
        v2.RandomRotation(180),
        v2.RandomRotation(40, center=(5, 9)),
        v2.RandomAffine(30, (0.2, 0.1), (0.6, 1.5), (-20, 20, -10, 10)),
        v2.RandomAffine(30, center=(20, 3)),
    ]
    for seed, step in enumerate(warps):
        for ours, theirs in fused_and_reference(store, [*start, step], seed):
            assert_alike(ours[1], theirs[1], atol=1e-4)


def test_masks_follow_the_steps_that_draw_a_size():
    sizes = [(70, 150), *SIZES[1:]]
    images, masks = ([pixels(row, (*size, *rest)) for row, size in enumerate(sizes)] for rest in ([3], []))
    store = fastimg.load({"image": images, "mask": masks}, progress=False)
    for seed in range(40):
        rng = random.Random(seed)
        steps = [v2.ToImage(), *(geometry(rng, with_boxes=False) for _ in range(rng.randint(0, 3)))]
        steps.append(v2.ToDtype({tv_tensors.Mask: rng.choice([torch.int64, torch.int32]), "others": None}))
        for ours, theirs in fused_and_reference(store, steps, seed):
            assert_alike(ours[0], theirs[0])
            assert_alike(ours[1], theirs[1])


@pytest.mark.parametrize("start", [[], [v2.ToImage()], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]])
def test_photometric_distortion(store, start):
    for seed in range(6):
        for ours, theirs in fused_and_reference(
            store, [*start, v2.RandomPhotometricDistort(), v2.ToImage()], seed
        ):
            gaps = (ours[0].double() - theirs[0].double()).abs()
            assert gaps.max() <= (1e-4 if len(start) == 2 else 3)  # four ops, each within its own bound
            assert gaps.mean() < 0.02
            assert_alike(ours[1], theirs[1])


def test_items_are_those_of_torchvisions_wrapper(store, folder):
    from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2

    theirs = wrap_dataset_for_transforms_v2(CocoDetection(folder / "images", folder / "coco.json"))
    ours = FastImageDataset(store, target_keys=["image_id", "boxes", "labels"])
    for row in ROWS[1:].tolist():
        assert ours[row][0].tobytes() == theirs[row][0].tobytes()
        assert_alike(ours[row][1], theirs[row][1])
    empty = ours[0][1]
    assert (empty["boxes"].shape, empty["labels"].shape, empty["labels"].dtype) == ((0, 4), (0,), torch.int64)
    assert list(FastImageDataset(store)[1][1]) == ["image_id", "boxes", "labels", "keypoints", "visibility"]
    assert FastImageDataset(store, target_keys="all")[1][1]["iscrowd"].tolist() == [0, 1]
    assert type(FastImageDataset(store, image_type="numpy")[1][1]["boxes"]) is np.ndarray
    assert_alike(pickle.loads(pickle.dumps(ours.select([4, 2])))[-1][1], theirs[2][1])
    assert len(ours.targets) == len(ROWS) and ours.classes[5] == "c5"
    with pytest.raises(fastimg.UsageError, match="names 'masks', but the objects have only"):
        FastImageDataset(store, target_keys=["boxes", "masks"])
    with pytest.raises(fastimg.UsageError, match=r"collate_fn=lambda batch: tuple\(zip"):
        next(iter(DataLoader(FastImageDataset(store, transforms=v2.Resize((8, 8))), 6)))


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


FLIP, SANITIZE = v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes(3)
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
def test_batches_are_the_same_whatever_is_fused(store, name):
    between, last, unfused = ARRANGEMENTS[name]
    steps = v2.Compose([v2.ToImage(), v2.Pad(3), *between, v2.CenterCrop(41), FLIP, SANITIZE, *last])
    keys = ["boxes", "labels", "keypoints"]
    for kind, options in (
        (FastImageDataset, {}),
        (Subclass, {}),
        (FastImageDataset, {"image_type": "tensor"}),
    ):
        dataset = kind(store, transforms=steps, target_keys=keys, **options)
        assert dataset.select([5]).explain().count("per sample  ") == unfused
        for own in (dataset, dataset + dataset):
            images, targets = next(iter(DataLoader(own, 12, collate_fn=zipped)))
            for row in range(len(own)):
                assert_alike(images[row], own[row][0])
                assert_alike(targets[row], own[row][1])


class Preset:
    def __init__(self, steps):
        self.transforms = v2.Compose(steps)

    def __call__(self, img, target):
        return self.transforms(img, target)


def test_a_preset_around_detection_steps_is_fused(store):
    preset = Preset([v2.ToImage(), v2.Pad(3), v2.CenterCrop(41), FLIP, SANITIZE])
    dataset = FastImageDataset(store, transforms=preset)
    assert "fused       CenterCrop" in dataset.explain() and "per sample" not in dataset.explain()
    images, targets = next(iter(DataLoader(dataset, 12, collate_fn=zipped)))
    for row, sample in enumerate(FastImageDataset(store)):
        image, target = preset(*sample)
        assert_alike(images[row], image)
        assert_alike(targets[row], target)


def test_keypoints_that_are_sanitized_stay_with_their_boxes(store, caplog):
    sanitize = v2.SanitizeBoundingBoxes(3, 1, lambda sample: [*all_labels(sample), sample[1]["keypoints"]])
    steps = [v2.ToImage(), v2.RandomIoUCrop(), sanitize, v2.ToDtype(torch.float32)]
    for ours, theirs in fused_and_reference(store, steps, 0, False, target_keys=EVERYTHING):
        assert_alike(ours[1], theirs[1])
        assert len(ours[1]["keypoints"]) == len(ours[1]["boxes"])
    # They are a plain tensor from there on, which torchvision doesn't move.
    late = FastImageDataset(store, transforms=v2.Compose([sanitize, FLIP]), target_keys=EVERYTHING)
    assert_alike(next(iter(DataLoader(late, 6, collate_fn=zipped)))[1][4], late[4][1])
    caplog.clear()
    FastImageDataset(store, transforms=SANITIZE, target_keys=["boxes", "labels", "iscrowd"]).explain()
    assert "drops boxes, but not their 'iscrowd'" in caplog.text
    after_user_code = v2.Compose([lambda *sample: sample, SANITIZE])
    FastImageDataset(store, transforms=after_user_code, target_keys=["boxes", "labels", "id"]).explain()
    assert "drops boxes, but not their 'id'" in caplog.text


@pytest.mark.parametrize("last", [[], [v2.ToPureTensor()]])
def test_mixed_sizes_come_from_workers_by_handle(store, last):
    steps = v2.Compose([v2.ToImage(), v2.Pad(40), FLIP, v2.ToDtype(torch.float32), SANITIZE, *last])
    dataset = FastImageDataset(store, transforms=steps)
    for loader in (
        DataLoader(dataset, 3, num_workers=1, collate_fn=zipped),
        fastimg.Loader(dataset, 3, collate_fn=zipped),
    ):
        samples = [sample for batch in loader for sample in zip(*batch, strict=True)]
        for row in ROWS.tolist():
            assert not samples[row][0].is_shared()  # which it would be after a copy into /dev/shm
            assert_alike(samples[row][0], dataset[row][0])
            assert_alike(samples[row][1], dataset[row][1])


def test_v2_steps_get_tv_tensors_beside_an_array(store):
    steps = v2.Compose([v2.ToImage(), FLIP])
    dataset = FastImageDataset(store, transforms=steps, target_keys="boxes", image_type="numpy")
    expected = FastImageDataset(store, transforms=steps, target_keys="boxes")[3][1]
    assert_alike(dataset[3][1], expected)
    assert_alike(next(iter(DataLoader(dataset, 6, collate_fn=zipped)))[1][3], expected)


def test_steps_that_cannot_work_are_reported(store):
    hopeless = FastImageDataset(store, transforms=v2.RandomIoUCrop(sampler_options=[0.3]))
    with pytest.raises(fastimg.UsageError, match=r"row 0: RandomIoUCrop.*add 1.0 to sampler_options"):
        next(iter(DataLoader(hopeless, 2, collate_fn=zipped)))
    mirrored = FastImageDataset(store, transforms=v2.Pad(2, padding_mode="reflect"))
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


def test_boxes_that_are_left_behind_get_a_warning(store):
    source = {
        "image": [pixels(0)] * 2,
        "objects": [{"bbox": [[1, 1, 2, 2]], "category": [1]}] * 2,
        "label": [0, 1],
    }
    unmarked = fastimg.load(source, progress=False)

    def first_batch(store, **options):
        return next(iter(DataLoader(FastImageDataset(store, **options), 2, collate_fn=list)))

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
        first_batch(store, transform=FLIP)
    # Warnings are errors here, and none of these leaves a box behind.
    first_batch(unmarked, transform=FLIP, target="label")
    first_batch(unmarked, transform=v2.ColorJitter(0.5), target="objects")
    first_batch(store, transform=v2.ToImage())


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
