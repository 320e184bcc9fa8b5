"""Changing the type of values, and normalising them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fastimg.augment.builder import Builder, Colour, Step
from fastimg.augment.formats import FLOATS, Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.floats import half_bits
from fastimg.augment.kernels.simd import f32, u8, u16
from fastimg.augment.kernels.views import View
from fastimg.augment.op import Constants, Op, Parameters, Reads, Writes, require
from fastimg.augment.ops.value_table import PERIOD, ValueTable
from fastimg.errors import UsageError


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
