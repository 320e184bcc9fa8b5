"""Refuses a conversion at its start if the disk can't hold it."""

import shutil

import numpy as np

from fastimg.conversion.parts import Summary
from fastimg.errors import StoreError
from fastimg.format import layout
from fastimg.format.publish import Build
from fastimg.units import format_bytes


class NoRoom(StoreError):
    pass


def check_room(build: Build, estimate: int, first: Summary, workers: int, is_shuffled: bool) -> None:
    # Packing deletes parts as it goes, unless it has to reorder their rows.
    reordered = is_shuffled or (first.positions is not None and (np.diff(first.positions) != 1).any())
    needed = estimate + (estimate if reordered else min(estimate, workers * layout.SIZING.shard_bytes))
    free = shutil.disk_usage(build.root).free
    if needed > free:  # what is written already needs no further room
        free += sum(sum(folder.sizes().values()) for folder in (build.scratch, build.store))
    if needed > free:
        raise NoRoom(
            f"{build.destination} would take about {format_bytes(estimate)}, and {format_bytes(needed)} "
            f"while it is written, but its disk has {format_bytes(free)} free. "
            "Make it smaller with resize= (--resize), or choose another disk."
        )
