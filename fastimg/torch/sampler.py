"""`ChunkShuffleSampler`: the chunked shuffle, for torch's `DataLoader`."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from torch.utils.data import DistributedSampler

from fastimg.finalizers import keep_interrupt
from fastimg.loading.epochs import Passes, Position
from fastimg.loading.orders import find_rank, mixed_seed
from fastimg.loading.window import Window, WindowOrder
from fastimg.torch.loading import store_behind
from fastimg.units import require_int


# Lightning and others shard again any sampler that is not a DistributedSampler, which would lose rows.
class ChunkShuffleSampler(DistributedSampler[int]):
    """Draws rows at random from a window of chunks that rolls through the store, and reads ahead of it.

    Each pass is a new epoch. docs/large-data.md describes the arguments.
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
        self._window = Window(*store_behind(dataset, by_chunks=True), chunks, memory)
        self._given_rank = rank, world_size
        self._pad = pad
        self._passes = Passes()
        if world_size is not None:
            find_rank(rank or 0, world_size)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return find_rank(*self._given_rank)[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return find_rank(*self._given_rank)[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self) * self.num_replicas if self._pad else len(self.dataset)

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self._passes.position.epoch

    def __len__(self) -> int:
        return Position(world_size=self.num_replicas).share(len(self.dataset), self.rank, self._pad)[1]

    def __iter__(self) -> "_Pass":
        self._update_window()
        if self._pad:  # evaluation doesn't mind the order
            self._window.check_balance(self.num_replicas)
        return _Pass(self, self._passes.upcoming(self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._passes.position.state(self._settings())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._update_window()
        self._passes.restore(Position.from_state(state, self._settings()))

    def _update_window(self) -> None:
        """The dataset may have other rows than it had in the last epoch."""
        self._window = Window.reusing(
            self._window, *store_behind(self.dataset, by_chunks=True), *self._window_size
        )

    def _settings(self) -> dict[str, Any]:
        return {
            "dataset": self._window.fingerprint,
            "rows": self._window.chunks.rows,
            "seed": self.seed,
            **self._window.settings(),
        }


class _Pass:
    """Loaders make iterators that they never use, so an epoch counts as begun only at its first row."""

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
        self._position = Position.from_state(state, self._sampler._settings()).on(self._sampler.num_replicas)
        self._sampler._passes.begin(self._position)
        self._rows = _rows(self._sampler, self._position)


def _rows(sampler: ChunkShuffleSampler, position: Position) -> Generator[int, None, None]:
    sampler._passes.begin(position)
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
