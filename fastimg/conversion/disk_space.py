"""Stops a conversion that won't fit on the disk: at the start if its size can be estimated, or else in time."""

import math
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from fastimg.errors import StoreError
from fastimg.format import layout
from fastimg.system.units import format_bytes

_CHECK_BYTES = 4 << 20
# A part may decode to gigabytes, so an estimate is made from this much of it.
_SAMPLE_BYTES = 32 << 20
_SAMPLE_ROWS = 8


class NotEnoughSpace(StoreError):
    """The disk is too small for the store."""


@dataclass
class DiskSpace:
    """Tracks the space on the destination's disk. Threads share one, and processes get a copy with each task."""

    destination: str
    folder: str | None
    """None for an object store, which is never full."""
    rows: int | None
    workers: int
    is_reordered: bool
    kept: int = 0
    """The bytes that earlier runs wrote, when resuming."""
    written: int = 0
    on_estimate: Callable[[int, float], None] | None = None
    """Called with the store's likely size, and its ratio to the size of the source's files."""
    sample: list[tuple[int, int]] | None = field(default_factory=list)
    """The decoded and the encoded size of the first rows, until there is an estimate."""
    _refusal: str | None = None
    _available_at_refusal: float | None = None
    """Saved because half-written parts are deleted after a refusal, and would then count twice."""

    def sample_row(self, part: int, size: int, file_size: int) -> None:
        """Notes a row before it is written. Only part 0 can start the sample: a later one may be atypical."""
        if (sample := self.sample) is not None and (sample or not part):
            sample.append((size, file_size))
            if len(sample) >= _SAMPLE_ROWS and self.written >= _SAMPLE_BYTES:
                self._estimate()

    def reserve(self, size: int) -> None:
        """Call this before each write. It raises unless there will still be space to pack what is decoded."""
        if self._refusal is not None:
            raise NotEnoughSpace(self._refusal)
        self.written = written = self.written + size
        is_due = written // _CHECK_BYTES > (written - size) // _CHECK_BYTES
        if is_due and size + self._to_pack(written) > self._free():
            self.written -= size
            self._estimate()  # an estimate of the total makes a better message
            self._refuse("more than", self.kept + written)

    def fits(self, size: float) -> bool:
        return size + self._to_pack(size) <= self._available()

    def require(self, size: int) -> None:
        if not self.fits(size):
            self._refuse("about", size)

    def _estimate(self) -> None:
        sample, self.sample = self.sample, None
        if sample and self.rows is not None:
            sizes, file_sizes = zip(*sample, strict=True)
            # The median, so that one panorama among thumbnails causes no refusal.
            estimate = statistics.median_low(sizes) * self.rows
            if self.on_estimate is not None:
                self.on_estimate(estimate, sum(sizes) / sum(file_sizes) if any(file_sizes) else 1)
            self.require(estimate)

    def _to_pack(self, size: float) -> float:
        """Packing deletes parts as it goes, unless it has to reorder their rows."""
        return size if self.is_reordered else min(size, max(self.workers, 1) * layout.SIZING.shard_bytes)

    def _available(self) -> float:
        if self._available_at_refusal is not None:
            return self._available_at_refusal
        return self._free() + self.kept + self.written

    def _free(self) -> float:
        return math.inf if self.folder is None else shutil.disk_usage(self.folder).free

    def _refuse(self, how: str, size: int) -> None:
        self._available_at_refusal = self._available()
        self._refusal = self._refusal or (
            f"{self.destination} would take {how} {format_bytes(size)}, and "
            f"{format_bytes(size + self._to_pack(size))} while it is written, but its disk has room for "
            f"{format_bytes(self._available_at_refusal)}. Make it smaller with resize= (--resize) or "
            "pixels= (--pixels), or choose another disk."
        )
        raise NotEnoughSpace(self._refusal)
