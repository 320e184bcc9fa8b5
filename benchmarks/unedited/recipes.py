"""Six public recipes, each in several of the ways that people write it. Each gives a dataset and a loader's options."""

import random

import torch
from PIL import ImageFilter, ImageOps
from shapes import MEAN, STD, Applying, WithPillow
from torch.utils.data import random_split
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

BILINEAR, BICUBIC = T.InterpolationMode.BILINEAR, T.InterpolationMode.BICUBIC
TO_TENSOR = [T.ToTensor(), T.Normalize(MEAN, STD)]
DEIT = {
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "interpolation": "bicubic",
    "re_prob": 0.25,
    "re_mode": "pixel",
}
SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def from_timm(**options):
    import timm.data

    return timm.data.create_transform(224, **options)


@script
def timm_default(root):
    return ImageFolder(root, from_timm(is_training=True, interpolation="random")), {}


@script
def timm_bytes(root):
    """As timm's own loader makes batches. It leaves normalising to the GPU."""
    from timm.data import create_dataset, loader

    dataset = create_dataset("", root)
    dataset.transform = from_timm(is_training=True, interpolation="random", use_prefetcher=True)
    return dataset, {"collate_fn": loader.fast_collate}


@script
def timm_written_out(root):
    crop, jitter = T.RandomResizedCrop(224, interpolation=BICUBIC), T.ColorJitter(0.4, 0.4, 0.4)
    return WithPillow(root, T.Compose([crop, T.RandomHorizontalFlip(), jitter, *TO_TENSOR])), {}


@script
def deit(root):
    return ImageFolder(root, from_timm(is_training=True, **DEIT)), {}


@script
def deit_after_split(root):
    part, _ = random_split(ImageFolder(root), [0.96, 0.04])
    return Applying(part, from_timm(is_training=True, **DEIT)), {}


@script
def deit_written_out(root):
    crop, policy = T.RandomResizedCrop(224, interpolation=BICUBIC), T.RandAugment(interpolation=BICUBIC)
    steps = [crop, T.RandomHorizontalFlip(), policy, *TO_TENSOR, T.RandomErasing(0.25, value="random")]
    return ImageFolder(root, T.Compose(steps)), {}


class Preset:
    def __init__(self, library, first, last):
        crop, flip = library.RandomResizedCrop(176), library.RandomHorizontalFlip()
        policy = library.TrivialAugmentWide(interpolation=BILINEAR)
        ending = [library.Normalize(MEAN, STD), library.RandomErasing(0.1)]
        self.steps = library.Compose([*first, crop, flip, policy, *last, *ending])

    def __call__(self, image):
        return self.steps(image)


@script
def reference(root):
    return ImageFolder(root, Preset(T, [], [T.ToTensor()])), {}


@script
def reference_channels_last(root):
    return ImageFolder(root, Preset(T, [], [T.PILToTensor(), T.ConvertImageDtype(torch.float)])), {}


@script
def reference_v2(root):
    from torchvision.transforms import v2

    return ImageFolder(
        root, Preset(v2, [], [v2.PILToTensor(), v2.ToDtype(torch.float, scale=True)]).steps
    ), {}


@script
def reference_tensors(root):
    from torchvision.transforms import v2

    return ImageFolder(root, Preset(v2, [v2.PILToTensor()], [v2.ToDtype(torch.float, scale=True)])), {}


class Views:
    def __init__(self, *views):
        self.views = views

    def __call__(self, image):
        return [view(image) for view in self.views]


class Blur:
    def __init__(self, chance=1.0):
        self.chance = chance

    def __call__(self, image):
        if random.random() >= self.chance:
            return image
        return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(0.1, 2.0)))


class Solarize:
    def __call__(self, image):
        return ImageOps.solarize(image) if random.random() < 0.2 else image


def colours(saturation):
    return [T.RandomApply([T.ColorJitter(0.4, 0.4, saturation, 0.1)], 0.8), T.RandomGrayscale(0.2)]


def two_views(root, blur):
    crop, blur = T.RandomResizedCrop(224, (0.2, 1)), T.RandomApply([blur], 0.5)
    view = T.Compose([crop, *colours(0.4), blur, T.RandomHorizontalFlip(), *TO_TENSOR])
    return ImageFolder(root, Views(view, view)), {}


@script
def moco(root):
    return two_views(root, Blur())


@script
def moco_torchvisions_blur(root):
    return two_views(root, T.GaussianBlur(23))


def dino_view(side, scale, *last):
    crop, flip = T.RandomResizedCrop(side, scale, interpolation=BICUBIC), T.RandomHorizontalFlip()
    return T.Compose([crop, T.Compose([flip, *colours(0.2)]), *last, T.Compose(TO_TENSOR)])


@script
def dino(root):
    large = dino_view(224, (0.4, 1), Blur()), dino_view(224, (0.4, 1), Blur(0.1), Solarize())
    return ImageFolder(root, Views(*large, *[dino_view(96, (0.05, 0.4), Blur(0.5))] * 8)), {"batch_size": 32}


@script
def dino_stacked(root):
    """In the manner of DINOv2: torchvision's blur, and one stack for all crops of a size."""

    def blur(chance):
        return T.RandomApply([T.GaussianBlur(9)], chance)

    def collate(samples):
        groups = {"large": range(2), "small": range(2, 10)}
        return {
            name: torch.stack([views[place] for place in places for views, _ in samples])
            for name, places in groups.items()
        }

    solarize = T.RandomApply([ImageOps.solarize], 0.2)
    large = dino_view(224, (0.4, 1), blur(1)), dino_view(224, (0.4, 1), blur(0.1), solarize)
    views = Views(*large, *[dino_view(96, (0.05, 0.4), blur(0.5))] * 8)
    return ImageFolder(root, views), {"batch_size": 32, "collate_fn": collate}


@script
def evaluation_written_out(root):
    return ImageFolder(root, T.Compose([T.Resize(256), T.CenterCrop(224), *TO_TENSOR])), {}


@script
def evaluation(root):
    from torchvision.models import ResNet50_Weights

    return ImageFolder(root, ResNet50_Weights.IMAGENET1K_V2.transforms()), {}


@script
def evaluation_timm(root):
    return WithPillow(root, from_timm(interpolation="bicubic")), {}
