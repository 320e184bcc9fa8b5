"""The ops that change colours and levels, on bytes and on floats, against their library from one seed."""

import random

import numpy as np
import pytest
from helpers import pixels
from parity import difference, image_pairs, largest_difference, step_difference
from PIL import Image
from sample_stores import PICTURE_SIZES, picture
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from fastimg import FastImageDataset, augment
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat
from fastimg.augment.kernels.jit import IS_X86, rounds_as_torch
from fastimg.augment.tree import leaves
from fastimg.torch.fusion.pipeline import translate
from fastimg.torch.images import TENSOR
from fastimg.torch.parts import Parts


def colour_steps(T):
    return [
        *(T.ColorJitter(**{name: 0.9}) for name in ("brightness", "contrast", "saturation")),
        T.ColorJitter(contrast=(1, 9)),
        T.ColorJitter(hue=0.5),
        *(T.RandomAdjustSharpness(factor, 1) for factor in (0, 0.3, 2.7)),
        *(T.RandomSolarize(threshold, 1) for threshold in (0, 100, 127.5, 255)),
        *(T.RandomPosterize(bits, 1) for bits in (1, 4, 8)),
        *(kind(1) for kind in (T.RandomInvert, T.RandomAutocontrast, T.RandomEqualize, T.RandomGrayscale)),
    ]


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("image_type", "bound"), [("pil", 0), ("tensor", 1)])
def test_colour_ops(picture_stores, T, channels, image_type, bound):
    steps = colour_steps(T) + [T.ColorJitter(0.4, 0.4, 0.4, 0.1)] * (image_type == "pil")
    for seed, step in enumerate(steps):
        options = {"seed": seed, "channels_last": seed % 2 == 0}
        assert step_difference(picture_stores[channels], step, image_type, **options) <= bound, step


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("normalise", [False, True])
def test_colour_ops_on_floats(picture_stores, T, channels, normalise):
    steps = [step for step in colour_steps(T) if not isinstance(step, T.RandomSolarize)]
    steps = [step for step in steps if T is v2 or not isinstance(step, T.RandomPosterize | T.RandomEqualize)]
    steps += [T.RandomSolarize(0.4, 1), T.GaussianBlur((3, 9), (0.01, 9))]
    first = [v1.ToTensor(), *[v1.Normalize([0.3], [0.4])] * normalise]
    plain = FastImageDataset(picture_stores[channels], transform=v1.Compose(first))
    for seed, step in enumerate(steps):
        rows = np.arange(3 * isinstance(step, T.GaussianBlur), len(PICTURE_SIZES))
        if normalise and isinstance(step, T.RandomEqualize):
            continue  # C leaves it open which byte a negative float becomes
        assert largest_difference(plain.with_transform(v1.Compose([*first, step])), rows, seed) <= 2e-5, step


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize(
    "first", [v2.ToImage(), v2.Lambda(lambda image: v2.functional.to_image(image).contiguous())]
)
def test_what_is_called_exact_on_tensors_is(converted, T, first):
    """An accelerated run fuses only these, so they are tried on many more pixels."""
    rng, sizes = random.Random(0), [(131, 97), (64, 200), (255, 33), (9, 7)]
    store = converted({"image": [picture(row, size, 3) for row, size in enumerate(sizes)]})
    steps = colour_steps(T) + [
        T.Resize(
            (rng.choice([131, rng.randint(1, 300)]), rng.choice([200, rng.randint(1, 300)])),
            mode,
            antialias=rng.random() < 0.7,
        )
        for mode in [Mode.BILINEAR, Mode.BICUBIC] * 6
    ]
    exact = 0
    for seed, step in enumerate(steps):
        translators, _ = translate([step], Parts(TENSOR, ImageFormat("uint8", 3, True)))
        if all(leaf.op.is_exact() for leaf in leaves(translators[0].builder.build(planar=True).tree)):
            dataset = FastImageDataset(store, transform=v2.Compose([first, step]))
            assert largest_difference(dataset, list(range(4)) * 6, seed) == 0, step
            exact += 1
    assert exact >= (25 if T is v2 else 13) or not rounds_as_torch()


def test_blends_are_pillows_for_every_pair_of_levels(converted):
    levels = np.arange(256, dtype=np.uint8)
    image = np.stack([*np.meshgrid(levels, levels), pixels(0, (256, 256))], -1)
    store = converted({"image": [image]})
    for name in ("brightness", "contrast", "saturation"):
        dataset = FastImageDataset(store, transform=v1.ColorJitter(**{name: (0, 3.2)}))
        assert largest_difference(dataset, [0] * 300) == 0


@pytest.mark.parametrize("turn", [0.1, -0.37])
def test_the_hue_of_every_colour_is_pillows(turn):
    every = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[:, :, :3].copy()
    program = compile_steps(
        [augment.ColorJitter(hue=(turn, turn))], ImageFormat("uint8", 3, False), planar=False
    )
    ours, theirs = program.apply(every), np.asarray(v1.functional.adjust_hue(Image.fromarray(every), turn))
    differs = ours != theirs
    assert not differs.any() if IS_X86 else differs.mean() < 1e-4
    assert (np.abs(ours[differs].astype(int) - theirs[differs]) == 1).all()


@pytest.mark.parametrize("T", [v1, v2])
def test_grey_tensors(noise_stores, T):
    for channels in (1, 3):
        for first, bound in ((v1.PILToTensor(), 1), (v1.ToTensor(), 1e-6)):
            for store in (noise_stores[1], noise_stores[3]):
                both = image_pairs(store, [first, T.Grayscale(channels)])
                assert max(difference(*pair) for pair in both) <= bound
