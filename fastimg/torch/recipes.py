"""Public training recipes, for `fastimg bench --recipe` and the benchmarks.

Their wrappers are written as their authors write them, and fastimg treats them as it treats any user's code.
"""

import random
from collections.abc import Callable

import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import models
from torchvision import transforms as T

from fastimg.errors import UsageError
from fastimg.system.units import listing
from fastimg.torch.fusion.steps import Transform

BICUBIC = T.InterpolationMode.BICUBIC
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TO_TENSOR = [T.ToTensor(), T.Normalize(MEAN, STD)]


class Preset:
    def __init__(
        self, steps: list[Transform], compose: Callable[[list[Transform]], Transform] = T.Compose
    ) -> None:
        self.transforms = compose(steps)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.transforms(image)


class Views:
    def __init__(self, *transforms: Transform) -> None:
        self.transforms = transforms

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [transform(image) for transform in self.transforms]


class Blur:
    def __init__(self, p: float = 1.0) -> None:
        self.p = p

    def __call__(self, image: Image.Image) -> Image.Image:
        if random.random() >= self.p:
            return image
        return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(0.1, 2.0)))


class Solarize:
    def __init__(self, p: float) -> None:
        self.p = p

    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.solarize(image) if random.random() < self.p else image


def colours(saturation: float) -> list[Transform]:
    return [T.RandomApply([T.ColorJitter(0.4, 0.4, saturation, 0.1)], 0.8), T.RandomGrayscale(0.2)]


def timm_default(size: int = 224) -> Transform:
    return _from_timm(size, interpolation="random")


def deit(size: int = 224) -> Transform:
    return _from_timm(
        size,
        color_jitter=None,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )


def _from_timm(size: int, **options: str | float | None) -> Transform:
    try:
        import timm.data
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this recipe needs {error.name}, which is not installed. Run: pip install timm"
        ) from error
    return timm.data.create_transform(size, is_training=True, **options)  # type: ignore[arg-type]


def reference(size: int = 176) -> Transform:
    policy = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    return Preset(
        [T.RandomResizedCrop(size), T.RandomHorizontalFlip(), policy, *TO_TENSOR, T.RandomErasing(0.1)]
    )


def moco(size: int = 224) -> Views:
    crop, blur = T.RandomResizedCrop(size, (0.2, 1)), T.RandomApply([Blur()], 0.5)
    view = T.Compose([crop, *colours(0.4), blur, T.RandomHorizontalFlip(), *TO_TENSOR])
    return Views(view, view)


def dino(size: int = 224) -> Views:
    def view(side: int, scale: tuple[float, float], *last: Transform) -> Transform:
        crop = T.RandomResizedCrop(side, scale, interpolation=BICUBIC)
        return T.Compose(
            [crop, T.Compose([T.RandomHorizontalFlip(), *colours(0.2)]), *last, T.Compose(TO_TENSOR)]
        )

    small = view(size * 3 // 7, (0.05, 0.4), Blur(0.5))
    return Views(view(size, (0.4, 1), Blur()), view(size, (0.4, 1), Blur(0.1), Solarize(0.2)), *[small] * 8)


def evaluation(size: int = 224) -> Transform:
    return models.ResNet50_Weights.IMAGENET1K_V2.transforms(crop_size=size)


def cifar(size: int = 32) -> Transform:
    crop = T.RandomCrop(size, padding=4)
    return T.Compose([crop, T.RandomHorizontalFlip(), T.TrivialAugmentWide(), *TO_TENSOR, T.RandomErasing()])


RECIPES: dict[str, Callable[..., Transform]] = {
    "timm": timm_default,
    "deit": deit,
    "reference": reference,
    "moco": moco,
    "dino": dino,
    "evaluation": evaluation,
    "cifar": cifar,
}


def named_recipe(name: str) -> Transform:
    if name.lower() not in RECIPES:
        raise UsageError(f"there is no recipe {name!r}; choose one of {listing(RECIPES, 20)}")
    return RECIPES[name.lower()]()
