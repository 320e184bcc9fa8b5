"""Compiling an op's methods, calling them from the planner and the executor, and reading records by address."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from subprocess import DEVNULL, Popen
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.kernels.jit import address_of, is_left_to_compile
from fastimg.augment.kernels.simd import Intrinsic
from fastimg.augment.kernels.views import Axis, View
from fastimg.augment.op import Op, Parameters, Window, record_dtype, wanted_ops
from fastimg.augment.tree import ROW_BYTES as ROW_BYTES
from fastimg.augment.tree import Row
from fastimg.system.machine import usable_cores


class Context(NamedTuple):
    """What an op's `run` gets besides its images."""

    down: Axis
    """With `across`, the part of the result that is wanted from an op that writes a part."""
    across: Axis
    scratch: int
    """The address of room for one more image."""
    bypass_cache: int
    """The target is the final result, and won't be read soon."""


_VIEW = numba.typeof(View(*range(8)))
_CONTEXT = numba.typeof(Context(Axis(0, 0, 0), Axis(0, 0, 0), 0, 0))
_PLAN, RUN_ARGUMENTS = (types.int64,), (_VIEW, _VIEW, _CONTEXT)
_MOVE_BOXES = numba.from_dtype(record_dtype(ImageObjects)), types.int64
_LAST_ARGUMENTS = {"plan": _PLAN, "run": RUN_ARGUMENTS, "move_boxes": _MOVE_BOXES}
_MAX_HELPERS = 3
_helpers: list[Popen[bytes]] = []


def start_helpers() -> None:
    """Has other processes compile the wanted ops into the cache, from the last one back, as Numba uses one core."""
    ops = [wanted_ops.popitem()[0] for _ in range(len(wanted_ops))]
    names = [
        f"{op.__module__}:{op.__qualname__}"
        for op in ops
        if op.__module__.startswith("fastimg.") and hasattr(op, "run") and is_left_to_compile(op.run)
    ]
    command = [sys.executable, "-P", "-c", f"import {__name__} as calls; calls.compile_named({names})"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    # A frozen program's `sys.executable` is that program.
    count = 0 if getattr(sys, "frozen", False) else min(usable_cores() - 1, len(names) - 1, _MAX_HELPERS)
    _helpers[:] = [helper for helper in _helpers if helper.poll() is None]
    with suppress(OSError):
        for _ in range(count):
            _helpers.append(Popen(command, env=environment, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL))


def compile_named(names: list[str]) -> None:
    for op in map(resolve_name, names):
        for method in ("run", "plan"):
            if hasattr(op, method) and is_left_to_compile(getattr(op, method)):
                compile_op(op, method)


def compile_op(op: type[Op], method: str) -> int:
    if wanted_ops:
        start_helpers()
    if not hasattr(op, method):
        return 0
    records = [numba.from_dtype(record_dtype(kind)) for kind in (op, op.parameters)]
    return address_of(getattr(op, method), types.int64(*records, *_LAST_ARGUMENTS[method]))


def _generate_call(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> ir.Value:
    values = [*(builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in args[1:3]), *args[3:]]
    kind = ir.FunctionType(ir.IntType(64), [value.type for value in values])
    return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)


@intrinsic
def call_plan(
    _: object, function: types.Type, arguments: types.Type, parameters: types.Type, rng: types.Type
) -> Intrinsic:
    return types.int64(*[types.int64] * 3, *_PLAN), _generate_call


@intrinsic
def call_run(
    _: object,
    function: types.Type,
    arguments: types.Type,
    parameters: types.Type,
    target: types.Type,
    source: types.Type,
    rest: types.Type,
) -> Intrinsic:
    return types.int64(*[types.int64] * 3, *RUN_ARGUMENTS), _generate_call


@intrinsic
def call_move_boxes(
    _: object,
    function: types.Type,
    arguments: types.Type,
    parameters: types.Type,
    objects: types.Type,
    rng: types.Type,
) -> Intrinsic:
    return types.int64(*[types.int64] * 3, *_MOVE_BOXES), _generate_call


def record_reader(kind: type) -> Callable[[int], Any]:
    """Makes an intrinsic that views an address as a record of this dataclass."""

    @intrinsic
    def record_at(_: object, address: types.Type) -> Intrinsic:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return numba.from_dtype(record_dtype(kind))(types.int64), generate

    return record_at


row_at, parameters_at, window_at, objects_at = map(record_reader, (Row, Parameters, Window, ImageObjects))
