"""Batches from `DataLoader` workers: not copied, recycled, unchanged while they are kept, and never leaked."""

import gc
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from helpers import REPO, mapped_slots
from sample_stores import labelled_store
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision.transforms import v2
from user_code import WithIndex, mapping_of, no_collate, stacking_collate, with_address

from fastimg import FastImageDataset
from fastimg.loading import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ROWS = 64
STEPS = T.Compose([T.Resize((40, 40)), T.ToTensor()])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return labelled_store(tmp_path_factory.mktemp("workers"), ROWS, (9, 7, 3))


@pytest.fixture
def dataset(store):
    return FastImageDataset(store, transform=STEPS)


@pytest.fixture(scope="module")
def expected(store):
    return torch.stack([image for image, _ in FastImageDataset(store, transform=STEPS)])


def traces():
    watchers = [thread for thread in threading.enumerate() if thread.name == "fastimg-worker-watch"]
    return mapped_slots(), watchers


def assert_nothing_is_left():
    deadline = time.monotonic() + 20
    while gc.collect() >= 0 and any(traces()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert traces() == (set(), [])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize("persistent", [False, True])
def test_batches_are_not_copied_and_kept_ones_never_change(dataset, expected, method, persistent):
    options = {"multiprocessing_context": method, "persistent_workers": persistent, "timeout": 200}
    count = 1 if method != "fork" and not persistent else 2  # each takes seconds to import torch
    loader = DataLoader(dataset, 2, shuffle=True, num_workers=count, collate_fn=with_address, **options)
    kept, used = [], set()
    for _ in range(2):
        for number, (images, labels, workers_mapping) in enumerate(loader):
            assert torch.equal(images, expected[labels])
            assert workers_mapping == mapping_of(images)
            assert "memfd:fastimg" in workers_mapping
            used.add(workers_mapping)
            if number in (1, 6, 11):
                piece = {1: images, 6: images[1, 2].numpy(), 11: images.detach()[:, :, 3]}[number]
                kept.append((piece, np.asarray(piece).copy()))
    del loader, images, piece
    assert len(used) < 32  # of 64 batches
    assert all(np.array_equal(*pair) for pair in kept)
    del kept
    assert_nothing_is_left()


@pytest.mark.parametrize(
    "make",
    [
        lambda store: FastImageDataset(store.select([0, 1] * 300)),
        lambda store: FastImageDataset(store, transform=STEPS, target=None),
        lambda store: FastImageDataset(store, transform=STEPS, as_dict=True, channels_last=True),
        lambda store: FastImageDataset(store, transform=T.Compose([STEPS, torch.sqrt])),
        lambda store: FastImageDataset(store, transform=T.Compose([T.Pad(-1), STEPS])),
        lambda store: FastImageDataset(
            store, transform=v2.Compose([v2.Resize(40), v2.ToImage(), v2.ToDtype(torch.bfloat16)])
        ),
        lambda store: FastImageDataset(store, transform=STEPS) + FastImageDataset(store, transform=STEPS),
        lambda store: WithIndex(store, transform=STEPS),
    ],
)
def test_every_kind_of_batch_arrives_whole(store, make):
    dataset = make(store)
    size = len(dataset) // 3
    ours, theirs = (list(DataLoader(dataset, size, num_workers=count)) for count in (2, 0))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    images = (
        ours[0] if isinstance(ours[0], torch.Tensor) else ours[0]["image" if isinstance(ours[0], dict) else 0]
    )
    assert "memfd:fastimg" in mapping_of(images)


def unusual(batch):
    images, labels = default_collate(batch)
    large = torch.arange(1e5)
    return {
        "twice": (images, images[1:, 0].mT),
        "weights": torch.ones(3, requires_grad=True),
        "sparse": labels.to_sparse(),
        "conjugate": (images + 1j).conj(),
        "empty": images[:0],
        "small view": large[5:7],
        "flags": labels > 3,
        "number": labels.sum(),
    }


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("collate_fn", [no_collate, stacking_collate, unusual])
def test_whatever_a_collate_fn_returns_arrives(dataset, collate_fn):
    ours, theirs = (
        list(DataLoader(dataset, 8, num_workers=count, collate_fn=collate_fn)) for count in (2, 0)
    )
    torch.testing.assert_close(
        ours, [list(one) if collate_fn is no_collate else one for one in theirs], rtol=0, atol=0
    )


def test_they_are_ordinary_tensors(dataset, expected):
    batches = iter(DataLoader(dataset, 8, num_workers=1))
    images, labels = next(batches)
    assert (type(images), images._base, images.is_contiguous()) == (torch.Tensor, None, True)
    torch.save((images, labels), file := io.BytesIO())
    assert file.tell() < 1.1 * images.nbytes

    array = images.numpy()
    images.share_memory_()  # as sending it on does. That moves the storage, and leaves the array behind
    images += torch.ones(1, requires_grad=True)
    images.sum().backward()
    labels += 1
    for _ in batches:
        pass
    assert np.array_equal(array, expected[:8])


def test_the_pinning_thread_lets_go_of_its_slots(dataset, expected, monkeypatch):
    """With no accelerator, torch's own thread runs with a copy in place of pinning."""
    if not torch.accelerator.is_available():
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cpu"))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    loader = DataLoader(dataset, 2, num_workers=2, pin_memory=True, persistent_workers=True)
    kept = [images for _ in range(2) for images, _ in loader]
    assert 0 < len(mapped_slots()) <= 12
    assert not any("memfd" in mapping_of(images) for images in kept)
    assert torch.equal(torch.cat(kept), torch.cat([expected] * 2))


def test_a_forked_childs_batch_never_changes(dataset, expected):
    batches = iter(DataLoader(dataset, 2, num_workers=1))
    for_child, for_parent = next(batches)[0], next(batches)[0]
    reading, writing = os.pipe()
    if not (child := os.fork()):
        del for_parent
        os.read(reading, 1)
        os._exit(not np.array_equal(for_child, expected[:2]))
    del for_child
    for _ in batches:
        pass
    os.write(writing, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(for_parent, expected[2:4])
    os.close(reading), os.close(writing)


@pytest.mark.parametrize("ending", ["break", "kill"])
def test_nothing_is_left_behind(dataset, expected, ending):
    assert_nothing_is_left()
    batches = iter(DataLoader(dataset, 2, num_workers=2))
    kept = [next(batches)[0] for _ in range(3)][1]
    if ending == "kill":
        with pytest.raises(RuntimeError, match="worker"):
            os.kill(batches._workers[0].pid, signal.SIGKILL)
            list(batches)
    del batches
    assert torch.equal(kept, expected[2:4])
    del kept
    assert_nothing_is_left()


def test_keeping_many_batches_takes_few_files_and_the_memory_comes_back(store, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_AGE", 16)
    dataset = FastImageDataset(store.select(list(range(ROWS)) * 4), transform=STEPS)
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    files = len(os.listdir("/proc/self/fd"))
    kept = list(loader)
    assert len(mapped_slots()) >= len(kept) == 128
    assert len(os.listdir("/proc/self/fd")) < files + 20
    assert len(os.listdir(f"/proc/{loader._iterator._workers[0].pid}/fd")) < files + 50
    del kept
    for _ in loader:
        pass
    assert len(mapped_slots()) < 12


def test_without_memfds_torch_copies_them(dataset, expected, monkeypatch):
    def refuse(_):
        raise PermissionError("as under a seccomp filter")

    monkeypatch.setattr(memory, "_new_memfd", refuse)
    images = [images for images, _ in DataLoader(dataset, 8, num_workers=2)]
    assert torch.equal(torch.cat(images), expected)
    assert "memfd" not in mapping_of(images[0])


def test_a_64_mb_dev_shm_is_enough(store):
    mounting = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    mounting += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    try:
        subprocess.run([*mounting, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a mount namespace")
    code = f"""
import fastimg, torch
from user_code import *
from torchvision import transforms as T
steps = T.Compose([T.Resize((320, 320)), T.ToTensor()])
plain, subclass = (kind({store.path!r}, transform=steps) for kind in (fastimg.FastImageDataset, WithIndex))
for dataset, collate_fn in ((plain, None), (plain, stacking_collate), (subclass, None), (plain + plain, None)):
    for images, *_ in torch.utils.data.DataLoader(dataset, 64, num_workers=2, collate_fn=collate_fn, timeout=100):
        assert images.nbytes > 64 << 20 and torch.equal(images[5], plain[5][0])
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (REPO / "tests/support", REPO)))}
    done = subprocess.run(
        [*mounting, sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
