"""`fastimg.ImageFolder` against torchvision's, on the same folders and under the same edits."""

import copy
import inspect
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_same, counted_images, deep_png, encode, pack, pillow, pixels, shared
from parity import Passing, counting_kernels, difference, fetched, from_seed
from PIL import Image, ImageFile, ImageOps
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets.folder import default_loader, pil_loader

import fastimg
from fastimg.torch.datasets.image_folder import ListedImages

STEPS = T.Compose([T.Resize((5, 4)), T.ToTensor()])
RAW = {"pixels": "raw"}
KINDS = fastimg.ImageFolder, torchvision.datasets.ImageFolder


def small_jpeg(number):
    return encode(pixels(number, (6 + number % 3, 8, 3)), "JPEG")


@pytest.fixture
def root(tmp_path):
    files = {
        f"{name}/{number}.jpg": small_jpeg(number) for number, name in enumerate(["dog", "cat", "ant"] * 4)
    }
    return pack(tmp_path / "data", files, "folder")


def assert_same_items(ours, theirs):
    np.testing.assert_equal(*([(np.asarray(image), label) for image, label in own] for own in (ours, theirs)))


def assert_same_dataset(ours, theirs):
    for name in ("samples", "imgs", "targets", "classes", "class_to_idx", "root", "extensions"):
        assert type(getattr(ours, name)) is type(getattr(theirs, name))
        assert repr(getattr(ours, name)) == repr(getattr(theirs, name))
    assert len(ours) == len(theirs)
    ours.transform = theirs.transform = np.asarray
    for row in range(-len(theirs), len(theirs)):
        np.testing.assert_equal(ours[row], theirs[row], str(theirs.samples[row]))
    ours.transform = theirs.transform = STEPS
    expected = list(DataLoader(theirs, 5))
    for kind in (DataLoader, fastimg.Loader):
        torch.testing.assert_close(list(kind(ours, 5)), expected, rtol=0, atol=0)


def test_it_has_torchvisions_signature_and_is_one(root):
    ours, theirs = (list(inspect.signature(kind).parameters.values()) for kind in KINDS)
    assert [(one.name, one.kind, one.default) for one in ours[: len(theirs)]] == [
        (one.name, one.kind, one.default) for one in theirs
    ]
    ours, theirs = (kind(root, STEPS, abs) for kind in KINDS)
    assert isinstance(ours, KINDS[1])
    assert ours.imgs is ours.samples
    assert repr(ours) == repr(theirs)
    assert [line.split()[0] for line in ours.explain().splitlines()[:-1]] == ["fused", "fused"]
    assert_same_dataset(ours, theirs)
    assert_same_dataset(pickle.loads(pickle.dumps(ours)), theirs)
    with pytest.raises(IndexError):
        ours[len(ours)]


@pytest.mark.parametrize(
    "names",
    [
        ["only/1.png", "only/2.png"],
        ["train/cat/1.png", "train/dog/2.png", "val/cat/3.png"],
        ["images/1.png", "masks/1.png", "images/2.png", "masks/2.png"],
        ["10/a.png", "9/b.png", "9/a10.png", "9/a9.png", "B/c.PNG", "a/d.JPEG"],
        ["a/1.png", "a/.2.png", ".hidden/3.png", "__MACOSX/4.png", "loose.png", "a/5.gif", "a/deep/er/6.png"],
        ["a/1.png", "b/2.png", "metadata.csv", "a/1.txt", "b/labels.csv", "b/{1..3}*.png"],
        ["caf\u00e9/1.png", "cafe\u0301/2.png", os.fsdecode(b"\xff/\xfe.png")],
    ],
)
def test_no_layout_is_guessed(tmp_path, names):
    root = pack(tmp_path / "data", {name: number for number, name in enumerate(names)}, "folder")
    assert_same_dataset(*(kind(str(root)) for kind in KINDS))


@pytest.fixture
def every_format(tmp_path):
    colour, turned = Image.fromarray(pixels(0, (6, 5, 3))), Image.Exif()
    turned[0x112] = 6
    files = {
        **{f"{mode}.png": encode(colour.convert(mode)) for mode in ("1", "L", "LA", "P", "RGBA")},
        **{f"{mode}.tif": encode(colour.convert(mode), "TIFF") for mode in ("CMYK", "F", "I", "YCbCr")},
        **{f"{mode}.jpg": encode(colour.convert(mode), "JPEG") for mode in ("L", "CMYK")},
        "clear.png": encode(colour.convert("P"), transparency=bytes(range(200))),
        "deep grey.png": deep_png(pixels(1, (6, 5), np.uint16) // 100),
        "deep colour.png": deep_png(pixels(2, (6, 5, 3), np.uint16)),
        "turned.jpg": encode(colour, "JPEG", exif=turned),
        **{f"turned.{kind}": encode(colour, kind, exif=turned) for kind in ("png", "webp", "tiff")},
        "turned CMYK.jpg": encode(colour.convert("CMYK"), "JPEG", exif=turned),
        "turned deep.png": encode(pixels(3, (6, 5), np.uint16) // 100, exif=turned),
        "turned by XMP.jpg": encode(colour, "JPEG", xmp=b'<x tiff:Orientation="8"/>'),
        "misnamed.jpg": encode(colour, "WEBP"),
        "other.bmp": encode(colour, "BMP"),
    }
    if Image.__version__.startswith("11."):  # it can't read its own file
        del files["YCbCr.tif"]
    return pack(tmp_path / "data", {f"a/{name}": content for name, content in files.items()}, "folder")


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("options", [{}, RAW])
def test_every_kind_of_file_has_pillows_pixels(every_format, options):
    assert_same_dataset(fastimg.ImageFolder(every_format, **options), KINDS[1](every_format))


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("form", ["raw", "original"])
def test_exif_turns_the_same_pixels(every_format, form):
    ours = fastimg.ImageFolder(every_format, exif=True, pixels=form)
    assert_same_items(ours, KINDS[1](every_format, ImageOps.exif_transpose))


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("form", ["raw", "original"])
def test_torchvisions_as_a_source_keeps_its_pixels(every_format, form):
    theirs = KINDS[1](every_format)
    assert_same_items(fastimg.FastImageDataset(theirs, pixels=form), theirs)


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("options", [RAW, {"exif": True}, {"pixels": "original", "shuffle": 1}])
def test_a_loaded_image_is_turned_upright_once(every_format, options):
    ours = pickle.loads(pickle.dumps(fastimg.ImageFolder(every_format, **options)))
    for path, _ in ours.samples:
        image, theirs = ours.loader(path), pil_loader(path)
        assert_same(ImageOps.exif_transpose(image), ImageOps.exif_transpose(theirs))
        orientation = None if options.get("exif") else theirs.getexif().get(0x112)
        assert image.getexif().get(0x112) == orientation
        assert list(image.info) == ["exif"] * (orientation is not None)


@pytest.mark.filterwarnings("ignore:Palette images")
def test_a_transform_may_turn_its_image_upright(every_format):
    steps = T.Compose([ImageOps.exif_transpose, T.Resize((6, 9)), T.ToTensor()])
    ours, theirs = (kind(every_format, steps) for kind in KINDS)
    assert difference(fetched(ours), list(theirs)) == 0
    assert "fused       ToTensor" in ours.explain()


@pytest.mark.parametrize("options", [{}, {"mode": "L", "resize": 4}])
def test_each_sample_has_its_files_orientation(tmp_path, options):
    def with_orientation(number):
        exif = Image.Exif()
        exif[0x112] = number
        return encode(pixels(number, (6, 8, 3)), "JPEG", exif=exif)

    files = {f"a/{number}.jpg": with_orientation(number) for number in range(10)}
    root = pack(tmp_path / "data", {**files, "a/0 broken.jpg": b"no image"}, "folder")
    with pytest.warns(fastimg.DataWarning, match="skipped"):
        ours = fastimg.ImageFolder(root, on_error="skip", **options)
    (unlisted := tmp_path / "elsewhere.jpg").write_bytes(with_orientation(6))
    listed = ListedImages(ours.loader, [*ours.samples[::-1], (unlisted, 0)])
    with pytest.warns(fastimg.DataWarning, match="was not listed"):
        assert listed.info(10) == listed.info(3) != {}
    for row, number in enumerate([*range(9, -1, -1), 6]):
        image = ours.loader(listed.samples[row][0])
        assert_same(listed.item(row), image)
        assert image.getexif().get(0x112, 1) == number
        assert listed.info(row) == image.info
        assert listed.info(row) is not listed.info(row)
    assert listed.info(8) == {}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("name", ["pngsuite", "exif"])
def test_real_files(tmp_path, name):
    shutil.copytree(shared(name), tmp_path / "data" / "a")
    assert_same_dataset(*(kind(tmp_path / "data") for kind in KINDS))


def filtered(dataset):
    dataset.samples = [sample for sample in dataset.samples if sample[1] != 1]


def relabelled(dataset):
    for place, (path, label) in enumerate(dataset.samples):
        dataset.imgs[place] = path, label + 0.5


def respelled(dataset):
    dataset.samples = [
        [Path(path).parent / "." / Path(path).name, np.int32(label)] for path, label in dataset.samples
    ]


@pytest.mark.parametrize(
    "edit",
    [
        filtered,
        relabelled,
        respelled,
        lambda dataset: dataset.samples.reverse(),
        lambda dataset: dataset.samples.extend(dataset.samples[:3]),
        lambda dataset: dataset.samples.__delitem__(slice(2, 9)),
        lambda dataset: setattr(dataset, "targets", [7] * len(dataset)),  # torchvision doesn't read these two
        lambda dataset: setattr(dataset, "imgs", []),
        lambda dataset: setattr(dataset, "loader", pil_loader),
    ],
)
def test_samples_decides_what_is_served(root, edit):
    """A chunked shuffle makes a store, so this ends on one."""
    ours, theirs = (kind(root) for kind in KINDS)
    assert_same_dataset(ours, theirs)
    untouched = copy.deepcopy(ours)
    edit(ours), edit(theirs)
    assert_same_dataset(ours, theirs)
    assert_same_dataset(untouched, KINDS[1](root))
    fastimg.ChunkShuffleSampler(untouched), edit(untouched)
    assert_same_dataset(untouched, theirs)
    for loader in (
        DataLoader(ours, 3, sampler=fastimg.ChunkShuffleSampler(ours)),
        fastimg.Loader(ours, 3, "chunks"),
        DataLoader(ours, 3, True, num_workers=1),
    ):
        assert sorted(label for _, labels in loader for label in labels) == sorted(
            label for _, label in theirs
        )


def test_files_from_elsewhere_are_decoded_with_a_warning(root, tmp_path):
    other = pack(tmp_path / "other", {"x/1.jpg": small_jpeg(50)}, "folder")
    ours, theirs = fastimg.ImageFolder(root, **RAW), KINDS[1](root)
    for dataset in (ours, theirs):
        dataset.samples += KINDS[1](other).samples
    with pytest.warns(fastimg.DataWarning, match=r"1\.jpg was not listed.*\+"):
        assert_same_dataset(ours, theirs)
    ours.samples.append(("missing.jpg", 0))
    with pytest.raises(fastimg.Error, match=r"missing\.jpg"):
        ours[-1]


def test_subclasses_as_scripts_write_them(root):
    def subclasses(base):
        class WithName(base):
            def __getitem__(self, index):
                return (*super().__getitem__(index), len(self.samples[index][0]))

        class ByHand(base):
            def __getitem__(self, index):
                path, label = self.samples[index]
                return self.transform(self.loader(path)), label, index

        class Some(base):
            def __init__(self, root):
                super().__init__(root)
                self.description, self.store, self.samples = "some", None, self.samples[::2]

            def find_classes(self, directory):
                return ["dog", "cat"], {"dog": 5, "cat": 9}

        return (
            WithName(root),
            ByHand(root),
            Some(root),
            base(root, is_valid_file=lambda path: "3" not in path[-6:]),
        )

    for ours, theirs in zip(*map(subclasses, KINDS), strict=True):
        assert_same_dataset(ours, theirs)
    ours, theirs = (Subset(kind(root, STEPS) + kind(root, STEPS), [1, 20, 5]) for kind in KINDS)
    torch.testing.assert_close(list(DataLoader(ours, 3)), list(DataLoader(theirs, 3)), rtol=0, atol=0)


def test_subclasses_that_change_the_ground_under_a_batch(root):
    def subclasses(base):
        class Relabelling(base):
            def __getitem__(self, index):
                self.samples[index] = self.samples[-1 if index % 3 == 1 else index][0], 100 + index
                return super().__getitem__(index)

        class Fold(base):
            samples = property(
                lambda self: self.every[self.start :], lambda self, new: setattr(self, "every", new)
            )
            start = 0

        class Offset(KINDS[1]):
            def __getitem__(self, index):
                image, label = super().__getitem__(index)
                return image, label + 10

        class Bare(base):
            def __init__(self):
                vars(self).update(vars(KINDS[1](root, STEPS)))
                self.loader = lambda path: default_loader(path).reduce(2)

        mixed = Offset if base is KINDS[1] else type("Mixed", (base, Offset), {})
        fold, updated = Fold(root, STEPS), base(root, STEPS)
        list(DataLoader(fold)), list(DataLoader(updated))
        fold.start = 7
        vars(updated).update(samples=updated.samples[3:])
        return Relabelling(root, STEPS), fold, updated, mixed(root, STEPS), Bare()

    for kind in (DataLoader, fastimg.Loader):
        for ours, theirs in zip(*map(subclasses, KINDS), strict=True):
            torch.testing.assert_close(list(kind(ours, 5)), list(DataLoader(theirs, 5)), rtol=0, atol=0)
            torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
            assert "fused" in ours.explain()


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Passing])
@pytest.mark.parametrize("kind", KINDS)
def test_a_getitem_that_is_patched_later_is_followed(root, monkeypatch, kind, wrap):
    dataset, original = wrap(fastimg.ImageFolder(root, STEPS)), kind.__getitem__
    fetched(dataset)
    monkeypatch.setattr(kind, "__getitem__", lambda self, index: (original(self, index)[0], 99))
    assert {label for _, label in fetched(dataset)} == {99}


def test_a_patched_pil_loader_is_followed_unless_there_is_a_store(root, monkeypatch):
    fetched(cached := fastimg.ImageFolder(root, STEPS))
    fetched(stored := fastimg.ImageFolder(root, **RAW))
    monkeypatch.setattr(
        "torchvision.datasets.folder.pil_loader", lambda path: ImageOps.invert(pil_loader(path))
    )
    assert difference(fetched(cached), list(KINDS[1](root, STEPS))) == 0
    for use in (lambda: fastimg.ImageFolder(root, **RAW), lambda: fetched(stored)):
        with pytest.raises(fastimg.UsageError, match=r"stand in for .*lambda"):
            use()


def test_a_transform_that_is_picked_anew_for_each_sample(root):
    def samples(kind):
        class Picking(kind):
            transform = property(lambda self: random.choice([STEPS, T.PILToTensor()]), lambda self, _: None)

        dataset = Picking(root)
        return from_seed(0, lambda: fetched(dataset))

    (ours, states), (theirs, their_states) = map(samples, KINDS)
    assert difference(ours, theirs) == 0 and states == their_states


def test_only_new_and_changed_files_are_decoded(root, tmp_path, own_cache, any_key):
    def sources(folder):
        ours, theirs = (kind(folder, STEPS) for kind in KINDS)
        samples, counts = counted_images(lambda: fetched(ours))
        assert difference(samples, list(theirs)) == 0 and "on the batch path" in ours.explain()
        return counts

    assert (sources(root), sources(root)) == ({"added": 12}, {"hit": 12})
    moved = shutil.copytree(root, tmp_path / "moved")
    assert sources(moved) == {"hit": 12}
    (moved / "cat" / "1.jpg").write_bytes(small_jpeg(99))
    (moved / "cat" / "new.jpg").write_bytes(small_jpeg(98))
    (moved / "cat" / "4.jpg").rename(moved / "dog" / "4.jpg")
    (moved / "ant" / "2.jpg").unlink()
    assert sources(moved) == {"added": 2, "hit": 10}
    assert [path.name[:6] for path in own_cache.iterdir()] == ["files-"]


def test_what_the_cache_has_no_room_for_comes_from_the_files(root, monkeypatch, caplog):
    monkeypatch.setenv("FASTIMG_CACHE_LIMIT", "1KB")
    assert_same_dataset(*(kind(root) for kind in KINDS))
    assert caplog.text.count("FASTIMG_CACHE_LIMIT") == 1


def test_a_store_is_made_once_and_again_when_a_file_changes(root, tmp_path, capsys):
    fastimg.ImageFolder(root, **RAW)
    assert "converting" in capsys.readouterr().err
    moved = shutil.copytree(root, tmp_path / "moved")
    assert_same_dataset(fastimg.ImageFolder(moved, **RAW), KINDS[1](moved))
    assert "converting" not in capsys.readouterr().err
    (moved / "cat" / "1.jpg").write_bytes(small_jpeg(99))
    assert_same_dataset(fastimg.ImageFolder(moved, **RAW), KINDS[1](moved))


def test_options(root):
    plain = KINDS[1](root)
    for options, step in (
        ({"resize": 3, "shuffle": 1, "workers": 1}, T.Resize(3)),
        ({"mode": "L", "keep_encoded": True}, T.Grayscale()),
    ):
        ours = fastimg.ImageFolder(root, **options)
        assert ours.samples == plain.samples
        assert_same_items(ours, [(step(image), label) for image, label in plain])
    ours = fastimg.ImageFolder(root, classes=["dog", "eel", "ant", "cat"])
    assert [ours.classes[label] for _, label in ours] == [plain.classes[label] for label in plain.targets]
    assert ours.targets == [label for _, label in ours.samples]
    for options, message in (
        ({"classes": ["dog"]}, "'ant', 'cat'"),
        ({"split": "train"}, "split.*FastImageDataset"),
        ({"size": 3}, "unknown option 'size'"),
    ):
        with pytest.raises(fastimg.UsageError, match=message):
            fastimg.ImageFolder(root, **options)


def test_broken_files(root, monkeypatch):
    whole = KINDS[1](root)
    cut = encode(pixels(0, (64, 64, 3)), "JPEG")[:-900]
    (root / "cat" / "cut.jpg").write_bytes(cut)
    with pytest.raises(fastimg.SourceError, match=r"cut\.jpg.*truncated.*skip"):
        fastimg.ImageFolder(root, **RAW)
    for use in (list, fetched):
        with pytest.raises(OSError, match="truncated") as caught:
            use(fastimg.ImageFolder(root, STEPS))
        assert "cut.jpg" in caught.value.__notes__[0]
    with pytest.warns(fastimg.DataWarning, match="skipped"):
        assert_same_dataset(fastimg.ImageFolder(root, on_error="skip"), whole)
    with pytest.warns(fastimg.DataWarning, match="skipped"):
        assert len(fastimg.FastImageDataset(KINDS[1](root), on_error="skip")) == len(whole)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_same_dataset(*(kind(root) for kind in KINDS))
    assert_same_items(fastimg.ImageFolder(root, exif=True), KINDS[1](root))
    assert_same_items(fastimg.FastImageDataset(KINDS[1](root), on_error="skip"), KINDS[1](root))


def test_empty_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="class folder"):
        fastimg.ImageFolder(tmp_path)
    (tmp_path / "a").mkdir()
    with pytest.raises(FileNotFoundError, match="no valid file"):
        fastimg.ImageFolder(tmp_path)
    assert_same_dataset(*(kind(tmp_path, allow_empty=True) for kind in KINDS))


def halving(path):
    return default_loader(path).reduce(2)


def with_opencv(path):
    import cv2

    return Image.fromarray(cv2.imread(path))


@pytest.mark.parametrize("loader", [halving, with_opencv, Image.open])
def test_any_loader_gets_the_cache(root, loader):
    ours, theirs = (kind(root, STEPS, loader=loader) for kind in KINDS)
    (assigned := fastimg.ImageFolder(root, STEPS)).loader = loader
    expected = list(theirs)
    for dataset, sources in ((ours, "added"), (assigned, "hit"), (pickle.loads(pickle.dumps(ours)), "hit")):
        samples, counts = counted_images(lambda dataset=dataset: fetched(dataset))
        assert difference(samples, expected) == 0 and counts == {sources: 12}
        assert "fused       ToTensor" in dataset.explain()
    assert counted_images(lambda: list(theirs))[1] == {}


def test_a_store_refuses_other_loaders_with_a_remedy_that_works(root):
    with pytest.raises(fastimg.UsageError, match=r"halving.*leave out the options.*FastImageDataset\("):
        fastimg.ImageFolder(root, loader=halving, resize=4)
    with pytest.raises(fastimg.UsageError, match="halving"):
        fastimg.ImageFolder(root, **RAW).loader = halving
    with pytest.raises(fastimg.UsageError, match="halving"):
        fastimg.ChunkShuffleSampler(fastimg.ImageFolder(root, loader=halving))
    theirs = KINDS[1](root, loader=halving)
    assert_same_items(fastimg.FastImageDataset(theirs), theirs)


@pytest.mark.filterwarnings("ignore:.*was not listed")
def test_a_stores_images_around_user_code(root, tmp_path):
    steps = T.Compose([lambda image: image.transpose(Image.FLIP_TOP_BOTTOM), T.RandomCrop(5), T.ToTensor()])
    ours, theirs = KINDS[0](root, steps, **RAW), KINDS[1](root, steps)
    (tmp_path / "other.jpg").write_bytes(small_jpeg(99))
    for dataset in (ours, theirs):
        dataset.samples[:] = [*dataset.samples[::-2], (str(tmp_path / "other.jpg"), 1)]
    with counting_kernels() as counts:
        made, states = from_seed(0, lambda: fetched(Passing(ours)))
    expected, their_states = from_seed(0, lambda: fetched(theirs))
    assert (difference(made, expected), states) == (0, their_states)
    assert sum(counts) >= len(theirs)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_stores_images_with_no_transform(root, mode):
    ours = KINDS[0](root, mode=mode, **RAW)
    theirs = KINDS[1](root, loader=lambda path: Image.fromarray(pillow(Path(path).read_bytes(), mode)))
    assert_same_items(fetched(ours, [7, 2, 3]), fetched(theirs, [7, 2, 3]))


def test_a_store_of_no_files(tmp_path):
    (tmp_path / "data" / "cat").mkdir(parents=True)
    ours, theirs = (
        KINDS[0](tmp_path / "data", allow_empty=True, **RAW),
        KINDS[1](tmp_path / "data", allow_empty=True),
    )
    assert_same_dataset(ours, theirs)
