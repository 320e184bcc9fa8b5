"""`Loader(device=)` and its prefetching. A stand-in for CUDA notes the calls, so that these run without a GPU."""

import contextlib
import dataclasses
import types
import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from helpers import pixels
from torchvision import transforms

import fastimg
from fastimg.loading import prefetch
from fastimg.torch import devices


@pytest.fixture
def dataset(converted):
    store = converted({"image": [pixels(row, (16, 16, 3)) for row in range(40)], "label": list(range(40))})
    return fastimg.FastImageDataset(store, transform=transforms.ToTensor())


@pytest.fixture
def cuda(monkeypatch):
    """Tensors go to the meta device. `cuda.sent` has a weak reference to each."""
    seen = types.SimpleNamespace(streams=[], sent=[], calls=[])

    class Stream:
        def __init__(self, _):
            seen.streams.append(self)

        def record_event(self):
            return self

        def synchronize(self):
            seen.calls.append("wait")

    def to(tensor, *arguments, real=torch.Tensor.to, **options):
        result = real(tensor, *arguments, **options)
        if options.get("non_blocking") and tensor.ndim == 4:
            seen.calls.append("send")
            seen.sent.append(weakref.ref(result))
        return result

    monkeypatch.setattr(devices, "is_gpu", lambda _: True)
    monkeypatch.setattr(devices, "pinned_bytes", lambda _, size: np.empty(size, np.uint8))
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    for name in ("device", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda tensor, _: seen.calls.extend(["record"] * (tensor.ndim == 4))
    )
    devices._stream.cache_clear()
    yield seen
    devices._stream.cache_clear()


def test_one_stream_and_two_batches_on_the_device(dataset, cuda):
    loader = fastimg.Loader(dataset, 4, device="meta", threads=64)
    for _ in range(3):
        for images, labels in loader:
            assert images.is_meta and labels.is_meta
            assert sum(tensor() is not None for tensor in cuda.sent) <= 2
    assert (len(cuda.streams), len(cuda.sent)) == (1, 30)
    assert cuda.calls[:7] == ["send", "send", "wait", "record", "send", "wait", "record"]


def test_an_error_comes_after_the_batches_before_it(dataset, cuda):
    def collate(samples):
        assert samples[0][1] < 8, "the third"
        return torch.utils.data.default_collate(samples)

    loader = fastimg.Loader(dataset, 4, device="meta", collate_fn=collate)
    batches = iter(loader)
    assert len([next(batches), next(batches)]) == 2
    with pytest.raises(AssertionError, match="the third"):
        next(batches)


@dataclasses.dataclass(frozen=True)
class Pair:
    images: torch.Tensor


@pytest.mark.parametrize("kind", [dict, UserDict, types.MappingProxyType, "BatchFeature"])
def test_any_mapping_is_moved(dataset, kind):
    if kind == "BatchFeature":
        from transformers import BatchFeature as kind

    def collate(samples):
        return kind({"x": samples[0][0], "inner": [Pair(samples[0][0])], "name": "a"})

    batch = next(iter(fastimg.Loader(dataset, 4, device="meta", collate_fn=collate)))
    assert type(batch) is kind and batch["name"] == "a"
    assert batch["x"].is_meta and batch["inner"][0].images.is_meta


def test_prefetching_is_bounded_in_bytes(dataset, monkeypatch):
    batch_bytes, drawn = 2 * 3 * 16 * 16 * 4, []
    monkeypatch.setattr(prefetch, "_MAX_PREFETCHED_BYTES", 4 * batch_bytes)
    monkeypatch.setattr("fastimg.torch.loader_source.DatasetSource.batches_per_task", lambda *_: 1)

    def batches():
        for start in range(0, 40, 2):
            drawn.append(start)
            yield [start, start + 1]

    ahead = [
        len(drawn) - taken
        for taken, _ in enumerate(fastimg.Loader(dataset, batch_sampler=batches(), threads=64), 1)
    ]
    assert max(ahead) == 4
