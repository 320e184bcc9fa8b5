"""The chunked shuffle: coverage, its window, ranks and resuming."""

import copy
import gc
import itertools
import json
import os
import pickle
import random
import signal
import threading
import time
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import pixels, python, served_rows, varied
from torch.utils.data import DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import transforms as T

import fastimg
from fastimg import ChunkShuffleSampler, FastImageDataset, Loader
from fastimg.format import layout
from fastimg.loading import chunks as chunks_module

ROWS, CHUNK_ROWS = 403, 8


@pytest.fixture
def store(converted, small_shards):
    return converted({"image": [pixels(row) for row in range(ROWS)], "row": range(ROWS)})


@pytest.fixture
def dataset(store):
    return FastImageDataset(store, target="row", transform=T.RandomCrop(4))


@pytest.mark.parametrize("window", [1, 2, 5, 16, 1000])
def test_every_row_once_from_a_window_of_chunks(store, window):
    sampler = ChunkShuffleSampler(store, chunks=window, seed=1)
    epochs = [list(sampler) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    sampler.set_epoch(1)
    assert list(sampler) == epochs[1] != list(ChunkShuffleSampler(store, chunks=window, seed=2))
    for rows in epochs:
        assert sorted(rows) == list(range(len(sampler))) == list(range(ROWS))
        chunks = np.array(rows) // CHUNK_ROWS
        spans = [np.flatnonzero(chunks == chunk)[[0, -1]] for chunk in set(chunks)]
        in_use = [sum(first <= place <= last for first, last in spans) for place in range(ROWS)]
        assert min(window, 51) / 2 <= max(in_use) <= window


def test_the_window_by_memory_and_bad_arguments(store):
    assert list(ChunkShuffleSampler(store, memory="1KiB")) == list(ChunkShuffleSampler(store, chunks=4))
    mistakes = {
        "smaller than one chunk": {"memory": 100},
        "such as": {"memory": "lots"},
        "at least 1": {"chunks": 0},
        "not both": {"chunks": 1, "memory": "1GB"},
        "rank 2 is out of range": {"rank": 2, "world_size": 2},
    }
    for message, options in mistakes.items():
        for make in (
            ChunkShuffleSampler,
            lambda source, **options: Loader(source, shuffle="chunks", **options),
        ):
            with pytest.raises(fastimg.UsageError, match=message):
                make(store, **options)


def test_views_subsets_and_many_sizes(store, dataset, converted):
    chosen = np.random.default_rng(0).permutation(ROWS)[:300].tolist()
    for source in (
        dataset.select(chosen),
        Subset(dataset, chosen),
        Subset(Subset(dataset, chosen[::-1]), range(300)),
    ):
        for loader in (
            DataLoader(source, 7, sampler=ChunkShuffleSampler(source, 1)),
            Loader(source, 7, "chunks", chunks=1),
        ):
            rows = served_rows(loader)
            assert sorted(rows) == sorted(chosen)
            assert len(list(itertools.groupby(row // CHUNK_ROWS for row in rows))) == len(
                {row // CHUNK_ROWS for row in chosen}
            )
    columns = {
        "image": list(map(varied, range(90))),
        "frames": [[pixels(0)] * (row % 3) for row in range(90)],
        "text": ["é" * 99] * 90,
    }
    for source in (
        store.select(slice(13, 200)),
        store.select([]),
        converted(columns),
        converted(columns, columns=["text"]),
    ):
        assert sorted(ChunkShuffleSampler(source, 3)) == list(range(len(source)))


@pytest.mark.parametrize("extra", [0, 1])
def test_full_size_chunks_follow_huge_pages(converted, monkeypatch, extra):
    monkeypatch.setattr(layout, "SIZING", layout.Sizing(shard_bytes=9 << 20))
    images = [np.full((200 + row % 2 * extra, 170, 3), row, np.uint8) for row in range(250)]
    store = converted({"image": images, "row": range(250)})
    first_rows = chunks_module.Chunks(store, ["image"]).bounds[:-1]
    places = [
        (store[row]["image"].ctypes.data - store[0]["image"].ctypes.data) / 2**21 for row in first_rows[:4]
    ]
    assert places == pytest.approx([0, 1, 2, 3], abs=0.05)
    for view in (store, store.select(slice(7, 199)), store.select(np.arange(250)[::-3])):
        batches = list(Loader(view, 16, "chunks", chunks=2))
        assert sorted(served_rows(batches)) == sorted(view["row"])
        assert all(
            (image == row).all() for batch in batches for image, row in zip(*batch.values(), strict=True)
        )


def test_chunks_are_read_once_before_use_and_released_after(store, monkeypatch):
    held, reads, most = set(), Counter(), []
    monkeypatch.setattr(
        chunks_module,
        "page_in",
        lambda extent: (held.add(extent[1]), reads.update([extent[1]]), most.append(len(held))),
    )
    monkeypatch.setattr(chunks_module, "page_out", lambda extent: held.discard(extent[1]))
    monkeypatch.setattr(chunks_module, "_LOCAL_THREADS", 1)
    sampler = ChunkShuffleSampler(FastImageDataset(store, target=None), chunks=8)
    for row in sampler:
        assert row // CHUNK_ROWS * CHUNK_ROWS in held
    assert (len(reads), set(reads.values())) == (51, {1})
    assert max(most) <= 16

    rows = list(itertools.islice(sampler, 300))
    resumed, remaining = (
        ChunkShuffleSampler(FastImageDataset(store, target=None), chunks=8),
        set(range(ROWS)) - set(rows),
    )
    resumed.load_state_dict(sampler.state_dict())
    reads.clear()
    assert set(resumed) == remaining
    assert len(reads) <= len({row // CHUNK_ROWS for row in remaining}) + 4
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fastimg-reader")]


def test_a_hundred_million_rows_start_in_little_memory(store, monkeypatch):
    column = store["image"]
    huge = replace(column.spec, data=replace(column.spec.data, shape=(10**8, 6, 5), chunk_rows=700))
    monkeypatch.setattr(chunks_module, "page_in", lambda _: None)
    tracemalloc.start()
    try:
        sampler = ChunkShuffleSampler(
            fastimg.Store({"image": type(column)(column.files, huge)}, {}, "", "train")
        )
        rows = list(itertools.islice(sampler, 1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(sampler), len(set(rows)), peak < 30 << 20) == (10**8, 1000, True)


@pytest.mark.parametrize(("rows", "world_size"), [(ROWS, 4), (ROWS, 13), (11, 4), (2, 5)])
@pytest.mark.parametrize("pad", [True, False])
def test_ranks_share_the_rows_and_the_chunks(store, rows, world_size, pad):
    view = store.select(slice(rows))
    for make in (
        lambda **ranks: ChunkShuffleSampler(view, 4, **ranks),
        *(lambda how=how, **ranks: Loader(view, 1, how, **ranks) for how in ("chunks", True, False)),
    ):
        ranks = [make(rank=rank, world_size=world_size, pad=pad) for rank in range(world_size)]
        shares = [list(one) if isinstance(one, ChunkShuffleSampler) else served_rows(one) for one in ranks]
        everything = [row for share in shares for row in share]
        assert list(map(len, shares)) == list(map(len, ranks))
        assert set(everything) == set(range(rows))
        assert len(everything) - rows < (world_size if pad else 1)
        assert not pad or len(set(map(len, shares))) == 1
        if getattr(ranks[0], "_shuffle", None) is not True:
            assert (
                sum(len({row // CHUNK_ROWS for row in share}) for share in shares)
                < rows // CHUNK_ROWS + 1 + world_size
            )


@pytest.mark.parametrize("shuffle", ["chunks", True, False])
@pytest.mark.parametrize("taken", [0, 1, 17, 41])
def test_a_loader_resumes_with_the_same_batches(dataset, shuffle, taken):
    options = {"chunks": 6} if shuffle == "chunks" else {}
    first = Loader(dataset, 10, shuffle, **options)
    list(first)
    batches = iter(first)
    list(itertools.islice(batches, taken))
    state = json.dumps(first.state_dict())
    expected = [*batches, *first]
    second = Loader(dataset, 10, shuffle, threads=3, **options)
    second.load_state_dict(json.loads(state))
    second.set_epoch(1)
    torch.testing.assert_close([*second, *second], expected, rtol=0, atol=0)
    assert len(state) < 400
    second.load_state_dict(first.state_dict())  # saved between epochs
    torch.testing.assert_close(list(second), list(first), rtol=0, atol=0)


@pytest.mark.parametrize("shuffle", ["chunks", True, False])
def test_resuming_on_other_world_sizes_loses_no_row(store, shuffle):
    rng, options = random.Random(0), {"chunks": 5} if shuffle == "chunks" else {}
    for _ in range(12):
        state, seen, sizes = None, [], [rng.randint(1, 6) for _ in range(4)]
        for phase, world_size in enumerate(sizes):
            steps, counts = None if phase == 3 else rng.randrange(12), set()
            loaders = [
                Loader(store, 3, shuffle, seed=1, rank=rank, world_size=world_size, **options)
                for rank in range(world_size)
            ]
            for loader in loaders:
                if state:
                    loader.load_state_dict(state)
                batches = list(itertools.islice(loader, steps))
                seen += served_rows(batches)
                counts.add(len(batches))
            state = loaders[0].state_dict()
            assert len(counts) == 1
            if state["ended"]:
                break
        assert set(seen) == set(range(ROWS))
        assert len(seen) - ROWS < max(sizes)


@pytest.mark.filterwarnings("ignore::UserWarning:torchdata", "ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [5, 41, None])
def test_the_sampler_resumes_under_torchdata(dataset, workers, taken):
    def make():
        return StatefulDataLoader(dataset, 10, sampler=ChunkShuffleSampler(dataset, 6), num_workers=workers)

    first, second = make(), make()
    list(first)
    batches = iter(first)
    list(itertools.islice(batches, taken))
    second.load_state_dict(first.state_dict())
    expected = [served_rows(batches)] * (taken is not None) + [served_rows(first), served_rows(first)]
    assert [served_rows(second) for _ in expected] == expected


def test_a_state_from_elsewhere_is_refused(store):
    for make in (lambda source, **options: Loader(source, 2, "chunks", **options), ChunkShuffleSampler):
        state, other = make(store, seed=0).state_dict(), make(store.select(slice(None, None, -1)), seed=0)
        with pytest.raises(fastimg.UsageError, match=f"{state['dataset']}.*{other.state_dict()['dataset']}"):
            other.load_state_dict(state)
        with pytest.raises(fastimg.UsageError, match="seed=0.*seed=1"):  # noqa: RUF043
            make(store, seed=1).load_state_dict(state)
        with pytest.raises(fastimg.UsageError, match="not a state"):
            make(store, seed=0).load_state_dict({**state, "taken": -1})


def test_warnings(converted, monkeypatch):
    monkeypatch.setattr(layout, "SIZING", layout.Sizing(1500, 15000))
    columns = {"image": np.zeros((2000, 6, 5), np.uint8), "label": np.arange(2000) // 200}
    grouped, shuffled = converted(columns), converted(columns, shuffle=0)
    for make in (ChunkShuffleSampler, lambda store, chunks: Loader(store, 9, "chunks", chunks=chunks)):
        with pytest.warns(fastimg.DataWarning, match="lopsided.*--shuffle"):
            iter(make(grouped, 4))
        iter(make(grouped, 40)), iter(make(shuffled, 1))

    monkeypatch.setattr(chunks_module, "memory_bytes", lambda: 10_000)
    for run in (
        lambda: Loader(shuffled, 9, True),
        lambda: list(DataLoader(FastImageDataset(shuffled), 9, True)),
    ):
        with pytest.warns(fastimg.DataWarning, match="larger than .* memory.*ChunkShuffleSampler"):
            run()
    dataset = FastImageDataset(shuffled)
    list(DataLoader(dataset, 9))
    list(DataLoader(dataset, 9, sampler=ChunkShuffleSampler(dataset, 4)))


DISTRIBUTED = """
import json, torch, fastimg
from torch.utils.data import DataLoader

def loaders():
    whole = fastimg.FastImageDataset({path!r}, target="row")
    for dataset in (whole, whole.select(range(5))):  # the second has fewer chunks than ranks
        yield len(dataset), DataLoader(dataset, 16, sampler=fastimg.ChunkShuffleSampler(dataset, 4))
        yield len(dataset), fastimg.Loader(dataset, 16, "chunks", chunks=4)

def check(count, rows, world_size):
    shares = [None] * world_size
    torch.distributed.all_gather_object(shares, rows)
    everything = sum(shares, [])
    assert set(everything) == set(range(count)) and len(everything) < count + world_size, shares
    assert len(set(map(len, shares))) == 1

def plain(rank):
    made = list(loaders())  # before the process group exists
    torch.distributed.init_process_group("gloo", "file://{folder}/meet", rank=rank, world_size=3)
    for count, loader in made:
        check(count, [row for _, rows in loader for row in rows.tolist()], 3)
    torch.distributed.destroy_process_group()
    print("checked", flush=True)

def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, count):
            super().__init__()
            self.weight, self.count, self.epochs = torch.nn.Parameter(torch.ones(1)), count, []
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
        def on_train_epoch_start(self):
            self.epochs.append([])
        def training_step(self, batch):
            self.epochs[-1] += batch[1].tolist()
            return self.weight.sum()
        def on_train_epoch_end(self):
            check(self.count, self.epochs[-1], 2)
            assert self.count == 5 or self.epochs.count(self.epochs[-1]) == 1
            print("checked", flush=True)

    for count, loader in loaders():
        options = dict(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, barebones=True)
        lightning.Trainer(default_root_dir={folder!r}, **options).fit(Model(count), loader)

if __name__ == "__main__":
    {call}
"""


@pytest.mark.skipif(os.name != "posix", reason="forks")
@pytest.mark.parametrize(
    ("call", "checks"),
    [('torch.multiprocessing.start_processes(plain, nprocs=3, start_method="fork")', 3), ("lightning()", 16)],
)
def test_real_processes(store, tmp_path, call, checks):
    (tmp_path / "job.py").write_text(DISTRIBUTED.format(path=store.path, folder=str(tmp_path), call=call))
    code = f"import subprocess; sys.exit(subprocess.call([sys.executable, {str(tmp_path / 'job.py')!r}]))"
    loopback = {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
    }
    assert python(code, **loopback).count("checked") == checks


def test_the_rows_may_change_between_epochs(store, dataset):
    subset = Subset(dataset, list(range(100)))
    for loader in (Loader(subset, 10, "chunks"), DataLoader(subset, 10, sampler=ChunkShuffleSampler(subset))):
        for rows in (range(100), range(300), range(103, ROWS), range(5)):
            subset.indices = list(rows)
            assert (len(loader), sorted(served_rows(loader))) == (-(-len(rows) // 10), list(rows))
    loader = Loader(dataset, 10, "chunks")
    before = loader.state_dict()["dataset"]
    dataset.store = store.select(slice(50, 60))
    assert (sorted(served_rows(loader)), loader.state_dict()["dataset"] == before) == (
        list(range(50, 60)),
        False,
    )


def test_an_abandoned_iterator_leaves_a_live_passs_reading_alone(store, monkeypatch):
    sampler, gate, reads = (
        ChunkShuffleSampler(FastImageDataset(store, target=None), 32),
        threading.Event(),
        [],
    )
    monkeypatch.setattr(chunks_module, "_LOCAL_THREADS", 1)
    abandoned = iter(sampler)
    next(abandoned)
    time.sleep(0.1)  # lets its reading ahead finish
    needed, request = set(), chunks_module.Pager.request

    def slow_ahead(extent):
        reads.append(extent[1] // CHUNK_ROWS)
        assert len(reads) <= 20 or gate.wait(60)

    monkeypatch.setattr(chunks_module, "page_in", slow_ahead)
    monkeypatch.setattr(
        chunks_module.Pager, "request", lambda pager, chunk: (needed.add(chunk), request(pager, chunk))
    )
    sampler._window.resident.clear()
    live = iter(sampler)
    next(live)
    del abandoned
    gc.collect()
    gate.set()
    deadline = time.monotonic() + 20
    while set(reads) != needed and time.monotonic() < deadline:
        time.sleep(0.01)
    assert set(reads) == needed
    assert len(needed) > 22
    assert len(list(live)) == ROWS - 1


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_forked_child_goes_on_with_a_pass_and_starts_another(dataset):
    loader = Loader(dataset, 1, "chunks", chunks=4)
    batches = iter(loader)
    first = served_rows([next(batches)])
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            os._exit(
                not sorted(first + served_rows(batches)) == sorted(served_rows(loader)) == list(range(ROWS))
            )
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_used_loader_and_sampler_can_be_copied(dataset, duplicate):
    sampler = ChunkShuffleSampler(dataset, chunks=3)
    for loader in (Loader(dataset, 16, "chunks", chunks=3), DataLoader(dataset, 16, sampler=sampler)):
        assert sorted(served_rows(loader)) == list(range(ROWS))
        assert served_rows(duplicate(loader)) == served_rows(loader)


def test_the_sampler_has_distributed_samplers_attributes(dataset):
    ours = ChunkShuffleSampler(dataset, rank=1, world_size=3)
    theirs = torch.utils.data.DistributedSampler(dataset, rank=1, num_replicas=3)
    ours.set_epoch(4), theirs.set_epoch(4)
    for name in ("rank", "num_replicas", "num_samples", "total_size", "epoch"):
        assert getattr(ours, name) == getattr(theirs, name), name
