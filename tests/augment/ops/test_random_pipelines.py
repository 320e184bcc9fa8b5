"""Random chains of crops, flips, pads, resizes and changes of type, against torchvision from one seed."""

import random

import pytest
import torch
from parity import difference, image_pairs, joint_pairs
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2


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
def test_random_pipelines_match_torchvision_to_the_bit(noise_stores, channels):
    rng = random.Random(channels)
    for seed in range(150):
        steps = random_pipeline(rng, channels)
        for ours, theirs in image_pairs(
            noise_stores[channels], steps, seed=seed, channels_last=seed % 3 == 0
        ):
            assert difference(ours, theirs) == 0, steps


@pytest.mark.parametrize("channels", [1, 3])
def test_masks_get_the_images_geometry(noise_stores, channels):
    rng = random.Random(channels)
    for seed in range(100):
        steps = random_pipeline(rng, channels, joint=True)
        for ours, theirs in joint_pairs(noise_stores[channels], steps, seed, target="mask"):
            assert (difference(ours[0], theirs[0]), difference(ours[1], theirs[1])) == (0, 0), steps
            assert type(ours[1]) is type(theirs[1])
