"""`fastimg.Loader`: batches from threads, over a `Store` or a torch dataset."""

import secrets
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from fastimg.access.store import Store
from fastimg.augment.builder import Step
from fastimg.errors import UsageError
from fastimg.loading import epochs
from fastimg.loading.chunk_shuffle import ChunkWindow, WindowOrder
from fastimg.loading.chunks import exceeds_memory, warn_of_full_shuffle
from fastimg.loading.epochs import EpochTracker, Position
from fastimg.loading.orders import FullShuffle, InOrder, Order, find_rank, mixed_seed
from fastimg.loading.prefetch import BatchJob, BatchSource, CollateFn, PrefetchLimit, prefetched
from fastimg.loading.store_source import StoreSource
from fastimg.store.base_store import fingerprint
from fastimg.system.finalizers import keep_interrupt
from fastimg.system.threads import Background, allowed_threads
from fastimg.system.units import require_int

if TYPE_CHECKING:
    from fastimg.torch.devices import Device


class Loader:
    """Makes batches on threads, in place of torch's `DataLoader`.

    It yields what `DataLoader` would for a torch dataset. For a `Store` it yields dicts of NumPy arrays, and needs
    no torch. Each pass is a new epoch, and a batch that you keep never changes. Where a batch needs your own code,
    such as a wrapper or a step that can't be fused, it is made on the caller's thread.

    Args:
        dataset: A `Store`, or any torch dataset with a length and indices.
        batch_size: The rows in a batch, on each rank.
        shuffle: True for a full shuffle. "chunks", for a store that is larger than memory, draws rows at random
            from a window of chunks that rolls through the store.
        chunks: The size of that window, in chunks of about 2 MiB. Default: 256.
        memory: The size of that window in bytes, or as a text such as "2GiB", in place of `chunks`.
        seed: Fixes the order and the augmentation, for any number of threads. Default: drawn from torch's
            generator for a dataset, and from the system for a `Store`. With several ranks, the order has seed 0,
            and the augmentation follows `torch.manual_seed`.
        drop_last: Leave out a last batch that is not full.
        sampler: Yields indices, in place of `shuffle`. It keeps its own order, and does its own sharding.
        batch_sampler: Yields lists of indices, in place of `batch_size`, `shuffle`, `sampler` and `drop_last`.
        collate_fn: Makes a batch from a list of samples. Over a `Store`, those are dicts.
        threads: How many threads make batches. Default: the cores that this process may use.
        prefetch: How many batches are made ahead; small ones count in groups of up to 16 MiB. Default:
            `threads + 1`, within 1 GiB.
        device: The torch device to move a dataset's batches to. For CUDA, it copies one batch ahead.
        transform: For a `Store`, a list of steps from `fastimg.augment`. A dataset has its own transform.
        image: For a `Store`, the column that the steps apply to, where there are several.
        channels_first: For a `Store`, gives images as `(B, C, H, W)`.
        rank: This process's rank. Default: from `torch.distributed`, on first use.
        world_size: The number of ranks that share each epoch. Default: from `torch.distributed`, on first use.
        pad: Repeat a few rows, so that all ranks take the same number of steps. False is for evaluation.

    Example:
        loader = fastimg.Loader(dataset, batch_size=256, shuffle=True, seed=0)
        images, labels = next(iter(loader))

        # Without torch:

        steps = [augment.RandomCrop(28, padding=4), augment.ToDtype("float32", scale=True)]
        batch = next(iter(fastimg.Loader(store, batch_size=256, shuffle=True, transform=steps)))
        images, labels = batch["image"], batch["label"]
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
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[Iterable[object]] | None = None,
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
        self._threads = None if threads is None else require_int("threads", threads)
        self._prefetch = None if prefetch is None else require_int("prefetch", prefetch)
        self._has_sampler = sampler is not None or batch_sampler is not None
        self._given_rank = (0, 1) if self._has_sampler else (rank, world_size)  # a sampler shards for itself
        self._pad = pad
        self._given_seed = None if seed is None else require_int("seed", seed, least=0)
        self._restored_seed: int | None = None
        self._tracker = EpochTracker()
        self._pools: weakref.WeakSet[Background] = weakref.WeakSet()
        self._array_options = transform, image, channels_first
        self._store_source: tuple[object, object, StoreSource] | None = None
        self._window: ChunkWindow | None = None
        self._device = None
        self._manual_seed: int | None = None
        if isinstance(dataset, Store):
            if device is not None:
                raise UsageError("device= needs torch: load a FastImageDataset instead of a Store")
            self._drawn_seed = secrets.randbits(62)
        else:
            from fastimg.torch import devices, loader_source

            if transform is not None or image is not None or channels_first:
                raise UsageError(
                    "transform=, image= and channels_first= are for a Store; set them on the dataset"
                )
            self._device = None if device is None else devices.checked_device(device)
            self._drawn_seed = loader_source.draw_seed() if seed is None else 0
            self._manual_seed = loader_source.manual_seed() if seed is None else None
        self._source()  # to refuse a bad dataset or transform now
        if world_size is not None:
            find_rank(rank or 0, world_size)
        self._update_window()
        if shuffle and self._window is None and (backing := self._store_behind()):
            store, columns = backing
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
        self._tracker.begin(self._tracker.upcoming(world_size))
        return self._batches(self._tracker.position, rank)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_pools": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _pools=weakref.WeakSet())

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, and tells any sampler. Without it, passes count up from 0.

        Args:
            epoch: A number from 0, the same on every rank. If a state of that epoch was just loaded, it is resumed.

        Example:
            loader.set_epoch(3)
        """
        self._tracker.set_epoch(epoch)
        self._tell_samplers(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the caller has got, as a small dict that JSON can hold. It is the same on every rank.

        Example:
            first_batch = next(iter(loader))
            state = loader.state_dict()
        """
        seed = self._seed(find_rank(*self._given_rank)[1])
        return self._tracker.position.state({**self._settings(), "seed": seed})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next pass go on from a saved state, with the batches and augmentation of an unbroken run.

        On another number of ranks, it shares out the rows that were left. A state that was saved after a pass had
        ended resumes at the next epoch.

        Args:
            state: From `state_dict`. One from other data, or another seed, shuffle or window, raises `UsageError`.

        Example:
            first_batch = next(iter(loader))
            state = loader.state_dict()
            loader.load_state_dict(state)
            second_batch = next(iter(loader))
        """
        seed = state.get("seed") if self._given_seed is None and isinstance(state, dict) else self._given_seed
        self._update_window()
        self._window = self._window and self._window.resuming(state)
        position = Position.from_state(state, {**self._settings(), "seed": seed})
        self._restored_seed = require_int("the state's seed", seed, least=0)
        self._tracker.restore(position)
        self._tell_samplers(position.epoch + position.ended)

    def _tell_samplers(self, epoch: int) -> None:
        for sampler in (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)

    def _settings(self) -> dict[str, object]:
        """What the order depends on, besides the seed."""
        order = self._shuffle
        if self._has_sampler:
            order = "sampler" if self.batch_sampler is None else "batch_sampler"
        self._update_window()
        window = (
            self._window.settings() if self._window and self._shuffle else {"chunks": None, "layout": None}
        )
        backing = self._store_behind()
        return {
            "dataset": backing and fingerprint(backing[0]),
            "rows": len(self.dataset),
            "shuffle": order,
            **window,
        }

    def _seed(self, world_size: int) -> int:
        drawn = self._drawn_seed if world_size == 1 else 0  # ranks must agree on the order
        return next(seed for seed in (self._given_seed, self._restored_seed, drawn) if seed is not None)

    def _store_behind(self) -> tuple[Store, list[str]] | None:
        """The store that has the dataset's rows, and the columns that are read. None for other datasets."""
        if isinstance(self.dataset, Store):
            return self.dataset, self.dataset.columns
        from fastimg.torch.loader_source import store_behind

        try:
            return store_behind(self.dataset, by_chunks=self._shuffle == "chunks")
        except UsageError:
            if self._shuffle == "chunks":
                raise
            return None

    def _update_window(self) -> None:
        """Called before each pass, as the dataset may have other rows than it had in the last."""
        may_have_window = not self._has_sampler and self._shuffle in (False, "chunks")
        backing = self._store_behind() if may_have_window else None
        if backing and self._shuffle:
            self._window = ChunkWindow.reusing(self._window, *backing, *self._window_size)
        elif backing and "://" in backing[0].path:  # only to download ahead
            window = ChunkWindow.reusing(self._window, *backing, 1, None, may_join=False)
            self._window = window if window.chunks.order is None else None
        else:
            self._window = None

    def _source(self) -> BatchSource:
        if not isinstance(self.dataset, Store):
            from fastimg.torch.loader_source import DatasetSource

            return DatasetSource(self.dataset, self.collate_fn)
        if self._store_source is None or self._store_source[:2] != (self.dataset, self.collate_fn):
            source = StoreSource(self.dataset, *self._array_options, self.collate_fn)
            self._store_source = self.dataset, self.collate_fn, source
        return self._store_source[2]

    def _batches(self, position: Position, rank: int) -> Iterator[object]:
        # Asked now, as ranks may have started since `__init__`.
        thread_count = self._threads or allowed_threads()
        source = self._source()
        threads, allocate = Background(thread_count, "fastimg-loader"), source.buffers.allocate
        self._pools.add(threads)
        if self._device is not None:
            from fastimg.torch import devices

            allocate = (
                partial(devices.pinned_bytes, self._device) if devices.is_gpu(self._device) else allocate
            )
        limit = PrefetchLimit(thread_count, self._prefetch, allocate)
        try:
            with ExitStack() as stack:
                jobs = stack.enter_context(
                    closing(self._jobs(source, limit, position.for_world_size(position.world_size), rank))
                )
                batches = stack.enter_context(closing(prefetched(jobs, threads, limit)))
                if self._device is not None:
                    batches = stack.enter_context(closing(devices.on_device(batches, self._device)))
                yield from map(partial(self._counted, position), batches)
            position.ended = True
        except KeyboardInterrupt as interrupt:
            keep_interrupt(interrupt)

    def _counted(self, position: Position, batch: object) -> object:
        position.taken += self.batch_size  # 1 with a batch sampler, whose batches are counted
        return batch

    def _jobs(
        self, source: BatchSource, limit: PrefetchLimit, start: Position, rank: int
    ) -> Generator[BatchJob, None, None]:
        job = partial(source.job, resources=limit.resources)
        seed = mixed_seed(self._seed(start.world_size), start.epoch)
        batching = self.batch_size, self.drop_last, source.batches_per_task
        if self.batch_sampler is not None:
            yield from map(
                job, epochs.from_batch_sampler(self.batch_sampler, start.taken, seed, source.batches_per_task)
            )
        elif self.sampler is not None:
            yield from map(job, epochs.from_sampler(self.sampler, start.taken, seed, *batching))
        else:
            task_rows = self.batch_size * source.batches_per_task(self.batch_size)
            order = self._order(start, seed, lag=(limit.max_ahead + 1) * task_rows)
            # Ranks may have different seeds, so the script's can't decide their common order. It decides the draws.
            if self._manual_seed is not None and self._seed(start.world_size) == 0:
                seed = mixed_seed(seed, self._manual_seed)
            with closing(start.rows(order, len(self.dataset), rank, self._pad)) as rows:
                yield from map(job, epochs.from_order(rows, seed, *batching))

    def _order(self, start: Position, seed: int, lag: int) -> Order:
        if self._window is None:
            return FullShuffle(len(self.dataset), seed) if self._shuffle else InOrder()
        return WindowOrder(self._window, seed if self._shuffle else None, start.first_world_size, lag)
