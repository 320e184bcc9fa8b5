"""Changing the type of values, and normalising them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fastimg.augment.builder import Builder, Colour, Step
from fastimg.augment.formats import FLOATS, Backend, ImageFormat, rounded, to_bytes
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.lanes import F32, U8, Value, fma, load, stream, vectorised
from fastimg.augment.kernels.simd import LINE, f32, half_bits, multiply_add, u8, u16, u32
from fastimg.augment.kernels.views import View
from fastimg.augment.op import Constants, Op, Parameters, Reads, Writes, require
from fastimg.errors import UsageError

# ---- From uint8 to floats in one pass ----
# A run of casts and normalising has only 256 results for each channel, so it becomes one table or formula.


PERIOD = 384
"""Constants for each channel are repeated to this length, a multiple of 1, 2, 3, 4 and of any vector."""
_CYCLE = 96  # the same holds of this, so the constants can be read from any place within it


@dataclass(frozen=True)
class ValueTable:
    """Each step rounds as torch's own arithmetic does, so the results are torchvision's to the bit."""

    values: np.ndarray
    dtype: str
    scale: float | None
    """With `mean` and `deviation`, a formula that may give the same; None if there can't be one."""
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def to_float(cls, channels: int, dtype: str, scaling: str | None) -> "ValueTable":
        """`scaling` is "divide" or "multiply": torchvision does both, and they differ in the last bit."""
        values = np.tile(np.arange(256, dtype=np.float32), (channels, 1))
        scale = {None: 1.0, "divide": 1 / 255, "multiply": float(np.float32(1 / 255))}[scaling]
        values = values / np.float32(255) if scaling == "divide" else values * np.float32(scale)
        return cls(rounded(values, dtype), dtype, scale, np.zeros(channels), np.ones(channels))

    def cast(self, dtype: str) -> "ValueTable":
        return ValueTable(rounded(self.values, dtype), dtype, None, self.mean, self.deviation)

    def normalized(self, mean: np.ndarray, deviation: np.ndarray) -> "ValueTable":
        mean, deviation = rounded(mean, self.dtype), rounded(deviation, self.dtype)
        values = rounded(rounded(self.values - mean[:, None], self.dtype) / deviation[:, None], self.dtype)
        is_first = not self.mean.any() and (self.deviation == 1).all()
        return ValueTable(values, self.dtype, self.scale if is_first else None, mean, deviation)

    def to_op(self) -> Op:
        """A formula is faster than a lookup, but is used only if it gives the table's exact values on this CPU."""
        if self.scale is not None and self.dtype == "float32":
            scale, gain = np.array([self.scale]), 1 / self.deviation.astype(np.float64)
            terms = (scale, scale - scale.astype(np.float32), self.mean, gain, gain - gain.astype(np.float32))
            formula = Formula(np.array([np.resize(term, PERIOD) for term in terms], np.float32).tobytes())
            trial = Builder(ImageFormat("uint8", len(self.values), planar=True))
            trial.add(formula, dtype="float32")
            every_value = np.tile(np.arange(256, dtype=np.uint8), (len(self.values), 1, 1))
            if np.array_equal(trial.build(planar=True).apply(every_value)[:, 0], self.values):
                return formula
        return Lookup(to_bytes(self.values, self.dtype))


@dataclass(frozen=True)
class Lookup(Op):
    tables: Constants

    moves_pixels = False

    def access(self) -> tuple[Reads, Writes]:
        return Reads.DENSE, Writes.IMAGE

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        count, step = source.height * source.width, source.pixel
        for channel in range(source.channels):
            values, to = u8(source.address + channel * source.plane), target.address + channel * target.plane
            table = self.tables + 256 * channel * target.size
            if target.size == 2:
                for n in range(count):
                    u16(to)[n * step] = u16(table)[values[n * step]]
            else:
                for n in range(count):
                    u32(to)[n * step] = u32(table)[values[n * step]]
        return True


@dataclass(frozen=True)
class Formula(Op):
    """`(value * scale - mean) * gain`."""

    terms: Constants
    """Five lines of PERIOD floats that cycle through the channels. Scale and gain each take two, as a sum."""

    moves_pixels = False

    def access(self) -> tuple[Reads, Writes]:
        return Reads.DENSE, Writes.IMAGE

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        count, at = source.height * source.width, f32(self.terms)
        high, low = at[0], at[PERIOD]
        if source.pixel != source.size:  # interleaved
            count *= source.channels
            first = min(-target.address % LINE // 4, count) if context.bypass_cache else count
            stop = count - (count - first) % (LINE // 4)
            for n in range(first, stop, LINE // 4):
                _stream_cycling(target.address + 4 * n, source.address + n, self.terms + 4 * (n % _CYCLE))
            for start, end in ((0, first), (stop, count)):
                for done in range(start, end, PERIOD - _CYCLE):
                    values, to = u8(source.address + done), f32(target.address + 4 * done)
                    terms = f32(self.terms + 4 * (done % _CYCLE))
                    for n in range(min(PERIOD - _CYCLE, end - done)):
                        centred = _scaled(np.float32(values[n]), high, low) - terms[2 * PERIOD + n]
                        to[n] = _scaled(centred, terms[3 * PERIOD + n], terms[4 * PERIOD + n])
            return True
        for channel in range(source.channels):
            start, line = source.address + channel * source.plane, target.address + channel * target.plane
            values, to = u8(start), f32(line)
            mean, gain, gain_low = (
                at[2 * PERIOD + channel],
                at[3 * PERIOD + channel],
                at[4 * PERIOD + channel],
            )
            first = min(-line % LINE // 4, count) if context.bypass_cache else count
            stop = count - (count - first) % (LINE // 4)
            for n in range(first):
                to[n] = _scaled(_scaled(np.float32(values[n]), high, low) - mean, gain, gain_low)
            for n in range(first, stop, LINE // 4):
                _stream_formula(line + 4 * n, start + n, (high, low, mean, gain, gain_low))
            for n in range(stop, count):
                to[n] = _scaled(_scaled(np.float32(values[n]), high, low) - mean, gain, gain_low)
        return True


def _stream_line(target: Value, source: Value, terms: tuple[Value, ...]) -> None:
    """`Formula.run` for a cache line of floats."""
    (high, low, mean, gain, gain_low), values = terms, load(source, U8, LINE // 4).to(F32)
    centred = fma(values, high, values * low) - mean
    stream(target, fma(centred, gain, centred * gain_low))


_stream_formula = vectorised(_stream_line)


@vectorised
def _stream_cycling(target: Value, source: Value, terms: Value) -> None:
    """For interleaved channels, where each float has terms of its own."""
    _stream_line(target, source, tuple(load(terms + 4 * PERIOD * line, F32, LINE // 4) for line in range(5)))


@inlined
def _scaled(value: np.float32, high: np.float32, low: np.float32) -> np.float32:
    """Multiplies by a number held as the sum of two, which rounds like the division that it stands for."""
    return multiply_add(value, high, value * low)


# ---- Steps, and the ops for images that are already floats ----


@dataclass(frozen=True)
class ToDtype(Step):
    """Converts the images to floats.

    Args:
        dtype: "float32" or "float16", or the NumPy type. "bfloat16" is only for torch, as NumPy lacks it.
        scale: Bring uint8 values into the range 0 to 1.

    Example:
        step = augment.ToDtype(np.float32, scale=True)
    """

    dtype: DTypeLike
    scale: bool = False

    def add_to(self, builder: Builder) -> None:
        dtype = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
        if dtype == builder.dtype:
            return
        reason = f"no kernel makes {dtype} from {builder.dtype}"
        require(dtype in FLOATS, reason)
        if builder.dtype == "uint8":
            scaling = (
                ("multiply" if builder.backend is Backend.TORCH_V2 else "divide") if self.scale else None
            )
            builder.defer(ValueTable.to_float(builder.channels, dtype, scaling), dtype)
        elif isinstance(builder.deferred, ValueTable):
            builder.defer(builder.deferred.cast(dtype), dtype)
        else:
            require(builder.dtype == "float32", reason)
            builder.add(Narrow(is_bfloat16=dtype == "bfloat16"), dtype=dtype)


@dataclass(frozen=True)
class Normalize(Step):
    """Computes `(value - mean) / std`. It needs floats, so put `ToDtype` before it.

    Args:
        mean: A number, or one for each channel.
        std: A number, or one for each channel. It must not be 0.

    Example:
        steps = [augment.ToDtype(np.float32, scale=True), augment.Normalize(0.286, 0.353)]
    """

    mean: Colour
    std: Colour

    def add_to(self, builder: Builder) -> None:
        mean, deviation = (np.atleast_1d(np.asarray(values, np.float64)) for values in (self.mean, self.std))
        require(mean.ndim == deviation.ndim == 1, "its mean or std is not a list of numbers")
        if builder.dtype == "uint8":
            raise UsageError("it needs float images, and these are uint8; convert them first")
        for name, values in (("mean", mean), ("std", deviation)):
            if len(values) not in (1, builder.channels):
                raise UsageError(
                    f"its {name} has {len(values)} values, and the image has {builder.channels} channel(s)"
                )
        if not deviation.all():
            raise UsageError("its std has a zero")
        if isinstance(builder.deferred, ValueTable):
            mean, deviation = np.resize(mean, builder.channels), np.resize(deviation, builder.channels)
            builder.defer(builder.deferred.normalized(mean, deviation), builder.dtype)
        else:
            require(builder.dtype == "float32", f"no kernel normalises {builder.dtype} here")
            terms = np.array([np.resize(mean, PERIOD), np.resize(deviation, PERIOD)], np.float32)
            builder.add(Standardize(terms.tobytes()))


@dataclass(frozen=True)
class Standardize(Op):
    """Normalises float32."""

    terms: Constants
    """A line of PERIOD means and one of deviations, which cycle through the channels."""

    moves_pixels = False

    def access(self) -> tuple[Reads, Writes]:
        return Reads.DENSE, Writes.IMAGE

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        count, at = source.height * source.width, f32(self.terms)
        if source.pixel != source.size:  # interleaved
            count *= source.channels
            for done in range(0, count, PERIOD):
                values, to = f32(source.address + 4 * done), f32(target.address + 4 * done)
                for n in range(min(PERIOD, count - done)):
                    to[n] = (values[n] - at[n]) / at[PERIOD + n]
            return True
        for channel in range(source.channels):
            values = f32(source.address + channel * source.plane)
            to, mean, deviation = (
                f32(target.address + channel * target.plane),
                at[channel],
                at[PERIOD + channel],
            )
            for n in range(count):
                to[n] = (values[n] - mean) / deviation
        return True


@dataclass(frozen=True)
class Narrow(Op):
    """Rounds float32 to the target's type."""

    is_bfloat16: bool

    moves_pixels = False

    def access(self) -> tuple[Reads, Writes]:
        return Reads.DENSE, Writes.IMAGE

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        count, values = source.height * source.width * source.channels, f32(source.address)
        if target.size == 1:
            for n in range(count):
                u8(target.address)[n] = np.uint8(np.rint(min(max(values[n], np.float32(0)), np.float32(255))))
        else:
            is_bfloat16 = self.is_bfloat16 != 0
            for n in range(count):
                u16(target.address)[n] = half_bits(values[n], is_bfloat16)
        return True
