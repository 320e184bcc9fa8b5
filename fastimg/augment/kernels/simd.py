"""What compiled code needs and Numba lacks: pointers from addresses, and a few single instructions."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

LINE = 64
"""Bytes in a cache line."""
Intrinsic = tuple[Signature, Callable[..., ir.Value]]
"""What Numba wants from an `@intrinsic`: its signature, and a function that emits its code."""


def _pointer_maker(kind: types.Type) -> Callable[[int], Any]:
    @intrinsic
    def pointer(_: object, address: types.Type) -> Intrinsic:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), generate

    return pointer


u8, u16, u32, f32 = map(_pointer_maker, (types.uint8, types.uint16, types.uint32, types.float32))
i32, i64, f64 = map(_pointer_maker, (types.int32, types.int64, types.float64))


@intrinsic
def finish_streaming(_: object) -> Intrinsic:
    """Writes past the cache aren't ordered with others until this has run."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def multiply_add(_: object, a: types.Type, b: types.Type, c: types.Type) -> Intrinsic:
    """`a * b + c` in the type of `a`, rounded once wherever the processor can."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        kind, name = ir.FunctionType(args[0].type, [args[0].type] * 3), f"llvm.fmuladd.f{a.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return a(a, a, a), generate
