"""Colour ops, blur, warps and the steps that choose among them, against their library from one seed."""

import random
import sys
from operator import methodcaller

import numpy as np
import parity
import pytest
import timm.data
import torch
from helpers import pixels
from parity import pairs
from PIL import Image
from timm.data import auto_augment as timm_policies
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import fastimg
from fastimg import FastImageDataset, augment
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat, Images
from fastimg.augment.kernels.jit import IS_X86, rounds_as_torch
from fastimg.augment.plan import Request
from fastimg.augment.planned_image import PlannedImage
from fastimg.augment.program import Resources
from fastimg.augment.tree import leaves
from fastimg.hooks.generators import this_thread
from fastimg.hooks.pillow import lazy_image, plan_of
from fastimg.torch.fusion.pipeline import translate
from fastimg.torch.images import TENSOR
from fastimg.torch.parts import Parts
from fastimg.torch.serving.sample_path import install_patches

SIZES = [(1, 1), (2, 9), (3, 3), (16, 16), (17, 40), (33, 31), (64, 47), (24, 24)]
FILTERS = [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC]


def picture(row, size, channels):
    """Noise of narrow range, wide range, or with flat patches."""
    noise = pixels(row, (*size, channels))
    image = [noise, noise // 3 + 40, noise // 128 * 255, (noise // 9).cumsum(1, dtype=np.uint8)][row % 4]
    return image[:, :, 0] if channels == 1 else image


def make_store(folder, images):
    fastimg.convert({"image": images}, folder / "store", progress=False)
    return fastimg.open(folder / "store")


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    images = {
        channels: [picture(row, size, channels) for row, size in enumerate(SIZES)] for channels in (1, 3)
    }
    return {channels: make_store(tmp_path_factory.mktemp("ops"), own) for channels, own in images.items()}


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("ops"), [picture(1, (18, 21), 3)])


def largest_difference(store, step, image_type="pil", rows=None, seed=0, **options):
    dataset = FastImageDataset(store, transform=step, image_type=image_type, **options)
    return parity.largest_difference(dataset, np.tile(range(len(SIZES)) if rows is None else rows, 3), seed)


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
def test_colour_ops(stores, T, channels, image_type, bound):
    steps = colour_steps(T) + [T.ColorJitter(0.4, 0.4, 0.4, 0.1)] * (image_type == "pil")
    for seed, step in enumerate(steps):
        options = {"seed": seed, "channels_last": seed % 2 == 0}
        assert largest_difference(stores[channels], step, image_type, **options) <= bound, step


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("normalise", [False, True])
def test_colour_ops_on_floats(stores, T, channels, normalise):
    steps = [step for step in colour_steps(T) if not isinstance(step, T.RandomSolarize)]
    steps = [step for step in steps if T is v2 or not isinstance(step, T.RandomPosterize | T.RandomEqualize)]
    steps += [T.RandomSolarize(0.4, 1), T.GaussianBlur((3, 9), (0.01, 9))]
    first = [v1.ToTensor(), *[v1.Normalize([0.3], [0.4])] * normalise]
    plain = FastImageDataset(stores[channels], transform=v1.Compose(first))
    for seed, step in enumerate(steps):
        rows = np.arange(3 * isinstance(step, T.GaussianBlur), len(SIZES))
        if normalise and isinstance(step, T.RandomEqualize):
            continue  # C leaves it open which byte a negative float becomes
        assert (
            parity.largest_difference(plain.with_transform(v1.Compose([*first, step])), rows, seed) <= 2e-5
        ), step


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
        for mode in FILTERS[1:] * 6
    ]
    exact = 0
    for seed, step in enumerate(steps):
        translators, _ = translate([step], Parts(TENSOR, ImageFormat("uint8", 3, True)))
        if all(leaf.op.is_exact() for leaf in leaves(translators[0].builder.build(planar=True).tree)):
            dataset = FastImageDataset(store, transform=v2.Compose([first, step]))
            assert parity.largest_difference(dataset, list(range(4)) * 6, seed) == 0, step
            exact += 1
    assert exact >= (25 if T is v2 else 13) or not rounds_as_torch()


def test_blends_are_pillows_for_every_pair_of_levels(converted):
    levels = np.arange(256, dtype=np.uint8)
    image = np.stack([*np.meshgrid(levels, levels), pixels(0, (256, 256))], -1)
    store = converted({"image": [image]})
    for name in ("brightness", "contrast", "saturation"):
        dataset = FastImageDataset(store, transform=v1.ColorJitter(**{name: (0, 3.2)}))
        assert parity.largest_difference(dataset, [0] * 300) == 0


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
@pytest.mark.parametrize("image_type", ["pil", "tensor"])
def test_gaussian_blur(stores, T, image_type):
    for seed, step in enumerate([T.GaussianBlur(23), T.GaussianBlur((3, 9), (0.01, 9)), T.GaussianBlur(1)]):
        assert largest_difference(stores[1 + seed % 2 * 2], step, image_type, np.arange(3, 8), seed) <= 1
    with pytest.raises(RuntimeError, match=r"(?s)Padding size.*on row 0"):
        next(iter(DataLoader(FastImageDataset(stores[3], transform=T.GaussianBlur(3)))))


def some_warps(T, rng, channels, interpolation):
    options = {"interpolation": interpolation, "center": rng.choice([None, None, (0, 0), (3.5, 20)])}
    options["fill"] = rng.choice([0, 200, (9, 99, 199)[:channels] if channels > 1 else 7])
    degrees = rng.choice([0, 30, 400, *((angle, angle) for angle in (45, 90, -90, 180))])
    return [
        T.RandomRotation(degrees, expand=options["center"] is None and rng.random() < 0.5, **options),
        T.RandomAffine(
            degrees,
            rng.choice([None, (0.4, 1)]),
            rng.choice([None, (0.3, 3), (2, 2), (0.0001, 0.001)]),
            rng.choice([None, 40, (0, 5, -60, 60)]),
            **options,
        ),
        T.RandomAffine(0, shear=rng.choice([(-70, 70), (0, 0, -70, 70)]), **options),
    ]


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("interpolation", FILTERS)
def test_warps_are_pillows(stores, T, interpolation):
    rng, bound = random.Random(0), int(interpolation != Mode.NEAREST and not IS_X86)
    for seed in range(40):
        channels = rng.choice([1, 3])
        for step in some_warps(T, rng, channels, interpolation):
            assert largest_difference(stores[channels], step, seed=seed) <= bound, step


class Ties(TorchFunctionMode):
    """Notes the pixels whose position is halfway between two. torch's choice there depends on the processor."""

    found = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.grid_sample:
            places = (args[1][0].double() + 1) * torch.tensor(args[0].shape[:1:-1]) / 2
            self.found = ((places - places.round()).abs() < 1e-4).any(-1)
        return func(*args, **(kwargs or {}))


def beside_ties(dataset, seed):
    """Each sample, the library's, and which of its pixels are ties."""
    ours, states = parity.from_seed(seed, lambda: parity.fetched(dataset))

    def with_ties(row):
        with Ties() as ties:
            return dataset[row], torch.as_tensor(ties.found)

    theirs, their_states = parity.from_seed(seed, lambda: list(map(with_ties, range(len(dataset)))))
    assert states == their_states
    return [(one, *other) for one, other in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("interpolation", FILTERS[:2])
@pytest.mark.parametrize(("first", "bound"), [(v1.PILToTensor(), 1), (v1.ToTensor(), 1e-4)])
def test_warps_of_tensors_are_torchs(stores, T, interpolation, first, bound):
    rng, fused = random.Random(1), []
    for seed in range(20):
        channels = rng.choice([1, 3])
        plain = FastImageDataset(stores[channels], transform=first)
        for step in some_warps(T, rng, channels, interpolation):
            if step.center is not None and getattr(step, "scale", None) == (0.0001, 0.001):
                continue  # float32 can't place those samples to within a pixel
            dataset = plain.with_transform(v1.Compose([first, step]))
            for ours, theirs, is_tie in beside_ties(dataset, seed):
                assert ours.shape == theirs.shape, step
                gaps = (ours.float() - theirs).abs()
                if interpolation == Mode.NEAREST:
                    assert not (gaps * ~is_tie).any(), step
                else:
                    assert gaps.max() <= bound * max(np.max(step.fill) * (bound < 1), 1), step
            fused.append(parity.is_fused(dataset))
    assert np.mean(fused) > 0.9  # the probe refuses a warp in which most pixels are ties


@pytest.mark.parametrize("image_type", ["pil", "tensor"])
def test_masks_follow_warps_as_in_torchvision(converted, image_type):
    images = [picture(row, size, 3) for row, size in enumerate(SIZES)]
    masks = [image[:, :, 0] // 9 for image in images]
    store, fill = converted({"image": images, "mask": masks}), {tv_tensors.Mask: 255, "others": 3}
    for seed, step in enumerate([
        v2.RandomRotation(180, Mode.BILINEAR, expand=image_type == "tensor", fill=fill),
        v2.RandomAffine(30, (0.2, 0.2), (0.5, 2), 20, Mode.BILINEAR, fill, center=(3, 5)),
    ]):  # fmt: skip
        dataset = FastImageDataset(
            store, transforms=v2.Compose([v2.RandomInvert(1), step]), image_type=image_type
        )
        for (_, ours), (_, theirs), is_tie in beside_ties(dataset, seed):
            assert (type(ours), ours.shape) == (tv_tensors.Mask, theirs.shape)
            assert ((ours == theirs) | is_tie).all()
        assert parity.is_fused(dataset)


@pytest.mark.parametrize("interpolation", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_smooth_warps_round_as_pillow_does_on_ramps(interpolation):
    """On a ramp, a shift by a round amount gives whole levels, so the last bit decides each pixel."""
    ramp = np.add.outer(np.arange(90) * 10, np.arange(110) * 20)[..., None] + [0, 7, 90]
    pixels, real = ramp.astype(np.uint8), Image.fromarray(ramp.astype(np.uint8))
    calls = [
        methodcaller(
            "transform",
            real.size,
            0,
            (*[1, 0, 0, 0, 1][:place], amount, *[0, 0, 0, 1, 0][place:]),
            interpolation,
        )
        for place in (1, 2, 3, 5)
        for amount in (0.1, -0.3, 0.4, 0.5, 2, 1e-20, 3 - 1e-14, -7.25, 1e5)
    ]
    angles = [4.5, 30, 45, 90, 135, *np.random.default_rng(0).uniform(0, 360, 20).tolist()]
    install_patches(len(sys.modules))
    for call in calls + [methodcaller("rotate", angle, interpolation) for angle in angles]:
        ours = call(lazy_image(PlannedImage.of(pixels, ImageFormat("uint8", 3, False)), "RGB"))
        assert plan_of(ours), call
        assert parity.difference(ours, call(real)) <= (not IS_X86), call


@pytest.mark.parametrize("interpolation", [Mode.LANCZOS, Mode.BOX])
def test_more_filters_are_pillows(stores, interpolation):
    rng = random.Random(0)
    for _ in range(40):
        step = v1.Resize((rng.randint(1, 90), rng.randint(1, 90)), interpolation)
        dataset = FastImageDataset(stores[rng.choice([1, 3])], transform=step)
        assert parity.largest_difference(dataset) == 0, step


def timm_rand(config, **hparams):
    return timm_policies.rand_augment_transform(
        config, {"translate_const": 7, "img_mean": (9, 99, 199), **hparams}
    )


class OwnInit(v1.RandomApply):
    def __init__(self):
        super().__init__(torch.nn.ModuleList([v1.RandomInvert(), v1.RandomHorizontalFlip()]), p=0.8)


def choosing_steps(T):
    some = [
        T.RandomSolarize(90, 0.7),
        T.Compose([T.RandomInvert(1), T.RandomVerticalFlip()]),
        T.RandomPosterize(2, 1),
    ]
    return [
        T.RandomApply(some, 0.3),
        T.RandomChoice([*some, torch.nn.Identity()], [1, 0, 5, 2]),
        T.RandomOrder(some),
        T.RandomApply([T.RandomChoice([T.RandomApply(some), T.RandomGrayscale(0.5)])]),
        T.ColorJitter((1.9, 1.9), (0.5, 0.5), (2, 2), (0.2, 0.2)),
        T.RandAugment(1, 17, interpolation=Mode.BICUBIC, fill=(1, 2, 3)),
        T.RandAugment(2, 3, 5),
        T.TrivialAugmentWide(4, Mode.BILINEAR),
        T.AutoAugment(T.AutoAugmentPolicy.SVHN, fill=128),
    ]


@pytest.mark.parametrize(
    "step",
    [
        *choosing_steps(v1),
        *choosing_steps(v2),
        *(v1.Compose([v1.PILToTensor(), T.TrivialAugmentWide(4, Mode.BILINEAR)]) for T in (v1, v2)),
        v2.Compose([v2.ToImage(), v2.RandAugment(1, 17, fill=7)]),
        v1.Compose([v1.ToTensor(), v2.RandAugment(1, 17, interpolation=Mode.BILINEAR)]),
        OwnInit(),
        v1.ColorJitter(0.4, 0, 0.4, 0.1),
        v2.RandomChannelPermutation(),
        timm_rand("rand-m9-mstd3-inc1-n2-p1"),
        timm_rand("rand-m9-mstd101-n1-p1"),
        timm_policies.auto_augment_transform("3a", {}),
        timm_policies.auto_augment_transform("v0-mstd0.5", {"translate_const": 7}),
        timm_policies.AugmentOp("GaussianBlurRand", 1, 7),
        timm_rand("rand-m7-n1-inc1"),
        timm_rand("rand-m4-n1-p0.9", interpolation=Image.Resampling.NEAREST),
        timm_rand("rand-m10-n2-inc1", interpolation=Image.Resampling.BICUBIC),
        timm_policies.rand_augment_transform(
            "rand-m8-n2-p1", {}, {"Invert": 1, "Desaturate": 3, "GaussianBlur": 2, "Rotate": 0}
        ),
        timm_policies.auto_augment_transform("original", {"translate_const": 7, "img_mean": (1, 2, 3)}),
        timm.data.RandomResizedCropAndInterpolation(9, (1, 1), (21 / 18, 21 / 18), "random"),
    ],
    ids=lambda step: f"{type(step).__module__.split('.')[-2:][0]}.{type(step).__name__}",
)
def test_choices_and_amounts_are_the_librarys(single, step):
    near = []
    for ours, theirs in pairs(FastImageDataset(single, transform=step), [0] * 300):
        gaps = np.abs(np.asarray(ours).astype(float) - np.asarray(theirs))
        near.append(np.mean(gaps <= (1 if np.asarray(ours).dtype == np.uint8 else 1e-4)))
    # After a smooth warp, a second op may widen a difference of one level in a few pixels.
    assert min(near) > 0.9 and np.mean(np.equal(near, 1)) > 0.97


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("width", [331, 662, 1000])
def test_relative_shifts_are_truncated_as_in_torchvision(converted, T, width):
    store = converted({"image": [pixels(0, (2, width))]})
    for step in (
        T.AutoAugment(T.AutoAugmentPolicy.CIFAR10),
        *(T.RandAugment(1, level) for level in (1, 7, 30)),
    ):
        assert parity.largest_difference(FastImageDataset(store, transform=step), [0] * 60) == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            augment.RandAugment(1, 17, interpolation="bilinear"),
            v2.RandAugment(1, 17, interpolation=Mode.BILINEAR),
        ),
        (augment.AutoAugment(), v2.AutoAugment()),
        *(
            (augment.AutoAugment(name), v2.AutoAugment(v2.AutoAugmentPolicy(name)))
            for name in ("cifar10", "svhn")
        ),
        (augment.TrivialAugmentWide(3), v2.TrivialAugmentWide(3)),
        (augment.RandomApply([augment.RandomEqualize()]), v2.RandomApply([v2.RandomEqualize()])),
    ],
)
def test_numpy_users_have_the_same_steps(single, ours, theirs):
    program = compile_steps([ours], ImageFormat("uint8", 3, False), planar=False)
    images, image = Images.of([single["image"][0]] * 200, program.source), Image.fromarray(single["image"][0])
    plan, _ = parity.from_seed(
        0, lambda: program.plan(images.sizes, Request.of(np.arange(200), 0, this_thread.generators))
    )
    expected, _ = parity.from_seed(0, lambda: np.array([theirs(image) for _ in range(200)]))
    gaps = np.abs(program.execute(plan, images, Resources()).astype(int) - expected)
    assert (gaps <= 1).mean() > 0.995  # torchvision's magnitudes are rounded to float32, and these aren't


def test_a_loaders_own_draws_have_the_right_chances(single):
    steps = [
        augment.RandomChoice([augment.Identity(), augment.RandomInvert(1)], [1, 3]),
        augment.RandomVerticalFlip(0.3),
    ]
    (batch,) = fastimg.Loader(single.select([0] * 8000), 8000, transform=steps, seed=0)
    image = single["image"][0]
    outcomes = image, image[::-1], 255 - image, 255 - image[::-1]
    shares = [(batch["image"] == outcome).all((1, 2, 3)).mean() for outcome in outcomes]
    assert shares == pytest.approx([0.175, 0.075, 0.525, 0.225], abs=0.02)


def test_a_stores_masks_follow_warps_and_ignore_colour(converted):
    images = [picture(row, (20, 20), 1) for row in range(30)]
    store = converted({"image": images, "mask": images})
    moves = [augment.RandomAffine(40, shear=9), augment.RandomRotation(90), augment.RandomHorizontalFlip()]
    steps = [augment.RandomOrder(moves), augment.RandomInvert(1)]
    (batch,) = fastimg.Loader(store, 30, transform=steps)
    assert np.array_equal(batch["image"], 255 - batch["mask"])
    assert not np.array_equal(batch["mask"], images)


def test_pretrained_weights_transforms(stores):
    for weights in (models.ResNet50_Weights.IMAGENET1K_V2, models.EfficientNet_B0_Weights.DEFAULT):
        dataset = FastImageDataset(stores[3], transform=weights.transforms())
        assert parity.largest_difference(dataset) == 0


def test_edits_inside_an_enclosing_step_take_effect(single):
    inner = v1.RandomInvert(0)
    for step in (
        v1.RandomApply([inner], 1),
        v2.RandomApply(torch.nn.ModuleList([inner]), 1),
        v1.RandomChoice([inner]),
    ):
        dataset = FastImageDataset(single, transform=v1.Compose([step, v1.PILToTensor()]))
        for inner.p in (0, 1):
            assert torch.equal(next(iter(DataLoader(dataset)))[0], dataset[0])


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(
            v1.RandomPosterize(0, 1),
            marks=pytest.mark.skipif(Image.__version__.startswith("11."), reason="this Pillow takes 0 bits"),
        ),
        v1.RandomPosterize(9, 1),
        v1.RandAugment(9, magnitude=31),
        v1.RandomRotation(9, Mode.LANCZOS),
        v1.Compose([v1.PILToTensor(), v1.RandomSolarize(300, 1)]),
        v1.Compose([v1.PILToTensor(), v1.RandomAdjustSharpness(-1, 1)]),
        v1.RandomRotation(9, fill=(1, 2)),
        v1.Compose([v1.PILToTensor(), v1.RandomRotation(9, Mode.BICUBIC)]),
        *(
            v1.Compose([v1.ToTensor(), step])
            for step in (v1.RandomEqualize(1), v1.RandomPosterize(4, 1), v2.RandomSolarize(9, 1))
        ),
    ],
)
def test_what_torchvision_refuses_is_still_refused(single, step):
    dataset = FastImageDataset(single, transform=step)
    with pytest.raises(Exception) as theirs:
        dataset[0]
    with pytest.raises(theirs.type):
        next(iter(DataLoader(dataset)))


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos", "box"])
def test_resizing_black_and_white_at_any_scale_is_pillows(name):
    """These give the largest sums, which the kernel holds in 16 bits."""
    rng, format = np.random.default_rng(0), ImageFormat("uint8", 1, False)
    for _ in range(150):
        old, new = (int(np.exp(rng.uniform(0, 7))) for _ in range(2))
        image = np.where(rng.random((old, 40)) < rng.random((1, 40)) * 1.3, 255, 0).astype(np.uint8)
        ours = compile_steps([augment.Resize((new, 40), name)], format, planar=False).apply(image)
        theirs = Image.fromarray(image).resize((40, new), Image.Resampling[name.upper()])
        np.testing.assert_array_equal(ours.reshape(new, 40), theirs, str((old, new)))
