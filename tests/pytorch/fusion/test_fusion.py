"""What is fused and what is left to the library, and how a fused pipeline follows edits and reports errors."""

import random
import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import encode, image_array, pixels, write_parquet
from parity import (
    assert_as_unfused,
    difference,
    from_seed,
    generator_states,
    largest_difference,
    pairs,
    whole_batch,
)
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import fastimg
from fastimg import FastImageDataset


@pytest.mark.parametrize("seed", range(8))
def test_a_whole_batch_equals_its_samples_stacked(noise_stores, seed):
    rng = random.Random(seed)
    store = noise_stores[rng.choice([1, 3])].remove_columns("mask")
    steps = [v1.RandomResizedCrop(rng.randint(4, 40)), v1.RandomHorizontalFlip(), v1.ToTensor()]
    tuples, dicts = (
        FastImageDataset(store, transform=v1.Compose(steps), target="label", as_dict=as_dict)
        for as_dict in (False, True)
    )
    for _ in range(3):
        rows = rng.choices(range(len(store)), k=rng.randint(1, 12))
        tuples.targets[rows[0]] = dicts.targets[rows[0]] = rng.randrange(100)
        torch.manual_seed(seed)
        (samples,) = DataLoader(dicts, batch_sampler=[rows], collate_fn=list)
        torch.manual_seed(seed)
        ((images, labels),) = DataLoader(tuples, batch_sampler=[rows])
        assert torch.equal(images, torch.stack([sample["image"] for sample in samples]))
        assert labels.tolist() == [sample["label"] for sample in samples]


def test_an_empty_compose_may_be_filled_later(rgb_store):
    dataset = FastImageDataset(rgb_store, transform=v1.Compose([]), target="label")
    assert whole_batch(dataset)[0].dtype == torch.uint8
    dataset.transform.transforms.append(v1.ToTensor())
    assert whole_batch(dataset)[0].dtype == torch.float32


class InvertingToTensor(v1.ToTensor):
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
        ([InvertingToTensor()], "your code.*Inverting"),
        ([hooked(), v1.ToTensor()], "your code.*CenterCrop"),
        ([v1.Resize(18, Mode.HAMMING), v1.ToTensor()], "per sample.*'hamming'"),
        ([v1.Pad(-1), v1.ToTensor()], "per sample.*size -1"),
        ([v2.ToImage(), v2.ToDtype(torch.int16), v2.ToDtype(torch.float32)], "per sample.*int16"),
    ],
)
def test_other_steps_run_through_torchvision_between_fused_ones(noise_stores, channels, middle, line):
    if channels == 4 and isinstance(middle[0], v1.RandomPerspective):
        middle, line = [v1.Resize(18), v1.ToTensor()], "per sample.*alpha"
    steps = v1.Compose(
        [v1.CenterCrop(20), v1.Compose(middle), v1.Normalize([0.5], [0.25]), v1.RandomVerticalFlip()]
    )
    dataset, states = (
        FastImageDataset(noise_stores[channels], transform=steps, target="label"),
        generator_states(),
    )
    text = dataset.explain()
    assert states == generator_states()
    assert re.match(f"(?s)fused +CenterCrop.*{line}.*fused +Normalize.*fused +RandomVerticalFlip", text), text
    assert max(difference(*pair) for pair in pairs(dataset, must_fuse=False)) == 0


@pytest.mark.parametrize("target", ["mask", "label"])
def test_joint_transforms_around_an_unfused_step(noise_stores, target):
    steps = [
        v2.Resize((20, 22)),
        v2.RandomPerspective(0, p=1),
        v2.ToImage(),
        v2.GaussianNoise(sigma=0),
        v2.CenterCrop(16),
    ]
    dataset = FastImageDataset(noise_stores[3], transforms=v2.Compose(steps), target=target)
    kinds = [line[:10].strip() for line in dataset.explain().splitlines()[:5]]
    assert kinds[:2] + kinds[3:] == ["fused", "per sample", "per sample", "library"] and kinds[2] == "fused"
    torch.testing.assert_close(whole_batch(dataset), default_collate(list(dataset)), rtol=0, atol=0)


def test_a_mask_of_another_size_is_left_to_torchvision(tmp_path, converted):
    table = pa.table(
        {"image": image_array([encode(pixels(0, (9, 9)))] * 4), "mask": image_array([encode(pixels(1))] * 4)}
    )
    with pytest.warns(fastimg.DataWarning, match="another size than their image"):
        store = converted(write_parquet(tmp_path / "a.parquet", table))
    dataset = FastImageDataset(store, transforms=v2.Resize((4, 4)))
    assert "4 on the sample path" in dataset.explain()
    for ours in (whole_batch(dataset), next(iter(fastimg.Loader(dataset.select([0, 1, 2, 3] * 2), 4)))):
        torch.testing.assert_close(ours, default_collate(list(dataset)), rtol=0, atol=0)


def test_unfused_is_torchvision_draw_for_draw(rgb_store):
    steps = v1.Compose([v1.RandomCrop(9), v1.ToTensor()])
    dataset = FastImageDataset(rgb_store, transform=steps, target="label", fuse=False)
    assert "fuse=False" in dataset.explain()
    torch.manual_seed(0)
    ours = whole_batch(dataset, generator=torch.Generator())[0]
    torch.manual_seed(0)
    assert torch.equal(ours, torch.stack([steps(Image.fromarray(image)) for image in rgb_store["image"]]))


def test_edits_to_a_transform_take_effect(rgb_store):
    steps = v1.Compose([v1.CenterCrop(9), v1.ToTensor(), v1.Normalize([0.0], [1.0])])
    dataset = FastImageDataset(rgb_store, transform=steps, target="label")
    edits = [
        lambda: setattr(steps.transforms[0], "size", (5, 5)),
        lambda: steps.transforms[2].mean.__setitem__(0, 3.0),
        lambda: steps.transforms.insert(0, v1.RandomHorizontalFlip(1)),
        lambda: setattr(dataset, "transform", v1.PILToTensor()),
        lambda: setattr(dataset, "transform", None),
    ]
    for edit in edits:
        whole_batch(dataset)
        edit()
        assert torch.equal(whole_batch(dataset)[0], default_collate(list(dataset))[0])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_threaded_kernels_in_workers(noise_stores, monkeypatch, method):
    monkeypatch.setenv("FASTIMG_THREADS", "3")
    dataset = FastImageDataset(
        noise_stores[3], transform=v1.Compose([v1.Resize((300, 300)), v1.ToTensor()]), target="label"
    )
    in_parent = whole_batch(dataset)  # starts the pool that a forked child inherits without its threads
    assert torch.equal(in_parent[0], default_collate(list(dataset))[0])
    assert torch.equal(
        whole_batch(dataset, num_workers=1, multiprocessing_context=method, timeout=120)[0], in_parent[0]
    )


def test_channels_last(rgb_store):
    for transform in (None, v1.ToTensor(), v1.Compose([v1.ToTensor(), torch.sqrt])):
        plain, last = (
            whole_batch(FastImageDataset(rgb_store, transform=transform, target="label", channels_last=on))[0]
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
def test_errors_name_the_row_and_leave_the_generators_as_torchvision_does(noise_stores, step, kind, message):
    def failing(fuse):
        steps = v1.Compose([v1.RandomHorizontalFlip(), step])
        with pytest.raises(kind, match="row 1" if fuse else None):
            whole_batch(FastImageDataset(noise_stores[3], transform=steps, target="label", fuse=fuse))

    assert from_seed(0, lambda: failing(True)) == from_seed(0, lambda: failing(False))
    with pytest.raises(fastimg.Error, match=message):
        list(fastimg.Loader(FastImageDataset(noise_stores[3], transform=step, target="label"), 8))


def test_a_step_that_is_wrong_for_its_images_raises_the_librarys_error_with_the_cause(noise_stores):
    steps = v1.Compose([v1.ToTensor(), v1.Normalize([0, 0], [1, 1])])
    with pytest.raises(RuntimeError, match=r"(?s)Normalize.*mean has 2 values.*3 channel.*on row 0"):
        whole_batch(FastImageDataset(noise_stores[3], transform=steps, target="label"))


def test_a_failing_step_keeps_its_exception(noise_stores):
    with pytest.raises(ZeroDivisionError) as error:
        whole_batch(
            FastImageDataset(noise_stores[3], transform=lambda image: 1 / (image.height - 47), target="label")
        )
    assert "on row 2" in error.value.__notes__[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_the_default_dtype_is_followed(rgb_store, dtype):
    steps = v1.Compose([v1.ToTensor(), v1.Normalize([0.4], [0.3])])
    dataset = FastImageDataset(rgb_store, transform=steps, target=None)
    whole_batch(dataset)
    torch.set_default_dtype(dtype)
    try:
        assert whole_batch(dataset).dtype == dtype
        assert_as_unfused(rgb_store, steps)
    finally:
        torch.set_default_dtype(torch.float32)


def test_torchvision_has_the_last_word_on_what_is_a_mistake(noise_stores):
    floats = [v2.CenterCrop(5), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    assert_as_unfused(
        noise_stores[1], v2.Compose([*floats, v2.Normalize([0.1, 0.2, 0.3], [1, 1, 1]), v2.Pad(1)])
    )


def test_pretrained_weights_transforms(picture_stores):
    for weights in (models.ResNet50_Weights.IMAGENET1K_V2, models.EfficientNet_B0_Weights.DEFAULT):
        dataset = FastImageDataset(picture_stores[3], transform=weights.transforms())
        assert largest_difference(dataset) == 0


def test_edits_inside_an_enclosing_step_take_effect(one_picture):
    inner = v1.RandomInvert(0)
    for step in (
        v1.RandomApply([inner], 1),
        v2.RandomApply(torch.nn.ModuleList([inner]), 1),
        v1.RandomChoice([inner]),
    ):
        dataset = FastImageDataset(one_picture, transform=v1.Compose([step, v1.PILToTensor()]))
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
def test_what_torchvision_refuses_is_still_refused(one_picture, step):
    dataset = FastImageDataset(one_picture, transform=step)
    with pytest.raises(Exception) as theirs:
        dataset[0]
    with pytest.raises(theirs.type):
        next(iter(DataLoader(dataset)))
