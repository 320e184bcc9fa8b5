"""Colour to grey."""

from dataclasses import dataclass

from fastimg.augment.builder import Builder, Step, require
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import luma, torch_luma
from fastimg.augment.kernels.jit import part
from fastimg.augment.kernels.simd import f32, u8
from fastimg.augment.kernels.views import View, copy, dense
from fastimg.augment.op import Op, Parameters, Reads, Writes


@dataclass(frozen=True)
class Grayscale(Step):
    num_output_channels: int = 1

    def add_to(self, builder: Builder) -> None:
        require(self.num_output_channels in (1, 3), "num_output_channels must be 1 or 3")
        require(builder.dtype in ("uint8", "float32"), f"no kernel makes {builder.dtype} grey")
        has_colours = builder.backend is Backend.PILLOW or builder.channels % 2
        require(has_colours, "a tensor to make grey must have 1 or 3 channels")
        if (
            builder.backend is not Backend.TORCH_V1 or builder.channels > 1
        ):  # v1 leaves a grey tensor as it is
            builder.add(Grey(builder.backend), channels=self.num_output_channels)


@dataclass(frozen=True)
class RandomGrayscale(Step):
    p: float = 0.1

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            Grayscale(builder.channels).add_to(builder)


@dataclass(frozen=True)
class Grey(Op):
    """Every channel of the result holds the brightness."""

    backend: int

    is_random = False
    moves_pixels = False

    def access(self) -> tuple[Reads, Writes]:
        return Reads.DENSE, Writes.IMAGE

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        if source.channels >= 3:
            address = target.address if target.channels == 1 else context.scratch
            grey = dense(address, source.height, source.width, 1, source.size, True)
            _brightness(grey, source, self.backend)
            if target.channels == 1:
                return True
            source = grey
        height, width, size = source.height, source.width, source.size
        copy(target, View(source.address, height, width, target.channels, size, source.row, source.pixel, 0))
        return True


@part
def _brightness(target: View, source: View, backend: int) -> None:
    count, step = source.height * source.width, source.pixel // source.size
    first, second, third = source.address, source.address + source.plane, source.address + 2 * source.plane
    if source.size == 4:
        for n in range(count):
            at = n * step
            f32(target.address)[n] = torch_luma(f32(first)[at], f32(second)[at], f32(third)[at], backend)
        return
    red, green, blue, to = u8(first), u8(second), u8(third), u8(target.address)
    for n in range(count):
        to[n] = luma(red[n * step], green[n * step], blue[n * step], backend)
