"""Pointers and vector operations, as portable LLVM IR: the compiler picks AVX2, NEON or whatever is there."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32
"""Bytes that `weigh_lanes` makes at once."""
LINE = 64
"""Bytes in a cache line."""
TILE = 16
"""Side of the square that `transpose_tile` turns."""

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_INT = types.int64


def _pointer_maker(kind: Any) -> Any:
    @intrinsic
    def pointer(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(_INT), generate

    return pointer


u8, u16, u32, f32 = map(_pointer_maker, (types.uint8, types.uint16, types.uint32, types.float32))
i64, f64 = map(_pointer_maker, (types.int64, types.float64))


def _procedure(arguments: int, emit: Callable[..., None]) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        emit(builder, *args)
        return context.get_dummy_value()

    return types.void(*[_INT] * arguments), generate


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    vector = ir.VectorType(value.type, lanes)
    first = builder.insert_element(ir.Constant(vector, ir.Undefined), value, _I32(0))
    return _shuffle(builder, first, first, [0] * lanes)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(order)), order))


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, count: Any) -> None:
        cgutils.raw_memcpy(builder, _at(builder, target, _I8), _at(builder, source, _I8), count, 1)

    return _procedure(3, emit)


@intrinsic
def copy_16(_: Any, target: Any, source: Any, backwards: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, backwards: Any) -> None:
        kind = ir.VectorType(_I8, 16)
        value = builder.load(_at(builder, source, kind), align=1)
        turned = _shuffle(builder, value, value, list(range(15, -1, -1)))
        chosen = builder.select(builder.icmp_signed("!=", backwards, _I64(0)), turned, value)
        builder.store(chosen, _at(builder, target, kind), align=1)

    return _procedure(3, emit)


@intrinsic
def split_16(_: Any, target: Any, plane: Any, source: Any, backwards: Any) -> Any:
    """Deals 16 RGB pixels out to three planes."""

    def emit(builder: Any, target: Any, plane: Any, source: Any, backwards: Any) -> None:
        mixed = builder.load(_at(builder, source, ir.VectorType(_I8, 48)), align=1)
        with builder.if_else(builder.icmp_signed("!=", backwards, _I64(0))) as branches:
            for branch, step in zip(branches, (-1, 1), strict=True):
                with branch:
                    for channel in range(3):
                        values = _shuffle(builder, mixed, mixed, list(range(channel, 48, 3))[::step])
                        to = builder.add(target, builder.mul(plane, _I64(channel)))
                        builder.store(values, _at(builder, to, values.type), align=1)

    return _procedure(4, emit)


@intrinsic
def stream_formula(_: Any, target: Any, source: Any, terms: Any) -> Any:
    """`Formula.run` for a cache line of floats, written past the cache. `terms` has its five numbers."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes = LINE // 4
        kind = ir.VectorType(ir.FloatType(), lanes)
        name = f"llvm.fmuladd.v{lanes}f32"
        fused = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)
        high, low, mean, gain, gain_low = (
            _splat(builder, own, lanes) for own in cgutils.unpack_tuple(builder, args[2])
        )
        values = builder.uitofp(builder.load(_at(builder, args[1], ir.VectorType(_I8, lanes)), align=1), kind)
        values = builder.fsub(builder.call(fused, [values, high, builder.fmul(values, low)]), mean)
        values = builder.call(fused, [values, gain, builder.fmul(values, gain_low)])
        store = builder.store(values, _at(builder, args[0], kind), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        return context.get_dummy_value()

    return types.void(_INT, _INT, types.UniTuple(types.float32, 5)), generate


@intrinsic
def finish_streaming(_: Any) -> Any:
    """Such writes aren't ordered with others until this has run."""
    return _procedure(0, lambda builder: builder.fence("seq_cst"))


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [_at(builder, address, _I8), _I32(0), _I32(2), _I32(1)])

    return _procedure(1, emit)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, rounded once wherever the processor can."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.f32"), args)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def transpose_tile(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    def emit(builder: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
        def line(base: Any, stride: Any, number: int) -> Any:
            return _at(
                builder, builder.add(base, builder.mul(stride, _I64(number))), ir.VectorType(_I8, TILE)
            )

        half = TILE // 2
        lines = [builder.load(line(source, source_stride, number), align=1) for number in range(TILE)]
        halves = [[start + n // 2 + n % 2 * TILE for n in range(TILE)] for start in (0, half)]
        for _ in range(4):  # four perfect shuffles of a 16×16 square transpose it
            lines = [
                _shuffle(builder, lines[n], lines[n + half], order) for n in range(half) for order in halves
            ]
        for number, value in enumerate(lines):
            builder.store(value, line(target, target_stride, number), align=1)

    return _procedure(4, emit)


@intrinsic
def weigh_lanes(_: Any, target: Any, source: Any, stride: Any, weights: Any, taps: Any, bits: Any) -> Any:
    """Sums `taps` lines of bytes under fixed-point int32 weights, then rounds and clips to bytes."""

    def emit(builder: Any, target: Any, source: Any, stride: Any, weights: Any, taps: Any, bits: Any) -> None:
        narrow, wide = ir.VectorType(_I8, LANES), ir.VectorType(_I32, LANES)
        bits = builder.trunc(bits, _I32)
        half = builder.shl(_I32(1), builder.sub(bits, _I32(1)))
        total = cgutils.alloca_once_value(builder, _splat(builder, half, LANES))
        with cgutils.for_range(builder, taps) as loop:
            address = builder.add(source, builder.mul(stride, loop.index))
            values = builder.zext(builder.load(_at(builder, address, narrow), align=1), wide)
            weight = builder.load(builder.gep(_at(builder, weights, _I32), [loop.index]))
            builder.store(
                builder.add(builder.load(total), builder.mul(values, _splat(builder, weight, LANES))), total
            )
        result = builder.ashr(builder.load(total), _splat(builder, bits, LANES))
        for comparison, limit in (("<", 0), (">", 255)):
            bound = ir.Constant(wide, [limit] * LANES)
            result = builder.select(builder.icmp_signed(comparison, result, bound), bound, result)
        builder.store(builder.trunc(result, narrow), _at(builder, target, narrow), align=1)

    return _procedure(6, emit)


@intrinsic
def box_lanes(_: Any, target: Any, source: Any, stride: Any, reach: Any, weight: Any, edge: Any) -> Any:
    """Sums the lines of bytes within `reach` strides, the outermost two by `edge`. Weights have 24 bits of fraction."""

    def emit(builder: Any, target: Any, source: Any, stride: Any, reach: Any, weight: Any, edge: Any) -> None:
        narrow, half, wide = (ir.VectorType(kind, LANES) for kind in (_I8, ir.IntType(16), _I32))

        def line(tap: Any) -> Any:
            address = builder.add(source, builder.mul(stride, tap))
            return builder.zext(builder.load(_at(builder, address, narrow), align=1), half)

        def weighed(values: Any, factor: Any) -> Any:
            return builder.mul(
                builder.zext(values, wide), _splat(builder, builder.trunc(factor, _I32), LANES)
            )

        inner = cgutils.alloca_once_value(builder, line(_I64(0)))
        with cgutils.for_range(builder, reach, start=_I64(1)) as loop:
            pair = builder.add(line(loop.index), line(builder.neg(loop.index)))
            builder.store(builder.add(builder.load(inner), pair), inner)
        outer = builder.add(line(reach), line(builder.neg(reach)))
        total = builder.add(weighed(builder.load(inner), weight), weighed(outer, edge))
        total = builder.lshr(
            builder.add(total, ir.Constant(wide, [1 << 23] * LANES)), ir.Constant(wide, [24] * LANES)
        )
        builder.store(builder.trunc(total, narrow), _at(builder, target, narrow), align=1)

    return _procedure(6, emit)
