"""Where a rank is in its epochs, in a form that a checkpoint can hold, and cutting an epoch into tasks."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastimg.augment.plan import Request
from fastimg.errors import UsageError
from fastimg.loading.orders import (
    Order,
    current_rank,
    cut,
    is_only_rank,
    mixed_seed,
    places_left,
    regrouped,
    share_bounds,
)
from fastimg.loading.prefetch import Task
from fastimg.loading.seeding import seeded
from fastimg.store.indexing import index_array
from fastimg.system.units import require_int


@dataclass
class Position:
    """How far a rank has got in an epoch."""

    epoch: int = 0
    world_size: int = 1
    taken: int = 0
    """Rows that this rank has handed out. Ranks move in step, so it is the same on all."""
    earlier: list[tuple[int, int]] = field(default_factory=list)
    """`(world_size, taken)` of the runs of this epoch that had other world sizes."""
    ended: bool = False

    @property
    def first_world_size(self) -> int:
        return self.earlier[0][0] if self.earlier else self.world_size

    def for_world_size(self, world_size: int) -> "Position":
        """This position, for a job that continues with `world_size` ranks."""
        if world_size == self.world_size:
            return Position(self.epoch, world_size, self.taken, list(self.earlier))
        return Position(
            self.epoch, world_size, 0, self.earlier + [(self.world_size, self.taken)] * bool(self.taken)
        )

    def share(self, length: int, rank: int, pad: bool) -> tuple[list[range], int]:
        """This rank's places in the epoch's order, and how many rows it yields with padding."""
        left = places_left(length, self.earlier)
        total = sum(map(len, left))
        start, stop = share_bounds(total, rank, self.world_size)
        places = cut(left, start, stop)
        return places, -(-total // self.world_size) if pad else stop - start

    def rows(self, order: Order, length: int, rank: int, pad: bool) -> Generator[np.ndarray, None, None]:
        """The rows that this rank has yet to yield."""
        (places, count), taken = self.share(length, rank, pad), self.taken
        unpadded, last_row = sum(map(len, places)), None
        for run in cut(places, taken, unpadded):
            with closing(order.rows(run)) as blocks:  # closed here, as a finalizer would swallow errors
                for block in blocks:
                    last_row = block[-1:] if len(block) else last_row
                    yield block
        # Shares differ by one row at most. Padding repeats the last row, whose chunk is still in memory.
        if count > max(unpadded, taken):
            place = places[-1][-1] if places else 0
            yield from order.rows(range(place, place + 1)) if last_row is None else [last_row]

    def state(self, settings: Mapping[str, object]) -> dict[str, Any]:
        return {**settings, **vars(self), "earlier": list(map(list, self.earlier))}

    @classmethod
    def from_state(cls, state: Any, settings: Mapping[str, object]) -> "Position":
        """`settings` are what the order depends on, so a state with others is refused."""
        try:
            saved = {name: state[name] for name in settings}
            earlier = [(_count(size, 1), _count(taken, 0)) for size, taken in state["earlier"]]
            position = cls(
                _count(state["epoch"], 0),
                _count(state["world_size"], 1),
                _count(state["taken"], 0),
                earlier,
                bool(state["ended"]),
            )
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"this is not a state from state_dict(): {state!r:.200}") from None
        if different := [name for name in settings if saved[name] != settings[name]]:
            saved_text, current_text = (
                ", ".join(f"{name}={values[name]!r}" for name in different) for values in (saved, settings)
            )
            raise UsageError(f"the state was saved with {saved_text}, and here it is {current_text}")
        return position


class EpochTracker:
    """Decides where each pass starts: at the next epoch, or where `set_epoch` or a checkpoint says."""

    def __init__(self) -> None:
        self.position = Position()
        self._begun = False

    def upcoming(self, world_size: int) -> Position:
        return (Position(self.position.epoch + 1) if self._begun else self.position).for_world_size(
            world_size
        )

    def begin(self, position: Position) -> None:
        self.position, self._begun = position, True

    def restore(self, position: Position) -> None:
        self.position, self._begun = position, position.ended

    def set_epoch(self, epoch: int) -> None:
        if self._begun or self.position.epoch != epoch:  # a restored epoch goes on where it was
            self.position, self._begun = Position(require_int("epoch", epoch, least=0)), False


def _count(value: object, minimum: int) -> int:
    if type(value) is not int or value < minimum:
        raise ValueError(value)
    return value


# ---- Cutting an epoch into tasks ----


BatchesPerTask = Callable[[int], int]
"""From the batch size to the batches in a task. It is called for each task, as the transform may change."""


def from_order(
    blocks: Iterable[np.ndarray], seed: int, batch_size: int, drop_last: bool, per_task: BatchesPerTask
) -> Iterator[Task]:
    for rows in regrouped(blocks, lambda: batch_size * per_task(batch_size)):
        rows = rows[: len(rows) - len(rows) % batch_size] if drop_last else rows
        if len(rows):
            batches = [slice(start, start + batch_size) for start in range(0, len(rows), batch_size)]
            yield Task(Request(rows, seed, rows), batches)


def from_sampler(
    sampler: Iterable[object],
    taken: int,
    seed: int,
    batch_size: int,
    drop_last: bool,
    per_task: BatchesPerTask,
) -> Iterator[Task]:
    """Skips the first `taken` rows."""
    indices = itertools.islice(sampler, taken, None)
    batches = iter(lambda: list(itertools.islice(indices, batch_size)), [])
    kept = (batch for batch in batches if len(batch) == batch_size or not drop_last)
    return _grouped(kept, taken, seed, per_task)


def from_batch_sampler(
    sampler: Iterable[Iterable[object]], taken: int, seed: int, per_task: BatchesPerTask
) -> Iterator[Task]:
    """Skips the first `taken` batches."""
    batches = _sampled(sampler, seed)
    yield from _grouped(batches, sum(map(len, itertools.islice(batches, taken))), seed, per_task)


def _sampled(sampler: Iterable[Iterable[object]], seed: int) -> Iterator[list[object]]:
    # With several ranks nothing is seeded: a sampler may rely on their generators being alike, or being different.
    is_seeded, batches = is_only_rank(), None
    for number in itertools.count():
        with seeded(mixed_seed(seed, -1, number)) if is_seeded else nullcontext():
            batches = iter(sampler) if batches is None else batches
            if (batch := next(batches, None)) is None:
                return
            indices = list(batch) if isinstance(batch, Iterable) else []
        if not indices:
            raise UsageError(
                f"batch_sampler must yield lists of indices, and its batch {number} is {batch!r:.80}"
            )
        yield indices


def _grouped(
    batches: Iterator[list[object]], place: int, seed: int, per_task: BatchesPerTask
) -> Iterator[Task]:
    for first in batches:
        group = [first, *itertools.islice(batches, per_task(len(first)) - 1)]
        bounds = [0, *itertools.accumulate(map(len, group))]
        # The keys are places and not rows: a sampler may repeat a row, which must then be augmented anew.
        keys = np.arange(place, place + bounds[-1]) + (current_rank() << 48)
        place += bounds[-1]
        rows = index_array(list(itertools.chain.from_iterable(group)))
        yield Task(Request(rows, seed, keys), list(itertools.starmap(slice, itertools.pairwise(bounds))))
