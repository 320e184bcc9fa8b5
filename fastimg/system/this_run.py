"""What the processes of one run share: whether it is accelerated, when it began, and where its images came from.

This is imported before a script's first line, so it needs only the standard library.
"""

import os
import sys
import time
from collections import Counter

HIT, ADDED = "hit", "added"

is_accelerated = is_checked = False
started = time.time()
images: Counter[str] = Counter()
"""Images counted by `HIT`, `ADDED`, or the reason that they weren't cached. Workers send these to their parent."""
notices: dict[str, str] = {}
"""Messages by topic. A worker does not show its own: it sends them to its parent."""


def notice(topic: str, message: str) -> None:
    """Shows one message on each topic for the whole run."""
    if topic not in notices:
        notices[topic] = message
        processes = sys.modules.get("multiprocessing")
        if not (processes and processes.current_process().daemon) and is_first_rank():
            import logging

            logging.getLogger("fastimg").warning("fastimg: %s", message)


def is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


if hasattr(os, "register_at_fork"):  # a worker must not send the parent's own counts back to it
    os.register_at_fork(after_in_child=images.clear)
