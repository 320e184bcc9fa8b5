"""Public training recipes, with their wrappers written as their authors write them."""

import random

import timm.data
from PIL import ImageFilter, ImageOps
from torchvision import models
from torchvision import transforms as T

BICUBIC = T.InterpolationMode.BICUBIC
TO_TENSOR = [T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]


class Preset:
    def __init__(self, steps):
        self.transforms = T.Compose(steps)

    def __call__(self, image):
        return self.transforms(image)


class Views:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]


class Blur:
    def __init__(self, p=1.0):
        self.p = p

    def __call__(self, image):
        if random.random() >= self.p:
            return image
        return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(0.1, 2.0)))


class Solarize:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        return ImageOps.solarize(image) if random.random() < self.p else image


def colours(saturation):
    return [T.RandomApply([T.ColorJitter(0.4, 0.4, saturation, 0.1)], 0.8), T.RandomGrayscale(0.2)]


def moco(size=224):
    crop, blur = T.RandomResizedCrop(size, (0.2, 1)), T.RandomApply([Blur()], 0.5)
    view = T.Compose([crop, *colours(0.4), blur, T.RandomHorizontalFlip(), *TO_TENSOR])
    return Views(view, view)


def dino(size=224):
    def view(side, scale, *last):
        crop = T.RandomResizedCrop(side, scale, interpolation=BICUBIC)
        return T.Compose(
            [crop, T.Compose([T.RandomHorizontalFlip(), *colours(0.2)]), *last, T.Compose(TO_TENSOR)]
        )

    small = view(size * 3 // 7, (0.05, 0.4), Blur(0.5))
    return Views(view(size, (0.4, 1), Blur()), view(size, (0.4, 1), Blur(0.1), Solarize(0.2)), *[small] * 8)


def reference(size=176):
    policy = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    return Preset(
        [T.RandomResizedCrop(size), T.RandomHorizontalFlip(), policy, *TO_TENSOR, T.RandomErasing(0.1)]
    )


def deit(size=224):
    options = {
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "interpolation": "bicubic",
        "re_prob": 0.25,
        "re_mode": "pixel",
    }
    return timm.data.create_transform(size, is_training=True, color_jitter=None, **options)


def cifar():
    crop = T.RandomCrop(32, padding=4)
    return T.Compose([crop, T.RandomHorizontalFlip(), T.TrivialAugmentWide(), *TO_TENSOR, T.RandomErasing()])


PHOTO_RECIPES = {
    "timm's default": lambda size=224: timm.data.create_transform(
        size, is_training=True, interpolation="random"
    ),
    "DeiT": deit,
    "torchvision's reference": reference,
    "MoCo": moco,
    "DINO": dino,
    "Evaluation": lambda size=224: models.ResNet50_Weights.IMAGENET1K_V2.transforms(crop_size=size),
}
