"""The usual shapes of a script's data code. Each gives a dataset and a loader's options."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, random_split
from torchvision import transforms as T
from torchvision.datasets import MNIST, ImageFolder
from torchvision.transforms import functional as F

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP_AND_FLIP = T.Compose(
    [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
)


class Files(Dataset):
    def __init__(self, root, steps=None, pattern="*/*.jpg"):
        self.paths, self.steps = sorted(map(str, Path(root).glob(pattern))), steps

    def __len__(self):
        return len(self.paths)


class WithPillow(Files):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.steps(image), index % 10


def joint_steps(image, mask):
    """The steps of torchvision's reference script for segmentation, at half its size."""
    side = random.randint(130, 520)
    image, mask = F.resize(image, side), F.resize(mask, side, T.InterpolationMode.NEAREST)
    if random.random() < 0.5:
        image, mask = F.hflip(image), F.hflip(mask)
    if min(image.size) < 240:
        padding = 0, 0, max(240 - image.width, 0), max(240 - image.height, 0)
        image, mask = F.pad(image, padding), F.pad(mask, padding, fill=255)
    box = T.RandomCrop.get_params(image, (240, 240))
    image, mask = F.crop(image, *box), F.crop(mask, *box)
    return F.normalize(F.to_tensor(image), MEAN, STD), torch.as_tensor(np.array(mask), dtype=torch.int64)


class Segmentation(Files):
    def __getitem__(self, index):
        image, mask = Image.open(self.paths[index]).convert("RGB"), Image.open(self.paths[index] + ".png")
        return joint_steps(image, mask)


def hugging_face(root):
    import datasets

    def transform(examples):
        examples["pixel_values"] = [CROP_AND_FLIP(image.convert("RGB")) for image in examples["image"]]
        return examples

    def collate(examples):
        pixel_values = torch.stack([example["pixel_values"] for example in examples])
        return {
            "pixel_values": pixel_values,
            "labels": torch.tensor([example["label"] for example in examples]),
        }

    dataset = datasets.load_from_disk(root)
    dataset.set_transform(transform)
    return dataset, {"collate_fn": collate}


def albumentations(root):
    import albumentations as A
    import cv2

    class WithOpenCV(Files):
        def __getitem__(self, index):
            image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
            return self.steps(image=image)["image"], index % 10

    cv2.setNumThreads(0)
    steps = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(MEAN, STD), A.ToTensorV2()]
    return WithOpenCV(root, A.Compose(steps, seed=0)), {}


def patches(root):
    import cv2

    class Pairs(Files):
        """For super-resolution: a patch of a large image, and the same place in its small copy."""

        def __getitem__(self, index):
            large, small = (
                cv2.imread(self.paths[index]),
                cv2.imread(self.paths[index].replace("large", "small")),
            )
            top, left = (random.randint(0, side - 48) for side in small.shape[:2])
            pair = (
                small[top : top + 48, left : left + 48],
                large[4 * top : 4 * top + 192, 4 * left : 4 * left + 192],
            )
            turns, step = random.randrange(4), random.choice((1, -1))
            pair = (np.rot90(patch[:, ::step, ::-1], turns).transpose(2, 0, 1) for patch in pair)
            return [torch.from_numpy(np.ascontiguousarray(patch)).float().div(255) for patch in pair]

    cv2.setNumThreads(0)
    return Pairs(root, pattern="*-large.png"), {"batch_size": 16}


def large_photos(root):
    steps = [T.Resize(256), T.RandomCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    return WithPillow(root, T.Compose(steps), "*.jpg"), {"batch_size": 32}


def mnist(root):
    steps = T.Compose([T.RandomCrop(28, padding=4), T.ToTensor(), T.Normalize((0.1307,), (0.3081,))])
    return MNIST(root, transform=steps), {"batch_size": 256}


class WithIndex(ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


class Applying(Dataset):
    def __init__(self, dataset, steps):
        self.dataset, self.steps = dataset, steps

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        image, label = self.dataset[index]
        return self.steps(image), label


SCRIPTS = {
    "image_folder": lambda root: (ImageFolder(root, CROP_AND_FLIP), {}),
    "with_index": lambda root: (WithIndex(root, CROP_AND_FLIP), {}),
    "after_split": lambda root: (
        Applying(random_split(ImageFolder(root), [0.96, 0.04])[0], CROP_AND_FLIP),
        {},
    ),
    "concatenated": lambda root: (
        ConcatDataset(random_split(ImageFolder(root, CROP_AND_FLIP), [0.5, 0.5])),
        {},
    ),
    "pillow": lambda root: (WithPillow(root, CROP_AND_FLIP), {}),
    "joint": lambda root: (Segmentation(root), {}),
    **{own.__name__: own for own in (hugging_face, albumentations, patches, large_photos, mnist)},
}
