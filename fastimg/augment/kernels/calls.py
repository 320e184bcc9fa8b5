"""How the planner and the executor call an op, and read records at raw addresses."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastimg.augment.kernels.jit import address_of
from fastimg.augment.kernels.views import Axis, View
from fastimg.augment.nodes import Row
from fastimg.augment.op import Op, Parameters, Window, record_dtype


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
_PLAN, _RUN = (types.uint64,), (_VIEW, _VIEW, _CONTEXT)


def compile_op(op: type[Op]) -> tuple[int, int]:
    records = [numba.from_dtype(record_dtype(kind)) for kind in (op, op.parameters)]
    plan, run = (
        address_of(getattr(op, name), types.int64(*records, *rest)) if hasattr(op, name) else 0
        for name, rest in (("plan", _PLAN), ("run", _RUN))
    )
    return plan, run


def _generate_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    values = [*(builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in args[1:3]), *args[3:]]
    kind = ir.FunctionType(ir.IntType(64), [value.type for value in values])
    return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)


@intrinsic
def call_plan(_: Any, function: Any, arguments: Any, parameters: Any, stream: Any) -> Any:
    return types.int64(*[types.int64] * 3, *_PLAN), _generate_call


@intrinsic
def call_run(
    _: Any, function: Any, arguments: Any, parameters: Any, target: Any, source: Any, rest: Any
) -> Any:
    return types.int64(*[types.int64] * 3, *_RUN), _generate_call


def record_reader(kind: type) -> Any:
    @intrinsic
    def record_at(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return numba.from_dtype(record_dtype(kind))(types.int64), generate

    return record_at


row_at, parameters_at, window_at = map(record_reader, (Row, Parameters, Window))
ROW_BYTES = record_dtype(Row).itemsize
