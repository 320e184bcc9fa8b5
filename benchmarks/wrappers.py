"""Scripts that put code of their own around `ImageFolder`, on exact pixels, with two workers on each side."""

import argparse
import os
import tempfile

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler, random_split
from torchvision import datasets
from torchvision.transforms import v2

import fastimg
from benchmarks import photo_data, tables
from benchmarks.serving import PHOTO_STEPS, stacking, time_epochs, workers
from benchmarks.timing import print_machine, print_target, ratio
from benchmarks.unedited import joint_steps
from fastimg.cache_settings import cache_folder
from fastimg.torch.recipes import MEAN, STD

V2_STEPS = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
)


class Wrapper(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)


class WithIndex(Wrapper):
    def __getitem__(self, index):
        return *self.dataset[index], index


class Applying(Wrapper):
    def __getitem__(self, index):
        image, label = self.dataset[index]
        return PHOTO_STEPS(image), label


class Joint(Wrapper):
    def __init__(self, images, masks):
        self.dataset, self.masks = images, masks

    def __getitem__(self, index):
        (image, _), (mask, _) = self.dataset[index], self.masks[index]
        return joint_steps(image, mask)


def write_masks(corpus, folder):
    """A PNG of a few flat regions for each photo."""
    for path, label in datasets.ImageFolder(corpus).samples:
        with Image.open(path) as photo:
            ids = np.random.default_rng(label).integers(0, 21, (4, 5), np.uint8)
            mask = Image.fromarray(ids).resize(photo.size, Image.Resampling.NEAREST)
        target = os.path.join(folder, os.path.relpath(path, corpus)) + ".png"
        os.makedirs(os.path.dirname(target), exist_ok=True)
        mask.save(target, compress_level=1)


def scripts(folder, masks):
    """Each with its dataset, its `collate_fn` and its target. `folder` makes the photos' dataset from a transform."""
    part = random_split(folder(None), [0.9, 0.1], torch.Generator().manual_seed(0))[0]
    return {
        "No code of its own": (folder(PHOTO_STEPS), None, None),
        "A wrapper that adds the index": (WithIndex(folder(PHOTO_STEPS)), None, 12),
        "The transform applied in a wrapper, after `random_split`": (Applying(part), None, 12),
        "`ConcatDataset`": (ConcatDataset([folder(PHOTO_STEPS), folder(PHOTO_STEPS)]), None, 12),
        "A wrapper around v2's steps, with `ToImage`": (WithIndex(folder(V2_STEPS)), None, None),
        "Joint functional steps on an image and a mask": (Joint(folder(None), masks), None, 5),
        "A `collate_fn` that calls `torch.stack`": (folder(PHOTO_STEPS), stacking, 9),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "pillow", "numba")
    corpus, rows, results = photo_data.corpus(arguments.photos, arguments.count), [], []
    with tempfile.TemporaryDirectory() as work:
        os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder()))  # the kernels stay where they are
        os.environ["FASTIMG_CACHE"], masks = os.path.join(work, "cache"), os.path.join(work, "masks")
        write_masks(corpus, masks)
        sides = {
            "fastimg": scripts(
                lambda steps: fastimg.ImageFolder(corpus, steps, pixels="raw", progress=False),
                fastimg.ImageFolder(masks, mode="L", progress=False),
            ),
            "torchvision": scripts(
                lambda steps: datasets.ImageFolder(corpus, steps),
                datasets.ImageFolder(masks, loader=Image.open),
            ),
        }
        for title, (_, collate_fn, least) in sides["fastimg"].items():
            loaders = {}
            for side, count in (("fastimg", 8192), ("torchvision", 1024)):
                dataset = sides[side][title][0]
                sampler = RandomSampler(dataset, num_samples=count)
                loaders[side] = DataLoader(dataset, 64, sampler=sampler, collate_fn=collate_fn, **workers(2))
            times = time_epochs(loaders, arguments.rounds)
            rows.append(
                [title, *map(tables.rate, times.values()), tables.speed(times, "torchvision", "fastimg")]
            )
            results += [(title, ratio(times, "torchvision", "fastimg")[0], least)] * (least is not None)
    tables.show("wrappers", ["Script", "fastimg, img/s", "torchvision, img/s", "Speed"], rows)
    for title, speed, least in results:
        print_target(title, speed, least=least)


if __name__ == "__main__":
    main()
