"""Batches of a torch dataset, for torch's `DataLoader` and for `Loader`."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from fastimg.augment.program import Allocate, Draws, Images, Program
from fastimg.augment.threads import allowed_threads
from fastimg.loading.buffers import Buffers
from fastimg.loading.chunks import exceeds_memory, warn_of_full_shuffle
from fastimg.loading.orders import mixed_seed, own_rank
from fastimg.loading.prefetch import batches_per_task
from fastimg.torch.collate import Batch
from fastimg.torch.columns import Cells
from fastimg.torch.pipeline import Pipeline, Work
from fastimg.torch.stack import Stack
from fastimg.torch.translate import TENSOR

if TYPE_CHECKING:
    from fastimg.torch.dataset import FastImageDataset

_buffers = Buffers()
_MOST_DIRECT_ROW_BYTES = 4096  # batches of larger rows gain more from recycled memory


class DatasetBatches:
    """Makes batches of a `FastImageDataset` as it is set up at this moment."""

    def __init__(self, dataset: "FastImageDataset", pipeline: Pipeline | None) -> None:
        self.dataset = dataset
        self.pipeline = pipeline
        self.allocate: Allocate = _buffers
        self.length = len(dataset)
        self.is_untransformed = not dataset._has_transforms()
        names = dataset._cells if dataset._as_dict else (dataset._image, dataset._target)
        self.cells: dict[str, Cells] = {name: dataset._cells[name] for name in names if name is not None}
        self._target_transform = dataset.target_transform if dataset._target is not None else None
        self._too_large = not dataset._read_by_chunks and exceeds_memory(dataset.store, list(self.cells))
        self._lone = len(self.cells) == 1 and not dataset._as_dict
        self._pair: list[Any] | None = None
        self._program: Program | None = None
        self._is_pair = self._target_transform is None and not dataset._as_dict and not self._lone
        if pipeline is None and self._is_pair:
            pair = [cells.as_collated() for cells in self.cells.values()]
            small = all(array is not None and array.strides[0] <= _MOST_DIRECT_ROW_BYTES for array in pair)
            self._pair = pair if small and dataset._image_type != "numpy" else None

    def fetch(self, rows: np.ndarray) -> Any:
        """What `__getitems__` returns: the samples, which `default_collate` can take whole."""
        if self._too_large and (rows[1:] < rows[:-1]).any():
            self._too_large = False
            warn_of_full_shuffle(self.dataset.store)
        if self._pair is not None:
            return Batch(rows, self.dataset.__getitem__, self._take_pair)
        places, done, pipeline = np.arange(len(rows)), {}, self.pipeline
        # One draw from torch's generator, so that manual_seed and worker seeds govern the batch.
        draws = Draws(draw_seed() ^ _salt(own_rank()) if pipeline and pipeline.is_random else 0, places, rows)
        if self._program is None and pipeline and self._is_pair:
            self._program = pipeline.only_program(rows[0])
        if self._program is not None:
            return self._fused_pair(self._program, draws)
        if pipeline is not None or self._target_transform is not None:
            done = self._finish(self._begin(Work(draws, _own_threads, self.allocate)))
        sample = partial(self._sample, rows, done)
        if self._lone and (done or self.dataset._image_type != "pil"):
            return list(map(sample, range(len(rows))))  # a real list, which torch.stack insists on
        return Batch(places, sample, lambda _: self._collated(rows, done))

    def batches_per_task(self, batch_size: int) -> int:
        if not self._needs_no_user_code() or not all(cells.is_dense for cells in self.cells.values()):
            return 1
        row_bytes = sum(cells.column.spec.data.row_bytes for cells in self.cells.values())
        made = self.pipeline.result_bytes() if self.pipeline else 0
        return batches_per_task(row_bytes * batch_size, made * batch_size)

    def prepare(self, draws: Draws, batch_size: int) -> list[Callable[[], Any]]:
        work = self._begin(Work(draws, None, self.allocate))
        if not self._needs_no_user_code() or (self.pipeline is not None and work.images is None):
            return [
                partial(self._finish_seeded, work, at, batch_size)
                for at in range(0, len(draws.rows), batch_size)
            ]
        whole = self._collated(draws.rows, self._finish(work))
        return [
            Ready(batch)
            for batch in ([whole] if len(draws.rows) <= batch_size else _split(whole, batch_size))
        ]

    def _take_pair(self, rows: np.ndarray) -> list[torch.Tensor]:
        """MNIST's case. Copying a batch empties the core's cache, so every call here costs as much as many rows."""
        images, targets = self._pair  # type: ignore[misc]
        return [torch.from_numpy(images.take(rows, 0)), torch.from_numpy(targets.take(rows, 0))]

    def _fused_pair(self, program: Program, draws: Draws) -> Batch:
        """The same short cut for transforms that one program runs."""
        (name, images), (_, targets) = self.cells.items()
        rows = draws.rows
        arrays = program.run(Images(*images.column.locate(rows)), draws, _own_threads, self.allocate)
        done = {name: Stack(arrays, program.result, TENSOR)}

        def whole(_: np.ndarray) -> Any:
            if isinstance(arrays, list):
                return self._collated(rows, done)
            return [torch.from_numpy(arrays), targets.collated(rows, self.allocate)]

        return Batch(draws.keys, partial(self._sample, rows, done), whole)

    def _needs_no_user_code(self) -> bool:
        return self._target_transform is None and (self.pipeline is None or self.pipeline.is_all_fused())

    def _begin(self, work: Work) -> Work:
        if self.pipeline is not None:
            self.pipeline.begin(work)
        return work

    def _finish(self, work: Work) -> dict[str, Any]:
        """The values of the columns that transforms have made."""
        done, target = {}, str(self.dataset._target)
        if self.pipeline is not None:
            self.pipeline.finish(work)
            done[str(self.dataset._image)] = work.images
            if work.targets is not None:
                done[target] = work.targets
        if self._target_transform is not None:
            done[target] = [
                self._target_transform(self.cells[target].own_value(row)) for row in work.draws.rows.tolist()
            ]
        return done

    def _finish_seeded(self, work: Work, start: int, batch_size: int) -> Any:
        draws = work.draws
        if len(draws.rows) > batch_size:  # nothing was begun, so the batches are still apart
            some = slice(start, start + batch_size)
            work = Work(Draws(draws.seed, draws.keys[some], draws.rows[some]), None, self.allocate)
        with seeded(work.draws):
            return self._collated(work.draws.rows, self._finish(work))

    def _sample(self, rows: np.ndarray, done: dict[str, Any], place: int) -> Any:
        row = int(rows[place])
        values = [
            done[name][place] if name in done else cells.own_value(row) for name, cells in self.cells.items()
        ]
        return self._shaped(tuple(values))

    def _collated(self, rows: np.ndarray, done: dict[str, Any]) -> Any:
        values = []
        for name, cells in self.cells.items():
            if name not in done:
                values.append(cells.collated(rows, self.allocate))
            elif isinstance(done[name], Stack) and (whole := done[name].whole()) is not None:
                values.append(whole)
            else:
                after = self.pipeline.last_label() if self.pipeline and cells.is_pixels else ""
                values.append(cells.collate(list(done[name]), rows, after))
        if self.dataset.channels_last:
            place = list(self.cells).index(str(self.dataset._image))
            if isinstance(values[place], torch.Tensor) and values[place].ndim == 4:
                values[place] = values[place].contiguous(memory_format=torch.channels_last)
        return self._shaped(values)

    def _shaped(self, values: Any) -> Any:
        if self.dataset._as_dict:
            return dict(zip(self.cells, values, strict=True))
        return values if len(values) > 1 else values[0]


class SampleBatches:
    """Any other dataset: its own code runs on the caller's thread, one sample at a time."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.allocate: Allocate | None = None

    def batches_per_task(self, batch_size: int) -> int:
        return 1

    def prepare(self, draws: Draws, batch_size: int) -> list[Callable[[], Any]]:
        return [partial(self._batch, draws)]

    def _batch(self, draws: Draws) -> Any:
        rows, fetch = draws.rows.tolist(), getattr(self.dataset, "__getitems__", None)
        with seeded(draws):
            return default_collate(fetch(rows) if fetch else [self.dataset[row] for row in rows])


class Ready:
    """A batch with nothing left to do."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __call__(self) -> Any:
        return self.batch


def _own_threads() -> int:
    worker = get_worker_info()
    return allowed_threads(worker.num_workers if worker else 1)


@cache
def _salt(rank: int) -> int:
    """Ranks often share one manual_seed."""
    return mixed_seed(rank)


def draw_seed() -> int:
    return torch.randint(2**62, ()).item()  # type: ignore[return-value]


@contextmanager
def seeded(draws: Draws) -> Iterator[None]:
    """Gives user code global generators that follow from the batch, and then gives the caller's back."""
    seed = mixed_seed(draws.seed, draws.keys[0])
    saved = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        random.setstate(saved[1])
        np.random.set_state(saved[2])


def _split(whole: Any, size: int) -> Any:
    if isinstance(whole, torch.Tensor):
        return whole.split(size)
    if isinstance(whole, dict):
        return [dict(zip(whole, batch, strict=True)) for batch in _split(list(whole.values()), size)]
    return list(map(list, zip(*(tensor.split(size) for tensor in whole), strict=True)))
