"""Progress on stderr."""

import sys

from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]


class ProgressBar(tqdm):
    monitor_interval = 0  # tqdm's watcher thread would outlive the work

    def skip(self, count: int) -> None:
        """Counts work that an earlier run did, and leaves it out of the rate."""
        if not self.disable:
            self.initial += count
        self.update(count)


# By default tqdm also locks across processes, and a forked child that is killed then blocks its parent for ever.
ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


def progress_bar(
    label: str,
    total: int | None,
    *,
    show: bool,
    unit: str = " rows",
    started: float | None = None,
    delay: float = 0,
) -> ProgressBar:
    """`started` is the `time.time()` at which the work began, if that was before now."""
    interactive = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    bar = ProgressBar(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        disable=not show,
        delay=delay,
        leave=not interactive,
        mininterval=0.1 if interactive else 10,  # a log file gets a line now and then
        miniters=1,
        smoothing=0,  # workers finish in bursts, so only the average since the start is a true rate
    )
    if started is not None:
        bar.start_t = started
    return bar
