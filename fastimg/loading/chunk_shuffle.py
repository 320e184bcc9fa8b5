"""The chunked shuffle: a window of chunks that rolls through a random order of them.

The chunk in slot `j` gives each of its rows a random time within half a window of `j`, and rows
come out in order of time. So a window's worth of chunks is in use at any moment, each step uses
up one chunk's worth, and no chunk lingers. Times beyond either end are folded back in. All of it
follows from the seed, so an epoch can be entered at any place without going through its start.
"""

from collections import deque
from collections.abc import Generator, Iterator
from functools import cached_property

import numpy as np

from fastimg.loading.chunks import Chunks, Pager, warn_if_lopsided
from fastimg.loading.orders import share_bounds
from fastimg.store.base_store import BaseStore, fingerprint


class ChunkWindow:
    """A window's size and the chunks that it has in memory, which last from one epoch to the next."""

    def __init__(
        self,
        store: BaseStore,
        columns: list[str],
        size: int | None,
        memory: int | str | None,
        may_join: bool = True,
    ) -> None:
        self.chunks = Chunks(store, columns, may_join=may_join)
        self.size = self.chunks.window(size, memory)
        self.resident: dict[int, object] = {}
        self.store = store
        self._columns = columns
        self._given_size = size, memory
        self._is_checked = False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "resident": {}}

    @classmethod
    def reusing(
        cls,
        last: "ChunkWindow | None",
        store: BaseStore,
        columns: list[str],
        size: int | None,
        memory: int | str | None,
        may_join: bool = True,
    ) -> "ChunkWindow":
        """Returns `last` if it is a window on the same rows, and otherwise a new window."""
        is_alike = last is not None and (last._columns, last.store.path) == (columns, store.path)
        if last is not None and is_alike and (last.store is store or last.fingerprint == fingerprint(store)):
            return last
        return cls(store, columns, size, memory, may_join)

    def resuming(self, state: object) -> "ChunkWindow":
        """This window, or one on unjoined chunks if `state` was saved with those, so that the order is the same."""
        if (
            self.chunks.joined > 1
            and isinstance(state, dict)
            and state.get("layout") == Chunks(self.store, self._columns).layout
        ):
            return ChunkWindow(self.store, self._columns, *self._given_size, may_join=False)
        return self

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.store)

    def check_balance(self, world_size: int) -> None:
        if not self._is_checked:
            self._is_checked = True
            warn_if_lopsided(self.store, self.chunks, self.size, world_size)

    def settings(self) -> dict[str, object]:
        return {"chunks": self.size, "layout": self.chunks.layout}


class WindowOrder:
    """One epoch's order of rows under the chunked shuffle. It pages chunks in and out as it goes."""

    def __init__(self, window: ChunkWindow, seed: int | None, lanes: int, lag: int) -> None:
        """The order is cut into `lanes`, one for each rank, and each lane has a window of its own.

        `lag` is how many rows may have been yielded but not yet read; chunks are released that much later.
        With no `seed`, rows stay in order, and only the reading ahead remains.
        """
        self._chunks = chunks = window.chunks
        self._window = window.size
        self._resident = window.resident
        self._seed = seed
        self._lanes = lanes
        self._lag = lag
        self._sequence = (
            np.arange(len(chunks)) if seed is None else np.random.default_rng(seed).permutation(len(chunks))
        )
        self._starts = np.concatenate([[0], np.cumsum(np.diff(chunks.bounds)[self._sequence])])

    def rows(self, places: range) -> Generator[np.ndarray, None, None]:
        """Yields the rows at those positions of the epoch, which must lie within one lane."""
        lane = ((places.start + 1) * self._lanes - 1) // self._chunks.rows
        start, stop = share_bounds(self._chunks.rows, lane, self._lanes)
        first, last = (np.searchsorted(self._starts, [start, stop - 1], "right") - 1).tolist()
        slots, pager = self._sequence[first : last + 1], Pager(self._chunks, self._window, self._resident)
        # A step draws on the slots within `reach` of it.
        reach = len(slots) if len(slots) <= self._window else self._window // 2
        requested = needed = done = -1  # the slots before these are being read, are read, and are used up
        spent: deque[tuple[int, int]] = deque()  # (the place at which to release it, a used-up chunk)
        try:
            for step, place, rows in self._steps(first, len(slots), range(start, stop), places.start):
                if requested < 0:
                    done = max(step - reach, 0)
                    pager.keep_only(set(slots[done : step + reach + pager.ahead + 1].tolist()))
                    # The first window gets the link or the disk to itself, since no row can come before it has.
                    pager.wait_for(slots[done : step + reach + 1].tolist())
                for slot in range(done, step - reach):
                    spent.append((place + self._lag, int(slots[slot])))
                done = max(done, step - reach)
                while spent and spent[0][0] <= place:
                    pager.release(spent.popleft()[1])
                for chunk in slots[max(requested, done) : step + reach + pager.ahead + 1].tolist():
                    pager.request(chunk)
                pager.wait_for(slots[max(needed, done) : step + reach + 1].tolist())
                requested, needed = step + reach + pager.ahead + 1, step + reach + 1
                yield rows[: places.stop - place]
                if place + len(rows) >= places.stop:
                    return
        finally:
            pager.stop()

    def _steps(
        self, first: int, count: int, lane: range, wanted: int
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """From place `wanted` on: each step, its first place, and its rows."""
        window = self._window
        reach, stride = (count, count) if count <= window else (window // 2, max(1, window // 8))
        begin = max(int(np.searchsorted(self._starts, wanted, "right")) - 1 - first - reach - 1, 0)
        entered = max(begin - reach, 0)
        place = max(int(self._starts[first + entered]), lane.start)
        times, rows = np.empty(0), np.empty(0, np.int64)
        for step in range(begin, count, stride):
            end = min(step + stride, count)
            new = [
                self._times_and_rows(first, slot, count, lane)
                for slot in range(entered, min(end + reach, count))
            ]
            entered += len(new)
            times = np.concatenate([times, *(new_times for new_times, _ in new)])
            rows = np.concatenate([rows, *(new_rows for _, new_rows in new)])
            is_due = times < end
            order = np.flatnonzero(is_due)[
                times[is_due].argsort(kind="stable" if self._seed is None else None)
            ]
            pieces = np.split(rows[order], np.searchsorted(times[order], np.arange(step + 1, end)))
            times, rows = times[~is_due], rows[~is_due]
            for number, piece in enumerate(pieces, step):
                if place + len(piece) > max(wanted, place):
                    yield number, max(place, wanted), piece[max(wanted - place, 0) :]
                place += len(piece)

    def _times_and_rows(
        self, first: int, slot: int, count: int, lane: range
    ) -> tuple[np.ndarray, np.ndarray]:
        """The random time of each row that a slot has within the lane, and those rows."""
        start = int(self._starts[first + slot])
        rows = self._chunks.rows_of(int(self._sequence[first + slot]))[
            max(lane.start - start, 0) : lane.stop - start
        ]
        if self._seed is None:
            return np.full(len(rows), float(slot)), rows
        draws = np.random.default_rng([self._seed, first + slot]).random(len(rows))
        times = draws * count if count <= self._window else np.abs(slot + 0.5 + (draws - 0.5) * self._window)
        return np.minimum(np.minimum(times, 2 * count - times), np.nextafter(count, 0)), rows
