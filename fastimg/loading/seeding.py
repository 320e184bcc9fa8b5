"""Seeding and restoring the global generators of `random`, NumPy and torch, which user code draws from."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fastimg.augment.plan import Request
from fastimg.loading.orders import mixed_seed


def batch_seed(request: Request) -> int:
    return mixed_seed(request.seed, request.keys[0])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Restores the generators' states after the block."""
    torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
    saved = random.getstate(), np.random.get_state(False), torch_generator and torch_generator.get_state()
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        if torch_generator:
            torch_generator.set_state(saved[2])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the generators for the block, and then gives the caller's back.

    Only on the main thread: from another, that would rewind whatever the main thread has drawn meanwhile.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with generators_restored():
        seed_all(seed)
        yield
