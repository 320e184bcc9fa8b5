"""The summary that `fastimg run` prints at exit."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from fastimg.errors import printable
from fastimg.system import this_run
from fastimg.system.units import counted

_SHOWN = 3
_LOOPS = "fastimg.torch.accelerated"


class Summary:
    """Prints as the state of the run so far."""

    def __repr__(self) -> str:
        return "\n".join(map(printable, _lines())) or "fastimg: no image has been decoded or fused yet."

    def show(self, first_process: int) -> None:
        """Called at exit. Prints nothing in workers, in a machine's other ranks, or in a launcher such as torchrun."""
        loops = sys.modules.get(_LOOPS)
        is_script = (loops is not None and loops.has_looped()) or os.getpid() == first_process
        is_worker = (
            "multiprocessing" in sys.modules and sys.modules["multiprocessing"].current_process().daemon
        )
        if (
            is_script
            and this_run.is_accelerated
            and not is_worker
            and this_run.is_first_rank()
            and any(_lines())
        ):
            with suppress(OSError, ValueError):  # the script may have closed it
                print(self, file=sys.stderr)


def _lines() -> Iterator[str]:
    images, loops = +this_run.images, sys.modules.get(_LOOPS)
    if total := images.total():
        hits, added = images.pop(this_run.HIT, 0), images.pop(this_run.ADDED, 0)
        share = f"{hits / total:.0%} of {counted(total, 'image')}"
        yield f"fastimg: {share} came from the cache, and {added:,} had to be decoded for it."
        for reason, count in images.most_common(_SHOWN):
            yield f"  Decoded as usual: {count:,}, because {reason}."
    if loops is not None and loops.has_looped():
        yield from loops.lines(_SHOWN, bool(total))
    elif this_run.is_checked and total:
        yield "  Nothing was checked, as no DataLoader ran."
