"""A seeded script gets torchvision's batches, however its dataset is wrapped and whatever code it runs."""

import random

import numpy as np
import pytest
import torch
from helpers import pixels
from parity import Passing, counting_kernels, difference, from_seed, is_fused, largest_difference
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from sample_stores import store_of
from torch.utils.data import ConcatDataset, DataLoader, Dataset, default_collate, random_split
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2
from user_code import Preset

from fastimg import FastImageDataset, Loader

ROWS = 12
IMAGES = [pixels(row, (30 + row % 4, 41 - row, 3)) for row in range(ROWS)]
MASKS = [image[:, :, 0] // 50 * 9 for image in IMAGES]
OBJECTS = [
    {
        "bbox": [[2, 3, 20, 25], [12 + row, 1, 29, 9 + row], [0, 0, 2, 2]][: 1 + row % 3],
        "category": [4, 5, 6][: 1 + row % 3],
        "keypoints": [[5, 6, 2, 9, row, 2]] * (1 + row % 3),
    }
    for row in range(ROWS)
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    source = {"image": IMAGES, "label": range(ROWS), "mask": MASKS, "objects": OBJECTS}
    folder = tmp_path_factory.mktemp("same")
    return store_of(folder, source, boxes="objects.bbox", box_format="xyxy", masks=["mask"])


def objects_of(row):
    size, objects = IMAGES[row].shape[:2], OBJECTS[row]
    points = torch.tensor(objects["keypoints"], dtype=torch.float32).reshape(-1, 2, 3)[..., :2]
    return {
        "boxes": tv_tensors.BoundingBoxes(
            objects["bbox"], format="XYXY", canvas_size=size, dtype=torch.float32
        ),
        "labels": torch.tensor(objects["category"]),
        "keypoints": tv_tensors.KeyPoints(points.contiguous(), canvas_size=size),
    }


class Plain(Dataset):
    """The same data as torchvision's datasets serve it, with no part of fastimg."""

    def __init__(self, target, transforms):
        self.target, self.transforms = target, transforms

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        image, mask = Image.fromarray(IMAGES[row]), Image.fromarray(MASKS[row])
        if self.target == "label":
            return (self.transforms(image) if self.transforms else image), row
        if self.target == "everything":
            sample = {"image": image, "label": row, "mask": mask, "objects": objects_of(row)}
            if self.transforms is None:
                return sample
            return self.transforms({**sample, "mask": tv_tensors.Mask(mask)})
        target = objects_of(row) if self.target == "boxes" else mask
        if self.transforms is None:
            return image, target
        return self.transforms(image, tv_tensors.Mask(mask) if self.target == "mask" else target)


def ours(store, target, transforms, kind=FastImageDataset):
    if target == "label":
        return kind(store, transform=transforms, target="label")
    if "mask" in target:
        return kind(store, transforms=transforms, target="mask")
    keys = ["boxes", "labels", "keypoints"]
    return kind(store, transforms=transforms, target_keys=keys, as_dict=target == "everything")


def own_joint_steps(image, mask):
    """As torchvision's reference script for segmentation writes them."""
    side = random.randint(20, 50)
    image, mask = F.resize(image, side), F.resize(mask, side, T.InterpolationMode.NEAREST)
    if random.random() < 0.5:
        image, mask = F.hflip(image), F.hflip(mask)
    padding = 0, 0, max(28 - image.width, 0), max(28 - image.height, 0)
    image, mask = F.pad(image, padding), F.pad(mask, padding, fill=255)
    box = T.RandomCrop.get_params(image, (28, 28))
    image, mask = F.crop(image, *box), F.crop(mask, *box)
    return F.normalize(F.to_tensor(image), [0.4] * 3, [0.3] * 3), torch.as_tensor(
        np.array(mask), dtype=torch.int64
    )


def steps_for(target):
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    if target == "label":
        first = [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4)]
        return T.Compose(
            [*first, T.RandAugment(), T.ToTensor(), T.Normalize([0.4], [0.3]), T.RandomErasing()]
        )
    if target == "PIL mask":
        return own_joint_steps
    if target == "mask":
        crop = v2.RandomCrop(24, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
        return v2.Compose([v2.RandomResize(18, 50), crop, v2.RandomHorizontalFlip(), *floats])
    moves = [
        v2.RandomZoomOut(side_range=(1, 2)),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.Resize((20, 20)),
    ]
    return v2.Compose([*moves, *[v2.SanitizeBoundingBoxes(3)] * (target == "boxes"), *floats])


class IndexWrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(vars(self)["dataset"], name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index], index


class Applying(Passing):
    def __init__(self, dataset, target, steps):
        self.dataset, self.target, self.steps = dataset, target, steps

    def __getitem__(self, index):
        sample = self.dataset[index]
        if self.target == "everything":
            return self.steps({**sample, "mask": tv_tensors.Mask(sample["mask"])})
        image, target = sample
        if self.target == "label":
            return self.steps(image), target
        return self.steps(image, tv_tensors.Mask(target) if self.target == "mask" else target)


def twice(kind):
    class Twice(kind):
        def __getitem__(self, index):
            return super().__getitem__(index), super().__getitem__(ROWS - 1 - index)

    return Twice


def split(dataset):
    return random_split(dataset, [9, 3], torch.Generator().manual_seed(0))[0]


# Each takes a function that makes the dataset from a transform and a change of its class.
WRAPPERS = {
    "none": lambda make, target, steps: make(steps),
    "a subset": lambda make, target, steps: split(make(steps)),
    "an index": lambda make, target, steps: IndexWrapper(make(steps)),
    "a subclass": lambda make, target, steps: make(steps, twice),
    "a concatenation": lambda make, target, steps: ConcatDataset(
        [split(make(steps)), make(steps_for(target))]
    ),
    "a preset": lambda make, target, steps: make(Preset(steps)),
    "after a split": lambda make, target, steps: Applying(split(make(None)), target, steps),
}


def as_lists(samples):
    return samples


def under_a_loader(dataset, collate_fn):
    """`Loader` seeds the generators for each batch, so this wrapper sends both sides down that path."""
    return Loader(Passing(dataset), 5, shuffle=True, collate_fn=collate_fn, threads=2)


LOADERS = {
    "no workers": lambda dataset, collate_fn: DataLoader(dataset, 4, True, collate_fn=collate_fn),
    "two workers": lambda dataset, collate_fn: DataLoader(
        dataset, 2, True, collate_fn=collate_fn, num_workers=2, persistent_workers=True
    ),
    "Loader": under_a_loader,
}


def two_epochs(loader):
    return [batch for _ in range(2) for batch in loader]


@pytest.mark.parametrize("target", ["label", "mask", "PIL mask", "boxes", "everything"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_batches_are_torchvisions_and_kernels_ran(store, loader, wrapper, target):
    made, collate_fn = [], as_lists if target in ("boxes", "everything") else default_collate

    def make_ours(steps, change=lambda kind: kind):
        made.append(ours(store, target, steps, change(FastImageDataset)))
        return made[-1]

    def make_theirs(steps, change=lambda kind: kind):
        return change(Plain)(target, steps)

    def run(make):
        dataset = WRAPPERS[wrapper](make, target, steps_for(target))
        return from_seed(3, lambda: two_epochs(LOADERS[loader](dataset, collate_fn)))

    (actual, states), (expected, their_states) = run(make_ours), run(make_theirs)
    assert difference(actual, expected) == 0
    assert states == their_states
    for dataset in made:
        assert is_fused(dataset) and "trial" not in dataset.explain(), dataset.explain()
    is_whole = wrapper in ("none", "a subset") and loader != "Loader" and target != "PIL mask"
    assert ("batch path" in made[0].explain()) == is_whole


@pytest.mark.parametrize(
    "step", [v2.RandomHorizontalFlip(0), v2.ColorJitter(0.3), v2.RandomHorizontalFlip(1)]
)
def test_what_no_step_moves_comes_back_as_the_same_object(store, step):
    steps = v2.Compose([step, v2.ToImage()])

    def are_the_same(image, label):
        target = objects_of(label) | {"masks": tv_tensors.Mask(MASKS[label])}
        return 0, [
            new is old for new, old in zip(steps(image, target)[1].values(), target.values(), strict=True)
        ]

    dataset = FastImageDataset(store, transforms=are_the_same, target="label")
    assert largest_difference(dataset) == 0


def random_step(rng):
    """A library's step, or a script's own code, on a PIL image. All are exact."""
    S, side, angle = rng.choice([T, v2]), rng.randint(8, 30), rng.uniform(-50, 50)
    kept, crop = [], S.RandomCrop(side, pad_if_needed=True)

    def with_an_earlier_image(image):
        kept.append(image)
        return crop(kept[len(kept) // 2])

    def replaying(image):
        state = torch.get_rng_state()
        first = crop(image)
        torch.set_rng_state(state)
        return Image.blend(first, crop(ImageOps.invert(image)), 0.25)

    def drawing(image):
        S.RandomHorizontalFlip()(image).paste((1, 2, 3), (0, 0, 5, 5))
        return image

    makers = [
        lambda: S.RandomResizedCrop(side, interpolation=rng.choice(list(T.InterpolationMode)[:4])),
        lambda: crop,
        lambda: S.Resize(side),
        lambda: S.Pad(rng.randint(0, 2), padding_mode="edge"),
        lambda: S.RandomVerticalFlip(0.3),
        lambda: S.ColorJitter(0.5, rng.choice([0, 0.5]), 0.5),
        lambda: S.RandomGrayscale(0.4),
        lambda: S.RandomRotation(40),
        lambda: S.RandomAffine(20, (0.2, 0.1), (0.7, 1.3), rng.choice([None, 10, (0, 9, -9, 0)])),
        lambda: rng.choice([S.RandAugment, S.TrivialAugmentWide, S.AutoAugment])(),
        lambda: S.RandomPerspective(),
        lambda: S.RandomApply([random_step(rng), random_step(rng)], 0.6),
        lambda: S.RandomChoice([random_step(rng), random_step(rng), random_step(rng)], [1, 2, 3]),
        lambda: S.RandomOrder([random_step(rng), random_step(rng), random_step(rng)]),
        lambda: Preset(S.Compose([random_step(rng), random_step(rng)])),
        lambda: T.Lambda(lambda image: image.rotate(angle * random.random())),
        lambda: lambda image: image.filter(ImageFilter.GaussianBlur(np.random.rand())),
        lambda: lambda image: ImageOps.solarize(image, int(torch.randint(256, ()))),
        lambda: lambda image: ImageEnhance.Contrast(image).enhance(random.gauss(1, 0.2)),
        lambda: lambda image: F.pad(F.hflip(image), [1, 0, random.randrange(3), 2], fill=side),
        lambda: lambda image: Image.fromarray(np.array(image)[::-1]),
        lambda: lambda image: image.convert("L").convert("RGB") if type(image) is Image.Image else None,
        lambda: lambda image: (torch.manual_seed(random.randrange(99)), image)[1],
        lambda: with_an_earlier_image,
        lambda: replaying,
        lambda: drawing,
    ]
    return rng.choice(makers)()


def random_tensor_step(rng):
    S, kept = rng.choice([T, v2]), []
    crop = S.RandomCrop(12, pad_if_needed=True)

    def editing_a_view(tensor):
        crop(tensor).mul_(0.5)
        return tensor

    def keeping(tensor):
        kept.append(tensor)
        return tensor + kept[0].mean()

    return rng.choice(
        [
            S.Normalize([0.4], [0.3], inplace=rng.random() < 0.5),
            S.RandomErasing(0.7, inplace=rng.random() < 0.5),
            S.RandomHorizontalFlip(),
            S.Pad(1),
            lambda tensor: tensor * 2 - 1,
            lambda tensor: F.normalize(tensor, [0.5], [2.0]) if type(tensor) is torch.Tensor else -tensor,
            editing_a_view,
            keeping,
        ]
    )


def random_program(seed):
    rng = random.Random(seed)

    def view():
        floats = rng.choice(
            [T.ToTensor(), F.to_tensor, v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True)])]
        )
        steps = [random_step(rng) for _ in range(rng.randint(0, 3))]
        steps += [T.Resize((14, 14)), floats, *(random_tensor_step(rng) for _ in range(rng.randint(0, 3)))]
        return rng.choice([T, v2]).Compose(steps)

    first, second, shared = view(), view(), random_step(rng)
    return rng.choice(
        [
            first,
            first,
            lambda image: [first(image), second(image), first(image)],
            lambda image: {"a": first(both := shared(image)), "b": (second(both), both.size)},
            lambda image: (tensor := first(image), tensor),
        ]
    )


@pytest.mark.parametrize("start", range(0, 240, 60))
def test_random_programs_give_torchvisions_batches(store, start):
    for seed in range(start, start + 60):
        wrap = [lambda dataset: dataset, IndexWrapper, lambda dataset: dataset + dataset][seed % 3]
        dataset = ours(store, "label", random_program(seed))
        expected, their_states = from_seed(
            seed,
            lambda seed=seed, wrap=wrap: list(
                DataLoader(wrap(Plain("label", random_program(seed))), 4, True)
            ),
        )
        with counting_kernels() as counts:
            actual, states = from_seed(seed, lambda source=wrap(dataset): list(DataLoader(source, 4, True)))  # noqa: B008
        assert (difference(actual, expected), states == their_states) == (0, True), seed
        assert sum(counts) >= ROWS and "fused" in dataset.explain(), seed
