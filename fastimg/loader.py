"""`fastimg.Loader`: batches from threads, over a `Store` or a torch dataset."""

import itertools
import secrets
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastimg.augment.program import Draws
from fastimg.augment.threads import allowed_threads
from fastimg.errors import UsageError
from fastimg.loading.batches import StoreBatches
from fastimg.loading.chunks import exceeds_memory, warn_of_full_shuffle
from fastimg.loading.epochs import Passes, Position
from fastimg.loading.orders import FullShuffle, InOrder, Order, find_rank, mixed_seed, own_rank, regrouped
from fastimg.loading.prefetch import BatchSource, Threads, prefetched
from fastimg.loading.window import Window, WindowOrder
from fastimg.store.indexing import as_array, resolve_rows
from fastimg.store.store import Store, fingerprint
from fastimg.units import require_int


class Loader:
    """Yields what torch's `DataLoader` would for a dataset, and dicts of NumPy arrays for a `Store`.

    Each pass is a new epoch. docs/reference.md describes the arguments.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | str = False,
        *,
        chunks: int | None = None,
        memory: int | str | None = None,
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
        if shuffle not in (False, True, "chunks"):
            raise UsageError(f'shuffle must be True, False or "chunks", not {shuffle!r}')
        if shuffle != "chunks" and (chunks is not None or memory is not None):
            raise UsageError('chunks= and memory= size the window of shuffle="chunks"')
        if shuffle and sampler is not None:
            raise UsageError("give either shuffle= or sampler=, not both")
        self.dataset = dataset
        self.batch_size = require_int("batch_size", batch_size)
        self.drop_last = drop_last
        self.sampler = sampler
        self._shuffle = shuffle
        self._threads = allowed_threads() if threads is None else require_int("threads", threads)
        self._prefetch = self._threads + 1 if prefetch is None else require_int("prefetch", prefetch)
        self._given_rank = (rank, world_size) if sampler is None else (0, 1)  # a sampler shards for itself
        self._pad = pad
        self._given_seed = None if seed is None else require_int("seed", seed, least=0)
        self._passes = Passes()
        self._pools: weakref.WeakSet[Threads] = weakref.WeakSet()
        self._store_batches: StoreBatches | None = None
        if isinstance(dataset, Store):
            if device is not None:
                raise UsageError("device= needs torch: load a FastImageDataset instead of a Store")
            self._store_batches = StoreBatches(dataset, transform, image, channels_first)
            self._drawn_seed = secrets.randbits(62)
            self._store: Store | None = dataset
            columns = dataset.columns
        else:
            from fastimg.torch import batches, devices, loading

            if transform is not None or image is not None or channels_first:
                raise UsageError(
                    "transform=, image= and channels_first= are for a Store; set them on the dataset"
                )
            loading.unwrapped(dataset)
            self._device = None if device is None else devices.checked_device(device)
            self._drawn_seed = batches.draw_seed() if seed is None else 0
            try:
                self._store, columns = loading.store_behind(dataset)
            except UsageError:
                if shuffle == "chunks":
                    raise
                self._store = None
            if shuffle == "chunks":
                loading.note_chunked(dataset)
        if world_size is not None:
            find_rank(rank or 0, world_size)
        self._restored_seed: int | None = None
        self._window: Window | None = None
        if self._store is not None and sampler is None:
            self._window = _window_for(self._store, columns, shuffle, chunks, memory)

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
        if self._window is not None and self._shuffle and self._pad:
            self._window.check_balance(world_size)
        self._passes.begin(self._passes.upcoming(world_size))
        return self._batches(self._passes.position, rank)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pools": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pools=weakref.WeakSet())

    def set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next pass. Without it, passes count up from 0."""
        self._passes.set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that says how far the caller has got. It is the same on every rank."""
        seed = self._seed(find_rank(*self._given_rank)[1])
        return self._passes.position.state({**self._settings(), "seed": seed})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from `state`, even on another number of ranks."""
        seed = state.get("seed") if self._given_seed is None and isinstance(state, dict) else self._given_seed
        position = Position.from_state(state, {**self._settings(), "seed": seed})
        self._restored_seed = require_int("the state's seed", seed, least=0)
        self._passes.restore(position)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(position.epoch + position.ended)

    def _settings(self) -> dict[str, Any]:
        order = "sampler" if self.sampler is not None else self._shuffle
        window = (
            self._window.settings() if self._window and self._shuffle else {"chunks": None, "layout": None}
        )
        return {"dataset": self._dataset_key, "rows": len(self.dataset), "shuffle": order, **window}

    @cached_property
    def _dataset_key(self) -> str | None:
        return None if self._store is None else fingerprint(self._store)

    def _seed(self, world_size: int) -> int:
        drawn = self._drawn_seed if world_size == 1 else 0  # ranks must agree on the order
        return next(seed for seed in (self._given_seed, self._restored_seed, drawn) if seed is not None)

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
        with closing(tasks), closing(batches):
            yield from map(partial(self._counted, position), batches)
        position.ended = True

    def _counted(self, position: Position, batch: Any) -> Any:
        position.taken += self.batch_size
        return batch

    def _tasks(self, start: Position, rank: int, size: int) -> Generator[Draws, None, None]:
        length, taken = len(self.dataset), start.taken
        seed = mixed_seed(self._seed(start.world_size), start.epoch)
        if self.sampler is None:
            if self._window is not None:
                lag = (self._prefetch + 1) * size
                order: Order = WindowOrder(
                    self._window, seed if self._shuffle else None, start.first_world_size, lag
                )
            else:
                order = FullShuffle(length, seed) if self._shuffle else InOrder()
            blocks = regrouped(start.rows(order, length, rank, self._pad), size)
        else:
            indices = itertools.islice(self.sampler, taken, None)
            lists = iter(lambda: list(itertools.islice(indices, size)), [])
            blocks = (as_array(resolve_rows(some, length)) for some in lists)
        for rows in blocks:
            rows = rows[: len(rows) - len(rows) % self.batch_size] if self.drop_last else rows
            # A sampler may repeat a row, which must then be augmented anew.
            keys = rows if self.sampler is None else np.arange(taken, taken + len(rows)) + (own_rank() << 48)
            taken += len(rows)
            if len(rows):
                yield Draws(seed, keys, rows)


def _window_for(
    store: Store, columns: list[str], shuffle: bool | str, chunks: Any, memory: Any
) -> Window | None:
    if shuffle == "chunks":
        return Window(store, columns, chunks, memory)
    if shuffle and exceeds_memory(store, columns):
        warn_of_full_shuffle(store)
    if not shuffle and "://" in store.path:  # only to download ahead
        window = Window(store, columns, 1)
        return window if window.chunks.order is None else None
    return None
