"""User code on lazy images: fused where it calls what has a kernel, and torchvision's result whatever it does."""

import copy
import functools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import pixels
from parity import is_fused, largest_difference
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from sample_stores import labelled_store
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2
from user_code import WithIndex

from fastimg import FastImageDataset, Loader
from fastimg.torch.recipes import Blur, Solarize, Views

CROP, TO_TENSOR = T.CenterCrop(10), T.Compose([T.ToTensor(), T.Normalize([0.5], [0.25])])
TALL_CROP = T.RandomCrop((16, 20))
ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness
IN_PLACE = [
    T.Normalize([3], [2], inplace=True),
    T.Compose([v2.Identity(), v2.Normalize([3], [2], inplace=True)]),
]
SIZE_CHOICES = [T.Compose([CROP, T.RandomApply([T.Resize((3, 4))], p)]) for p in (0, 1)]
SIZE_CHOICES += [T.RandomChoice([CROP, T.Resize((10, 10))]), T.RandomChoice([CROP, T.Pad(1)], [0, 1])]
TO_IMAGE = v2.Compose([v2.CenterCrop(9), v2.ToImage()])


@pytest.fixture(params=[(), (3,)], ids=["grey", "colour"])
def store(converted, request):
    images = [pixels(row, (14 + row % 3, 20, *request.param)) for row in range(12)]
    return converted({"image": images, "label": range(12)})


@pytest.fixture
def larger_store(tmp_path):
    return labelled_store(tmp_path, 8, (40, 50, 3))


def plain(value):
    """Down to types and numbers, so that any difference shows."""
    if isinstance(value, list | tuple):
        return type(value) if type(value) is tuple else list, list(map(plain, value))
    if isinstance(value, dict | Holder):
        return {
            name: plain(own) for name, own in (vars(value) if isinstance(value, Holder) else value).items()
        }
    if isinstance(value, Image.Image | torch.Tensor | np.ndarray):
        return type(value), str(np.asarray(value).dtype), np.asarray(value).tolist()
    return value


def assert_values_as_unfused(store, transform):
    results = []
    for fuse, kind, loader in (
        (False, FastImageDataset, DataLoader),
        (True, FastImageDataset, DataLoader),
        (True, WithIndex, DataLoader),
    ):
        random.seed(0), torch.manual_seed(0)
        batches = loader(kind(store, transform=transform, fuse=fuse), 5, collate_fn=list)
        results.append([plain(sample[0]) for batch in batches for sample in batch])
    assert results[1] == results[0] == results[2]


@dataclass
class Holder:
    view: object


def in_a_lambda(steps):
    composed = T.Compose(steps)
    return lambda image: composed(image)


def drawing(image):
    before = CROP(image)
    ImageDraw.Draw(image).line((0, 0, 15, 15), fill=0)
    return before, CROP(image)


def editing_a_tensor(image):
    tensor = TO_TENSOR(CROP(image))
    other = T.CenterCrop(4)(tensor.clone())
    tensor[0] = 7
    return tensor, other


def editing_an_enhancer(image):
    enhancer = ImageEnhance.Contrast(image)
    image.paste(0, (0, 0, 9, 9))
    return enhancer.enhance(0.5)


def pillow_calls(image):
    angle, side, slope = random.uniform(-200, 200), random.randint(1, 12), random.uniform(-1, 1)
    colour = 7 if image.mode == "L" else (7, 8, 9)
    return [
        image.crop((1.6, side // 2, side + 2, 13))
        .resize((side, 20 - side))
        .transpose(Image.Transpose.FLIP_TOP_BOTTOM),
        *(image.resize([side + 20, side], resample) for resample in range(5)),
        image.rotate(angle),
        image.rotate(angle, expand=True, fillcolor=colour).size,
        image.rotate(90, center=(side % 2, 3)),
        image.transform(image.size, Image.Transform.AFFINE, (1, slope, 0, 0, 1, 0), fillcolor=colour),
        image.transform(image.size, Image.Transform.AFFINE, (1, 0, 0, 0, 1, slope * 9)),
        ImageOps.mirror(ImageOps.expand(ImageOps.autocontrast(ImageOps.equalize(image)), (1, 2), colour)),
        *(kind(image).enhance(1 + slope) for kind in ENHANCERS),
    ]


def functional_forms(image):
    box, factor = T.RandomCrop.get_params(image, (14, 20)), random.uniform(0.5, 1.5)
    image = F.adjust_contrast(F.hflip(F.resized_crop(F.pad(image, 2), *box, [9, 11])), factor)
    image = v2.functional.adjust_saturation(
        v2.functional.center_crop(F.rotate(image, 30 * factor), [8, 8]), factor
    )
    if image.mode == "RGB":
        image = v2.functional.adjust_hue(F.adjust_hue(image, factor / 4), -0.2)
    scaled = v2.functional.to_dtype(v2.functional.to_image(image), torch.float32, scale=True)
    return (
        F.normalize(F.to_tensor(image), [0.5], std=[0.2]),
        v2.functional.normalize(scaled, [0.4], [0.3]),
        F.pil_to_tensor(image),
    )


def threaded(function, values):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(function, values))


def catching(image):
    try:
        return TALL_CROP(image)
    except ValueError:
        return CROP(image)


def schedule():
    step = T.CenterCrop(3)

    def resizing(image):
        step.size = (random.randint(2, 9),) * 2
        return step(image)

    return resizing


FUSED = {
    "Pillow's calls": pillow_calls,
    "functional forms": functional_forms,
    "nested views": lambda image: {"a": [CROP(image), (TO_TENSOR(image), "text")], "b": 3, "c": ()},
    "a wrapper": in_a_lambda([CROP, TO_TENSOR]),
    "views": Views(in_a_lambda([CROP, TO_TENSOR]), T.Resize(5), TO_IMAGE),
    "blur and solarize": T.Compose([CROP, Blur(0.7), Solarize(0.5), TO_TENSOR]),
    "tensor steps": T.Compose([Solarize(0.5), TO_TENSOR, IN_PLACE[0], CROP]),
    "step by step": lambda image: T.Normalize([1], [2])(T.ToTensor()(image)),
    "modes": T.Compose([T.Lambda(lambda image: image.convert("L").convert("RGB").copy()), CROP, TO_TENSOR]),
    "levels": lambda image: (ImageOps.invert(image), ImageOps.posterize(ImageOps.grayscale(image), 3)),
    "one tensor twice": lambda image: dict.fromkeys("ab", TO_TENSOR(CROP(image))),
    "an object": lambda image: Holder(TO_TENSOR(image)),
    "its size": lambda image: (CROP(image).size, T.Resize(7)(image).width, image.mode, image),
    "its size after choices": lambda image: [step(image).size for step in SIZE_CHOICES],
    "its class": lambda image: (isinstance(image, Image.Image), torch.is_tensor(TO_TENSOR(image))),
}
UNFUSED = {
    "an array": T.Compose([CROP, np.array, TO_TENSOR]),
    "an enhancer's insides": lambda image: (
        (enhancer := ImageEnhance.Color(CROP(image))).degenerate and enhancer.enhance(2)
    ),
    "an enhancer's edited image": editing_an_enhancer,
    "a crop over the edge": lambda image: (
        image.crop((-2, 3, 9, 99)),
        image.crop((3, 3, 3, 5)),
        image.crop(),
    ),
    "rare arguments": lambda image: (
        image.resize((5, 6), box=(1, 1, 9, 9)),
        image.resize((5, 6), Image.Resampling.HAMMING),
        image.rotate(9, translate=(1, 2)),
        image.rotate(9, fillcolor=200),
        image.rotate(9, fillcolor="white"),
        image.transpose(Image.Transpose.ROTATE_90),
        image.transform((9, 9), Image.Transform.AFFINE, (2, 0, 0, 0, 1, 0)),
        ImageOps.expand(image, 2, 77),
        ImageOps.equalize(image, image.convert("L")),
        F.normalize(F.to_tensor(image), torch.tensor([0.5]), [2]),
    ),
    "a histogram": lambda image: ImageOps.autocontrast(CROP(image), 5),
    "another filter": lambda image: image.filter(ImageFilter.MedianFilter(3)).filter(
        ImageFilter.GaussianBlur((1, 2))
    ),
    "drawing": drawing,
    "pasting": lambda image: Image.blend(CROP(image), CROP(ImageOps.invert(image)), 0.5),
    "editing": editing_a_tensor,
    "arithmetic": lambda image: torch.stack([TO_TENSOR(image), 1 - TO_TENSOR(image)]).sum(0),
    "its shape": lambda image: (
        tuple(TO_TENSOR(image).shape),
        len(TO_TENSOR(image)),
        TO_TENSOR(image).numpy(),
    ),
    "constructors": lambda image: [
        make(TO_TENSOR(image)) for make in (torch.as_tensor, torch.FloatTensor, tv_tensors.Image)
    ],
    "copies": lambda image: [
        f(x) for x in (CROP(image), TO_TENSOR(image)) for f in (copy.copy, copy.deepcopy)
    ],
    "pickles": lambda image: pickle.loads(pickle.dumps([CROP(image), TO_TENSOR(image), TO_IMAGE(image)])),
    "equality": lambda image: (
        CROP(image) == CROP(image),
        image.rotate(0) == image.copy(),
        image != CROP(image),
    ),
    "no kernel": in_a_lambda([CROP, T.RandomPerspective(0, 1), v2.FiveCrop(4)]),
    "v2 on several": lambda image: TO_IMAGE([image, {"b": CROP(image)}]),
    "a fill by class": in_a_lambda([v2.Pad(-1), v2.Pad(1, {Image.Image: 9, "others": 0})]),
    "a functional form": lambda image: v2.functional.to_dtype(TO_IMAGE(image), torch.int16, scale=True),
    "in place": lambda image: [(step(tensor := TO_TENSOR(image)), tensor) for step in IN_PLACE],
    "a view": lambda image: (T.CenterCrop(4)(tensor := TO_TENSOR(image)).zero_(), tensor),
    "threads": lambda image: list(threaded(lambda angle: TO_TENSOR(image.rotate(angle)), [3, 9, 27])),
    "catching": catching,
    "catching at a known size": lambda image: catching(CROP(image)),
    "new pixels": lambda image: (
        setattr(image, "im", Image.new(image.mode, image.size).im),
        TO_TENSOR(image),
    ),
    "its info": lambda image: (image.info.update(a=1), image.copy().info, CROP(image).info),
    "its identity": lambda image: [
        step(image) is image
        for S in (T, v2)
        for step in (S.Resize(image.size[::-1]), S.RandomCrop(image.size[::-1]), S.Pad(0), S.RandomInvert())
    ],
    "its attributes": lambda image: (
        hasattr(image, "fp"),
        type(image),
        bool(image.readonly),
        image.format,
    ),
    "its strides": lambda image: [
        step(image).is_contiguous() for step in (TO_IMAGE, TO_TENSOR, F.pil_to_tensor)
    ],
    "noise like it": lambda image: torch.randn_like(v2.ToDtype(torch.float32)(TO_IMAGE(image))),
    "a palette": lambda image: F.pad((grey := image.convert("L"), grey.putpalette(bytes(range(99))))[0], 2),
    "many calls": lambda image: functools.reduce(lambda own, _: ImageOps.mirror(own), range(151), image),
    "what it is": lambda image: isinstance(TO_IMAGE(image), tv_tensors.Image),
}


@pytest.mark.parametrize("name", FUSED)
def test_these_are_fused_and_right(store, name):
    assert_values_as_unfused(store, FUSED[name])
    assert is_fused(dataset := FastImageDataset(store, transform=FUSED[name])), dataset.explain()


@pytest.mark.parametrize("name", UNFUSED)
def test_anything_else_gets_the_real_pixels(store, name):
    assert_values_as_unfused(store, UNFUSED[name])


def left_half(tensor: torch.Tensor):
    return tensor[..., : tensor.shape[-1] // 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_gets_a_real_tensor(store):
    scripted = torch.jit.script(left_half)
    assert_values_as_unfused(store, lambda image: scripted(TO_TENSOR(image)))


def test_steps_that_are_made_or_edited_for_each_sample(store):
    many = store.select(list(range(12)) * 8)
    assert_values_as_unfused(many, schedule())
    assert_values_as_unfused(many, lambda image: T.CenterCrop(random.randint(2, 9))(image))


def test_any_numbers_give_pillows_result_or_its_error(store):
    """The kernels check no bounds, so a box that leaves its image must never reach them."""

    def number():
        return random.choice([random.randint(0, 30), random.randint(-3, 60), random.uniform(-1, 40)])

    calls = [
        lambda image: image.crop([number() for _ in range(4)]),
        lambda image: image.resize((int(number()), int(number())), random.randrange(5)),
        lambda image: ImageOps.expand(image, (int(number()), int(number())), 7),
        lambda image: F.pad(
            image, [int(number())], padding_mode=random.choice(["edge", "reflect", "symmetric"])
        ),
    ]

    def anything(image):
        try:
            for call in random.choices(calls, k=2):
                image = call(image)
            return image.size, image.tobytes()
        except (ValueError, TypeError) as error:
            return repr(error)

    dataset = FastImageDataset(store.select(list(range(12)) * 100), transform=anything)
    assert largest_difference(dataset, must_fuse=False) == 0
    assert all(f"fused       {name}" in dataset.explain() for name in ("crop", "resize", "pad"))


def test_pillows_blur_is_exact(store):
    def blurs(image):
        radii = [0, 0.01, 1, 2, random.uniform(0, 3), random.uniform(0, 3), random.uniform(3, 40)]
        return [
            one.filter(ImageFilter.GaussianBlur(radius))
            for radius in radii
            for one in (image, T.CenterCrop(2)(image))
        ]

    assert_values_as_unfused(store, blurs)


def test_views_draw_apart_and_share_what_came_before_them(larger_store):
    crop = T.RandomCrop(6)

    def views(image):
        shared = crop(image)
        return [T.PILToTensor()(one) for one in (shared, ImageOps.invert(shared), crop(image), crop(image))]

    dataset = FastImageDataset(larger_store.select([0] * 16), transform=views)
    for loader in (DataLoader(dataset, 8), Loader(dataset, 8)):
        batches = [images for _ in range(2) for images, _ in loader]
        assert all(torch.equal(images[0], 255 - images[1]) for images in batches)
        assert (
            len({image.numpy().tobytes() for images in batches for view in images[1:] for image in view}) > 85
        )
    torch.testing.assert_close(*(list(Loader(dataset, 8, seed=3)) for _ in range(2)), rtol=0, atol=0)


def test_what_is_kept_stays_right_after_its_batch(store):
    kept = []

    def keeping(image):
        kept.extend((CROP(image), TO_TENSOR(CROP(image))))
        if len(kept) > 24:
            raise KeyError
        return kept[-1]

    dataset = FastImageDataset(store, transform=keeping)
    images, _ = next(iter(DataLoader(dataset, 12)))
    expected = images.clone()
    images.zero_()
    assert {type(one) for one in kept} == {Image.Image, torch.Tensor}
    assert torch.equal(torch.stack(kept[1::2]), expected)
    with pytest.raises(KeyError):
        next(iter(DataLoader(dataset, 12)))
    assert torch.equal(TO_TENSOR(kept[-2]), kept[-1])  # even if its batch failed


def test_a_batch_transform_is_fused_too(store):
    def prepare(rows):
        rows["pixel_values"] = [TO_TENSOR(CROP(image.convert("RGB"))) for image in rows.pop("image")]
        return rows

    dataset, unfused = (FastImageDataset(store, batch_transform=prepare, fuse=fuse) for fuse in (True, False))
    expected = list(DataLoader(unfused, 5))
    assert (
        "np.array"
        in FastImageDataset(store, batch_transform=lambda rows: {"x": [np.array(rows["image"][0])]}).explain()
    )
    for kind in (DataLoader, Loader):
        torch.testing.assert_close(list(kind(dataset, 5)), expected, rtol=0, atol=0)
    assert is_fused(dataset)


@pytest.mark.parametrize("kind", [list, tuple])
def test_views_on_different_paths_are_collated_in_their_places(store, kind):
    def views(image):
        blurred = Blur(0.5)(Solarize(0.5)(CROP(image)))
        return kind((TO_TENSOR(blurred), TO_TENSOR(Blur(0.5)(blurred))))

    results = []
    for fuse in (True, False):
        random.seed(0)
        results.append(list(DataLoader(FastImageDataset(store, transform=views, fuse=fuse), 7)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
