"""Fused pipelines against torchvision itself, from one seed."""

import random
import re

import numpy as np
import pyarrow as pa
import pytest
import timm.data
import torch
from helpers import encode, image_array, pixels, write_parquet
from parity import difference, from_seed, generator_states, largest_difference, pairs
from PIL import Image
from timm.data.random_erasing import RandomErasing as TimmErasing
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import fastimg
from fastimg import FastImageDataset
from fastimg.augment.kernels.jit import rounds_as_torch

SIZES = [(28, 28), (9, 50), (47, 13), (16, 16), (33, 70), (64, 41), (8, 8), (95, 100)]


def build(folder, channels, sizes):
    table = pa.table(
        {
            "image": image_array(
                [encode(pixels(row, (*size, channels)).squeeze()) for row, size in enumerate(sizes)]
            ),
            "mask": image_array([encode(pixels(row, size) % 7 * 30) for row, size in enumerate(sizes)]),
            "label": range(len(sizes)),
        }
    )
    fastimg.convert(write_parquet(folder / "a.parquet", table), folder / "store", progress=False)
    return fastimg.open(folder / "store")


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Images of many sizes, by their number of channels."""
    return {channels: build(tmp_path_factory.mktemp("fusion"), channels, SIZES) for channels in (1, 2, 3, 4)}


@pytest.fixture(scope="module")
def rgb(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fusion"), 3, [(20, 24)] * 32)


def fused_and_reference(store, steps, *, joint=False, seed=0, **options):
    compose = v2.Compose(steps)
    how = {"transforms": compose, "target": "mask"} if joint else {"transform": compose, "target": "label"}
    dataset = FastImageDataset(store, **how, **options)
    for ours, theirs in pairs(dataset, seed=seed):
        yield (ours, theirs) if joint else (ours[0], theirs[0])


def geometry(rng, T, channels, is_pil, *, joint=False):
    size = (rng.randint(8, 45), rng.randint(8, 45))
    mode = rng.choice(["constant", "constant", "edge", "reflect", "symmetric"])
    many = mode == "constant" and (is_pil or T is v2) and rng.random() < 0.5
    fill = tuple(rng.randrange(256) for _ in range(channels)) if many else rng.randrange(256)
    padding = {
        "padding": rng.choice([3, (1, 4), [0, 2, 5, 1]]),
        "fill": {tv_tensors.Mask: 255, "others": fill} if joint else fill,
        "padding_mode": mode,
    }
    # Tensors can't be mirrored by more than their own size.
    short = (
        padding
        if is_pil and not joint
        else {**padding, "padding_mode": mode if mode == "constant" else "edge"}
    )
    nearest = rng.choice(
        [Mode.NEAREST, Mode.NEAREST if joint or (channels == 4 and not is_pil) else Mode.NEAREST_EXACT]
    )
    smooth = rng.choice([Mode.BILINEAR, Mode.BICUBIC]) if is_pil and channels % 2 else nearest
    return rng.choice(
        [
            T.RandomHorizontalFlip(),
            T.RandomVerticalFlip(0.7),
            T.Pad(**padding),
            T.RandomCrop(8, **padding),
            T.RandomCrop(size, pad_if_needed=True, **short),
            T.CenterCrop(size),
            T.Resize(size, smooth),
            T.Resize(size[0], nearest),
            T.Resize(40, smooth, max_size=60),
            T.RandomResizedCrop(size, interpolation=smooth),
        ]
    )


def random_pipeline(rng, channels, *, joint=False):
    T = v2 if joint else rng.choice([v1, v2])
    steps = [geometry(rng, T, channels, True, joint=joint) for _ in range(rng.randint(0, 3))]
    if rng.random() < 0.2:
        steps.append(T.Grayscale(channels := rng.choice([1, 3])))
    if steps and rng.random() < 0.15:
        return steps

    def maybe_more():
        if rng.random() < 0.4:
            steps.append(geometry(rng, T, channels, False, joint=joint))
        if rng.random() < 0.25 and not joint:
            steps.append(T.RandomErasing(0.8, value=rng.choice([0, 7, tuple(range(channels))])))

    dtype = rng.choice([torch.float32] * 3 + [torch.float16, torch.bfloat16])
    if T is v1 and rng.random() < 0.6:
        steps.append(v1.ToTensor())
    else:
        steps.append(rng.choice([T.PILToTensor(), v2.ToImage() if T is v2 else T.PILToTensor()]))
        maybe_more()
        if rng.random() < 0.2:
            return steps
        early = rng.choice([torch.float32, dtype])
        steps.append(v1.ConvertImageDtype(early) if T is v1 else v2.ToDtype(early, scale=rng.random() < 0.8))
        if early != torch.float32:
            return [*steps, T.Normalize([0.4] * channels, [0.3]), T.RandomHorizontalFlip(), T.Pad(2, fill=1)]
    maybe_more()
    if rng.random() < 0.8:
        count = rng.choice([1, channels])
        steps.append(
            T.Normalize([rng.random() for _ in range(count)], [rng.uniform(0.01, 1) for _ in range(count)])
        )
    maybe_more()
    if joint:
        return [*steps, v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None}), v2.ToPureTensor()]
    return [*steps, T.ConvertImageDtype(dtype)]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_random_pipelines_match_torchvision_to_the_bit(stores, channels):
    rng = random.Random(channels)
    for seed in range(150):
        steps = random_pipeline(rng, channels)
        for ours, theirs in fused_and_reference(
            stores[channels], steps, seed=seed, channels_last=seed % 3 == 0
        ):
            assert difference(ours, theirs) == 0, steps


@pytest.mark.parametrize("channels", [1, 3])
def test_masks_get_the_images_geometry(stores, channels):
    rng = random.Random(channels)
    for seed in range(100):
        steps = random_pipeline(rng, channels, joint=True)
        for ours, theirs in fused_and_reference(stores[channels], steps, joint=True, seed=seed):
            assert (difference(ours[0], theirs[0]), difference(ours[1], theirs[1])) == (0, 0), steps
            assert type(ours[1]) is type(theirs[1])


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", [Mode.BILINEAR, Mode.BICUBIC])
@pytest.mark.parametrize("floats", [False, True])
def test_resizing_tensors(stores, T, antialias, mode, floats):
    rng = random.Random(0)
    for seed in range(24):
        size, kind = (rng.randint(1, 130), rng.randint(2, 130)), rng.choice([T.Resize, T.RandomResizedCrop])
        steps = [v1.ToTensor()] if floats else [T.RandomVerticalFlip(), T.Pad(seed % 2)]
        steps += [kind(size, interpolation=mode, antialias=antialias), T.RandomHorizontalFlip()]
        options = {"image_type": "pil" if floats else "tensor", "channels_last": seed % 3 == 0}
        for ours, theirs in fused_and_reference(stores[1 + seed % 4], steps, seed=seed, **options):
            assert difference(ours, theirs) <= (1e-5 if floats else 1), steps


@pytest.mark.parametrize("T", [v1, v2])
def test_grey_tensors(stores, T):
    for channels in (1, 3):
        for first, bound in ((v1.PILToTensor(), 1), (v1.ToTensor(), 1e-6)):
            for store in (stores[1], stores[3]):
                both = fused_and_reference(store, [first, T.Grayscale(channels)])
                assert max(difference(*pair) for pair in both) <= bound


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interpolation": "bicubic", "crop_pct": 0.95},
        {"crop_mode": "squash", "normalize": False},
        {"is_training": True, "no_aug": True},
        {"is_training": True},
        {"is_training": True, "color_jitter": None, "interpolation": "bicubic", "vflip": 0.5},
        {"is_training": True, "color_jitter": None, "interpolation": "nearest", "use_prefetcher": True},
    ],
    ids=str,
)
def test_timms_pipelines_are_fused_and_match_timm_to_the_bit(stores, options):
    steps = timm.data.create_transform(24, **options).transforms
    for seed in range(5):
        assert {difference(*pair) for pair in fused_and_reference(stores[3], steps, seed=seed)} == {0}


def test_timms_steps_on_tensors(stores):
    crop = timm.data.RandomResizedCropAndInterpolation((7, 12), interpolation="bicubic")
    for steps, bound in (([timm.data.MaybeToTensor()], 0), ([crop, timm.data.MaybePILToTensor()], 1)):
        both = fused_and_reference(stores[3], steps, image_type="tensor")
        assert max(difference(*pair) for pair in both) <= bound


def test_timms_other_steps_are_left_to_timm(rgb):
    def unfused(transform):
        lines = FastImageDataset(rgb, transform=transform, target="label").explain().splitlines()
        return [line.removeprefix("per sample  ") for line in lines if line.startswith("per sample")]

    for options in ({}, {"interpolation": "random", "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25}):
        assert not unfused(timm.data.create_transform(8, is_training=True, **options))
    (erasing,) = unfused(timm.data.create_transform(8, is_training=True, re_prob=1, re_count=99))
    assert "very many" in erasing
    # It doesn't scale, unlike torchvision's of that name.
    assert largest_difference(FastImageDataset(rgb, transform=timm.data.ToTensor(), target="label")) == 0


@pytest.mark.parametrize(
    "step",
    [
        *(T.RandomCrop(size) for T in (v1, v2) for size in (14, (20, 9), (9, 24), (20, 24))),
        *(T.RandomResizedCrop(5, scale=(0.9, 1), ratio=(1.3, 2)) for T in (v1, v2)),
        v1.RandomResizedCrop(5, ratio=(0.21, 4.7)),
        timm.data.RandomResizedCropAndInterpolation(5, interpolation="random"),
        timm.data.RandomResizedCropAndInterpolation(5, scale=(0.9, 1), ratio=(1.3, 2)),
    ],
    ids=str,
)
def test_boxes_are_drawn_as_the_library_draws_them(rgb, step):
    dataset = FastImageDataset(rgb, transform=step, target=None)
    assert max(difference(*pair) for pair in pairs(dataset, list(range(32)) * 25)) == 0


@pytest.mark.parametrize(
    ("step", "dtype", "bound"),
    [
        *((T.RandomErasing(0.9, (0.001, 0.6), value="random"), torch.float32, 1e-5) for T in (v1, v2)),
        (v2.RandomErasing(1, value="random"), torch.float16, 2**-8),
        (v2.RandomErasing(1, value="random"), torch.bfloat16, 2**-5),
        (v2.RandomErasing(1, (0.9, 1)), torch.float32, 0),
        (TimmErasing(0.8, device="cpu"), torch.float32, 0),
        (TimmErasing(0.8, 0.001, mode="pixel", max_count=3, device="cpu"), torch.float32, 1e-5),
        (TimmErasing(0.8, mode="rand", min_count=2, device="cpu"), torch.float32, 1e-5),
    ],
)
def test_erasing_has_the_librarys_boxes_and_noise(stores, step, dtype, bound):
    for seed, channels in enumerate((1, 3)):
        steps = v2.Compose([v2.ToImage(), v2.ToDtype(dtype), v2.ToPureTensor(), step])
        dataset = FastImageDataset(stores[channels], transform=steps, target=None)
        assert max(difference(*pair) for pair in pairs(dataset, list(range(8)) * 12, seed)) <= (
            0 if rounds_as_torch() else bound
        )


def test_a_loaders_own_noise_is_standard_normal(rgb):
    steps = v1.Compose([v1.ToTensor(), v1.Normalize([-100], [1]), v1.RandomErasing(1, value="random")])
    dataset = FastImageDataset(rgb, transform=steps, target=None)
    (images,) = fastimg.Loader(dataset, 320, sampler=[0] * 320, seed=0)
    noise = images[images < 50].double()
    assert len(noise.unique()) > 0.99 * len(noise) > 40_000
    assert [float((noise**power).mean()) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.1)


def batch(dataset, **options):
    return next(iter(DataLoader(dataset, batch_size=len(dataset), **options)))


@pytest.mark.parametrize("seed", range(8))
def test_a_whole_batch_equals_its_samples_stacked(stores, seed):
    rng = random.Random(seed)
    store = stores[rng.choice([1, 3])].remove_columns("mask")
    steps = [v1.RandomResizedCrop(rng.randint(4, 40)), v1.RandomHorizontalFlip(), v1.ToTensor()]
    tuples, dicts = (
        FastImageDataset(store, transform=v1.Compose(steps), target="label", as_dict=as_dict)
        for as_dict in (False, True)
    )
    for _ in range(3):
        rows = rng.choices(range(len(SIZES)), k=rng.randint(1, 12))
        tuples.targets[rows[0]] = dicts.targets[rows[0]] = rng.randrange(100)
        torch.manual_seed(seed)
        (samples,) = DataLoader(dicts, batch_sampler=[rows], collate_fn=list)
        torch.manual_seed(seed)
        ((images, labels),) = DataLoader(tuples, batch_sampler=[rows])
        assert torch.equal(images, torch.stack([sample["image"] for sample in samples]))
        assert labels.tolist() == [sample["label"] for sample in samples]


def test_an_empty_compose_may_be_filled_later(rgb):
    dataset = FastImageDataset(rgb, transform=v1.Compose([]), target="label")
    assert batch(dataset)[0].dtype == torch.uint8
    dataset.transform.transforms.append(v1.ToTensor())
    assert batch(dataset)[0].dtype == torch.float32


class Inverting(v1.ToTensor):
    def __call__(self, image):
        return 1 - super().__call__(image)


def hooked():
    step = v1.CenterCrop(18)
    step.register_forward_hook(lambda _, __, image: image.point(lambda level: level // 2))
    return step


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize(
    ("middle", "line"),
    [
        ([v1.RandomPerspective(), v1.ToTensor()], "per sample.*no kernel"),
        ([v1.ToTensor(), lambda image: image * 2], "your code.*lambda"),
        (
            [v1.ToTensor(), torch.Tensor.double, v1.ConvertImageDtype(torch.float32)],
            "per sample.*from float64",
        ),
        ([np.array, v1.ToTensor()], "per sample.*needs the pixels"),
        ([Inverting()], "your code.*Inverting"),
        ([hooked(), v1.ToTensor()], "your code.*CenterCrop"),
        ([v1.Resize(18, Mode.HAMMING), v1.ToTensor()], "per sample.*'hamming'"),
        ([v1.Pad(-1), v1.ToTensor()], "per sample.*size -1"),
        ([v2.ToImage(), v2.ToDtype(torch.int16), v2.ToDtype(torch.float32)], "per sample.*int16"),
    ],
)
def test_other_steps_run_through_torchvision_between_fused_ones(stores, channels, middle, line):
    if channels == 4 and isinstance(middle[0], v1.RandomPerspective):
        middle, line = [v1.Resize(18), v1.ToTensor()], "per sample.*alpha"
    steps = v1.Compose(
        [v1.CenterCrop(20), v1.Compose(middle), v1.Normalize([0.5], [0.25]), v1.RandomVerticalFlip()]
    )
    dataset, states = FastImageDataset(stores[channels], transform=steps, target="label"), generator_states()
    text = dataset.explain()
    assert states == generator_states()
    assert re.match(f"(?s)fused +CenterCrop.*{line}.*fused +Normalize.*fused +RandomVerticalFlip", text), text
    assert max(difference(*pair) for pair in pairs(dataset, must_fuse=False)) == 0


@pytest.mark.parametrize("target", ["mask", "label"])
def test_joint_transforms_around_an_unfused_step(stores, target):
    steps = [
        v2.Resize((20, 22)),
        v2.RandomPerspective(0, p=1),
        v2.ToImage(),
        v2.GaussianNoise(sigma=0),
        v2.CenterCrop(16),
    ]
    dataset = FastImageDataset(stores[3], transforms=v2.Compose(steps), target=target)
    kinds = [line[:10].strip() for line in dataset.explain().splitlines()[:5]]
    assert kinds[:2] + kinds[3:] == ["fused", "per sample", "per sample", "library"] and kinds[2] == "fused"
    torch.testing.assert_close(batch(dataset), default_collate(list(dataset)), rtol=0, atol=0)


def test_a_mask_of_another_size_is_left_to_torchvision(tmp_path, converted):
    table = pa.table(
        {"image": image_array([encode(pixels(0, (9, 9)))] * 4), "mask": image_array([encode(pixels(1))] * 4)}
    )
    with pytest.warns(fastimg.DataWarning, match="another size than their image"):
        store = converted(write_parquet(tmp_path / "a.parquet", table))
    dataset = FastImageDataset(store, transforms=v2.Resize((4, 4)))
    assert "4 on the sample path" in dataset.explain()
    for ours in (batch(dataset), next(iter(fastimg.Loader(dataset.select([0, 1, 2, 3] * 2), 4)))):
        torch.testing.assert_close(ours, default_collate(list(dataset)), rtol=0, atol=0)


def test_unfused_is_torchvision_draw_for_draw(rgb):
    steps = v1.Compose([v1.RandomCrop(9), v1.ToTensor()])
    dataset = FastImageDataset(rgb, transform=steps, target="label", fuse=False)
    assert "fuse=False" in dataset.explain()
    torch.manual_seed(0)
    ours = batch(dataset, generator=torch.Generator())[0]
    torch.manual_seed(0)
    assert torch.equal(ours, torch.stack([steps(Image.fromarray(image)) for image in rgb["image"]]))


def test_edits_to_a_transform_take_effect(rgb):
    steps = v1.Compose([v1.CenterCrop(9), v1.ToTensor(), v1.Normalize([0.0], [1.0])])
    dataset = FastImageDataset(rgb, transform=steps, target="label")
    edits = [
        lambda: setattr(steps.transforms[0], "size", (5, 5)),
        lambda: steps.transforms[2].mean.__setitem__(0, 3.0),
        lambda: steps.transforms.insert(0, v1.RandomHorizontalFlip(1)),
        lambda: setattr(dataset, "transform", v1.PILToTensor()),
        lambda: setattr(dataset, "transform", None),
    ]
    for edit in edits:
        batch(dataset)
        edit()
        assert torch.equal(batch(dataset)[0], default_collate(list(dataset))[0])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_threaded_kernels_in_workers(stores, monkeypatch, method):
    monkeypatch.setenv("FASTIMG_THREADS", "3")
    dataset = FastImageDataset(
        stores[3], transform=v1.Compose([v1.Resize((300, 300)), v1.ToTensor()]), target="label"
    )
    in_parent = batch(dataset)  # starts the pool that a forked child inherits without its threads
    assert torch.equal(in_parent[0], default_collate(list(dataset))[0])
    assert torch.equal(
        batch(dataset, num_workers=1, multiprocessing_context=method, timeout=120)[0], in_parent[0]
    )


def test_channels_last(rgb):
    for transform in (None, v1.ToTensor(), v1.Compose([v1.ToTensor(), torch.sqrt])):
        plain, last = (
            batch(FastImageDataset(rgb, transform=transform, target="label", channels_last=on))[0]
            for on in (False, True)
        )
        assert plain.is_contiguous()
        assert last.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(plain, last)


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        (v1.RandomCrop(10), ValueError, r"row 1: RandomCrop.*larger than the image, which is 9×50"),
        (
            v1.ToTensor(),
            RuntimeError,
            r"after ToTensor.*row 0 has shape \(3, 28, 28\), and row 1 has shape \(3, 9, 50\)",
        ),
        (v1.Resize(2, max_size=3), ValueError, "row 1: Resize.*empty"),
    ],
)
def test_errors_name_the_row_and_leave_the_generators_as_torchvision_does(stores, step, kind, message):
    def failing(fuse):
        steps = v1.Compose([v1.RandomHorizontalFlip(), step])
        with pytest.raises(kind, match="row 1" if fuse else None):
            batch(FastImageDataset(stores[3], transform=steps, target="label", fuse=fuse))

    assert from_seed(0, lambda: failing(True)) == from_seed(0, lambda: failing(False))
    with pytest.raises(fastimg.Error, match=message):
        list(fastimg.Loader(FastImageDataset(stores[3], transform=step, target="label"), 8))


def test_a_step_that_is_wrong_for_its_images_raises_the_librarys_error_with_the_cause(stores):
    steps = v1.Compose([v1.ToTensor(), v1.Normalize([0, 0], [1, 1])])
    with pytest.raises(RuntimeError, match=r"(?s)Normalize.*mean has 2 values.*3 channel.*on row 0"):
        batch(FastImageDataset(stores[3], transform=steps, target="label"))


def test_a_failing_step_keeps_its_exception(stores):
    with pytest.raises(ZeroDivisionError) as error:
        batch(FastImageDataset(stores[3], transform=lambda image: 1 / (image.height - 47), target="label"))
    assert "on row 2" in error.value.__notes__[0]


def assert_as_unfused(store, transform, **options):
    ours, theirs = (
        batch(FastImageDataset(store, transform=transform, target=None, fuse=fuse, **options))
        for fuse in (True, False)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_nearest_resizing_of_tensors_breaks_ties_as_torch_does(converted, T, channels):
    rng = random.Random(0)
    store = converted({"image": [pixels(side, (side, 20 - side, channels)) for side in range(2, 19, 2)]})
    for size in [
        (97, 50),
        (97, 31),
        (97, 32),
        *((rng.randrange(1, 250, 2), rng.randrange(1, 99)) for _ in range(40)),
    ]:
        for mode in (Mode.NEAREST, Mode.NEAREST_EXACT):
            assert_as_unfused(store, T.Compose([T.PILToTensor(), T.Resize(size, mode)]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_the_default_dtype_is_followed(rgb, dtype):
    steps = v1.Compose([v1.ToTensor(), v1.Normalize([0.4], [0.3])])
    dataset = FastImageDataset(rgb, transform=steps, target=None)
    batch(dataset)
    torch.set_default_dtype(dtype)
    try:
        assert batch(dataset).dtype == dtype
        assert_as_unfused(rgb, steps)
    finally:
        torch.set_default_dtype(torch.float32)


def test_torchvision_has_the_last_word_on_what_is_a_mistake(stores):
    floats = [v2.CenterCrop(5), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    assert_as_unfused(stores[1], v2.Compose([*floats, v2.Normalize([0.1, 0.2, 0.3], [1, 1, 1]), v2.Pad(1)]))
