import gc
import itertools
import json
import random
import signal
import sys
import threading
import time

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
    served_rows,
    varied,
    write_parquet,
)
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)
from torchvision import transforms as T
from user_code import WithIndex

import fastimg
from fastimg import ChunkShuffleSampler, FastImageDataset, Loader, augment
from fastimg.system.threads import Background

ROWS = 103


@pytest.fixture
def store(tmp_path, converted, any_shards):
    table = hf_table([encode(pixels(row, (6, 5, 3))) for row in range(ROWS)], row=range(ROWS))
    return converted(write_parquet(tmp_path / "a.parquet", table))


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fastimg-loader")]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 10, ROWS, 200])
def test_every_row_once_with_its_own_pixels(store, batch_size, drop_last):
    loader = Loader(store, batch_size, shuffle=True, drop_last=drop_last)
    batches = list(loader)
    assert len(batches) == len(loader) == len(DataLoader(range(ROWS), batch_size, drop_last=drop_last))
    rows = served_rows(batches)
    assert len(rows) == len(set(rows)) == (ROWS // batch_size * batch_size if drop_last else ROWS)
    for batch in batches:
        assert_same(batch["image"], [pixels(row, (6, 5, 3)) for row in batch["row"]])
        assert_same(batch["label"], batch["row"] % 3)


def test_seeds_and_epochs(store):
    loaders = [Loader(store, 8, shuffle=True, seed=seed) for seed in (0, 0, 1)]
    first, again, other = ([tuple(served_rows(loader)) for _ in range(3)] for loader in loaders)
    assert first == again
    assert len({*first, *other}) == 6
    loaders[0].set_epoch(1)
    assert tuple(served_rows(loaders[0])) == first[1]
    assert served_rows(Loader(store, 8)) == list(range(ROWS))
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
    "middle",
    [[], [T.RandomPerspective(), lambda image: image.rotate(random.random() * np.random.rand() * 90)]],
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


@pytest.mark.parametrize("steps", [[], [lambda tensor: tensor]], ids=["the batch path", "the sample path"])
def test_ranks_follow_manual_seed_in_their_draws_and_share_one_order(store, steps):
    transform = T.Compose([T.RandomCrop(4), T.ToTensor(), *steps])

    def run(seed, rank):
        torch.manual_seed(seed)
        dataset = FastImageDataset(store, transform=transform, as_dict=True)
        (batch,) = Loader(dataset, ROWS, shuffle=True, rank=rank, world_size=2)
        return batch["row"].tolist(), batch["image"].tolist()

    (rows, images), (same_rows, other_images) = run(1, 0), run(2, 0)
    assert run(1, 0) == (rows, images)
    assert rows == same_rows and images != other_images
    assert {*rows, *run(2, 1)[0]} == set(range(ROWS))


def test_samplers(store):
    weights = (np.arange(ROWS) == 5).astype(float)
    dataset = FastImageDataset(store, transform=T.RandomResizedCrop(4), as_dict=True)
    loader = Loader(dataset, 8, sampler=WeightedRandomSampler(weights, 30))
    batches = list(loader)
    assert (len(loader), served_rows(batches)) == (4, [5] * 30)
    assert len({image.numpy().tobytes() for batch in batches for image in batch["image"]}) > 15
    assert served_rows(Loader(store, 2, sampler=torch.tensor([3, -1, 0]))) == [3, ROWS - 1, 0]
    with pytest.raises(IndexError, match=str(ROWS)):
        list(Loader(store, 2, sampler=[0, ROWS]))


def test_a_kept_batch_never_changes_and_a_dropped_one_is_reused(store, monkeypatch):
    monkeypatch.setattr(
        "fastimg.loading.batches._MAX_TASK_RESULT_BYTES", 4 << 20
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


def test_no_thread_is_left_behind(store, ctrl_c):
    loader = Loader(FastImageDataset(store, transform=T.Resize(600)), 4, threads=3)
    for _ in loader:
        assert loader_threads()
        break
    assert not loader_threads()

    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            signal.raise_signal(signal.SIGINT)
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
        {"batch_sampler": [[0]], "drop_last": True},
        {"collate_fn": "stack"},
        {"threads": 0},
        {"device": "nowhere"},
        {"transform": [T.ToTensor()]},
    ],
)
def test_bad_arguments(store, options):
    for source in (store, FastImageDataset(store)):
        with pytest.raises(fastimg.UsageError, match=next(iter(options))):
            Loader(source, **options)


def shuffled_batches(count):
    """A batch sampler that draws from every global generator, with batches of many sizes."""

    class Batches:
        def __len__(self):
            return count

        def __iter__(self):
            order = torch.randperm(ROWS).tolist()
            for number in range(count):
                yield random.sample(order, 1 + number % 5) + [np.random.randint(ROWS)] * 2

    return Batches()


def mixing(samples):
    images, labels = default_collate(samples)
    return images + torch.rand(1) + random.random(), labels


@pytest.mark.parametrize(
    "collate_fn", [None, default_collate, list, lambda samples: default_collate(samples[::-1])]
)
@pytest.mark.parametrize("kind", [FastImageDataset, WithIndex])
def test_batch_sampler_and_collate_fn_are_dataloaders(store, kind, collate_fn):
    dataset, batches = kind(store, transform=T.ToTensor()), list(shuffled_batches(9))
    for options in ({"batch_sampler": batches}, {"batch_size": 10}):
        ours, theirs = (make(dataset, collate_fn=collate_fn, **options) for make in (Loader, DataLoader))
        assert len(ours) == len(theirs)
        torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("collate_fn", [None, mixing])
@pytest.mark.parametrize(
    "make",
    [
        lambda dataset: dataset,
        lambda dataset: dataset + dataset,
        lambda dataset: dataset.with_transform(T.Compose([T.RandomPerspective(), dataset.transform])),
        lambda dataset: type("Own", (FastImageDataset,), {"__getitem__": noisy_item})(
            dataset.store, transform=dataset.transform
        ),
    ],
)
@pytest.mark.parametrize(
    "order", [{"batch_sampler": shuffled_batches(12)}, {"batch_size": 9, "shuffle": True}]
)
def test_seed_and_resume_hold_with_them(store, make, collate_fn, order):
    def loader(**options):
        dataset = FastImageDataset(store, transform=T.Compose([T.RandomCrop(3), T.ToTensor()]))
        torch.rand(random.randrange(1, 9))
        return Loader(make(dataset), collate_fn=collate_fn, **order, **options)

    whole, stopped, resumed = loader(seed=1, threads=1, prefetch=1), loader(seed=1), loader()
    expected = [list(whole) for _ in range(3)]
    assert not torch.equal(expected[0][0][0], expected[1][0][0])
    assert not torch.equal(expected[0][0][0], next(iter(loader(seed=2)))[0])
    before = [*stopped, *itertools.islice(stopped, 5)]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    torch.testing.assert_close(
        [*before, *resumed, *resumed], list(itertools.chain(*expected)), rtol=0, atol=0
    )


def noisy_item(self, index):
    image, label = FastImageDataset.__getitem__(self, index)
    return image + FastImageDataset.__getitem__(self, random.randrange(ROWS))[0], label


def test_a_batch_sampler_is_told_the_epoch_may_be_endless_and_is_checked(store):
    sampler = DistributedSampler(store, 2, 1)
    loader = Loader(store, batch_sampler=BatchSampler(sampler, 8, False))
    loader.set_epoch(3)
    assert (sampler.epoch, served_rows(loader)) == (3, list(sampler))
    endless = Loader(store, batch_sampler=([row % ROWS, 0] for row in itertools.count()))
    assert served_rows(itertools.islice(endless, 2)) == [0, 0, 1, 0]
    with pytest.raises(fastimg.UsageError, match="shuffle='batch_sampler'"):
        Loader(store).load_state_dict(loader.state_dict())
    for bad in ([[0], []], [1, 2]):
        with pytest.raises(fastimg.UsageError, match="lists of indices"):
            list(Loader(store, batch_sampler=bad))


def test_a_stores_collate_fn_gets_its_rows(tmp_path, converted):
    store = converted(numbered_parquet(tmp_path / "a.parquet", 5, make=varied))
    (rows,) = Loader(store, 5, transform=[augment.RandomVerticalFlip(1)], collate_fn=list)
    for number, row in enumerate(rows):
        assert_same(row["image"], varied(number)[::-1])
        assert (type(row["label"]), row["label"]) == (int, number % 3)


@pytest.mark.parametrize("make", [lambda dataset: dataset, lambda dataset: dataset + dataset])
@pytest.mark.parametrize("transform", [None, T.ToTensor()])
def test_small_batches_are_tensors_of_their_own(store, make, transform):
    for tensor in next(iter(Loader(make(FastImageDataset(store, transform=transform)), 4))):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        if tensor.is_floating_point():
            tensor += torch.zeros(1, requires_grad=True)
            tensor.sum().backward()


@pytest.mark.parametrize(
    "wrap", [lambda own: own, lambda own: Subset(own, range(ROWS)), lambda own: own + own]
)
def test_changes_to_the_dataset_take_effect_within_an_epoch(store, wrap, monkeypatch):
    monkeypatch.setattr("fastimg.loading.batches._MAX_TASK_BATCHES", 2)
    dataset = FastImageDataset(store, transform=T.Compose([T.Resize((9, 9)), T.ToTensor()]))
    batches = iter(Loader(wrap(dataset), 2, threads=1))
    for side, edit in (
        (4, lambda: setattr(dataset.transform.transforms[0], "size", (4, 4))),
        (3, lambda: setattr(dataset, "transform", T.Compose([T.CenterCrop(3), np.array]))),
    ):
        edit()
        assert [images.shape[2] for images, _ in itertools.islice(batches, 12)][-4:] == [side] * 4
    dataset.store = store.select([0])
    with pytest.raises(IndexError):
        list(batches)


def test_ctrl_c_is_not_lost_while_a_broken_loop_waits_for_its_threads(store, ctrl_c, monkeypatch):
    stop = Background.stop

    def interrupted(pool):
        stop(pool)
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    chunked = ChunkShuffleSampler(store)
    for loader in (Loader(store), Loader(store, shuffle="chunks"), DataLoader(range(ROWS), sampler=chunked)):
        with pytest.raises(KeyboardInterrupt):
            for _ in loader:
                monkeypatch.setattr(Background, "stop", interrupted)
                break
            for _ in range(1000):
                time.sleep(0.01)


def test_dropping_a_batch_or_a_store_runs_no_python_that_could_swallow_ctrl_c(store):
    cached = fastimg.load({"image": [pixels(0)] * 9}, progress=False)
    held = [next(iter(DataLoader(FastImageDataset(store, transform=T.Resize(600)), 4))), cached.select([0])]
    held += next(iter(DataLoader(FastImageDataset(store, transform=T.Resize(600)), 4, num_workers=1)))
    del cached
    calls = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    held.clear()
    sys.setprofile(None)
    assert calls == []
