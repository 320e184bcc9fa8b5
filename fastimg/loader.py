"""`fastimg.Loader`: batches from threads, over a `Store` or a torch dataset."""

import itertools
import secrets
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from fastimg.augment.program import Draws
from fastimg.augment.threads import allowed_threads
from fastimg.errors import UsageError
from fastimg.loading.epochs import Position
from fastimg.loading.loop import BatchSource, Threads, prefetched
from fastimg.loading.orders import FullShuffle, InOrder, Order, find_rank, mixed_seed, regrouped
from fastimg.loading.pixels import StoreBatches
from fastimg.store.indexing import as_array, resolve_rows
from fastimg.store.store import Store
from fastimg.units import require_int


class Loader:
    """Yields what torch's `DataLoader` would for a dataset, and dicts of NumPy arrays for a `Store`.

    Each pass is a new epoch. docs/reference.md describes the arguments.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Any = None,
        threads: int | None = None,
        prefetch: int | None = None,
        device: Any = None,
        transform: Sequence[Any] | None = None,
        image: str | None = None,
        channels_first: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
    ) -> None:
        if shuffle not in (False, True):
            raise UsageError(f"shuffle must be True or False, not {shuffle!r}")
        if shuffle and sampler is not None:
            raise UsageError("give either shuffle= or sampler=, not both")
        self.dataset = dataset
        self.batch_size = require_int("batch_size", batch_size)
        self.drop_last = drop_last
        self.sampler = sampler
        self._shuffle = shuffle
        self._threads = allowed_threads() if threads is None else require_int("threads", threads)
        self._prefetch = self._threads + 1 if prefetch is None else require_int("prefetch", prefetch)
        self._given_rank = rank, world_size
        self._pad = pad
        self._given_seed = None if seed is None else require_int("seed", seed, least=0)
        self._position = Position()
        self._started = False
        """Whether an iterator has taken `_position`, so that the next pass is a new epoch."""
        self._pools: weakref.WeakSet[Threads] = weakref.WeakSet()
        self._store_batches: StoreBatches | None = None
        if isinstance(dataset, Store):
            if device is not None:
                raise UsageError("device= needs torch: load a FastImageDataset instead of a Store")
            self._store_batches = StoreBatches(dataset, transform, image, channels_first)
            self._drawn_seed = secrets.randbits(63)
        else:
            from fastimg.torch import batches, devices, loading

            if transform is not None or image is not None or channels_first:
                raise UsageError(
                    "transform=, image= and channels_first= are for a Store; set them on the dataset"
                )
            loading.unwrapped(dataset)
            self._device = None if device is None else devices.checked_device(device)
            self._drawn_seed = batches.draw_seed() if seed is None else 0
        if rank is not None and world_size is not None:
            find_rank(rank, world_size)

    def __len__(self) -> int:
        """Batches in a whole epoch, on this rank."""
        if self.sampler is not None:
            rows = len(self.sampler)
        else:
            rank, world_size = find_rank(*self._given_rank)
            rows = Position(world_size=world_size).share(len(self.dataset), rank, self._pad)[1]
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for pool in list(self._pools):  # an earlier pass that was left unfinished
            pool.stop()
        rank, world_size = find_rank(*self._given_rank)
        start = Position(self._position.epoch + 1) if self._started else self._position
        self._position, self._started = start.on(world_size), True
        return self._batches(self._position, rank)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pools": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pools=weakref.WeakSet())

    def set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next pass. Without it, passes count up from 0."""
        if self._started or self._position.epoch != epoch:
            self._position, self._started = Position(require_int("epoch", epoch, least=0)), False
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _seed(self, world_size: int) -> int:
        if self._given_seed is not None:
            return self._given_seed
        return self._drawn_seed if world_size == 1 else 0  # ranks must agree on the order

    def _source(self) -> BatchSource:
        if self._store_batches is not None:
            return self._store_batches
        from fastimg.torch.loading import batch_source

        return batch_source(self.dataset, self._device)

    def _batches(self, position: Position, rank: int) -> Iterator[Any]:
        source, threads = self._source(), Threads(self._threads, "fastimg-loader")
        self._pools.add(threads)
        size = self.batch_size * source.batches_per_task(self.batch_size)
        tasks = self._tasks(position.on(position.world_size), rank, size)
        batches = prefetched(source, tasks, self.batch_size, threads, self._prefetch)
        with closing(batches):
            yield from map(partial(self._counted, position), batches)
        if position is self._position:
            self._position, self._started = Position(position.epoch + 1), False

    def _counted(self, position: Position, batch: Any) -> Any:
        position.taken += self.batch_size
        return batch

    def _tasks(self, start: Position, rank: int, size: int) -> Iterator[Draws]:
        length, taken = len(self.dataset), start.taken
        seed = mixed_seed(self._seed(start.world_size), start.epoch)
        if self.sampler is None:
            order: Order = FullShuffle(length, seed) if self._shuffle else InOrder()
            blocks = regrouped(start.rows(order, length, rank, self._pad), size)
        else:
            indices = itertools.islice(self.sampler, taken, None)
            lists = iter(lambda: list(itertools.islice(indices, size)), [])
            blocks = (as_array(resolve_rows(some, length)) for some in lists)
        for rows in blocks:
            rows = rows[: len(rows) - len(rows) % self.batch_size] if self.drop_last else rows
            # A sampler may repeat a row, which must then be augmented anew.
            keys = rows if self.sampler is None else np.arange(taken, taken + len(rows)) + (rank << 48)
            taken += len(rows)
            if len(rows):
                yield Draws(seed, keys, rows)
