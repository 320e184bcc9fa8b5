import os
import random
import signal
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import (
    assert_same,
    encode,
    hf_table,
    image_array,
    numbered_parquet,
    pixels,
    python,
    varied,
    write_parquet,
)
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, WeightedRandomSampler, random_split
from torch_cases import WithIndex
from torchvision import transforms as T

import fastimg
from fastimg import FastImageDataset, Loader, augment

ROWS = 103


@pytest.fixture
def store(tmp_path, converted, any_shards):
    table = hf_table([encode(pixels(row, (6, 5, 3))) for row in range(ROWS)], row=range(ROWS))
    return converted(write_parquet(tmp_path / "a.parquet", table))


def rows_of(loader):
    return [int(row) for batch in loader for row in batch["row"]]


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fastimg-loader")]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 10, ROWS, 200])
def test_every_row_once_with_its_own_pixels(store, batch_size, drop_last):
    loader = Loader(store, batch_size, shuffle=True, drop_last=drop_last)
    batches = list(loader)
    assert len(batches) == len(loader) == len(DataLoader(range(ROWS), batch_size, drop_last=drop_last))
    rows = rows_of(batches)
    assert len(rows) == len(set(rows)) == (ROWS // batch_size * batch_size if drop_last else ROWS)
    for batch in batches:
        assert_same(batch["image"], [pixels(row, (6, 5, 3)) for row in batch["row"]])
        assert_same(batch["label"], batch["row"] % 3)


def test_seeds_and_epochs(store):
    loaders = [Loader(store, 8, shuffle=True, seed=seed) for seed in (0, 0, 1)]
    first, again, other = ([tuple(rows_of(loader)) for _ in range(3)] for loader in loaders)
    assert first == again
    assert len({*first, *other}) == 6
    loaders[0].set_epoch(1)
    assert tuple(rows_of(loaders[0])) == first[1]
    assert rows_of(Loader(store, 8)) == list(range(ROWS))
    assert list(Loader(store.select([]), 8, shuffle=True)) == []


@pytest.mark.parametrize(
    "make",
    [
        FastImageDataset,
        lambda store: FastImageDataset(store, as_dict=True, transform=T.ToTensor()),
        lambda store: FastImageDataset(store, target=None, transform=T.Compose([T.Resize(9), T.ToTensor()])),
        lambda store: FastImageDataset(
            store, transform=T.Compose([T.ToTensor(), torch.sqrt]), target_transform=float
        ),
        lambda store: FastImageDataset(store, transform=T.ToTensor(), fuse=False),
        lambda store: FastImageDataset(store, image_type="numpy"),
        lambda store: FastImageDataset(store, batch_transform=lambda batch: {"x": batch["row"]}),
        lambda store: random_split(FastImageDataset(store), [0.5, 0.5])[0],
        lambda store: ConcatDataset([FastImageDataset(store)] * 2),
        WithIndex,
    ],
)
def test_it_yields_what_a_dataloader_would(store, make):
    dataset = make(store)
    ours, theirs = list(Loader(dataset, 16)), list(DataLoader(dataset, 16))
    assert type(ours[0]) is type(theirs[0])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "middle", [[], [T.ColorJitter(0.5), lambda image: image.rotate(random.random() * np.random.rand() * 90)]]
)
def test_results_follow_from_the_seed_alone(store, middle):
    dataset = FastImageDataset(
        store, transform=T.Compose([T.RandomCrop(4), *middle, T.ToTensor(), T.RandomErasing()])
    )

    def run(**options):
        loader, images = Loader(dataset, 8, shuffle=True, **options), []
        for batch in loader:
            images.append(batch[0])
            torch.rand(random.randrange(9))  # a model's dropout
        return torch.cat(images)

    assert torch.equal(run(seed=0, threads=1, prefetch=1), run(seed=0, threads=7))
    assert not torch.equal(run(seed=0), run(seed=1))
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(run())
    assert torch.equal(*runs)
    state = torch.get_rng_state()
    list(Loader(dataset, 8, seed=0))
    assert torch.equal(state, torch.get_rng_state())


def test_samplers(store):
    weights = (np.arange(ROWS) == 5).astype(float)
    dataset = FastImageDataset(store, transform=T.RandomResizedCrop(4), as_dict=True)
    loader = Loader(dataset, 8, sampler=WeightedRandomSampler(weights, 30))
    batches = list(loader)
    assert (len(loader), rows_of(batches)) == (4, [5] * 30)
    assert len({image.numpy().tobytes() for batch in batches for image in batch["image"]}) > 15
    assert rows_of(Loader(store, 2, sampler=torch.tensor([3, -1, 0]))) == [3, ROWS - 1, 0]
    with pytest.raises(IndexError, match=str(ROWS)):
        list(Loader(store, 2, sampler=[0, ROWS]))


def test_a_kept_batch_never_changes_and_a_dropped_one_is_reused(store, monkeypatch):
    monkeypatch.setattr(
        "fastimg.loading.batches._TASK_RESULT_BYTES", 4 << 20
    )  # else one epoch is all in flight at once
    dataset = FastImageDataset(store, transform=T.Compose([T.Resize((200, 200)), T.ToTensor()]))
    for loader in (Loader(dataset, 8, shuffle=True), DataLoader(dataset, 8, shuffle=True)):
        kept, addresses = [], []
        for epoch in range(4):
            for number, (images, _) in enumerate(loader):
                addresses.append(images.data_ptr())
                if number == epoch:
                    piece = images[1, :, 5].numpy() if epoch % 2 else images.detach()[2:]
                    kept.append((piece, np.asarray(piece).copy()))
        for piece, copy in kept:
            assert_same(piece, copy)
        assert len(set(addresses)) < len(addresses) // 2


def test_no_thread_is_left_behind(store):
    loader = Loader(FastImageDataset(store, transform=T.Resize(600)), 4, threads=3)
    for _ in loader:
        assert loader_threads()
        break
    assert not loader_threads()

    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            os.kill(os.getpid(), signal.SIGINT)
    assert not loader_threads()

    unfinished = iter(loader)
    next(unfinished)
    assert sum(1 for _ in loader) == len(loader)
    assert not loader_threads()
    assert sum(1 for _ in unfinished) == len(loader) - 1
    assert not loader_threads()


def test_an_error_reaches_the_caller_in_its_place(tmp_path, converted):
    store = converted(numbered_parquet(tmp_path / "a.parquet", make=varied)).select([1, 2, 3, 4, 1, 0, 1, 2])
    batches = iter(Loader(store, 2, transform=[augment.RandomCrop(4)]))
    assert [len(next(batches)["image"]) for _ in range(2)] == [2, 2]
    with pytest.raises(fastimg.Error, match="row 5: RandomCrop"):
        next(batches)
    assert not loader_threads()
    with pytest.raises(fastimg.Error, match=r"row 0 has shape.*row 1 has.*Resize"):
        list(Loader(store, 2, transform=[augment.RandomHorizontalFlip()]))
    assert_same(next(iter(Loader(store, 2)))["image"][1], varied(2))


def test_numpy_steps_need_no_torch(store, tmp_path):
    python(
        f"""
import fastimg, numpy
from fastimg import augment as a
steps = [a.Resize((9, 8), "bicubic"), a.RandomHorizontalFlip(1)]
steps += [a.ToDtype(numpy.float32, scale=True), a.Normalize(0.5, [1, 2, 4])]
store = fastimg.open({store.path!r})
loaders = [fastimg.Loader(store, 200, transform=steps, channels_first=on) for on in (False, True)]
numpy.savez({str(tmp_path / "out.npz")!r}, *[next(iter(loader))["image"] for loader in loaders])
""",
        without=["torch", "torchvision"],
    )
    steps = [
        T.Resize((9, 8), T.InterpolationMode.BICUBIC),
        T.RandomHorizontalFlip(1),
        T.ToTensor(),
        T.Normalize(0.5, [1, 2, 4]),
    ]
    expected = torch.stack([T.Compose(steps)(Image.fromarray(image)) for image in store["image"]])
    with np.load(tmp_path / "out.npz") as saved:
        assert_same(saved["arr_0"], expected.permute(0, 2, 3, 1))
        assert_same(saved["arr_1"], expected)


def test_a_stores_masks_follow_its_images(tmp_path, converted):
    files = image_array([encode(pixels(row, (12, 12))) for row in range(9)])
    store = converted(write_parquet(tmp_path / "a.parquet", pa.table({"image": files, "mask": files})))
    steps = [augment.ToDtype("float32"), augment.RandomCrop(8, padding=2), augment.RandomVerticalFlip()]
    batch = next(iter(Loader(store, 9, transform=steps)))
    assert (batch["mask"].dtype, batch["mask"].shape) == (np.uint8, (9, 8, 8))
    assert_same(batch["image"], batch["mask"].astype(np.float32))


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        "meta",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
    ],
)
@pytest.mark.parametrize("extra", [[], [torch.sqrt]])
def test_device(store, device, extra):
    dataset = FastImageDataset(store, transform=T.Compose([T.Resize(200), T.ToTensor(), *extra]))
    for ours, theirs in zip(list(Loader(dataset, 16, device=device)), Loader(dataset, 16), strict=True):
        assert [(one.device.type, one.shape) for one in ours] == [(device, one.shape) for one in theirs]
        assert device == "meta" or torch.equal(ours[0].cpu(), theirs[0])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"shuffle": "yes"},
        {"shuffle": True, "sampler": [0]},
        {"threads": 0},
        {"device": "nowhere"},
        {"transform": [T.ToTensor()]},
    ],
)
def test_bad_arguments(store, options):
    for source in (store, FastImageDataset(store)):
        with pytest.raises(fastimg.UsageError, match=next(iter(options))):
            Loader(source, **options)
