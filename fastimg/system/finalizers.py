"""Cleaning up after a dropped object, without losing a Ctrl-C.

Python discards whatever a finalizer raises. It runs signal handlers between bytecodes, so a finalizer
that is written in Python now and then swallows a `KeyboardInterrupt`.
"""

import _thread
import threading
from collections.abc import Callable

import numpy as np

_REDELIVERY_SECONDS = 0.02


class OnDrop:
    """Calls `action` when this object is freed. Pass a built-in, or a `partial` of one, so that no bytecode runs."""

    __slots__ = ("__del__",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.__del__ = action


class _Lender:
    __slots__ = ("__array_interface__", "memory", "on_drop")

    def __init__(self, memory: np.ndarray, on_drop: OnDrop) -> None:
        self.__array_interface__ = memory.__array_interface__
        self.memory = memory
        self.on_drop = on_drop


def lend(memory: np.ndarray, give_back: Callable[[], object]) -> np.ndarray:
    """A view of `memory`. `give_back` is called, as by `OnDrop`, once no array or tensor made from it is left."""
    return np.asarray(_Lender(memory, OnDrop(give_back)))


def keep_interrupt(error: BaseException) -> None:
    """Re-raises an exception that leaves a generator. A Ctrl-C during its closing is delivered again a moment later.

    A `break` closes the generator from its finalizer, which may wait a while for threads and would swallow the Ctrl-C.
    """
    cause = error.__context__
    while cause is not None and not isinstance(cause, GeneratorExit):
        cause = cause.__context__
    if not isinstance(error, KeyboardInterrupt) or cause is None:
        raise error
    threading.Timer(_REDELIVERY_SECONDS, _thread.interrupt_main).start()
