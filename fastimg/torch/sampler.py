"""`ChunkShuffleSampler`: the chunked shuffle, for torch's `DataLoader`."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from torch.utils.data import DistributedSampler

from fastimg.loading.chunk_shuffle import ChunkWindow, WindowOrder
from fastimg.loading.epochs import EpochTracker, Position
from fastimg.loading.orders import find_rank, mixed_seed
from fastimg.system.finalizers import keep_interrupt
from fastimg.system.units import require_int
from fastimg.torch.loader_source import store_behind


# Lightning and others shard again any sampler that is not a DistributedSampler, which would lose rows.
class ChunkShuffleSampler(DistributedSampler[int]):
    """A shuffle for a store that is larger than memory, as a sampler for torch's `DataLoader`.

    It reads whole chunks of about 2 MiB in a random order, holds a window of them in memory, and draws rows from
    that at random. Each pass is a new epoch, in which every row comes once. It shards itself among ranks, so don't
    pass it through anything that shards again.

    Args:
        dataset: A `Store`, a `FastImageDataset`, an `ImageFolder`, or a `Subset` of one.
        chunks: The size of the window, in chunks. Default: 256, about 512 MiB. It should hold at least three times
            the rows that the loader's workers prefetch.
        memory: The size of the window in bytes, or as a text such as "2GiB", in place of `chunks`.
        seed: With the epoch, it fixes the order.
        rank: This process's rank. Default: from `torch.distributed`, on first use.
        world_size: The number of ranks. Default: from `torch.distributed`, on first use.
        pad: Repeat a few rows, so that all ranks take the same number of steps. False is for evaluation.

    Example:
        sampler = fastimg.ChunkShuffleSampler(dataset, memory="2GiB", seed=0)
        images, labels = next(iter(DataLoader(dataset, batch_size=256, sampler=sampler)))
    """

    dataset: Any
    shuffle = True
    drop_last = False

    def __init__(
        self,
        dataset: Any,
        chunks: int | None = None,
        *,
        memory: int | str | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
    ) -> None:
        self.dataset = dataset
        self.seed = require_int("seed", seed, least=0)
        self._window_size = chunks, memory
        self._window = ChunkWindow(*store_behind(dataset, by_chunks=True), chunks, memory)
        self._given_rank = rank, world_size
        self._pad = pad
        self._tracker = EpochTracker()
        if world_size is not None:
            find_rank(rank or 0, world_size)

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This process's rank."""
        return find_rank(*self._given_rank)[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks."""
        return find_rank(*self._given_rank)[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """The rows of a whole epoch on this rank."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """The rows of a whole epoch on all ranks, with any padding."""
        return len(self) * self.num_replicas if self._pad else len(self.dataset)

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch of the latest pass, or the one that `set_epoch` or `load_state_dict` has since chosen."""
        return self._tracker.position.epoch

    def __len__(self) -> int:
        return Position(world_size=self.num_replicas).share(len(self.dataset), self.rank, self._pad)[1]

    def __iter__(self) -> "_Pass":
        self._update_window()
        if self._pad:  # evaluation doesn't mind the order
            self._window.check_balance(self.num_replicas)
        return _Pass(self, self._tracker.upcoming(self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without it, passes count up from 0.

        Args:
            epoch: A number from 0, the same on every rank. If a state of that epoch was just loaded, it is resumed.

        Example:
            sampler.set_epoch(3)
        """
        self._tracker.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the epoch has got, as a small dict that JSON can hold. It is the same on every rank.

        It counts the rows that were handed out. To allow for the batches that workers have fetched ahead, save and
        load it through torchdata's `StatefulDataLoader`.

        Example:
            first_row = next(iter(sampler))
            state = sampler.state_dict()
        """
        return self._tracker.position.state(self._settings())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next pass go on from a saved state, even on another number of ranks.

        Args:
            state: From `state_dict`. One from other data, or another seed or window, raises `UsageError`.

        Example:
            state = sampler.state_dict()
            sampler.load_state_dict(state)
        """
        self._update_window()
        self._window = self._window.resuming(state)
        self._tracker.restore(Position.from_state(state, self._settings()))

    def _update_window(self) -> None:
        """Called before each pass, as the dataset may have other rows than it had in the last."""
        self._window = ChunkWindow.reusing(
            self._window, *store_behind(self.dataset, by_chunks=True), *self._window_size
        )

    def _settings(self) -> dict[str, object]:
        return {
            "dataset": self._window.fingerprint,
            "rows": self._window.chunks.rows,
            "seed": self.seed,
            **self._window.settings(),
        }


class _Pass:
    """One epoch's iterator. Loaders make some that they never use, so the epoch begins only at the first row."""

    def __init__(self, sampler: ChunkShuffleSampler, position: Position) -> None:
        self._sampler = sampler
        self._position = position
        self._rows = _rows(sampler, position)

    def __iter__(self) -> Generator[int, None, None]:
        return self._rows

    def __next__(self) -> int:
        return next(self._rows)

    # torchdata keeps an iterator's state apart from its sampler's, and restores it last.
    def state_dict(self) -> dict[str, Any]:
        return self._position.state(self._sampler._settings())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler._window = self._sampler._window.resuming(state)
        self._position = Position.from_state(state, self._sampler._settings()).for_world_size(
            self._sampler.num_replicas
        )
        self._sampler._tracker.begin(self._position)
        self._rows = _rows(self._sampler, self._position)


def _rows(sampler: ChunkShuffleSampler, position: Position) -> Generator[int, None, None]:
    sampler._tracker.begin(position)
    chunks, window, seed = sampler._window.chunks, sampler._window, mixed_seed(sampler.seed, position.epoch)
    # How far the loader lags behind is unknown here, so chunks stay for a third of a window more.
    lag = chunks.rows * max(window.size // 3, 1) // max(len(chunks), 1)
    order = WindowOrder(window, seed, position.first_world_size, lag)
    try:
        with closing(position.rows(order, chunks.rows, sampler.rank, sampler._pad)) as blocks:
            for block in blocks:
                for row in block.tolist():
                    position.taken += 1
                    yield row
        position.ended = True
    except KeyboardInterrupt as interrupt:
        keep_interrupt(interrupt)
