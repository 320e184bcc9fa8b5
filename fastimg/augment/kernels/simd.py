"""What compiled code needs and Numba lacks: pointers from addresses, a few instructions, and 16-bit floats."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastimg.augment.kernels.jit import inlined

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


@inlined
def half_bits(value: np.float32, is_bfloat16: bool) -> int:
    """The nearest float16 or bfloat16, as bits."""
    bits = int(np.float32(value).view(np.uint32))
    sign, magnitude = (bits >> 16) & 0x8000, bits & 0x7FFFFFFF
    if magnitude > 0x7F800000:
        return 0x7FFF
    if is_bfloat16:
        return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    if magnitude < 0x38800000:  # subnormal in float16: adding a half leaves its bits at the bottom
        return sign | (int(np.float32(abs(value) + np.float32(0.5)).view(np.uint32)) - 0x3F000000)
    return sign | min((magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00)
