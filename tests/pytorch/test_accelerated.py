"""Data code that knows nothing of fastimg gets the same batches in an accelerated run, and gets them fused."""

import copy
import io
import os
import pickle
import random
import resource
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import counted_images, encode, pack, pixels, shared, tar_bytes, unaccelerated
from idx_files import as_torchvision
from image_kinds import LEFT, SERVED, seen
from parity import Passing, counting_kernels, difference, fetched, from_seed
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms import v2

import fastimg
from fastimg.augment.kernels.jit import rounds_as_torch
from fastimg.cache import image_files
from fastimg.cache.file_cache import FULL, files_folder
from fastimg.hooks.pillow import plan_of
from fastimg.system import this_run
from fastimg.torch import accelerated
from fastimg.torch.report import BATCH_PATH, FUSED, UNFUSED, run_report
from fastimg.torch.samples import file_images
from fastimg.torch.serving import timing

pytestmark = pytest.mark.filterwarnings("ignore:Palette images", "ignore:.*deprecated")
CROP = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.2])])
SHRINK = T.Compose([T.Resize(12), T.RandomCrop(10), T.ToTensor()])
SHAPES = [(160 + 7 * (number % 3), 170, 3) for number in range(8)]


@pytest.fixture(autouse=True)
def summary(monkeypatch):
    run_report.counts.clear(), timing.line_shares.clear(), accelerated.checked.clear()
    file_images._recent_sides.clear()
    monkeypatch.setattr(timing.Loops, "total", 0.0), monkeypatch.setattr(timing.Loops, "waiting", 0.0)
    return fastimg.accelerate()


@pytest.fixture
def root(tmp_path):
    files = {f"{row % 2}/{row}.jpg": encode(pixels(row, shape), "JPEG") for row, shape in enumerate(SHAPES)}
    return pack(tmp_path / "photos", files, "folder")


class Files:
    def __init__(self, root, read):
        self.paths, self.read = sorted(map(str, Path(root).glob("*/*"))), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


def rgb(path):
    return Image.open(path).convert("RGB")


def epochs(make_batches):
    """Where the images of two epochs came from, once their batches and draws are seen to be those of plain Python."""
    with unaccelerated():
        expected, states = from_seed(0, make_batches)
    sources = []
    for _ in range(2):
        run_report.counts.clear()
        (batches, own_states), counts = counted_images(partial(from_seed, 0, make_batches))
        assert difference(batches, expected) == 0 and own_states == states
        sources.append(counts)
    return sources


def loaded(dataset, **options):
    return epochs(lambda: list(DataLoader(dataset, 4, **options)))


def run_is_fused():
    kinds = {text[: len(FUSED)] for text in run_report.counts}
    return FUSED in kinds and UNFUSED not in kinds


def cached_bytes():
    return sum(path.stat().st_blocks * 512 for path in Path(files_folder()).glob("*.segment"))


def joint(path):
    image, mask = rgb(path), Image.open(io.BytesIO(SERVED["P.png"]))
    side = random.randint(20, 40)
    image, mask = F.resize(image, side), F.resize(mask, side, T.InterpolationMode.NEAREST)
    image, mask = F.pad(F.hflip(image), 3), F.pad(F.hflip(mask), 3, fill=255)
    box = T.RandomCrop.get_params(image, (16, 16))
    return F.normalize(F.to_tensor(F.crop(image, *box)), [0.5], [2]), np.array(F.crop(mask, *box))


def closing(path):
    with open(path, "rb") as file, Image.open(file) as image:
        image = ImageOps.exif_transpose(image).convert("RGB")
    return CROP(image)


BLURRED = T.Compose([T.RandomCrop(20), T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandomGrayscale(0.5)])
WARPED = T.Compose(
    [T.RandAugment(interpolation=T.InterpolationMode.BICUBIC), CROP, T.RandomErasing(1, value="random")]
)
V2_STEPS = v2.Compose([v2.RandomCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
READERS = {
    "converted": lambda path: CROP(rgb(path)),
    "only opened": lambda path: CROP(Image.open(path)),
    "enhanced": lambda path: CROP(F.adjust_saturation(Image.open(path), 1.2)),
    "from bytes": lambda path: CROP(rgb(io.BytesIO(Path(path).read_bytes()))),
    "closed": closing,
    "joint": joint,
    "two views": lambda path: [CROP(image := rgb(path)), SHRINK(image)],
    "own blur": lambda path: F.to_tensor(
        BLURRED(rgb(path)).filter(ImageFilter.GaussianBlur(random.random()))
    ),
    "a held function": lambda path: CROP(T.RandomApply([ImageOps.solarize], 0.9)(rgb(path))),
    "a smooth warp and noise": lambda path: WARPED(rgb(path)),
    "v2": lambda path: V2_STEPS(Image.open(path)),
    "a tensor": lambda path: V2_STEPS(torchvision.io.decode_image(path)),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_class_of_the_scripts_own(root, name, workers, any_key):
    first, second = loaded(Files(root, READERS[name]), shuffle=True, num_workers=workers)
    assert first["added"] >= 8 and second["hit"] >= 8 and run_is_fused()
    assert list(second) == ["hit"] or name == "joint"  # whose first random size passes for a fixed one


def test_every_kind_of_file_under_a_loader(tmp_path):
    root = pack(tmp_path / "data", {f"a/{name}": file for name, file in (SERVED | LEFT).items()}, "folder")
    readers = (
        seen,
        lambda path: CROP(rgb(path)),
        lambda path: SHRINK(rgb(path)),
        lambda path: np.array(Image.open(path).convert("L").resize((9, 9))),
        lambda path: np.array(ImageOps.exif_transpose(Image.open(path))).astype(float),
        lambda path: T.CenterCrop(9)(Image.open(path)).convert("RGBA"),
    )
    with pytest.MonkeyPatch.context() as patch:  # Pillow leaves a file with several frames open
        real = Image.open
        patch.setattr(Image, "open", lambda path: real(io.BytesIO(Path(path).read_bytes())))
        for read in readers:
            assert epochs(partial(fetched, Files(root, read)))[1]["hit"] >= len(SERVED)


def with_access(image):
    access = image.load()
    access[1, 1] = before = (1, 2, 3)
    image.putpixel((2, 2), (4, 5, 6))
    return before, access[2, 2], image.getpixel((1, 1)), image


def after_closing(image):
    access, kept = image.load(), image.copy()
    image.close()
    with pytest.raises(ValueError, match="closed image"):
        image.copy()
    return access[3, 3], kept


def saved_over_its_file(image):
    small = image.resize((9, 9))
    content = Path(image.filename).read_bytes()
    image.save(image.filename, quality=5)
    again = np.array(Image.open(image.filename))
    Path(image.filename).write_bytes(content)
    return small, np.array(image), again


EDITS = {
    "pixel access": with_access,
    "closing": after_closing,
    "saving": saved_over_its_file,
    "drawing": lambda image: (
        kept := image.convert("RGB"),
        ImageDraw.Draw(image).line((0, 0, 9, 9)),
        kept,
        image,
    ),
    "a thumbnail": lambda image: (image.thumbnail((30, 30)), image),
    "copies": lambda image: (image.load() and copy.deepcopy(image), pickle.loads(pickle.dumps(image))),
    "an array": lambda image: (np.array(image).fill(0), np.asarray(image).flags.writeable, np.array(image)),
    "Pillow's info": lambda image: [
        *(
            kind(image).enhance(0.7)
            for kind in (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast)
        ),
        *(
            call(image)
            for call in (ImageOps.invert, ImageOps.equalize, ImageOps.autocontrast, ImageOps.mirror)
        ),
        ImageEnhance.Sharpness(image).enhance(2),
        ImageOps.expand(image, 2),
        image.rotate(9),
        image.convert("L").convert("RGB"),
        image.filter(ImageFilter.GaussianBlur(1)),
        F.adjust_hue(image, 0.1),
        F.to_grayscale(image, 1),
        F.to_grayscale(image, 3),
        F.pad(image, 2, padding_mode="reflect"),
    ],
    "torchvision's info": lambda image: [
        step(image)
        for step in (BLURRED, T.Pad(1), T.Grayscale(), T.RandomSolarize(9), T.ColorJitter(saturation=1))
    ],
}


@pytest.mark.parametrize("name", EDITS)
def test_an_opened_file_is_lazy_and_nobody_can_tell(root, name):
    def read(path):
        (image := Image.open(path)).load()
        assert bool(plan_of(image)) == this_run.is_accelerated
        return EDITS[name](image)

    dataset = Subset(Files(root, read), [0, 1])
    fetched(Files(root, lambda path: SHRINK(rgb(path))))  # so that the whole image is not in the cache
    epochs(partial(fetched, dataset))


@pytest.mark.skipif(not rounds_as_torch(), reason="it is left to torch")
@pytest.mark.parametrize("library", [T, v2])
@pytest.mark.parametrize(("size", "sigma"), [(23, (0.1, 2)), ((3, 9), (0.3, 9)), (45, (5, 20)), (1, 1.0)])
def test_torchvisions_blur_has_its_very_bytes(summary, root, library, size, sigma):
    blur = library.GaussianBlur(size, sigma)
    loaded(
        Files(root, lambda path: [F.pil_to_tensor(blur(rgb(path).crop((0, 0, 150, 157)))) for _ in range(3)])
    )
    assert run_report.counts[f"{FUSED}gaussian_blur, within {blur}"] == 24 and run_is_fused()
    assert "GaussianBlur" in str(summary) and "gaussian_blur" not in str(summary)


def test_a_librarys_own_error_gains_no_note(root):
    dataset = Files(root, lambda path: T.RandomAutocontrast(1)(rgb(path).convert("P")))
    with pytest.raises((NotImplementedError, OSError), match="mode P") as raised:
        fetched(dataset)
    assert not hasattr(raised.value, "__notes__")


def test_the_blur_of_a_grey_image_is_torchs_and_is_reported(root):
    blur = T.GaussianBlur(5)
    loaded(Files(root, lambda path: CROP(blur(rgb(path).convert("L")))))
    assert any(text.startswith(UNFUSED + "GaussianBlur") for text in run_report.counts)


def test_an_image_from_an_array_is_lazy_and_has_its_own_pixels(root):
    def through_numpy(path):
        array = np.array(rgb(path).resize((40, 30)))
        image = Image.fromarray(array[3:, ::-1])
        array[:] = 0
        return CROP(image), bool(plan_of(image)) == this_run.is_accelerated

    assert all(batch[1].all() for batch in DataLoader(Files(root, through_numpy), 4))
    loaded(Files(root, through_numpy))


class Described:
    def __call__(self, image):
        return CROP(image), repr((type(image), image.mode, image.size, image.info, image.format))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Passing])
def test_torchvisions_loader_does_without_pillow_for_a_cached_jpeg(root, wrap, any_key, monkeypatch):
    (root / "0" / "grey.jpg").write_bytes(encode(pixels(9, (30, 40)), "JPEG"))
    (root / "0" / "other.png").write_bytes(encode(pixels(9, (30, 40, 3)), "PNG"))
    monkeypatch.setattr(image_files, "_SETTLING_SECONDS", 0)
    dataset, quick, lazy_rgb = (
        wrap(torchvision.datasets.ImageFolder(root, Described())),
        [],
        file_images.lazy_image,
    )
    monkeypatch.setattr(file_images, "lazy_image", lambda *given: quick.append(1) or lazy_rgb(*given))
    assert loaded(dataset)[1] == {"hit": 10} and len(quick) == 8
    (root / "0" / "0.jpg").write_bytes(encode(pixels(77, (50, 60, 3)), "JPEG"))
    assert loaded(dataset)[0] == {"hit": 9, "added": 1}
    real = Image.open
    monkeypatch.setattr(Image, "open", lambda file: real(file).rotate(180))
    loaded(dataset)


def test_the_summary_names_enclosed_steps_and_not_a_files_alpha(root, summary):
    (root / "0" / "alpha.png").write_bytes(encode(pixels(9, (30, 40, 4)), "PNG"))
    steps = T.Compose([T.RandomApply([T.ColorJitter(0.4)]), CROP])
    loaded(Passing(torchvision.datasets.ImageFolder(root, steps)))
    assert "RandomApply, ColorJitter" in str(summary) and "Not fused" not in str(summary)


def test_kernels_that_round_differently_are_left_to_the_library(root, summary):
    steps = T.Compose([T.RandomCrop(40), CROP, T.RandomRotation(30, T.InterpolationMode.BILINEAR)])
    loaded(Files(root, lambda path: steps(rgb(path))))
    assert "Not fused: RandomRotation" in str(summary) and "rounds differently" in str(summary)


@pytest.mark.parametrize(
    "make",
    [
        lambda root: Files(root, lambda path: SHRINK(rgb(path))),
        lambda root: torchvision.datasets.ImageFolder(root, SHRINK),
        lambda root: torchvision.datasets.ImageFolder(root, T.Compose([T.Resize(12, max_size=14), CROP])),
        lambda root: fastimg.ImageFolder(root, SHRINK),
    ],
)
def test_only_the_result_of_a_first_resize_is_kept(root, make, any_key):
    dataset = make(root)
    assert loaded(dataset, shuffle=True)[1] == {"hit": 8} and cached_bytes() < 20_000
    assert loaded(Files(root, lambda path: CROP(rgb(path)))) == [{"added": 8}, {"hit": 8}]
    assert loaded(dataset) == [{"hit": 8}] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resize_by_pillow_counts_as_fixed_while_it_repeats(root, workers):
    dataset = Files(root, lambda path: np.array(rgb(path).resize((9, 7))))
    assert loaded(dataset, num_workers=workers) == [{"added": 8}, {"hit": 8}] and cached_bytes() < 40_000


def test_a_resize_to_a_random_size_keeps_the_whole_image(root):
    dataset = Files(root, joint)
    for _ in range(2):
        list(DataLoader(dataset, 4))
    assert counted_images(lambda: list(DataLoader(dataset, 4)))[1] == {"hit": 16}
    assert loaded(dataset) == [{"hit": 16}] * 2 and run_report.counts[FUSED + "resize"] == 16


def test_an_image_that_is_loaded_and_dropped_is_decoded_once(root):
    assert loaded(Files(root, lambda path: rgb(path).size)) == [{"added": 8}, {"hit": 8}]


def test_a_worker_keeps_the_memory_that_a_batch_has_freed(root):
    def faults(_):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        len([bytes([number]) * 500_000 for number in range(200)])
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert list(DataLoader(Files(root, faults), 4, num_workers=1))[1].median() < 2000  # of 24,000 pages


def test_a_full_cache_gives_the_same_batches_and_one_message(root, monkeypatch, caplog, summary):
    monkeypatch.setenv("FASTIMG_CACHE_LIMIT", "400KB")
    for dataset in (Files(root, READERS["converted"]), torchvision.datasets.ImageFolder(root, CROP)):
        second = loaded(dataset, num_workers=2)[1]
        assert second["hit"] and second[FULL] and run_is_fused()
    assert caplog.text.count("FASTIMG_CACHE_LIMIT") == 1
    assert f"Decoded as usual: {second[FULL]}, because the cache is full" in str(summary)


def mnist(folder, steps):
    return as_torchvision(pixels(0, (12, 28, 28)), np.arange(12) % 10, folder, transform=steps)


def cifar(_, steps):
    """In the order of memory that torchvision's has."""
    dataset = object.__new__(torchvision.datasets.CIFAR100)
    images = pixels(0, (12, 3, 32, 32)).transpose(0, 2, 3, 1)
    vars(dataset).update(data=images, targets=list(range(12)), transform=steps, target_transform=None)
    return dataset


def image_folder(folder, steps):
    files = {
        f"{len(name) % 3}/{name}.png": content for name, content in SERVED.items() if "frames" not in name
    }
    return torchvision.datasets.ImageFolder(pack(folder / "data", files, "folder"), steps)


@pytest.mark.parametrize("make", [mnist, cifar, image_folder])
@pytest.mark.parametrize("steps", [CROP, SHRINK])
def test_torchvisions_own_datasets_take_the_batch_path(tmp_path, make, steps):
    dataset = make(tmp_path, steps)

    def takes_batch_path(source=dataset, **options):
        loaded(source, shuffle=True, **options)
        return run_report.counts.get(BATCH_PATH, 0) == len(source)

    assert takes_batch_path() and takes_batch_path(num_workers=2) and takes_batch_path(collate_fn=list)
    assert takes_batch_path(Subset(dataset, [7, 1, -2, 3]))
    assert not takes_batch_path(Passing(dataset)) and (run_is_fused() or make is image_folder)
    if make is image_folder:
        dataset.samples[0], dataset.samples[1:] = (dataset.samples[0][0], 99), dataset.samples[:0:-2]
        assert takes_batch_path()
    else:
        dataset.targets[0], dataset.data[1] = 7, 0
        assert takes_batch_path()
        dataset.data, dataset.targets = dataset.data[::2], np.array(list(map(int, dataset.targets[::2])))
        assert takes_batch_path()
    dataset.target_transform = lambda label: label + 1
    assert not takes_batch_path()


def test_a_folders_batch_is_decoded_one_file_at_a_time_and_fails_as_torchvisions(root):
    dataset = torchvision.datasets.ImageFolder(root, CROP)
    next(iter(DataLoader(dataset, 1)))
    with counting_kernels() as calls:
        assert loaded(dataset) == [{"added": 7, "hit": 1}, {"hit": 8}]
    assert set(calls[:-2]) == {1} and calls[-2:] == [4, 4]
    for content, error in (
        (b"text", "cannot identify"),
        (encode(pixels(0, SHAPES[0]), "JPEG")[:-900], "truncated"),
    ):
        Path(dataset.samples[2][0]).write_bytes(content)
        with pytest.raises(OSError, match=error):
            list(DataLoader(dataset, 4))


def test_opencv_with_albumentations(root):
    import albumentations as A
    import cv2

    def batches():
        steps = A.Compose([A.RandomResizedCrop((16, 16)), A.HorizontalFlip(), A.ToTensorV2()], seed=0)
        read = lambda path: steps(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB))  # noqa: E731
        return list(DataLoader(Files(root, read), 4, num_workers=2))

    assert epochs(batches) == [{"added": 8}, {"hit": 8}]


@pytest.mark.parametrize("is_real", [False, True])
def test_hugging_face_datasets(root, is_real):
    import datasets

    if is_real:
        dataset = datasets.load_from_disk(shared("hf-saved") / "pusht")
        name = next(name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image))
        dataset = dataset.select_columns(name).rename_column(name, "image").select(range(8))
    else:
        rows = {"image": [{"bytes": path.read_bytes(), "path": None} for path in sorted(root.glob("*/*"))]}
        dataset = datasets.Dataset.from_dict(rows, datasets.Features(image=datasets.Image()))
    dataset.set_transform(lambda rows: {"image": [CROP(image.convert("RGB")) for image in rows["image"]]})
    collate = lambda rows: torch.stack([row["image"] for row in rows])  # noqa: E731
    assert loaded(dataset, collate_fn=collate, num_workers=2)[1] == {"hit": 8} and run_is_fused()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("is_real", [False, True])
def test_webdataset(root, tmp_path, is_real):
    import webdataset

    (shard := tmp_path / "a.tar").write_bytes(
        tar_bytes({path.name: path.read_bytes() for path in root.glob("*/*")})
    )
    shard = min(shared("webdataset").glob("*.t*")) if is_real else shard
    samples = webdataset.WebDataset(str(shard), shardshuffle=False).decode("pil").to_tuple("jpg;png;jpeg")
    second = loaded(samples.map_tuple(CROP).slice(8), num_workers=1)[1]
    assert list(second) == ["hit"] and run_is_fused()


def test_a_loader_without_images_is_left_alone():
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(4, 10_000))

    assert all(batch.is_shared() for batch in DataLoader(Numbers(), 2, num_workers=1))


def test_the_summary_names_the_slow_line(root, summary):
    def read(path):
        image = rgb(path)
        image = image.filter(ImageFilter.MedianFilter(7))
        return CROP(image)

    dataset = Files(root, read)
    for _ in range(4):
        list(DataLoader(dataset, 2, num_workers=1))
    lines = str(summary).splitlines()
    assert lines[0] == "fastimg: 75% of 32 images came from the cache, and 8 had to be decoded for it."
    assert lines[1].startswith("  Waiting for data took")
    assert lines[2].endswith(
        f"line {read.__code__.co_firstlineno + 2}: image = image.filter(ImageFilter.MedianFilter(7))"
    )
    assert lines[-2] == "  Fused: RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize"
    assert "Not fused: test_accelerated.py" in lines[-1] and "it needs the pixels" in lines[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_check_leaves_the_scripts_own_batches_as_they_were(root, monkeypatch, capsys, workers):
    monkeypatch.setattr(this_run, "is_checked", True)
    loaded(Files(root, joint), shuffle=True, num_workers=workers)
    (line,) = capsys.readouterr().err.splitlines()
    assert "over Files: the same batches (largest difference 0)." in line


@pytest.mark.parametrize(
    ("batch_size", "timing"), [(1, "Samples a second"), (8, "needs more than 5 batches")]
)
def test_a_check_never_times_the_start_of_a_loader(root, monkeypatch, capsys, batch_size, timing):
    monkeypatch.setattr(this_run, "is_checked", True)
    list(DataLoader(Files(root, joint), batch_size))
    assert timing in capsys.readouterr().err


def test_a_check_that_finds_a_difference_ends_the_script(root, monkeypatch, capsys):
    monkeypatch.setattr(this_run, "is_checked", True)
    for read, message in (
        (
            lambda path: {"a": CROP(rgb(path)) + this_run.is_accelerated / 4},
            r"DIFFER .*difference 0.25, in batch .\['a'\]",
        ),
        (lambda path: str(this_run.is_accelerated), "DIFFER .*difference inf"),
        (lambda path: 1 / (not this_run.is_accelerated), "only with fastimg: ZeroDivisionError"),
    ):
        accelerated.checked.clear()
        with pytest.raises(SystemExit, match=message):
            iter(DataLoader(Files(root, read), 4))
    accelerated.checked.clear()
    assert len(list(DataLoader(Files(root, lambda _: os.getpid()), 4))) == 2
    assert "differ from run to run without fastimg too" in capsys.readouterr().err
