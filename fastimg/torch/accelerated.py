"""The loops of an accelerated run. Importing this starts to time them, and to check their loaders if that is asked."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fastimg import this_run
from fastimg.hooks.loaders import patch_loops
from fastimg.hooks.patching import Function
from fastimg.torch import checking
from fastimg.torch.report import FUSED, UNFUSED, quoted, run_report
from fastimg.torch.timing import Loops, line_shares

_MIN_SHARE = 0.15


def _start(loader: Any, start: Function) -> object:
    if this_run.is_checked and this_run.is_accelerated:
        checking.check(loader, start)
    return Loops.timed(loader, start)


def has_looped() -> bool:
    return Loops.total > 0


def lines(most: int, has_files: bool) -> Iterator[str]:
    """For the summary."""
    counts = Counter(run_report.counts)
    if not has_files:
        steps = "library steps ran" if any(text.startswith(FUSED) for text in counts) else "no step was"
        yield f"fastimg: no batch came from image files, and {steps} fused."
    yield f"  Waiting for data took {Loops.waiting / Loops.total:.0%} of the loop's {Loops.total:,.1f} s."
    total = sum(line_shares.values())
    for line, share in Counter(line_shares).most_common(most):
        if line is not None and share >= _MIN_SHARE * total:
            yield f"  {share / total:.0%} of the time for a sample: {quoted(*line)}"
    losses = [text.removeprefix(UNFUSED) for text, _ in counts.most_common() if text.startswith(UNFUSED)]
    yield from (f"  Not fused: {loss}" for loss in losses[:most])


patch_loops(_start, Loops.timed)
