"""Images with any number of bands and any type of value, from TIFFs and arrays to batches."""

import itertools

import imagecodecs
import numpy as np
import pytest
import torch
from helpers import assert_same, cli, encode, pixels, warns
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import fastimg
from fastimg import augment
from fastimg.store.opening import connect

DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "float16", "float32", "float64"]


def values(dtype, *shape):
    rng = np.random.default_rng(shape)
    if dtype.startswith("float"):
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def tiff(image, planar=False, photometric="minisblack", **options):
    layout = {"planarconfig": "separate" if planar else "contig", "extrasample": 0} if image.ndim == 3 else {}
    data = (np.moveaxis(image, 2, 0) if planar and image.ndim == 3 else image).copy()
    return bytes(imagecodecs.tiff_encode(data, photometric=photometric, **layout, **options))


@pytest.mark.parametrize("dtype", DTYPES)
def test_tiffs_keep_bands_depth_and_sign(converted, dtype):
    images = {f"image_{bands}": values(dtype, 9, 7, bands) for bands in (2, 3, 4, 13)} | {
        "image_1": values(dtype, 9, 7)
    }
    ways = [{}, {"planar": True}, {"compression": "lzw", "bigtiff": True}, {"planar": True, "byteorder": ">"}]
    columns = {
        name: [
            tiff(image, photometric=colours if image.shape[2:] > (2,) else "minisblack", **way)
            for way, colours in itertools.product(ways, ("minisblack", "rgb"))
        ]
        for name, image in images.items()
    }
    store = converted(columns)
    for name, image in images.items():
        assert store[name].dtype == dtype
        assert_same(store[name], [image] * 8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_plain_one(converted, orientation):
    image = pixels(0, (5, 7))
    plain, deep = (
        encode(own, "TIFF", tiffinfo={274: orientation}) for own in (image, image.astype(np.uint16))
    )
    row = converted({"image": [plain], "image_2": [deep]})[0]
    np.testing.assert_array_equal(row["image"], row["image_2"])


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (
            lambda: encode(pixels(0), "TIFF", save_all=True, append_images=[Image.fromarray(pixels(1))]),
            "first page",
        ),
        (lambda: encode(pixels(0), "TIFF", save_all=True, append_images=[Image.new("L", (1, 1))]), None),
        (lambda: b"P6 1 1 65535\n" + bytes(6), "cut to 8 bits"),
        (lambda: b"P6 300 1 255\n" + bytes(900), None),
        (lambda: bytes(imagecodecs.jpeg2k_encode(values("uint16", 8, 8, 3))), "cut to 8 bits"),
        (lambda: bytes(imagecodecs.jpeg2k_encode(values("uint8", 8, 8, 3))), None),
        (
            lambda: bytes(imagecodecs.avif_encode(values("uint16", 8, 8, 3) >> 6, bitspersample=10)),
            "cut to 8 bits",
        ),
        (lambda: bytes(imagecodecs.avif_encode(values("uint8", 8, 8, 3))), None),
    ],
)
def test_a_loss_of_pages_or_depth_is_a_warning(converted, content, warning):
    with warns(warning):
        assert converted({"image": [content()]})["image"].dtype == "uint8"


def test_bands_that_cannot_be_reconciled_are_refused(converted):
    many, fewer = (tiff(values("uint8", 4, 4, bands)) for bands in (6, 3))
    with pytest.raises(fastimg.SourceError, match="different numbers of bands: 3, 6"):
        converted({"image": [many, fewer]})
    with pytest.raises(fastimg.SourceError, match="6 bands"):
        converted({"image": [many]}, mode="RGB")


def test_only_many_bands_need_format_2_and_they_survive_export(tmp_path, converted):
    image = values("int16", 8, 8, 13)
    store = converted({"image": [tiff(image)]})
    assert [
        connect(own.path)[1].version for own in (converted({"image": [tiff(image[..., :4].copy())]}), store)
    ] == [1, 2]
    for command in (
        ("export", store.path, tmp_path / "out"),
        ("preview", store.path, "-o", tmp_path / "a.png"),
    ):
        assert "Wrote" in cli(*command).stdout
    assert_same(converted(tmp_path / "out")["image"], [image])
    floats = converted({"image": values("float32", 2, 9, 7, 3)})
    cli("export", floats.path, tmp_path / "floats")
    assert_same(converted(tmp_path / "floats")["image"], floats["image"])
    assert converted(store, resize=4)["image"].shape == (1, 4, 4, 13)


@pytest.mark.parametrize(
    ("dtype", "bands"), [("uint8", 5), ("uint16", 3), ("int16", 13), ("float32", 1), ("float64", 3)]
)
def test_crops_and_flips_are_fused(converted, any_shards, dtype, bands):
    images = [values(dtype, 20 + row % 2, 24, bands) for row in range(6)]
    store = converted(
        {"image": [tiff(own[..., 0].copy() if bands == 1 else own) for own in images], "label": range(6)}
    )
    expected = np.stack([np.pad(own, ((2, 2), (2, 2), (0, 0))) for own in images[::2]])[:, ::-1, ::-1][
        :, 1:-1, 3:-3
    ]

    steps = [v2.Pad(2), v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.CenterCrop(22)]
    options = {"image_type": "tensor"} if bands == 1 else {}  # which is the default where PIL has no mode
    dataset = fastimg.FastImageDataset(store.select([0, 2, 4]), transform=v2.Compose(steps), **options)
    assert [line.split()[0] for line in dataset.explain().splitlines()[:-1]] == ["fused"] * 4
    batch = next(iter(DataLoader(dataset, 3)))[0]
    assert batch.dtype == getattr(torch, dtype)
    np.testing.assert_array_equal(batch.numpy(), expected.transpose(0, 3, 1, 2))

    steps = [
        augment.Pad(2),
        augment.RandomHorizontalFlip(1),
        augment.RandomVerticalFlip(1),
        augment.CenterCrop(22),
    ]
    arrays = next(iter(fastimg.Loader(store.select([0, 2, 4]), 3, transform=steps)))["image"]
    np.testing.assert_array_equal(arrays.reshape(expected.shape), expected)
    with pytest.raises(fastimg.UsageError, match=r"only crops, flips and padding|no kernel interpolates"):
        fastimg.Loader(store, 3, transform=[augment.Resize(8)])


@pytest.mark.parametrize("workers", [0, 1])
def test_other_steps_give_torchvisions_result(converted, workers):
    store = converted({"image": values("int16", 4, 16, 16, 13), "label": range(4)})
    steps = [
        v2.CenterCrop(12),
        v2.ToDtype(torch.float32, scale=True),
        v2.Resize(8),
        v2.Normalize([0.1] * 13, [2.0] * 13),
    ]
    fused, plain = (
        fastimg.FastImageDataset(store, transform=v2.Compose(steps), fuse=fuse) for fuse in (True, False)
    )
    batch = next(iter(DataLoader(fused, 4, num_workers=workers)))[0]
    torch.testing.assert_close(batch, torch.stack([image for image, _ in plain]), rtol=0, atol=0)
