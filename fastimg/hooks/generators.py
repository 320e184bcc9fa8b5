"""Copies the RNG states of torch, `random` and NumPy, so that the planner draws the numbers that they would.

If a state has an unexpected layout, the planner gets a blank one. Its draws then differ from the library's, so the
probe fails, and every step that uses that generator runs unfused.
"""

import ctypes
import math
import random
import threading
from functools import lru_cache
from struct import Struct

import numpy as np
import torch

from fastimg.augment import plan
from fastimg.augment.planned_image import Planner
from fastimg.hooks.patching import passes

_TORCH, _PYTHON, _NUMPY = (1 << source for source in (plan.TORCH, plan.PYTHON, plan.NUMPY))
_TORCH_BYTES, _TWISTER_BYTES = 5056, 4 * (plan.TWISTER_WORDS + 1)
_get_state, _set_state = torch.default_generator.get_state, torch.default_generator.set_state
_python: random.Random = vars(random)["_inst"]
numpy_bits = np.random.get_bit_generator  # type: ignore[attr-defined]
_PACK_DOUBLES = [Struct(f"{count}d").pack_into for count in range(plan.SLOTS + 1)]


def _memory_at(address: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * _TWISTER_BYTES).from_address(address)).cast("B")


def _blank() -> memoryview:
    return memoryview(bytearray(_TWISTER_BYTES))


def _python_state() -> memoryview:
    """A view of `random`'s state. `getstate` and `setstate` would be slower than the rest of a sample's Python."""
    memory = _memory_at(id(_python) + object.__basicsize__)

    def test() -> bool:
        *words, index = _python.getstate()[1]
        is_large_enough = type(_python).__basicsize__ >= object.__basicsize__ + _TWISTER_BYTES
        return is_large_enough and memory.cast("I").tolist() == [index, *words]

    return memory if passes(test) else _blank()


@lru_cache(1)  # which also keeps that memory alive
def _numpy_state(bits: np.random.BitGenerator) -> memoryview:
    if type(bits) is not np.random.MT19937:
        return _blank()
    memory, state = _memory_at(bits.ctypes.state_address), bits.state["state"]
    return memory if memory.cast("I").tolist() == [*state["key"].tolist(), state["pos"]] else _blank()


_PYTHON_STATE = _python_state()
_KNOWS_TORCH = passes(lambda: _get_state().nbytes == _TORCH_BYTES)


class GlobalGenerators:
    """The planner draws from copies of the states, so the real generators advance only when `store` is called."""

    def __init__(self) -> None:
        self.record = plan.new_record()
        self._words, self._floats = self.record.data, self.record.view(np.float64).data
        self._torch = torch.zeros(_TORCH_BYTES, dtype=torch.uint8, device="cpu")
        self._python, self._numpy = _blank(), _blank()
        addresses = [np.frombuffer(copy, np.uint8).ctypes.data for copy in (self._python, self._numpy)]
        self.record[[plan.IS_GLOBAL, plan.TORCH_STATE]] = True, self._torch.data_ptr()
        self.record[[plan.PYTHON_STATE, plan.NUMPY_STATE]] = addresses

    def load(self, rng_mask: int) -> None:
        if rng_mask & _TORCH and _KNOWS_TORCH:
            state = self._torch = _get_state()
            self._words[plan.TORCH_STATE] = state.data_ptr()
        if rng_mask & _PYTHON:
            self._python[:], spare = _PYTHON_STATE, vars(_python).get("gauss_next")
            self._floats[plan.SPARE_NORMAL] = math.nan if spare is None else spare  # type: ignore[assignment]
        if rng_mask & _NUMPY:
            self._numpy[:] = _numpy_state(numpy_bits())

    def store(self, rng_mask: int) -> None:
        if rng_mask & _TORCH and _KNOWS_TORCH:
            _set_state(self._torch)
        if rng_mask & _PYTHON:
            _PYTHON_STATE[:], spare = self._python, self._floats[plan.SPARE_NORMAL]
            vars(_python)["gauss_next"] = None if math.isnan(spare) else spare
        if rng_mask & _NUMPY:
            with (bits := numpy_bits()).lock:
                _numpy_state(bits)[:] = self._numpy

    def set_arguments(self, values: tuple[float, ...]) -> None:
        """Sets the runtime inputs of a program that stands for a Pillow call, such as its angle or crop box."""
        _PACK_DOUBLES[len(values)](self._words, 8 * plan.FIRST_SLOT, *values)


class _Local(threading.local):
    def __init__(self) -> None:
        self.generators = GlobalGenerators()
        self.planner = Planner(self.generators)


this_thread = _Local()
