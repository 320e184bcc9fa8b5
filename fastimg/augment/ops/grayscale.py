"""Colour to grey."""

from dataclasses import dataclass

from fastimg.augment.builder import Builder, Step
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import write_float_lumas, write_lumas
from fastimg.augment.kernels.jit import rounds_as_torch
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.op import Op, Parameters, Reads, Writes, require


@dataclass(frozen=True)
class Grayscale(Step):
    """Converts to grey.

    Args:
        num_output_channels: 1, or 3 for three equal channels.

    Example:
        step = augment.Grayscale(num_output_channels=3)
    """

    num_output_channels: int = 1

    def add_to(self, builder: Builder) -> None:
        require(self.num_output_channels in (1, 3), "num_output_channels must be 1 or 3")
        require(builder.dtype in ("uint8", "float32"), f"no kernel makes {builder.dtype} grey")
        has_colours = builder.backend is Backend.PILLOW or builder.channels % 2
        require(has_colours, "a tensor to make grey must have 1 or 3 channels")
        # v1 leaves a grey tensor as it is.
        if builder.backend is not Backend.TORCH_V1 or builder.channels > 1:
            builder.add(Grey(builder.backend, builder.dtype == "uint8"), channels=self.num_output_channels)


@dataclass(frozen=True)
class RandomGrayscale(Step):
    """Converts some of the images to grey, and keeps their number of channels.

    Args:
        p: The probability that an image is changed.

    Example:
        step = augment.RandomGrayscale(p=0.2)
    """

    p: float = 0.1

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            Grayscale(builder.channels).add_to(builder)


@dataclass(frozen=True)
class Grey(Op):
    """Every channel of the result holds the brightness."""

    backend: int
    is_bytes: bool

    moves_pixels = False

    def is_exact(self) -> bool:
        return self.backend == Backend.PILLOW or (self.is_bytes and rounds_as_torch())

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        count, size = source.height * source.width, source.size
        if source.channels < 3:
            copy_run(target.address, source.address, count * size)
        elif size == 1:
            write_lumas(target.address, source.address, count, self.backend)
        else:
            write_float_lumas(target.address, source.address, count, self.backend)
        for channel in range(1, target.channels):
            copy_run(target.address + channel * target.plane, target.address, count * size)
        return True
