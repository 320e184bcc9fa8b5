"""The compiled functions that Python calls. Importing this compiles them, or loads them from the cache."""

from collections.abc import Callable
from functools import cache

from fastimg.augment.kernels.calls import compile_op as compile_op
from fastimg.augment.kernels.calls import start_helpers
from fastimg.augment.kernels.executor import execute_batch
from fastimg.augment.kernels.jit import for_python
from fastimg.augment.kernels.planner import plan_batch
from fastimg.augment.kernels.targets import draw_mask

start_helpers()
plan = for_python(
    plan_batch, "(i8, i8, i8[:, ::1], i8[::1], u8, i8[::1], i8[:, ::1], i8, i8[:, :, ::1], i8[:, ::1])"
)
execute = for_python(
    execute_batch,
    "(i8, i8[::1], i8[::1], i8[:, ::1], i8[:, :, ::1], i8[:, ::1], u1[::1], i8, u1[::1], b1, i8, i8)",
)


@cache
def draw_runs() -> Callable[..., bool]:
    """Few pipelines need it, so it is compiled on first use."""
    return for_python(draw_mask, "(u1[::1], i8[::1], i8[::1], u1[:, ::1])")
