"""Progress on stderr."""

import sys
from typing import Any

from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's watcher thread would outlive the work


# By default tqdm also locks across processes, and a forked child that is killed then blocks its parent for ever.
_Bar.set_lock(TqdmDefaultWriteLock.th_lock)


def progress_bar(label: str, total: int | None, *, show: bool, unit: str = " rows", done: int = 0) -> Any:
    interactive = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    return _Bar(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        disable=not show,
        leave=not interactive,
        mininterval=0.1 if interactive else 10,  # a log file gets a line now and then
    )
