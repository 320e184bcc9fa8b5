"""The order of an epoch's rows, and each rank's share of it."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Protocol

import numpy as np
import xxhash

from fastimg.errors import UsageError
from fastimg.system.machine import running_world
from fastimg.system.units import require_int


def mixed_seed(*numbers: int) -> int:
    """Hashed, because with `seed + epoch`, seed 1 would repeat seed 0 an epoch later."""
    return xxhash.xxh3_64_intdigest(repr(tuple(map(int, numbers))).encode())


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """The given values; else those of `torch.distributed` if it is running; else 0 of 1."""
    world = running_world()
    world_size = require_int("world_size", (world or (0, 1))[1] if world_size is None else world_size)
    if rank is None and world_size > 1 and world is None:
        raise UsageError(f"world_size={world_size} needs rank= too, as torch.distributed is not running")
    if rank is None:
        rank = world[0] if world and world_size > 1 else 0
    if require_int("rank", rank, least=0) >= world_size:
        raise UsageError(f"rank {rank} is out of range for world_size {world_size}")
    return int(rank), world_size


def current_rank() -> int:
    """This process's rank. It is also right in a spawned DataLoader worker, which has only the environment."""
    if world := running_world():
        return world[0]
    text = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    return int(text) if text.isdecimal() else 0


def is_only_rank() -> bool:
    return find_rank()[1] == 1 and os.environ.get("WORLD_SIZE", "1") == "1"


class Order(Protocol):
    """An epoch's rows, each once. A place is a position in that order, and a rank takes a range of places."""

    def rows(self, places: range) -> Generator[np.ndarray, None, None]: ...


class InOrder:
    def rows(self, places: range) -> Generator[np.ndarray, None, None]:
        for start in range(places.start, places.stop, 1 << 16):
            yield np.arange(start, min(start + (1 << 16), places.stop))


class FullShuffle:
    def __init__(self, length: int, seed: int) -> None:
        self._rows = np.random.default_rng(seed).permutation(length)

    def rows(self, places: range) -> Generator[np.ndarray, None, None]:
        yield self._rows[places.start : places.stop]


def cut(runs: list[range], start: int, stop: int) -> list[range]:
    """Places `start` to `stop` of the runs laid end to end."""
    pieces = []
    for run in runs:
        pieces.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [piece for piece in pieces if piece]


def share_bounds(total: int, rank: int, world_size: int) -> tuple[int, int]:
    return rank * total // world_size, (rank + 1) * total // world_size


def places_left(length: int, history: Iterable[tuple[int, int]]) -> list[range]:
    """What is left of an epoch after each `(world_size, rows taken by every rank)` in turn."""
    runs = [range(length)]
    for world_size, taken in history:
        total = sum(map(len, runs))
        bounds = (share_bounds(total, rank, world_size) for rank in range(world_size))
        runs = [piece for start, stop in bounds for piece in cut(runs, start + taken, stop)]
    return runs


def regrouped(blocks: Iterable[np.ndarray], next_size: Callable[[], int]) -> Iterator[np.ndarray]:
    """The same rows, `next_size()` at a time."""
    held: list[np.ndarray] = []
    count, size = 0, next_size()
    for block in blocks:
        while len(block):
            piece, block = block[: size - count], block[size - count :]
            held.append(piece)
            count += len(piece)
            if count == size:
                yield np.concatenate(held)
                held, count, size = [], 0, next_size()
    if held:
        yield np.concatenate(held)
