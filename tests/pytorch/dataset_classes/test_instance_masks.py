"""A mask for each object, against torchvision's wrapper of `CocoDetection`."""

import json
import random

import numpy as np
import pytest
import torch
from detection_steps import random_detection_step
from helpers import convert, pack, pixels, python, warns
from parity import assert_alike, is_fused, pairs
from PIL import Image
from pycocotools import mask as coco_mask
from sample_stores import COCO_SIZES, store_of
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2
from user_code import zipped

import fastimg
from fastimg import FastImageDataset
from fastimg.conversion.export import export

KEYS = ["image_id", "boxes", "labels", "masks"]
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools' own decode


def outline(rng, number, size):
    """Two polygons with coordinates in tenths, on which pycocotools' rounding turns; or run lengths."""
    if number % 3 == 0:
        return [
            (rng.uniform(-0.1, 1.1, (rng.integers(3, 9), 2)) * size[::-1]).round(1).ravel().tolist()
            for _ in range(2)
        ]
    mask = np.asfortranarray(rng.random(size) < rng.choice([0, 0.02, 0.5, 1]), np.uint8)
    if number % 3 == 1:
        return {"size": list(size), "counts": coco_mask.encode(mask)["counts"].decode()}
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0, append=2))
    return {"size": list(size), "counts": np.diff(changes, prepend=0).tolist()}


def document():
    rng, images, objects = np.random.default_rng(0), [], []
    for row, size in enumerate(COCO_SIZES):
        images.append({"id": row, "file_name": f"{row}.png"})
        for number in range(2 * row):
            box = [*rng.uniform(0, 0.5, 2) * size[::-1], *rng.uniform(0.2, 0.5, 2) * size[::-1]]
            box[2] = 0.5 if number == 3 else box[2]
            objects.append(
                {
                    "id": len(objects),
                    "image_id": row,
                    "category_id": 1 + number % 2,
                    "bbox": box,
                    "iscrowd": 0,
                }
                | {"segmentation": outline(rng, number, size)}
            )
    return {"images": images, "annotations": objects, "categories": [{"id": 1}, {"id": 2}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instances")
    for row, size in enumerate(COCO_SIZES):
        Image.fromarray(pixels(row, (*size, 3))).save(folder / f"{row}.png")
    (folder / "coco.json").write_text(json.dumps(document()))
    return folder


@pytest.fixture(scope="module")
def store(folder, tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("store"), folder, annotations="coco.json")


def torchvisions_coco(folder, transforms=None, keys=KEYS):
    """Without row 0, for which the wrapper gives no keys."""
    theirs = datasets.CocoDetection(folder, folder / "coco.json", transforms=transforms)
    return Subset(datasets.wrap_dataset_for_transforms_v2(theirs, keys), range(1, len(COCO_SIZES)))


def assert_same_targets(ours, theirs, atol=0):
    assert ours.keys() == theirs.keys()
    for key in theirs:
        assert_alike(ours[key], theirs[key], atol if key == "boxes" else 0)


@pytest.mark.parametrize("resize", [None, 17, (100, 23), 300])
def test_masks_are_the_wrappers(resize, folder, converted):
    dataset = FastImageDataset(converted(folder, annotations="coco.json", resize=resize), target_keys=KEYS)
    for row, (_, theirs) in enumerate(torchvisions_coco(folder, resize and v2.Resize(resize)), 1):
        assert_same_targets(dataset[row][1], theirs, 1e-3)
    assert dataset[0][1]["masks"].shape == (0, *dataset[0][0].size[::-1])


def test_polygons_that_are_stored_as_float32(folder, converted):
    objects = [own for own in document()["annotations"] if own["image_id"] == 5][::3]
    polygons = [list(map(np.float32, own["segmentation"])) for own in objects]
    table = {"bbox": [own["bbox"] for own in objects], "labels": [1] * len(objects), "segmentation": polygons}
    store = converted(
        {"image": [pixels(0, COCO_SIZES[5])], "objects": [table]}, boxes="objects.bbox", box_format="xywh"
    )
    assert store[0]["objects"]["segmentation"] != [own["segmentation"] for own in objects]
    assert torch.equal(
        FastImageDataset(store, target_keys="all")[0][1]["masks"],
        torchvisions_coco(folder)[4][1]["masks"][::3],
    )


def test_rows_that_are_appended_with_a_resize(folder, tmp_path):
    for options in ({}, {"resize": 17, "append": True}):
        convert(folder, tmp_path / "store", annotations="coco.json", **options)
    masks = FastImageDataset(tmp_path / "store", target_keys=KEYS)[len(COCO_SIZES) + 2][1]["masks"]
    assert torch.equal(masks, torchvisions_coco(folder, v2.Resize(17))[1][1]["masks"])


def test_map_says_when_outlines_stay_behind(store):
    def shift(row, by):
        return {
            "objects": row["objects"]
            | {"boxes": row["objects"]["boxes"] + by, "labels": row["objects"]["labels"] * 0}
        }

    kept = store.map(lambda row: shift(row, 0), progress=False)
    assert torch.equal(*(FastImageDataset(own, target_keys=KEYS)[3][1]["masks"] for own in (kept, store)))
    with warns("left their outlines where they were"):
        store.map(lambda row: shift(row, 40), progress=False)


def test_an_attribute_called_datasets_need_not_hold_any():
    class Rows(list):
        pass

    rows = Rows([(pixels(0), 3)])
    rows.datasets = None
    assert FastImageDataset(rows, progress=False)[0][1] == 3


def test_a_wrapped_dataset_keeps_its_keys(folder):
    for keys in (KEYS, ["boxes", "masks"], None):
        theirs = torchvisions_coco(folder, keys=keys)
        assert_same_targets(FastImageDataset(theirs, progress=False)[2][1], theirs[2][1], 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_masks_follow_fused_steps_and_go_with_their_boxes(seed, store):
    rng = random.Random(seed)
    last = [
        v2.SanitizeBoundingBoxes(4),
        v2.ToDtype({tv_tensors.Mask: rng.choice([torch.int64, None]), "others": None}),
    ]
    steps = [
        step
        for step in (random_detection_step(rng) for _ in range(4))
        if not isinstance(step, v2.SanitizeBoundingBoxes)
    ]
    steps = v2.Compose([v2.ToImage(), *steps, *last, *[v2.ToPureTensor()] * (seed % 2)])
    dataset = FastImageDataset(store, transforms=steps, target_keys=KEYS)
    for ours, theirs in pairs(dataset, seed=seed):
        assert_same_targets(ours[1], theirs[1], 1e-3)
    assert len(ours[1]["masks"]) == len(ours[1]["boxes"]) < 10


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loaders_batches_are_torchvisions(workers, folder, store):
    steps = v2.Compose(
        [v2.ToImage(), v2.ScaleJitter((200, 200)), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
    )
    dataset, batches = FastImageDataset(store.select(slice(1, None)), transforms=steps, target_keys=KEYS), []
    for own in (dataset, torchvisions_coco(folder, steps)):
        torch.manual_seed(0)
        batches.append(
            [
                target
                for _, targets in DataLoader(own, 3, num_workers=workers, collate_fn=zipped)
                for target in targets
            ]
        )
    for ours, theirs in zip(*batches, strict=True):
        assert_same_targets(ours, theirs, 1e-3)
    assert is_fused(dataset)


def test_mask_rcnn_trains(store):
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    small = {"min_size": 48, "max_size": 96, "rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 4}
    model = MaskRCNN(backbone, 3, rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1,),)), **small)
    steps = [
        v2.ToImage(),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32, scale=True),
    ]
    dataset = FastImageDataset(store.select([0, 2]), transforms=v2.Compose(steps), target_keys=KEYS)
    optimizer = torch.optim.SGD(model.parameters(), 0.005)
    for _ in range(3):
        losses = model(*next(iter(DataLoader(dataset, 2, collate_fn=zipped))))
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    assert losses["loss_mask"] > 0 and model.roi_heads.mask_predictor[0].weight.grad.any()
    assert all(loss.isfinite() for loss in losses.values()) and is_fused(dataset)


def test_albumentations_moves_and_drops_masks(store):
    import albumentations

    steps = albumentations.Compose(
        [albumentations.HorizontalFlip(p=1)], bbox_params=albumentations.BboxParams("pascal_voc", min_width=1)
    )
    dataset, plain = (FastImageDataset(store, transforms=own, target_keys=KEYS) for own in (steps, None))
    assert np.array_equal(dataset[2][1]["masks"], plain[2][1]["masks"][:3].flip(2))
    assert dataset[0][1]["masks"].shape == (0, *COCO_SIZES[0])


def test_outlines_of_yolo_and_of_tables(tmp_path, converted):
    expected = np.pad(np.ones((1, 4, 4), np.uint8), ((0, 0), (2, 2), (2, 10)))
    image, square = np.zeros((8, 16, 3), np.uint8), [2, 2, 6, 2, 6, 6, 2, 6]
    Image.fromarray(image).save(tmp_path / "a.png")
    files = {
        "a.png": (tmp_path / "a.png").read_bytes(),
        "a.txt": "0 .125 .25 .375 .25 .375 .75 .125 .75",
        "data.yaml": "nc: 1",
    }
    stores = [converted(pack(tmp_path / "yolo", files, "zip"), annotations="data.yaml")]
    runs = coco_mask.encode(np.asfortranarray(expected[0]))
    for shape in ([square], square, runs, runs | {"counts": runs["counts"].decode()}):
        table = {
            "image": [image],
            "objects": [{"bbox": [[2, 2, 4, 4]], "category": [0], "segmentation": [shape]}],
        }
        stores.append(converted(table, boxes="objects.bbox", box_format="xywh"))
    for store in stores:
        assert np.array_equal(FastImageDataset(store, target_keys="all")[0][1]["masks"], expected)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([], "no polygon and no run lengths"),
        ({"size": [5, 5], "counts": [25]}, r"for a size of \[5, 5\]"),
        ({"size": list(COCO_SIZES[1]), "counts": [5, 5]}, "don't add up"),
        ({"size": list(COCO_SIZES[1]), "counts": "oooooooooooooooo"}, "don't add up"),
        ([[0, 0, 1e12, 0, 5, 5]], "far outside"),
    ],
)
def test_an_outline_that_can_not_be_drawn_is_named(shape, message, folder, tmp_path, converted):
    content = document()
    content["annotations"][1]["segmentation"] = shape
    (tmp_path / "coco.json").write_text(json.dumps(content))
    store = converted(folder, annotations=tmp_path / "coco.json")
    with pytest.raises(
        fastimg.UsageError, match=f"row 1 of column 'objects' has no masks: object 1: .*{message}"
    ):
        FastImageDataset(store, target_keys=KEYS)[1]


def test_only_masks_need_pycocotools(store):
    code = f"import fastimg\nmake = lambda keys: fastimg.FastImageDataset({store.path!r}, target_keys=keys)\n"
    code += "make(None)[1]\ntry: make(['boxes', 'masks'])\nexcept fastimg.Error as error: print(error)"
    assert "pycocotools" in python(code, without=["pycocotools"])


def samples(as_tv):
    """As torchvision's tutorial builds its targets."""
    rows = []
    for row, size in enumerate(COCO_SIZES[:3]):
        masks, boxes = (
            torch.from_numpy(pixels(row, (row, *size)) % 2),
            torch.tensor([[1.5, 2, 20, 30]] * row).reshape(-1, 4),
        )
        target = {
            "boxes": boxes,
            "masks": masks,
            "labels": torch.ones(row, dtype=torch.int64),
            "image_id": row,
        }
        target |= {
            "area": torch.full((row,), 0.1),
            "iscrowd": torch.zeros(row, dtype=torch.uint8),
            "weight": torch.tensor(0.5),
        }
        if as_tv:
            target["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
            target["masks"] = tv_tensors.Mask(masks)
        rows.append((Image.fromarray(pixels(row, (*size, 3))), target))
    return rows


def test_tensors_in_a_target_come_back_as_tensors(tmp_path):
    theirs = samples(as_tv=False)
    dataset = FastImageDataset(theirs, progress=False)
    for row in (1, 2):
        assert_same_targets(dataset[row][1], theirs[row][1])
    assert dataset[0][1]["boxes"].shape == (0, 4)
    assert_same_targets(next(iter(DataLoader(dataset, 3, collate_fn=zipped)))[1][2], theirs[2][1])
    export(dataset.store.path, str(tmp_path / "out"), progress=False)
    assert "Tensor" not in (tmp_path / "out/README.md").read_text()
    with warns("looks like boxes"):
        FastImageDataset(theirs, resize=8, progress=False)


@pytest.mark.parametrize("resize", [None, 20])
def test_torchvisions_own_types_follow_the_image(resize):
    theirs, first = samples(as_tv=True), v2.Resize(resize) if resize else v2.Identity()
    dataset = FastImageDataset(theirs, resize=resize, progress=False)
    for row, sample in enumerate(theirs):
        ours, expected = dataset[row][1], first(sample)[1]
        assert_same_targets(ours, expected | {"area": ours["area"]} if resize else expected, 1e-4)
    dataset.transforms = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(9), v2.RandomHorizontalFlip()])
    for ours, reference in pairs(dataset):
        assert_same_targets(ours[1], reference[1], 1e-4)
