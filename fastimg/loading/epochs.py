"""One rank's way through the epochs, as a few integers that a checkpoint can hold."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastimg.errors import UsageError
from fastimg.loading.orders import Order, cut, places_left, share_bounds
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

    def on(self, world_size: int) -> "Position":
        """This position, for ranks of `world_size` to go on from."""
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


class Passes:
    """Decides where each pass starts: at the next epoch, or where `set_epoch` or a checkpoint says."""

    def __init__(self) -> None:
        self.position = Position()
        self._begun = False

    def upcoming(self, world_size: int) -> Position:
        return (Position(self.position.epoch + 1) if self._begun else self.position).on(world_size)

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
