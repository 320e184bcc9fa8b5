"""Vector code written in Python. A `vectorised` function runs once, while compiling, and emits what it does.

Numba widens every integer to 64 bits, which costs lanes; here a value keeps its type. All of it is portable
LLVM IR, but for a few operations that name their x86 instruction where there is one.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32
"""Bytes in a vector."""
MAX_LANES = 64
"""The most that `widest` gives."""
_BLOCK = 16  # moving lanes between such blocks of bytes is slow
_AVX512_NAMES = {"pmadd.ub.sw": "pmaddubs.w", "pmadd.wd": "pmaddw.d"}
U8, I8, U16, I16, U32, I32, I64, F32, F64, BOOL = map(np.dtype, "u1 i1 u2 i2 u4 i4 i8 f4 f8 ?".split())  # noqa: SIM905
_Case = TypeVar("_Case", bound=int)


class _Emitter:
    """Where code is being emitted. Numba compiles under a lock, so this can be global."""

    builder: ir.IRBuilder
    has_avx2: bool
    has_avx512: bool


def widest() -> int:
    """Bytes in the processor's widest vector, for loops over long runs of bytes."""
    return MAX_LANES if _Emitter.has_avx512 else LANES


def _type(dtype: np.dtype, lanes: int = 0) -> ir.Type:
    kind = {F32: ir.FloatType(), F64: ir.DoubleType(), BOOL: ir.IntType(1)}.get(dtype)
    kind = kind or ir.IntType(8 * dtype.itemsize)
    return ir.VectorType(kind, lanes) if lanes else kind


def _operator(signed: str, unsigned: str, real: str, swap: bool = False) -> Callable[..., "Value"]:
    def operate(value: "Value", other: "Operand") -> "Value":
        first, second = _broadcast(value, other)[:: -1 if swap else 1]
        name = {"i": signed, "f": real}.get(first.dtype.kind, unsigned)
        return Value(getattr(_Emitter.builder, name)(first.code, second.code), first.dtype)

    return operate


def _comparison(sign: str) -> Callable[..., "Value"]:
    def compare(value: "Value", other: "Operand") -> "Value":
        first, second = _broadcast(value, other)
        name = {"i": "icmp_signed", "f": "fcmp_ordered"}.get(first.dtype.kind, "icmp_unsigned")
        return Value(getattr(_Emitter.builder, name)(sign, first.code, second.code), BOOL)

    return compare


class Value:
    """A number or a vector. Beside a vector, a number takes its type and fills every lane. Integers wrap around."""

    def __init__(self, code: ir.Value, dtype: np.dtype) -> None:
        self.code, self.dtype, self.lanes = code, dtype, getattr(code.type, "count", 0)

    __add__ = __radd__ = _operator("add", "add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "sub", "fsub"), _operator("sub", "sub", "fsub", swap=True)
    __truediv__, __floordiv__ = _operator("", "", "fdiv"), _operator("sdiv", "udiv", "")
    __lshift__, __rshift__ = _operator("shl", "shl", ""), _operator("ashr", "lshr", "")
    __and__, __or__, __xor__ = (_operator(name, name, "") for name in ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs: use `where` or `when`")

    def to(self, dtype: np.dtype) -> "Value":
        """Converts as a C cast does."""
        old, wider = self.dtype, dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if old.kind == "f":
            name = ("fpext" if wider else "fptrunc") if dtype.kind == "f" else "fptosi"
        elif dtype.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = ("sext" if old.kind == "i" else "zext") if wider else "trunc"
        kind = _type(dtype, self.lanes)
        return Value(
            self.code if kind == self.code.type else getattr(_Emitter.builder, name)(self.code, kind), dtype
        )

    def view(self, dtype: np.dtype) -> "Value":
        """Reinterprets the bits."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(_Emitter.builder.bitcast(self.code, _type(dtype, lanes)), dtype)


Operand = Value | float


def constant(values: float | Sequence[float], dtype: np.dtype) -> Value:
    numbers = np.array(values, dtype).tolist()
    return Value(ir.Constant(_type(dtype, len(numbers) if isinstance(numbers, list) else 0), numbers), dtype)


def _broadcast(*operands: Operand) -> list[Value]:
    """Gives all operands the type and lanes of the widest."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [constant(0, I64)]
    model = max(values, key=lambda operand: operand.lanes)
    return [_like(model, operand) for operand in operands]


def _like(model: Value, operand: Operand) -> Value:
    value = operand if isinstance(operand, Value) else constant(operand, model.dtype)
    if value.lanes or not model.lanes:
        if value.dtype != model.dtype:
            raise TypeError(f"{value.dtype} meets {model.dtype}")
        return value
    empty = ir.Constant(model.code.type, ir.Undefined)
    first = _Emitter.builder.insert_element(empty, value.to(model.dtype).code, _type(I32)(0))
    return shuffle([0] * model.lanes, Value(first, model.dtype))


def _call(name: str, result: ir.Type, *values: Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.code.type for value in values])
    function = cgutils.get_or_insert_function(_Emitter.builder.module, kind, name)
    return _Emitter.builder.call(function, [value.code for value in values])


def _x86(name: str, dtype: np.dtype, first: Value, second: Value) -> Value:
    size = first.lanes * first.dtype.itemsize
    name = f"avx2.{name}" if size == LANES else f"avx512.{_AVX512_NAMES.get(name, name)}.512"
    return Value(_call(f"llvm.x86.{name}", _type(dtype, size // dtype.itemsize), first, second), dtype)


def _of_floats(name: str, *operands: Operand) -> Value:
    first, *rest = _broadcast(*operands)
    suffix = f"{f'v{first.lanes}' if first.lanes else ''}f{8 * first.dtype.itemsize}"
    return Value(_call(f"llvm.{name}.{suffix}", first.code.type, first, *rest), first.dtype)


def floor(value: Value) -> Value:
    return _of_floats("floor", value)


def rint(value: Value) -> Value:
    return _of_floats("rint", value)


def sqrt(value: Value) -> Value:
    return _of_floats("sqrt", value)


def fma(first: Operand, second: Operand, addend: Operand) -> Value:
    """`first * second + addend`, rounded once wherever the processor can."""
    return _of_floats("fmuladd", first, second, addend)


def where(condition: Value, first: Operand, second: Operand) -> Value:
    first, second = _broadcast(first, second)
    return Value(_Emitter.builder.select(condition.code, first.code, second.code), first.dtype)


def any_of(conditions: Value) -> Value:
    bits = _Emitter.builder.bitcast(conditions.code, ir.IntType(conditions.lanes))
    return Value(_Emitter.builder.icmp_unsigned("!=", bits, bits.type(0)), BOOL)


def minimum(first: Value, second: Operand) -> Value:
    return where(first < second, first, second)


def maximum(first: Value, second: Operand) -> Value:
    return where(first > second, first, second)


def clip(value: Value, least: Operand, most: Operand) -> Value:
    """NaN becomes `least`."""
    return minimum(maximum(value, least), most)


def multiply_high(value: Value, factor: Operand) -> Value:
    """The upper halves of the products of 16-bit lanes."""
    first, second = _broadcast(value, factor)
    if _Emitter.has_avx2:
        return _x86("pmulh.w" if value.dtype == I16 else "pmulhu.w", value.dtype, first, second)
    return (first.to(I32) * second.to(I32) >> 16).to(value.dtype)


def rounded(value: Value, bits: int) -> Value:
    """int16 without that many bits of fraction. A half goes up."""
    if _Emitter.has_avx2:
        return _x86("pmul.hr.sw", I16, *_broadcast(value, 1 << 15 - bits))
    return value + (1 << bits - 1) >> bits


def multiply_pairs(values: Value, factors: Value) -> Value:
    """Multiplies by signed factors, and adds each two neighbours, in lanes of twice the bits. The sums must fit."""
    name, wide = ("pmadd.ub.sw", I16) if values.dtype == U8 else ("pmadd.wd", I32)
    if _Emitter.has_avx2:
        return _x86(name, wide, values, factors)
    products = values.to(wide) * factors.to(wide)
    return shuffle(range(0, values.lanes, 2), products) + shuffle(range(1, values.lanes, 2), products)


def shuffle(order: Iterable[int], first: Value, second: Value | None = None) -> Value:
    """The lanes of `second` are numbered after those of `first`."""
    other, places = first if second is None else second, constant(list(order), I32)
    return Value(_Emitter.builder.shuffle_vector(first.code, other.code, places.code), first.dtype)


def lane(vector: Value, place: int | Value) -> Value:
    return Value(_Emitter.builder.extract_element(vector.code, _broadcast(place)[0].code), vector.dtype)


def vector_of(numbers: Sequence[Value]) -> Value:
    code = ir.Constant(_type(numbers[0].dtype, len(numbers)), ir.Undefined)
    for place, number in enumerate(numbers):
        code = _Emitter.builder.insert_element(code, number.code, _type(I32)(place))
    return Value(code, numbers[0].dtype)


def look_up(table: Value, places: Value) -> Value:
    """Bytes from a table of 16, for places below 16."""
    if _Emitter.has_avx2:
        return _x86("pshuf.b", U8, shuffle([place % _BLOCK for place in range(places.lanes)], table), places)
    return vector_of([lane(table, lane(places, place)) for place in range(places.lanes)])


# These three work on each block of a vector by itself.
def interleave(first: Value, second: Value) -> tuple[Value, Value]:
    lanes, half = first.lanes, _BLOCK // first.dtype.itemsize // 2
    order = [
        block + n + side for block in range(0, lanes, 2 * half) for n in range(half) for side in (0, lanes)
    ]
    return shuffle(order, first, second), shuffle([place + half for place in order], first, second)


def widen(vector: Value, dtype: np.dtype) -> tuple[Value, Value]:
    """Zero-extends the lanes to twice the bits, in two vectors. `narrow` restores their order."""
    low, high = interleave(vector, _like(vector, 0))
    return low.view(dtype), high.view(dtype)


def narrow(low: Value, high: Value) -> Value:
    """From 32 bits to int16, or from 16 to uint8. The lanes are read as signed, and clipped."""
    old, new, name = (I32, I16, "packssdw") if low.dtype.itemsize == 4 else (I16, U8, "packuswb")
    if _Emitter.has_avx2:
        return _x86(name, new, low, high)
    low, high = (
        clip(vector.view(old), np.iinfo(new).min, np.iinfo(new).max).to(new) for vector in (low, high)
    )
    half = low.lanes // 2
    return shuffle([part * half + n for part in (0, 2, 1, 3) for n in range(half)], low, high)


def as_ints(vector: Value) -> list[Value]:
    """Bytes as four vectors of int32, in the order that `as_bytes` undoes."""
    return [quarter for half in widen(vector, I16) for quarter in widen(half, I32)]


def as_floats(vector: Value) -> list[Value]:
    return [quarter.to(F32) for quarter in as_ints(vector)]


def as_bytes(quarters: Iterable[Value]) -> Value:
    """Cuts off fractions, and clips. The values must fit int32."""
    first, second, third, fourth = (quarter.to(I32) for quarter in quarters)
    return narrow(narrow(first, second), narrow(third, fourth))


def _pointer(address: Value, kind: ir.Type) -> ir.Value:
    return _Emitter.builder.inttoptr(address.code, kind.as_pointer())


def load(address: Value, dtype: np.dtype = U8, lanes: int | None = None) -> Value:
    """A whole vector, unless `lanes` says otherwise."""
    kind = _type(dtype, LANES // dtype.itemsize if lanes is None else lanes)
    return Value(_Emitter.builder.load(_pointer(address, kind), align=1), dtype)


def read(address: Value, dtype: np.dtype) -> Value:
    """One number."""
    return load(address, dtype, 0)


def store(address: Value, value: Value) -> None:
    _Emitter.builder.store(value.code, _pointer(address, value.code.type), align=1)


def stream(address: Value, line: Value) -> None:
    """A non-temporal store of a whole cache line: it bypasses the cache."""
    builder = _Emitter.builder
    stored = builder.store(line.code, _pointer(address, line.code.type), align=64)
    stored.set_metadata("nontemporal", builder.module.add_metadata([_type(I32)(1)]))


def prefetch(address: Value) -> None:
    """Asks for a cache line. The address needn't be valid."""
    numbers = (constant(number, I32) for number in (0, 2, 1))  # for reading data, into the second level
    _call("llvm.prefetch.p0", ir.VoidType(), Value(_pointer(address, _type(U8)), I64), *numbers)


def move(target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(
        _Emitter.builder, _pointer(target, _type(U8)), _pointer(source, _type(U8)), count.code, 1
    )


def on_stack(size: int) -> Value:
    """The address of that many bytes."""
    room = cgutils.alloca_once(_Emitter.builder, ir.ArrayType(_type(U8), size))
    return Value(_Emitter.builder.ptrtoint(room, _type(I64)), I64)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """A `for` that runs with the kernel. One over a `range` is unrolled."""
    with cgutils.for_range_slice(
        _Emitter.builder, *(bound.code for bound in _broadcast(start, stop, step))
    ) as (
        index,
        _,
    ):
        yield Value(index, I64)


def when(condition: Value) -> AbstractContextManager[None]:
    return _Emitter.builder.if_then(condition.code)


def cases(value: Value, options: Iterable[_Case]) -> Iterator[_Case]:
    """Emits the body of a `for` once for each option. Only the one that equals `value` runs."""
    for option in options:
        with when(value == int(option)):
            yield option


class Total:
    """A sum that is carried through a `loop`."""

    def __init__(self, first: Value) -> None:
        self._place, self._dtype = cgutils.alloca_once_value(_Emitter.builder, first.code), first.dtype

    def add(self, value: Value) -> None:
        _Emitter.builder.store((self.value + value).code, self._place)

    @property
    def value(self) -> Value:
        return Value(_Emitter.builder.load(self._place), self._dtype)


def _argument(code: ir.Value, kind: numba.types.Type) -> object:
    if isinstance(kind, numba.types.BaseTuple):
        items = map(_argument, cgutils.unpack_tuple(_Emitter.builder, code), kind)
        return getattr(kind, "instance_class", lambda *fields: fields)(*items)
    return Value(code, np.dtype(str(getattr(kind, "dtype", kind))))


def vectorised(function: Callable[..., None]) -> Callable[..., None]:
    """For compiled code to call, with numbers and tuples of them. The function gets those as `Value`s."""

    def generate(
        context: numba.core.base.BaseContext,
        builder: ir.IRBuilder,
        signature: numba.core.typing.Signature,
        codes: Sequence[ir.Value],
    ) -> ir.Value:
        _Emitter.builder, features = builder, context.codegen().magic_tuple()[2]
        # Processors from before VBMI lower their clock for AVX-512.
        _Emitter.has_avx2, _Emitter.has_avx512 = "+avx2" in features, "+avx512vbmi" in features
        function(*map(_argument, codes, signature.args))
        return context.get_dummy_value()

    def typed(_: object, *kinds: numba.types.Type) -> object:
        return numba.types.void(*kinds), generate

    names = ["_", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(typed)["__signature__"], typed.__name__ = inspect.Signature(parameters), function.__name__
    return intrinsic(typed)
