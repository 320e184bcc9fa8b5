"""More public recipes than those that `fastimg bench` has, with their wrappers written as their authors write them."""

import timm.data
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2

from fastimg.torch.recipes import BICUBIC, MEAN, STD, TO_TENSOR, Blur, Preset, Solarize, colours


def reference_v2(size, backend):
    first = [v2.PILToTensor()] * (backend == "tensor")
    crop, policy = (
        v2.RandomResizedCrop(size),
        v2.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR),
    )
    last = [
        v2.ToDtype(torch.float, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(0.1),
        v2.ToPureTensor(),
    ]
    steps = [*first, crop, v2.RandomHorizontalFlip(), policy, *[v2.PILToTensor()] * (backend == "pil"), *last]
    return Preset(steps, v2.Compose)


class MaybeConvolve(T.RandomApply):
    def __init__(self, p):
        super().__init__([T.GaussianBlur(9, (0.1, 2.0))], p)


class Dinov2:
    def __init__(self, size=224):
        def geometry(side, scale):
            return T.Compose(
                [T.RandomResizedCrop(side, scale, interpolation=BICUBIC), T.RandomHorizontalFlip()]
            )

        def looks(*extra):
            return T.Compose([T.Compose(colours(0.2)), *extra, torch.nn.Identity(), T.Compose(TO_TENSOR)])

        self.large, self.small = geometry(size, (0.32, 1)), geometry(size * 3 // 7, (0.05, 0.32))
        self.first, self.second = (
            looks(MaybeConvolve(1)),
            looks(MaybeConvolve(0.1), T.RandomSolarize(128, 0.2)),
        )
        self.local = looks(MaybeConvolve(0.5))

    def __call__(self, image):
        views = [self.first(self.large(image)), self.second(self.large(image))]
        local = [self.local(self.small(image)) for _ in range(8)]
        return {
            "global_crops": views,
            "global_crops_teacher": list(views),
            "local_crops": local,
            "offsets": (),
        }


class ToRgb:
    def __call__(self, image):
        return image.convert("RGB") if isinstance(image, Image.Image) else image


class TensorOnce(T.ToTensor):
    def __call__(self, image):
        return image if isinstance(image, torch.Tensor) else super().__call__(image)


def open_clip(size=224):
    return T.Compose(
        [T.RandomResizedCrop(size, (0.9, 1), interpolation=BICUBIC), ToRgb(), TensorOnce(), TO_TENSOR[1]]
    )


class Grey:
    def __init__(self):
        self.step = T.Grayscale(3)

    def __call__(self, image):
        return self.step(image)


def deit3(size=224):
    crop, choice = (
        T.RandomResizedCrop(size, interpolation=BICUBIC),
        T.RandomChoice([Grey(), Solarize(1), Blur()]),
    )
    return T.Compose([crop, T.RandomHorizontalFlip(), choice, T.ColorJitter(0.3, 0.3, 0.3), *TO_TENSOR])


def over_rows(*steps):
    """A function for `with_transform`, as in Hugging Face's examples."""
    transform = T.Compose([*steps, *TO_TENSOR])

    def prepare(rows):
        rows["pixel_values"] = [transform(image.convert("RGB")) for image in rows.pop("image")]
        return rows

    return prepare


def diffusers(size=224):
    prepare = over_rows(
        T.Resize(size, T.InterpolationMode.LANCZOS), T.RandomCrop(size), T.Lambda(lambda image: image)
    )
    return lambda rows: prepare(rows) | {"input_ids": torch.tensor([[label, 0] for label in rows["label"]])}


def with_processor(processor):
    def prepare(rows):
        inputs = processor([image.convert("RGB") for image in rows["image"]], return_tensors="pt")
        inputs["labels"] = rows["label"]
        return inputs

    return prepare


OTHER_RECIPES = {
    "The reference, v2 on PIL": lambda size=176: reference_v2(size, "pil"),
    "The reference, v2 on tensors": lambda size=176: reference_v2(size, "tensor"),
    "DINOv2": Dinov2,
    "timm's evaluation": lambda size=224: timm.data.create_transform(size, interpolation="bicubic"),
    "timm's, as uint8": lambda size=224: timm.data.create_transform(
        size, is_training=True, use_prefetcher=True
    ),
    "open_clip": open_clip,
    "DeiT III": deit3,
}
BATCH_RECIPES = {
    "Hugging Face classification": lambda size=224: over_rows(
        T.RandomResizedCrop(size), T.RandomHorizontalFlip()
    ),
    "diffusers": diffusers,
}
