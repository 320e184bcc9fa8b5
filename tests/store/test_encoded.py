"""Stores of originals and of JPEGs: the same rows as a raw store, wherever they are used."""

import pickle
import shutil
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from helpers import (
    assert_every_kind,
    assert_same,
    cli,
    convert,
    deep_png,
    encode,
    every_kind,
    pack,
    pillow,
    pixels,
    shared,
    tree,
    varied,
)
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

import fastimg
from fastimg import augment
from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.conversion.export import export
from fastimg.conversion.shards import ShardTask
from fastimg.conversion.stored_files import lossless_file
from fastimg.decoding import jpeg
from fastimg.decoding.decoder import StoredDecoder
from fastimg.loading.batches import BatchMaker
from fastimg.store.opening import connect
from fastimg.store.preview import contact_sheet
from fastimg.store.verify import find_damage

pytestmark = pytest.mark.filterwarnings("ignore:.*(had alpha|had 16 bits|depth was cut):fastimg.DataWarning")


def photo(row, height=120, width=160):
    """Smooth, as photos are, so that JPEG stays close to it."""
    return np.asarray(
        Image.fromarray(pixels(row, (5, 6, 3))).resize((width + row % 3, height), Image.BICUBIC)
    )


def photos(count=12):
    return {"image": [encode(photo(row), "JPEG") for row in range(count)], "label": list(range(count))}


def assert_same_rows(store, expected):
    assert (len(store), store.columns) == (len(expected), expected.columns)
    for name in store.columns:
        assert (store[name].shape, store[name].dtype) == (expected[name].shape, expected[name].dtype)
        for ours, theirs in zip(
            [*store[name], *store[name][::-1]], [*expected[name], *expected[name][::-1]], strict=True
        ):
            assert_same(ours, theirs)


def any_file(rng):
    image, kind = Image.fromarray(varied(int(rng.integers(99)), 4)), rng.integers(9)
    exif = Image.Exif()
    exif[0x112] = int(rng.integers(1, 9))
    if kind < 3:
        return encode(image.convert(["L", "RGB", "CMYK"][kind]), "JPEG", exif=exif)
    if kind < 6:
        return encode(image.convert(rng.choice(["1", "L", "LA", "P", "RGB", "RGBA"])), exif=exif)
    if kind == 6:
        return deep_png(pixels(1, (3, 4, 3), np.uint16))
    return encode(image.convert("RGB"), rng.choice(["BMP", "GIF", "WEBP", "TIFF"])) if kind == 7 else image


@pytest.mark.parametrize("seed", range(12))
def test_originals_give_the_pixels_of_a_raw_store(converted, seed):
    rng = np.random.default_rng(seed)
    source = {"image": [any_file(rng) for _ in range(rng.choice([1, 2, 15]))]}
    options = {
        "mode": [None, None, "L", "RGB", "RGBA", "LA"][seed % 6],
        "exif": seed % 4 != 3,
        "shuffle": seed,
    }
    store, raw = converted(source, pixels="original", **options), converted(source, **options)
    assert_same_rows(store, raw)
    assert_same_rows(converted(store), raw)
    assert_same_rows(converted(store, pixels="original"), raw)


@pytest.mark.parametrize("folder", ["pngsuite", "exif"])
def test_real_files_give_the_pixels_of_a_raw_store(converted, folder):
    files = [
        path.read_bytes()
        for path in sorted(shared(folder).glob("[!xL]*.png" if "png" in folder else "*.jpg"))
    ]
    store = converted({"image": files}, pixels="original")
    assert_same_rows(store, converted({"image": files}))
    assert [store.encoded(row) for row in range(len(store))] == files


@pytest.mark.parametrize(
    "dtype", ["uint8", "uint16", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
)
@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 2), (5, 6, 3), (5, 6, 7)])
def test_masks_that_are_no_files_stay_lossless(converted, dtype, shape):
    masks = [
        (pixels(row, shape, np.uint16).astype(np.int64) * 99991).astype(np.int16).astype(dtype)
        for row in (0, 1)
    ]
    given = list(map(lossless_file, masks)) if shape[-1] == 7 else masks  # in memory, those are plain arrays
    source = {"image": [pixels(0, shape[:2])] * 2, "mask": given}
    assert_same(
        converted(source, pixels="jpeg", masks="mask")["mask"], converted(source, masks="mask")["mask"]
    )


def test_every_layout_survives_appending_and_a_pickle(tmp_path, any_shards):
    convert(every_kind(range(20)), tmp_path / "s", pixels="original")
    convert(every_kind(range(20, 45)), tmp_path / "s", append=True)
    assert_every_kind(store := pickle.loads(pickle.dumps(fastimg.open(tmp_path / "s"))), range(45))
    assert store["photo"].spec.encoding == store["frames"].spec.encoding == "files"
    assert store.select([4]).encoded(0, "frames") == every_kind([4])["frames"][0]
    assert find_damage(*connect(store.path)) == []
    with pytest.raises(fastimg.UsageError, match="has pixels='original'"):
        convert(every_kind(range(3)), tmp_path / "s", append=True, pixels="raw")


def test_an_append_may_bring_another_size(tmp_path):
    convert({"image": [encode(pixels(0))]}, tmp_path / "s", pixels="original")
    convert({"image": [encode(pixels(1, (9, 9)))]}, tmp_path / "s", append=True)
    assert_same(fastimg.open(tmp_path / "s")[1]["image"], pixels(1, (9, 9)))


def test_only_files_make_format_2(converted):
    versions = [
        connect(converted(photos(2), pixels=form).path)[1].version for form in ("raw", "original", "jpeg")
    ]
    assert versions == [1, 2, 2]


@pytest.mark.parametrize("quality", [None, 60])
def test_jpeg_is_pillows_at_that_quality_with_no_subsampling(converted, quality):
    source = {
        "image": [photo(0), photo(1)[..., 0]],
        "mask": [pixels(row, photo(row).shape[:2]) % 5 for row in (0, 1)],
    }
    store = converted(source, pixels="jpeg", quality=quality, resize=64)
    raw = converted(source, resize=64)
    for row, image in enumerate((raw[0]["image"], raw[1]["image"][..., 0])):
        expected = pillow(encode(image, "JPEG", quality=quality or 95, subsampling=0), "RGB")
        assert_same(store[row]["image"], expected)
        assert_same(store[row]["mask"], raw[row]["mask"])


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (varied(0, 4), 'has 4 channels.*mode="RGB"'),
        (pixels(0, dtype=np.uint16), "has uint16 values"),
        (np.zeros((1, 65_501), np.uint8), "no side over 65,500"),
    ],
    ids=["alpha", "deep", "wide"],
)
def test_what_jpeg_cant_hold_is_refused(converted, image, cause):
    with pytest.raises(fastimg.SourceError, match=f"row 1.*column 'image'.*{cause}"):
        converted({"image": [encode(pixels(0)), encode(image)]}, pixels="jpeg")


@pytest.mark.parametrize("form", ["original", "jpeg"])
def test_a_broken_image_is_found_while_converting(converted, form):
    source = photos(3)
    source["image"][1] = source["image"][1][:700]
    with pytest.raises(fastimg.SourceError, match="row 1"):
        converted(source, pixels=form)
    with pytest.warns(fastimg.DataWarning, match="skipped 1 row"):
        assert converted(source, pixels=form, on_error="skip")["label"][:].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixels": "png"}, "pixels must be one of"),
        ({"pixels": "original", "resize": 8}, "can't be resized"),
        ({"quality": 80}, "quality is for"),
        ({"pixels": "jpeg", "quality": 101}, "from 1 to 100"),
        ({"enlarge": False}, "need resize="),
        ({"resize": 8, "max_size": 8}, "caps the longer side"),
    ],
)
def test_options_that_contradict_each_other(converted, options, message):
    with pytest.raises(fastimg.UsageError, match=message):
        converted(photos(1), **options)


class TwoViews:
    def __init__(self):
        self.crop = v1.Compose([v1.RandomResizedCrop(32), v1.ToTensor()])

    def __call__(self, image):
        return [self.crop(image), self.crop(ImageOps.solarize(image))]


TRANSFORMS = {
    "fused": v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor()]),
    "windows": v1.Compose(
        [
            v1.RandomApply([v1.RandomCrop(50)]),
            v1.RandomVerticalFlip(),
            v1.RandomCrop(40, padding=3),
            v1.ToTensor(),
        ]
    ),
    "no crop": v1.Compose([v1.Resize((9, 9)), v1.PILToTensor()]),
    "views": TwoViews(),
    "unfused": v1.Compose([v1.Lambda(lambda image: np.array(image)[:9, :9]), torch.from_numpy]),
}


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in TRANSFORMS), ("fused", 2)])
def test_batches_are_a_raw_stores_and_each_file_is_decoded_once(converted, monkeypatch, name, workers):
    monkeypatch.setenv("FASTIMG_THREADS", "3")
    decoded, decode = [], StoredDecoder.decode
    monkeypatch.setattr(StoredDecoder, "decode", lambda *given: decoded.append(1) or decode(*given))

    def epoch(store):
        dataset = fastimg.FastImageDataset(store, transform=TRANSFORMS[name])
        torch.manual_seed(0)
        return list(DataLoader(dataset, 20, shuffle=True, num_workers=workers))

    torch.testing.assert_close(
        epoch(converted(photos(24), pixels="original")), epoch(converted(photos(24))), rtol=0, atol=0
    )
    assert workers or len(decoded) == 24


@pytest.mark.parametrize("steps", [None, [augment.RandomCrop(4), augment.RandomHorizontalFlip()]])
def test_small_pngs_and_their_masks_through_the_loader(converted, monkeypatch, steps):
    monkeypatch.setenv("FASTIMG_THREADS", "2")
    rows = range(700)
    source = {
        "image": [encode(pixels(row, (28, 28))) for row in rows],
        "mask": [encode(pixels(row, (28, 28)) % 3) for row in rows],
    }
    ours, theirs = (
        list(fastimg.Loader(converted(source, pixels=form), 600, True, seed=0, transform=steps))
        for form in ("original", "raw")
    )
    np.testing.assert_equal(ours, theirs)


@pytest.mark.skipif(jpeg.simplejpeg is None, reason="Pillow decodes whole files")
@pytest.mark.parametrize("seed", range(6))
def test_the_rows_above_a_cut_are_pillows(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        height, width = map(int, rng.integers(1, 70, 2))
        image = pixels(seed, (height, width, 3) if rng.random() < 0.8 else (height, width))
        options = {
            "subsampling": int(rng.integers(3)),
            "progressive": rng.random() < 0.2,
            "restart_marker_blocks": int(rng.choice([0, 0, 1, 3])),
            "exif": b"Exif\0\0" + encode(pixels(0), "JPEG"),  # a thumbnail's frame header comes first
        }
        file, rows = encode(image, "JPEG", **options), int(rng.integers(1, height + 1))
        target = np.zeros((height, width, 3), np.uint8)
        assert jpeg.decode_rows(file, target, rows)
        assert_same(target[:rows], pillow(file, "RGB")[:rows])
        assert options["progressive"] or not target[rows + 2 :].any()


@pytest.mark.filterwarnings("ignore:Palette images")
def test_image_folder_gives_torchvisions_pixels(tmp_path):
    rng = np.random.default_rng(0)
    files = [file for _ in range(30) if isinstance(file := any_file(rng), bytes)]
    root = pack(tmp_path / "root", {f"{n % 2}/{n}.png": file for n, file in enumerate(files)}, "folder")
    transform = v1.Compose([v1.Resize((5, 5)), v1.PILToTensor()])
    ours = fastimg.ImageFolder(root, transform, pixels="original", progress=False)
    theirs = torchvision.datasets.ImageFolder(root, transform)
    assert ours.loader.store["image"].spec.encoding == "files"
    torch.testing.assert_close(list(DataLoader(ours, 8)), list(DataLoader(theirs, 8)), rtol=0, atol=0)


def brightness(row):
    return {"brightness": int(row["image"].sum())}


@pytest.mark.parametrize("form", ["original", "jpeg"])
def test_map_export_preview_and_the_chunked_shuffle(converted, tmp_path, small_shards, form):
    store = converted(photos(), pixels=form)
    raw = converted(store)
    assert_same_rows(
        store.select([7, 2]).map(brightness, progress=False),
        raw.select([7, 2]).map(brightness, progress=False),
    )
    assert contact_sheet(store) == contact_sheet(raw)
    export(store.path, str(tmp_path / "out"), progress=False)
    assert_same_rows(again := converted(tmp_path / "out", pixels="original"), raw)
    assert again.encoded(3) == store["image"].stored_files()[3].tobytes()
    labels = []
    for batch in fastimg.Loader(store, 5, "chunks", chunks=3, seed=0):
        labels += batch["label"].tolist()
        np.testing.assert_equal(batch["image"], raw["image"][batch["label"]])
    assert sorted(labels) == list(range(12)) != labels


def test_a_remote_store(s3, converted):
    convert(photos(), "s3://data/store", pixels="jpeg", storage_options=s3)
    store = fastimg.open("s3://data/store", storage_options=s3)
    assert_same_rows(store, converted(photos(), pixels="jpeg"))
    assert sum(len(batch["label"]) for batch in fastimg.Loader(store, 5, "chunks", seed=0)) == 12


def test_other_processes_and_a_resume_write_the_same_bytes(tmp_path, small_shards, monkeypatch):
    source = pack(
        tmp_path / "source", {f"{n % 2}/{n}.jpg": encode(photo(n, 9, 9), "JPEG") for n in range(9)}, "folder"
    )
    convert(source, tmp_path / "plain", pixels="jpeg")
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        convert(source, tmp_path / "pooled", pixels="jpeg", executor=pool)
    write = ShardTask.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ShardTask, "__call__", lambda task: 1 / 0 if task.first_shard == 3 else write(task))
        convert(source, tmp_path / "resumed", pixels="jpeg", workers=1)
    assert "resumed: kept 9 decoded rows" in str(convert(source, tmp_path / "resumed", pixels="jpeg"))
    assert tree(tmp_path / "plain") == tree(tmp_path / "pooled") == tree(tmp_path / "resumed")


def test_a_dry_run_gives_the_size_of_each_form(tmp_path, converted):
    source = pack(tmp_path / "source", {f"a/{n}.jpg": encode(photo(n), "JPEG") for n in range(50)}, "folder")
    sizes = fastimg.convert(source, dry_run=True, resize=100).form_bytes
    for form, resize in ("raw", 100), ("original", None), ("jpeg", 100):
        data = converted(source, pixels=form, resize=resize)["image"].spec.data
        assert sizes[form] == pytest.approx(data.rows * data.row_bytes, rel=0.1)
    printed = cli(
        "convert", pack(tmp_path / "alpha", {"a/1.png": encode(varied(0, 4))}, "folder"), "--dry-run"
    ).stdout
    assert 'pixels="original": about' in printed and 'pixels="jpeg": can\'t hold these images' in printed


def test_a_full_disk_names_the_form_that_fits(converted, monkeypatch):
    # The 700 kB that are decoded by then count as room too.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(-500_000))
    with pytest.raises(fastimg.StoreError, match=r'It would fit with pixels="original" \(about [^)]*\)'):
        converted(photos(), workers=1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "box", "nearest"])
@pytest.mark.parametrize(("resize", "max_size"), [(24, None), (24, 30), (None, 30)])
def test_resizing_is_torchvisions_and_can_leave_small_images_alone(
    converted, interpolation, resize, max_size
):
    images = [Image.fromarray(pixels(0, (*size, 3))) for size in ((40, 90), (70, 41), (50, 50), (10, 12))]
    step = v2.Resize(resize, v2.InterpolationMode(interpolation), max_size)
    options = {"resize": resize, "max_size": max_size, "interpolation": interpolation}
    for enlarge in (True, False):
        store = converted({"image": images}, enlarge=enlarge, **options)
        for row, image in enumerate(images):
            is_kept = row == 3 and not (enlarge and resize)
            assert_same(store[row]["image"], image if is_kept else step(image))


def test_a_sharp_filter_doesnt_wrap_around_in_deep_images(converted):
    edge = np.repeat([[0, 65535]], 8, 1).repeat(16, 0).astype(np.uint16)
    line = converted({"image": [deep_png(edge)]}, resize=40, interpolation="lanczos")[0]["image"][0]
    assert line[:19].max() < 30_000 < line[21:].min()


@pytest.mark.parametrize(
    ("options", "step", "warns"),
    [
        ({"resize": 32}, v1.Resize(64), True),
        ({"resize": (32, 32)}, v1.Resize((40, 40)), True),
        ({"max_size": 64}, v1.Resize(60), True),
        ({"resize": 32}, v1.Compose([v1.RandomVerticalFlip(), v1.Resize(64)]), True),
        ({"resize": 32}, v1.Resize(32), False),
        ({"resize": 32}, v1.RandomResizedCrop(64), False),
        ({"resize": 200}, v1.Resize(300), False),
        ({}, v1.Resize(300), False),
    ],
)
def test_enlarging_what_was_shrunk_gets_a_warning(converted, recwarn, options, step, warns):
    dataset = fastimg.FastImageDataset(
        converted(photos(2), **options), transform=v1.Compose([step, v1.ToTensor()])
    )
    next(iter(DataLoader(dataset)))
    assert any("enlarges images that were shrunk" in str(one.message) for one in recwarn) == warns


@pytest.mark.parametrize(
    ("options", "steps", "warns"),
    [
        ({"resize": 24}, [augment.CenterCrop(32)], True),
        ({"resize": (40, 24)}, [augment.CenterCrop((24, 40))], True),
        ({"max_size": 32}, [augment.CenterCrop(32)], True),
        ({"resize": 24}, [augment.RandomCrop(32, pad_if_needed=True)], True),
        ({"resize": 24}, [augment.RandomCrop(32, padding=3)], True),
        (
            {"resize": 24},
            [augment.RandomHorizontalFlip(), augment.RandomRotation(9), augment.CenterCrop(32)],
            True,
        ),
        ({"resize": 24}, [augment.RandomErasing(), augment.Pad(2), augment.CenterCrop(32)], True),
        ({"resize": 24}, [augment.CenterCrop(24)], False),
        ({"resize": 24}, [augment.RandomCrop(32, padding=4)], False),
        ({"resize": 24}, [augment.Pad(4), augment.CenterCrop(32)], False),
        ({"resize": 24}, [augment.Resize(20), augment.CenterCrop(32)], False),
        ({"resize": 24}, [augment.RandomZoomOut(), augment.CenterCrop(32)], False),
        ({"resize": 200}, [augment.CenterCrop(300)], False),
        ({}, [augment.CenterCrop(300)], False),
    ],
)
def test_a_crop_larger_than_what_was_shrunk_gets_a_warning(converted, recwarn, options, steps, warns):
    fastimg.Loader(converted(photos(2), **options), 2, transform=steps)
    assert any("is larger than images that were shrunk" in str(one.message) for one in recwarn) == warns


@pytest.mark.parametrize("widths", [[300] * 8, [300] * 4 + [310] * 4, range(300, 308)])
def test_threads_share_the_decoding_of_one_batch(converted, widths):
    images = [pixels(row, (256, width, 3)) for row, width in enumerate(widths)]
    store = converted({"image": list(map(encode, images))}, pixels="original")
    maker, rows = BatchMaker({"image": store["image"]}), np.arange(8)[::-1]
    with mock.patch.object(store["image"], "take", wraps=store["image"].take) as take:
        made = maker.make(maker.plan(Request.of(rows)), Resources(threads=lambda: 2))["image"]
    assert take.call_count > 1
    assert isinstance(made, np.ndarray) == (len(set(widths)) == 1)
    for ours, theirs in zip(made, images[::-1], strict=True):
        assert_same(ours, theirs)
