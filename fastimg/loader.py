"""`fastimg.Loader`: batches from threads, over a `Store` or a torch dataset."""

import secrets
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from fastimg.augment.builder import Step
from fastimg.augment.threads import allowed_threads
from fastimg.errors import UsageError
from fastimg.finalizers import keep_interrupt
from fastimg.loading import tasks
from fastimg.loading.background import Background
from fastimg.loading.chunks import exceeds_memory, warn_of_full_shuffle
from fastimg.loading.epochs import Passes, Position
from fastimg.loading.orders import FullShuffle, InOrder, Order, find_rank, mixed_seed
from fastimg.loading.prefetch import BatchSource, CollateFn, Job, prefetched
from fastimg.loading.store_source import StoreSource
from fastimg.loading.window import Window, WindowOrder
from fastimg.store.store import Store, fingerprint
from fastimg.units import require_int

if TYPE_CHECKING:
    from fastimg.torch.devices import Device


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
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        collate_fn: CollateFn | None = None,
        threads: int | None = None,
        prefetch: int | None = None,
        device: "Device | None" = None,
        transform: Sequence[Step] | None = None,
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
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise UsageError(
                "batch_sampler= takes the place of batch_size=, shuffle=, sampler= and drop_last="
            )
        if collate_fn is not None and not callable(collate_fn):
            raise UsageError(f"collate_fn must be a function, not {collate_fn!r:.80}")
        self.dataset = dataset
        self.batch_size = require_int("batch_size", batch_size)
        self.drop_last = drop_last
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn
        self._shuffle = shuffle
        self._window_size = chunks, memory
        self._threads = allowed_threads() if threads is None else require_int("threads", threads)
        self._prefetch = self._threads + 1 if prefetch is None else require_int("prefetch", prefetch)
        self._has_sampler = sampler is not None or batch_sampler is not None
        self._given_rank = (0, 1) if self._has_sampler else (rank, world_size)  # a sampler shards for itself
        self._pad = pad
        self._given_seed = None if seed is None else require_int("seed", seed, least=0)
        self._restored_seed: int | None = None
        self._passes = Passes()
        self._pools: weakref.WeakSet[Background] = weakref.WeakSet()
        self._array_options = transform, image, channels_first
        self._store_source: tuple[object, object, StoreSource] | None = None
        self._window: Window | None = None
        self._device = None
        if isinstance(dataset, Store):
            if device is not None:
                raise UsageError("device= needs torch: load a FastImageDataset instead of a Store")
            self._drawn_seed = secrets.randbits(62)
        else:
            from fastimg.torch import devices, generators

            if transform is not None or image is not None or channels_first:
                raise UsageError(
                    "transform=, image= and channels_first= are for a Store; set them on the dataset"
                )
            self._device = None if device is None else devices.checked_device(device)
            self._drawn_seed = generators.draw_seed() if seed is None else 0
        self._source()
        if world_size is not None:
            find_rank(rank or 0, world_size)
        self._update_window()
        if shuffle and self._window is None and (found := self._store_behind()):
            store, columns = found
            if exceeds_memory(store[name] for name in columns):
                warn_of_full_shuffle(store.path)

    def __len__(self) -> int:
        """Batches in a whole epoch, on this rank."""
        if self.batch_sampler is not None:
            return len(self.batch_sampler)  # type: ignore[arg-type]
        if self.sampler is not None:
            rows = len(self.sampler)  # type: ignore[arg-type]
        else:
            rank, world_size = find_rank(*self._given_rank)
            rows = Position(world_size=world_size).share(len(self.dataset), rank, self._pad)[1]
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for pool in list(self._pools):  # an earlier pass that was left unfinished
            pool.stop()
        rank, world_size = find_rank(*self._given_rank)
        self._update_window()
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
        self._tell_samplers(epoch)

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
        self._tell_samplers(position.epoch + position.ended)

    def _tell_samplers(self, epoch: int) -> None:
        for sampler in (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)

    def _settings(self) -> dict[str, Any]:
        order = self._shuffle
        if self._has_sampler:
            order = "sampler" if self.batch_sampler is None else "batch_sampler"
        self._update_window()
        window = (
            self._window.settings() if self._window and self._shuffle else {"chunks": None, "layout": None}
        )
        found = self._store_behind()
        return {
            "dataset": found and fingerprint(found[0]),
            "rows": len(self.dataset),
            "shuffle": order,
            **window,
        }

    def _seed(self, world_size: int) -> int:
        drawn = self._drawn_seed if world_size == 1 else 0  # ranks must agree on the order
        return next(seed for seed in (self._given_seed, self._restored_seed, drawn) if seed is not None)

    def _store_behind(self) -> tuple[Store, list[str]] | None:
        if isinstance(self.dataset, Store):
            return self.dataset, self.dataset.columns
        from fastimg.torch.loading import store_behind

        try:
            return store_behind(self.dataset, by_chunks=self._shuffle == "chunks")
        except UsageError:
            if self._shuffle == "chunks":
                raise
            return None

    def _update_window(self) -> None:
        """The dataset may have other rows than it had in the last epoch."""
        found = None if self._has_sampler or self._shuffle not in (False, "chunks") else self._store_behind()
        if found and self._shuffle:
            self._window = Window.reusing(self._window, *found, *self._window_size)
        elif found and "://" in found[0].path:  # only to download ahead
            window = Window.reusing(self._window, *found, 1, None)
            self._window = window if window.chunks.order is None else None
        else:
            self._window = None

    def _source(self) -> BatchSource:
        if not isinstance(self.dataset, Store):
            from fastimg.torch.loading import batch_source

            return batch_source(self.dataset, self.collate_fn, self._device)
        if self._store_source is None or self._store_source[:2] != (self.dataset, self.collate_fn):
            source = StoreSource(self.dataset, *self._array_options, self.collate_fn)
            self._store_source = self.dataset, self.collate_fn, source
        return self._store_source[2]

    def _batches(self, position: Position, rank: int) -> Iterator[Any]:
        threads = Background(self._threads, "fastimg-loader")
        self._pools.add(threads)
        jobs = self._jobs(position.on(position.world_size), rank)
        try:
            with closing(jobs), closing(prefetched(jobs, threads, self._prefetch)) as batches:
                yield from map(partial(self._counted, position), batches)
            position.ended = True
        except KeyboardInterrupt as interrupt:
            keep_interrupt(interrupt)

    def _counted(self, position: Position, batch: Any) -> Any:
        position.taken += self.batch_size  # 1 with a batch sampler, whose batches are counted
        return batch

    def _jobs(self, start: Position, rank: int) -> Generator[Job, None, None]:
        source, seed = self._source(), mixed_seed(self._seed(start.world_size), start.epoch)
        batching = self.batch_size, self.drop_last, source.batches_per_task
        if self.batch_sampler is not None:
            found = tasks.from_batch_sampler(self.batch_sampler, start.taken, seed, source.batches_per_task)
            yield from map(source.job, found)
        elif self.sampler is not None:
            yield from map(source.job, tasks.from_sampler(self.sampler, start.taken, seed, *batching))
        else:
            order = self._order(start, seed, self.batch_size * source.batches_per_task(self.batch_size))
            with closing(start.rows(order, len(self.dataset), rank, self._pad)) as rows:
                yield from map(source.job, tasks.from_order(rows, seed, *batching))

    def _order(self, start: Position, seed: int, task_rows: int) -> Order:
        if self._window is None:
            return FullShuffle(len(self.dataset), seed) if self._shuffle else InOrder()
        lag = (self._prefetch + 1) * task_rows
        return WindowOrder(self._window, seed if self._shuffle else None, start.first_world_size, lag)
