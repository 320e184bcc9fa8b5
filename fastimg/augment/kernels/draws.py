"""Random numbers for plans, made as torch, `random` and NumPy make them. `rng` is the address of an `Rng`."""

import math
from collections.abc import Callable

import numpy as np

from fastimg.augment.distribution import Recipe, Shape, Sign
from fastimg.augment.formats import MAX_SIDE
from fastimg.augment.kernels.calls import record_reader
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import f64, i32, i64, multiply_add, u32
from fastimg.augment.op import record_dtype
from fastimg.augment.rng import FIRST_SLOT, KEPT, NUMPY, PYTHON, TORCH, TWISTER_WORDS, Rng

ATTEMPTS = 10
"""How often torchvision and timm try to draw a box that fits."""
# Offsets in the bytes of `torch.get_rng_state()`.
TORCH_LEFT, TORCH_NEXT, TORCH_WORDS, TORCH_SPARE_NORMAL, TORCH_HAS_SPARE = 8, 16, 24, 5024, 5040
rng_at, _recipe_at = record_reader(Rng), record_reader(Recipe)
_RECIPE_BYTES = record_dtype(Recipe).itemsize
_LAG = 397


@inlined
def mixed(stream: int, number: int) -> int:
    """An independent 64 bits for each number, by SplitMix64."""
    value = np.uint64(stream) + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(value ^ (value >> np.uint64(31)))


@inlined
def _twisted(first: int, second: int, lagged: int) -> int:
    joined = (first & 0x80000000) | (second & 0x7FFFFFFF)
    return lagged ^ (joined >> 1) ^ (-(second & 1) & 0x9908B0DF)


def _twister(pointer: Callable[[int], np.ndarray], library: str) -> Callable[[int], None]:
    def twist(address: int) -> None:
        """Makes a Mersenne Twister's next words. All three libraries use that generator."""
        words, last = pointer(address), TWISTER_WORDS - 1
        for n in range(TWISTER_WORDS - _LAG):
            words[n] = _twisted(words[n], words[n + 1], words[n + _LAG])
        for n in range(TWISTER_WORDS - _LAG, last):
            words[n] = _twisted(words[n], words[n + 1], words[n + _LAG - TWISTER_WORDS])
        words[last] = _twisted(words[last], words[0], words[_LAG - 1])

    return part(twist, library)


twist, twist_torchs = _twister(u32, "python"), _twister(i64, "torch")  # torch keeps each word in 64 bits


@inlined
def tempered(state: int) -> int:
    state ^= state >> 11
    state ^= (state << 7) & 0x9D2C5680
    state ^= (state << 15) & 0xEFC60000
    return state ^ (state >> 18)


@inlined
def torch_place(state: int) -> int:
    """The index of the next word. It is clamped, so that no state can lead outside the words."""
    return min(max(TWISTER_WORDS + 1 - i32(state + TORCH_LEFT)[0], 0), TWISTER_WORDS)


@inlined
def set_torch_place(state: int, place: int) -> None:
    i32(state + TORCH_LEFT)[0], i64(state + TORCH_NEXT)[0] = TWISTER_WORDS + 1 - place, place


@part
def word(rng: int, source: int) -> int:
    """The source's next 32 bits."""
    record = rng_at(rng)
    if not record.is_global:
        record.counter += 1
        return mixed(0, record.counter) & 0xFFFFFFFF
    if source == TORCH:
        place = torch_place(record.torch)
        if place == TWISTER_WORDS:
            twist_torchs(record.torch + TORCH_WORDS)
            place = 0
        set_torch_place(record.torch, place + 1)
        return tempered(i64(record.torch + TORCH_WORDS)[place] & 0xFFFFFFFF)
    # Python keeps the index before the words, and NumPy after them.
    words = record.python + 4 if source == PYTHON else record.numpy
    index = u32(record.python if source == PYTHON else words + 4 * TWISTER_WORDS)
    if index[0] >= TWISTER_WORDS:
        twist(words)
        index[0] = 0
    index[0] += 1
    return tempered(np.int64(u32(words)[index[0] - 1]))


@inlined
def slots(rng: int) -> np.ndarray:
    return f64(rng + 8 * FIRST_SLOT)


@part
def unit(rng: int, source: int) -> float:
    """`torch.rand(1)`, `random.random()` or `np.random.rand()`, or the number in a slot."""
    if source >= KEPT:
        return slots(rng)[source - KEPT]
    first = word(rng, source)
    if source == TORCH:
        return (first & 0xFFFFFF) * 2.0**-24
    return ((first >> 5 << 26) + (word(rng, source) >> 6)) * 2.0**-53


@inlined
def torch_double(rng: int) -> float:
    """`torch.rand(1, dtype=torch.float64)`."""
    high = word(rng, TORCH) & 0x1FFFFF
    return (high << 32 | word(rng, TORCH)) * 2.0**-53


@part
def uniform(rng: int, source: int, low: float, high: float) -> float:
    """`torch.empty(1).uniform_(low, high)`, or `random.uniform(low, high)`."""
    share = unit(rng, source)
    if source == TORCH:
        return np.float64(
            multiply_add(np.float32(share), np.float32(high) - np.float32(low), np.float32(low))
        )
    return low + (high - low) * share


@inlined
def stretched(rng: int, low: float, high: float) -> np.float32:
    """`low + torch.rand(1) * (high - low)`."""
    return np.float32(unit(rng, TORCH)) * np.float32(high - low) + np.float32(low)


@part
def below(rng: int, source: int, count: int) -> int:
    """`torch.randint(count, ())`, `random.randrange(count)` or `np.random.randint(count)`."""
    if count < 1 or (source == NUMPY and count == 1):
        return 0
    if source == TORCH:
        return np.int64(np.uint32(word(rng, source)) % np.uint32(count))
    bits, largest = 0, count if source == PYTHON else count - 1
    while largest >> bits:
        bits += 1
    while True:
        drawn = word(rng, source)
        drawn = drawn >> (32 - bits) if source == PYTHON else drawn & ((1 << bits) - 1)
        if drawn < count:
            return drawn


@inlined
def _gauss(rng: int) -> float:
    """`random.gauss(0, 1)`."""
    record = rng_at(rng)
    value, record.spare_normal = record.spare_normal, math.nan
    if math.isnan(value):
        angle = unit(rng, PYTHON) * (2 * math.pi)
        radius = math.sqrt(-2 * math.log(1 - unit(rng, PYTHON)))
        value, record.spare_normal = math.cos(angle) * radius, math.sin(angle) * radius
    return value


@part
def draw_amount(distribution: int, rng: int, extent: float) -> float:
    """From an encoded `Distribution`, whose levels are shares of `extent`."""
    recipe = _recipe_at(distribution)
    level, source = recipe.first, recipe.source
    if recipe.shape == Shape.UNIFORM and source == TORCH:
        level, extent = uniform(rng, source, level * extent, recipe.second * extent), 1.0
    elif recipe.shape == Shape.UNIFORM:
        level = uniform(rng, source, level, recipe.second)
    elif recipe.shape == Shape.UNIT:
        level = unit(rng, source)
    elif recipe.shape == Shape.STRETCHED:
        level = np.float64(stretched(rng, level, recipe.second))
    elif recipe.shape == Shape.INTEGER:
        level += below(rng, source, int(recipe.second - level))
    elif recipe.shape == Shape.NORMAL:
        level += _gauss(rng) * recipe.second
    elif recipe.shape == Shape.CHOICE:
        level = f64(distribution + _RECIPE_BYTES)[below(rng, source, int(level))]
    amount = min(max(level, recipe.min_level), recipe.max_level) / recipe.unit * recipe.scale
    amount = np.trunc(amount) if recipe.is_whole else amount
    if recipe.sign == Sign.IF_ODD:
        amount = -amount if below(rng, source, 2) else amount
    elif recipe.sign != Sign.NEVER:
        amount = -amount if (unit(rng, source) <= 0.5) == (recipe.sign == Sign.IF_LOW) else amount
    amount = min(max(amount + recipe.offset, recipe.least), recipe.most) * extent
    return amount if math.isnan(recipe.start) else uniform(rng, source, recipe.start, amount)


@inlined
def round_side(value: float) -> int:
    """As Python's `round`, but NaN and out-of-range values become a size that the planner rejects."""
    return int(np.rint(value)) if 0 <= value <= MAX_SIDE else MAX_SIDE + 1


@inlined
def box_sides(
    rng: int, source: int, pixels: int, boxes: int, scale: tuple[float, float], log_ratio: tuple[float, float]
) -> tuple[int, int]:
    """The sides of one of `boxes` that together cover a share `scale` of the pixels."""
    area = uniform(rng, source, scale[0], scale[1]) * pixels / boxes
    aspect = math.exp(uniform(rng, source, log_ratio[0], log_ratio[1]))
    aspect = np.float64(np.float32(aspect)) if source == TORCH else aspect
    return round_side(math.sqrt(area * aspect)), round_side(math.sqrt(area / aspect))
