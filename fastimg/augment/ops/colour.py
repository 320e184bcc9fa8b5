"""Colour changes: hue, brightness, contrast, saturation, sharpness and grey, and the steps that combine them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step, as_range, torch_chance
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import (
    BLEND_METHODS,
    FIXED_POINT,
    blend,
    blend_method,
    hue_sector,
    lumas,
    map_vectors,
    planes,
    shift_hue,
    widened_to_floats,
    write_float_lumas,
    write_lumas,
)
from fastimg.augment.kernels.draws import below
from fastimg.augment.kernels.jit import IS_X86, part, rounds_as_torch
from fastimg.augment.kernels.lanes import (
    I16,
    I32,
    U8,
    U16,
    Total,
    Value,
    as_bytes,
    as_floats,
    cases,
    constant,
    fma,
    lane,
    look_up,
    maximum,
    multiply_high,
    multiply_pairs,
    narrow,
    store,
    vectorised,
    where,
    widen,
    widest,
)
from fastimg.augment.kernels.simd import u8, u32
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.op import Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.ops import float_adjustments as floats
from fastimg.augment.ops.adjustment import Adjust, Adjustment, add_by_chance
from fastimg.augment.ops.choices import Compose, DrawIntoSlot, Identity, When
from fastimg.augment.ops.float_adjustments import FloatHue
from fastimg.augment.plan import FROM_SLOT, TORCH
from fastimg.augment.tree import Pick

# ---- Hue ----


@dataclass(frozen=True)
class AdjustHue(Step):
    amount: Distribution

    def add_to(self, builder: Builder) -> None:
        if builder.channels > 1:
            Adjust(PillowHue if builder.backend is Backend.PILLOW else TorchHue, self.amount).add_to(builder)


@dataclass(frozen=True)
class PillowHue(Adjustment):
    """Through HSV in bytes. It rounds where Pillow does, as a tie would move a hue by a whole step."""

    writes = Writes.OVER

    def is_exact(self) -> bool:
        return IS_X86

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _shift_hues_as_pillow(
            target.address, source.address, source.height * source.width, np.int32(drawn.amount * 255)
        )
        return True


@dataclass(frozen=True)
class TorchHue(Adjustment):
    for_floats = FloatHue

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _shift_hues_as_torch(target.address, source.address, source.height * source.width, drawn.amount)
        return True


@vectorised
def _shift_hues_as_pillow(target: Value, source: Value, count: Value, turn: Value) -> None:
    # Two loops, with HSV in between, as one would run out of registers.
    def to_hsv(red: Value, green: Value, blue: Value) -> list[Value]:
        hue, saturation, value = _pillow_hsv(red, green, blue)
        return [hue + turn, saturation, value]

    map_vectors(to_hsv, planes(target, count), planes(source, count), count)
    map_vectors(_pillow_rgb, planes(target, count), planes(target, count), count)


@vectorised
def _shift_hues_as_torch(target: Value, source: Value, count: Value, turn: Value) -> None:
    def to_bytes(*colours: Value) -> list[Value]:
        quarters = [shift_hue(pixels, turn, 255) for pixels in zip(*map(as_floats, colours), strict=True)]
        # torchvision's way back from floats
        return [
            as_bytes(quarter * (255.999 / 255) for quarter in channel)
            for channel in zip(*quarters, strict=True)
        ]

    map_vectors(to_bytes, planes(target, count), planes(source, count), count)


def _pillow_hsv(red: Value, green: Value, blue: Value) -> tuple[Value, Value, Value]:
    value, spread, start, rising, falling = hue_sector(red, green, blue)
    start, divisor = where((start == 0) & (rising < falling), start + 6, start), maximum(spread, 1)
    parts = zip(*(widen(vector, I16) for vector in (start, divisor, rising, falling)), strict=True)
    sixths = [first * size + up - down for first, size, up, down in parts]  # times the divisor
    hue = as_bytes(
        top * 42.5 / bottom for top, bottom in zip(widened_to_floats(sixths), as_floats(divisor), strict=True)
    )
    # Where the quotient is whole, Pillow's floats sometimes fall just short of it.
    checks = zip(sixths, widen(hue, I16), widen(divisor, I16), strict=True)
    is_whole = narrow(*(top * 85 - whole * size * 2 for top, whole, size in checks)) == 0
    table = np.packbits(_short_hues(), bitorder="little")
    low, high = (look_up(constant(half.tolist(), U8), hue >> 3 & 15) for half in np.split(table, 2))
    bit = look_up(constant([1 << n % 8 for n in range(16)], U8), hue & 7)
    is_short = is_whole & (where(hue < 128, low, high) & bit != 0)
    shares = zip(as_floats(spread), as_floats(maximum(value, 1)), strict=True)
    return hue - is_short.to(U8), as_bytes(top * 255 / bottom for top, bottom in shares), value


def _short_hues() -> np.ndarray:
    """For each hue: whether Pillow gives one less for the colours that have exactly that hue."""
    from PIL import Image

    # With a spread of 85, every hue is that of some colour.
    sixths = np.arange(256)[:, None] * 2 + np.array([5, 3, 1]) * 85
    colours = 85 - np.clip(np.minimum(sixths % 510, 340 - sixths % 510), 0, 85)
    hues = np.asarray(Image.fromarray(colours[None].astype(np.uint8)).convert("HSV"))[0, :, 0]
    return hues + 1 == np.arange(256)


def _pillow_rgb(hue: Value, saturation: Value, value: Value) -> list[Value]:
    sectors, losses, spreads = [], [], []
    for hue_half, saturation_half, value_half in zip(
        *(widen(vector, U16) for vector in (hue, saturation, value)), strict=True
    ):
        sectors.append(sector := multiply_high(hue_half * 6 + 1, 257))  # this divides by 255
        within = hue_half * 6 - sector * 255
        losses.append(where(sector & 1 == 1, within, 255 - within))
        spreads.append(saturation_half * value_half)
    low = value - narrow(*(multiply_high(spread + 128, 257) for spread in spreads))
    products = zip(widened_to_floats(spreads), widened_to_floats(losses), strict=True)
    middle = value - as_bytes(fma(spread * loss, 1 / 255**2, 0.5) for spread, loss in products)
    # Whether each channel is high, middle or low in each sixth of the circle. Sector 6 is sector 0.
    channels = []
    for roles in ("hmllmhh", "mhhmllm", "llmhhml"):
        role = look_up(constant(list(roles.ljust(16).encode()), U8), narrow(*sectors))
        channels.append(where(role == ord("h"), value, where(role == ord("m"), middle, low)))
    return channels


# ---- Brightness, contrast, saturation and sharpness: each blends the image with a duller one ----


Jitter = float | Sequence[float] | None
_GREY = len(Backend)
_MAX_SUMMED_BYTES = 1 << 24  # bytes whose sum fits 32 bits


@dataclass(frozen=True)
class ColorJitter(Step):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The range of the brightness factor as `(min, max)`, or a number `x` for `(max(0, 1 - x), 1
            + x)`. None leaves it alone.
        contrast: The same, for contrast.
        saturation: The same, for saturation.
        hue: The range of the shift, as a fraction of the colour circle within -0.5 to 0.5, or a number `x`
            for `(-x, x)`.

    Example:
        step = augment.ColorJitter(brightness=0.4, contrast=(0.8, 1.2))
    """

    brightness: Jitter = None
    contrast: Jitter = None
    saturation: Jitter = None
    hue: Jitter = None

    def add_to(self, builder: Builder) -> None:
        ranges = [
            _range(given, 1, 0, float("inf")) for given in (self.brightness, self.contrast, self.saturation)
        ]
        ranges.append(_range(self.hue, 0, -0.5, 0.5))
        # torchvision draws an order of all four, and then the amounts in a fixed order.
        changes = [_change_from_slot(slot) if amount else Identity() for slot, amount in enumerate(ranges)]
        builder.shuffled(
            changes, TORCH, [DrawIntoSlot(slot, amount) for slot, amount in enumerate(ranges) if amount]
        )


def _change_from_slot(slot: int) -> Step:
    """Brightness, contrast, saturation or hue, for slots 0 to 3, by the amount in that slot."""
    amount = Distribution.from_slot(slot)
    return AdjustHue(amount) if slot == 3 else Adjust((Brightness, Contrast, Saturation)[slot], amount)


@dataclass(frozen=True)
class RandomAdjustSharpness(Step):
    """Sharpens or blurs some of the images.

    Args:
        sharpness_factor: 0 blurs, 1 changes nothing, and more sharpens.
        p: The probability that an image is changed.

    Example:
        step = augment.RandomAdjustSharpness(2, p=0.3)
    """

    sharpness_factor: float
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        require(self.sharpness_factor >= 0, "its factor is negative")
        add_by_chance(builder, self.p, Adjust(Sharpness, Distribution.fixed(self.sharpness_factor)))


def _range(given: Jitter, centre: float, least: float, most: float) -> Distribution | None:
    if given is None:
        return None
    low, high = as_range(given, lambda reach: (max(centre - reach, least), centre + reach))
    require(least <= low <= high <= most, f"the range {low, high} is not within {least, most}")
    return None if low == high == centre else Distribution.uniform(low, high)


@dataclass(frozen=True)
class Brightness(Adjustment):
    for_floats = floats.FloatBrightness
    writes = Writes.OVER
    matches_torch = True

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _blend_with_grey(target, source, np.float32(0), drawn.amount, self.backend)
        return True


@dataclass(frozen=True)
class Contrast(Adjustment):
    for_floats = floats.FloatContrast
    writes = Writes.OVER

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, total = source.height * source.width, 0
        for done in range(0, count, _MAX_SUMMED_BYTES):
            run, method = min(_MAX_SUMMED_BYTES, count - done), self.backend if source.channels > 1 else _GREY
            _sum_lumas(context.scratch, source.address + done, count, run, method)
            total += u32(context.scratch)[0]
        mean = np.floor(total / count + 0.5) if self.backend == Backend.PILLOW else total / count
        _blend_with_grey(target, source, np.float32(mean), drawn.amount, self.backend)
        return True


@dataclass(frozen=True)
class Saturation(Adjustment):
    for_floats = floats.FloatSaturation
    writes = Writes.OVER
    matches_torch = True

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, method = source.height * source.width, blend_method(drawn.amount, self.backend)
        if source.channels > 1:
            _saturate(target.address, source.address, count, drawn.amount, method)
        elif target.address != source.address:
            copy_run(target.address, source.address, count)
        return True


@dataclass(frozen=True)
class Sharpness(Adjustment):
    for_floats = floats.FloatSharpness

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, width, smooth = source.height * source.width, source.width, context.scratch
        for start in range(0, source.channels * count, count):
            values = source.address + start
            if source.height > 2 and width > 2:
                _smooth(smooth + width + 1, values + width + 1, width, count - 2 * width - 2)
            copy_run(smooth, values, width)  # the border stays as it is
            copy_run(smooth + count - width, values + count - width, width)
            for left in range(0, count, width):
                u8(smooth)[left], u8(smooth)[left + width - 1] = (
                    u8(values)[left],
                    u8(values)[left + width - 1],
                )
            _blend_planes(
                target.address + start,
                values,
                smooth,
                count,
                drawn.amount,
                blend_method(drawn.amount, self.backend),
            )
        return True


@part
def _blend_with_grey(target: View, source: View, grey: np.float32, amount: float, backend: int) -> None:
    count = source.height * source.width * source.channels
    _blend_with_level(target.address, source.address, grey, count, amount, blend_method(amount, backend))


@vectorised
def _sum_lumas(target: Value, source: Value, plane: Value, count: Value, method: Value) -> None:
    """Stores one uint32. The method is a backend, or `_GREY`."""
    total, ones = Total(constant([0] * (widest() // 4), I32)), constant([1] * (widest() // 2), I16)
    for case in cases(method, (*Backend, _GREY)):

        def add(*colours: Value, case: int = case) -> list[Value]:
            low, high = widen(colours[0], I16) if case == _GREY else lumas(colours, Backend(case))
            total.add(multiply_pairs(low + high, ones))
            return []

        map_vectors(add, [], [source] if case == _GREY else planes(source, plane), count)
    store(
        target, sum((lane(total.value, place) for place in range(1, ones.lanes // 2)), lane(total.value, 0))
    )


@vectorised
def _blend_with_level(
    target: Value, source: Value, level: Value, count: Value, amount: Value, method: Value
) -> None:
    for case in cases(method, BLEND_METHODS):
        map_vectors(
            lambda values, case=case: [blend(values, [level], amount, case)], [target], [source], count
        )


@vectorised
def _blend_planes(
    target: Value, source: Value, other: Value, count: Value, amount: Value, method: Value
) -> None:
    for case in cases(method, BLEND_METHODS):

        def blended(values: Value, others: Value, case: int = case) -> list[Value]:
            return [blend(values, widen(others, I16), amount, case)]

        map_vectors(blended, [target], [source, other], count)


@vectorised
def _saturate(target: Value, source: Value, count: Value, amount: Value, method: Value) -> None:
    for case in cases(method, BLEND_METHODS):

        def saturated(*colours: Value, case: int = case) -> list[Value]:
            greys = lumas(colours, Backend.PILLOW if case == FIXED_POINT else Backend(case))
            return [blend(values, greys, amount, case) for values in colours]

        map_vectors(saturated, planes(target, count), planes(source, count), count)


@vectorised
def _smooth(target: Value, source: Value, width: Value, count: Value) -> None:
    """Pillow's SMOOTH filter. Dividing by 13 never gives a tie, so all libraries round it alike."""

    def smoothed(*neighbours: Value) -> list[Value]:
        halves = zip(*(widen(values, U16) for values in neighbours), strict=True)
        return [
            narrow(*(multiply_high(sum(square, square[4] * 4 + 6), 5042) for square in halves))
        ]  # divides by 13

    map_vectors(smoothed, [target], [source + y * width + x for y in (-1, 0, 1) for x in (-1, 0, 1)], count)


# ---- Grey ----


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


# ---- SSD's colour changes, and shuffling the channels ----


@dataclass(frozen=True)
class RandomPhotometricDistort(Step):
    """Changes brightness, contrast, saturation, hue and the order of the channels, each by chance.

    Contrast comes either before saturation and hue, or after them.

    Args:
        brightness: The least and the greatest factor.
        contrast: The same.
        saturation: The same.
        hue: The least and the greatest shift, as a fraction of the colour circle within -0.5 to 0.5.
        p: The probability of each change.

    Example:
        step = augment.RandomPhotometricDistort(hue=(-0.1, 0.1))
    """

    brightness: Sequence[float] = (0.875, 1.125)
    contrast: Sequence[float] = (0.5, 1.5)
    saturation: Sequence[float] = (0.5, 1.5)
    hue: Sequence[float] = (-0.05, 0.05)
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        ranges = [_within(ends, 0, np.inf) for ends in (self.brightness, self.contrast, self.saturation)]
        chance, changes = torch_chance(self.p), []
        # torchvision draws for all four before it draws the order. A change's coin is kept four slots on.
        for slot, amount in enumerate([*ranges, _within(self.hue, -0.5, 0.5)]):
            coin = slot + 4
            builder.each(
                [
                    DrawIntoSlot(coin, Distribution.unit()),
                    When([DrawIntoSlot(slot, amount)], chance, FROM_SLOT + coin),
                ]
            )
            changes.append(When([_change_from_slot(slot)], chance, FROM_SLOT + coin))
        brightness, contrast, saturation, hue = changes
        builder.each([brightness])
        orders = [Compose([contrast, saturation, hue]), Compose([saturation, hue, contrast])]
        builder.some_of(orders, TORCH, Pick.WEIGHTED, [1, 1])
        builder.each([When([RandomChannelPermutation()], chance, TORCH)])


def _within(ends: Sequence[float], least: float, most: float) -> Distribution:
    is_valid = np.shape(ends) == (2,) and least <= ends[0] <= ends[1] <= most
    require(is_valid, f"{ends} is not a range within {least, most}")
    return Distribution.uniform(*ends)


@dataclass(frozen=True)
class RandomChannelPermutation(Step):
    """Puts the channels in a random order. It has no arguments.

    Example:
        step = augment.RandomChannelPermutation()
    """

    def add_to(self, builder: Builder) -> None:
        require(builder.backend is not Backend.PILLOW or builder.channels % 2, "its kernel takes no alpha")
        if builder.channels > 1:
            builder.add(ShuffleChannels(builder.channels), rng_mask=1 << TORCH)


@dataclass
class ChannelOrder(Parameters):
    order: int
    """The source of each of the result's channels, in a byte each from the lowest up."""


@dataclass(frozen=True)
class ShuffleChannels(Op):
    channels: int

    moves_pixels = False
    parameters = ChannelOrder

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def plan(self, drawn: ChannelOrder, rng: int) -> int:
        drawn.order = 0x03020100
        for channel in range(self.channels - 1):  # as `torch.randperm` swaps them
            one, other = 8 * channel, 8 * (channel + below(rng, TORCH, self.channels - channel))
            change = (drawn.order >> one ^ drawn.order >> other) & 255
            drawn.order ^= change << one | change << other
        return Outcome.PLANNED.value

    def run(self, drawn: ChannelOrder, target: View, source: View, context: Context) -> bool:
        for channel in range(source.channels):
            start = source.address + (drawn.order >> 8 * channel & 255) * source.plane
            copy_run(target.address + channel * target.plane, start, source.plane)
        return True
