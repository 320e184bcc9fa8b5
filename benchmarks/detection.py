"""torchvision's recipes for SSD, instance masks and segmentation, against its own datasets and transforms."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import fastimg
from benchmarks import photo_data, tables
from benchmarks.peers import drain
from benchmarks.recipes import Sample
from benchmarks.timing import fastest, per_image, print_machine, print_target, ratio
from fastimg.system.machine import usable_cores

WIDTH, HEIGHT, CLASSES = 500, 375, 21
BATCH_SIZE = 16
ROWS = {"fastimg": 2048, "torchvision": 256}
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_ELLIPSE = (1 + np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])) / 2


def ssd(as_pil):
    """From torchvision's references, which can do the same on PIL images and on tensors."""
    steps = [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill={Image.Image: (123, 117, 104), tv_tensors.Image: (123, 117, 104), "others": 0}),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
    ]
    last = [v2.ToDtype(torch.float32, scale=True), v2.SanitizeBoundingBoxes(), v2.ToPureTensor()]
    return v2.Compose([*steps, v2.ToImage(), *last] if as_pil else [v2.ToImage(), *steps, *last])


def instances(as_pil):
    """Large-scale jitter, with the sizes of torchvision's references."""
    steps = [v2.ScaleJitter((1024, 1024)), v2.RandomHorizontalFlip()]
    last = [v2.ToDtype(torch.float32, scale=True), v2.SanitizeBoundingBoxes(), v2.ToPureTensor()]
    return v2.Compose([*steps, v2.ToImage(), *last] if as_pil else [v2.ToImage(), *steps, *last])


def segmentation(as_pil):
    steps = [
        v2.RandomResize(260, 1040),
        v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
        v2.RandomHorizontalFlip(),
    ]
    last = [
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
        v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        v2.ToPureTensor(),
    ]
    return v2.Compose([*steps, v2.ToImage(), *last] if as_pil else [v2.ToImage(), *steps, *last])


def zipped(batch):
    return tuple(zip(*batch, strict=True))


def annotate(corpus, root):
    """Lays the photos out as Pascal VOC does, with about seven random boxes each, and their ellipses as masks."""
    rng, voc = np.random.default_rng(0), root / "VOCdevkit" / "VOC2012"
    for folder in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (voc / folder).mkdir(parents=True)
    images, objects, palette = [], [], rng.integers(0, 256, 768).tolist()
    photos = sorted(corpus.rglob("*.jpg"))
    for number, photo in enumerate(photos):
        (voc / "JPEGImages" / photo.name).symlink_to(photo)
        images.append({"id": number, "file_name": photo.name, "width": WIDTH, "height": HEIGHT})
        mask = Image.new("P", (WIDTH, HEIGHT))
        mask.putpalette(palette)
        for _ in range(1 + rng.poisson(6)):
            size = rng.uniform(0.05, 0.7, 2) * (WIDTH, HEIGHT)
            corner, label = rng.uniform(0, (WIDTH, HEIGHT) - size), int(rng.integers(1, CLASSES))
            ImageDraw.Draw(mask).ellipse([*corner, *corner + size], fill=label)
            box = [*corner.round(2).tolist(), *size.round(2).tolist()]
            outline = [(corner + size * _ELLIPSE).round(2).ravel().tolist()]
            objects.append(
                {
                    "id": len(objects),
                    "image_id": number,
                    "category_id": label,
                    "bbox": box,
                    "segmentation": outline,
                }
            )
        mask.save(voc / "SegmentationClass" / f"{photo.stem}.png")
    (voc / "ImageSets/Segmentation/train.txt").write_text("".join(f"{photo.stem}\n" for photo in photos))
    categories = [{"id": label, "name": f"class{label}"} for label in range(1, CLASSES)]
    (root / "coco.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    return voc


def compare(ours, theirs, collate_fn, rounds):
    """Each side on PIL images and on tensors, with each worker count. Its fastest set-up counts."""
    cores, sides = usable_cores(), {side: {} for side in ROWS}
    for side, make, worker_counts in (
        ("fastimg", ours, (0, cores)),
        ("torchvision", theirs, (0, cores, 2 * cores)),
    ):
        for as_pil in (True, False):
            for workers in worker_counts:
                dataset = make(as_pil)
                # Each worker's first batches are slow, so a short epoch comes before those that are timed.
                sampler = Sample(
                    len(dataset), max(workers, 1) * BATCH_SIZE * (16 if side == "fastimg" else 1)
                )
                options = {
                    "num_workers": workers,
                    "persistent_workers": workers > 0,
                    "collate_fn": collate_fn,
                }
                drain(loader := DataLoader(dataset, BATCH_SIZE, sampler=sampler, **options))
                sampler.count = ROWS[side]
                sides[side][f"{'PIL' if as_pil else 'tensors'}, {workers or 'no'} workers"] = partial(
                    drain, loader
                )
    times, chosen = fastest(sides, rounds)
    return per_image(times, ROWS), chosen


def recipes(corpus, root):
    """For each: how to make the two sides' datasets, and the `collate_fn`."""
    voc = annotate(corpus, root)
    photos, wrap = voc / "JPEGImages", datasets.wrap_dataset_for_transforms_v2
    fastimg.convert(photos, root / "boxes.zarr", annotations=root / "coco.json", progress=False)
    yield (
        "SSD",
        lambda as_pil: fastimg.FastImageDataset(root / "boxes.zarr", transforms=ssd(as_pil)),
        lambda as_pil: wrap(datasets.CocoDetection(photos, root / "coco.json", transforms=ssd(as_pil))),
        zipped,
    )
    keys = ["boxes", "labels", "masks"]
    yield (
        "Instance masks",
        lambda as_pil: fastimg.FastImageDataset(
            root / "boxes.zarr", transforms=instances(as_pil), target_keys=keys
        ),
        lambda as_pil: wrap(
            datasets.CocoDetection(photos, root / "coco.json", transforms=instances(as_pil)), keys
        ),
        zipped,
    )
    layout = {"image": "JPEGImages/{id}.jpg", "mask": "SegmentationClass/{id}.png"}
    fastimg.convert(voc, root / "masks.zarr", layout=layout, progress=False)
    yield (
        "Segmentation",
        lambda as_pil: fastimg.FastImageDataset(root / "masks.zarr", transforms=segmentation(as_pil)),
        lambda as_pil: wrap(datasets.VOCSegmentation(root, transforms=segmentation(as_pil))),
        None,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "pillow", "numba")
    rows, gains = [], {}
    with tempfile.TemporaryDirectory() as temporary:
        for title, *case in recipes(photo_data.corpus(arguments.photos, arguments.count), Path(temporary)):
            print(title, file=sys.stderr)
            times, chosen = compare(*case, arguments.rounds)
            rates = [f"{tables.rate(times[side])}, {chosen[side]}" for side in ROWS]
            rows.append([title, *rates, tables.speed(times, "torchvision", "fastimg")])
            gains[title] = ratio(times, "torchvision", "fastimg")[0]
    tables.show("detection", ["Recipe", "fastimg, img/s", "torchvision, img/s", "Speed"], rows)
    for title, gain in gains.items():
        print_target(title, gain, least=8)


if __name__ == "__main__":
    main()
