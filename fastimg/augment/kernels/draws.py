"""Random numbers for plans, made as torch, `random` and NumPy make them. `rng` is the address of an `Rng`."""

import math
from collections.abc import Callable

import numpy as np

from fastimg.augment.distribution import DrawRule, Family, Sign
from fastimg.augment.formats import MAX_SIDE
from fastimg.augment.kernels.calls import record_reader
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.lanes import (
    F32,
    I32,
    Value,
    fma,
    load,
    loop,
    sqrt,
    store,
    vectorised,
    where,
)
from fastimg.augment.kernels.simd import f32, f64, i32, i64, multiply_add, u32
from fastimg.augment.op import record_dtype
from fastimg.augment.plan import FIRST_SLOT, FROM_SLOT, NOISE_BYTES, NUMPY, PYTHON, TORCH, TWISTER_WORDS, Rng

ATTEMPTS = 10
"""How often torchvision and timm try to draw a box that fits."""
# Offsets in the bytes of `torch.get_rng_state()`.
TORCH_LEFT, TORCH_NEXT, TORCH_WORDS, TORCH_SPARE_NORMAL, TORCH_HAS_SPARE = 8, 16, 24, 5024, 5040
rng_at, _rule_at = record_reader(Rng), record_reader(DrawRule)
_RULE_BYTES = record_dtype(DrawRule).itemsize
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
    if source >= FROM_SLOT:
        return slots(rng)[source - FROM_SLOT]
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
    rule = _rule_at(distribution)
    level, source = rule.first, rule.source
    if rule.family == Family.UNIFORM and source == TORCH:
        level, extent = uniform(rng, source, level * extent, rule.second * extent), 1.0
    elif rule.family == Family.UNIFORM:
        level = uniform(rng, source, level, rule.second)
    elif rule.family == Family.UNIT:
        level = unit(rng, source)
    elif rule.family == Family.STRETCHED:
        level = np.float64(stretched(rng, level, rule.second))
    elif rule.family == Family.INTEGER:
        level += below(rng, source, int(rule.second - level))
    elif rule.family == Family.NORMAL:
        level += _gauss(rng) * rule.second
    elif rule.family == Family.CHOICE:
        level = f64(distribution + _RULE_BYTES)[below(rng, source, int(level))]
    amount = min(max(level, rule.min_level), rule.max_level) / rule.unit * rule.scale
    amount = np.trunc(amount) if rule.is_whole else amount
    if rule.sign == Sign.IF_ODD:
        amount = -amount if below(rng, source, 2) else amount
    elif rule.sign != Sign.NEVER:
        amount = -amount if (unit(rng, source) <= 0.5) == (rule.sign == Sign.IF_LOW) else amount
    amount = min(max(amount + rule.offset, rule.least), rule.most) * extent
    return amount if math.isnan(rule.start) else uniform(rng, source, rule.start, amount)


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


# ---- Noise, as torch's `normal_` makes it for float32 ----
# Planning only advances the RNG state past the noise. A kernel makes the values later.


BLOCK = 16
"""torch makes this many values at a time. For fewer in all, it uses doubles and another order."""


@inlined
def _words_for(count: int) -> int:
    """A last block that isn't full is drawn again, so that it overlaps the one before."""
    return count + (BLOCK if count % BLOCK else 0)


@part
def plan_noise(rng: int, count: int) -> int:
    """Moves the generator past `count` values. Returns the address of what `write_noise` needs."""
    record = rng_at(rng)
    note, state = record.noise, record.torch
    record.noise += NOISE_BYTES
    if count < BLOCK:
        for n in range(count):
            f32(note)[n] = _one_normal(rng)
    elif not record.is_global:
        i64(note)[0], i64(note)[1] = -1, mixed(record.counter, word(rng, TORCH))
    else:
        place = torch_place(state)
        i64(note)[0] = place
        for n in range(TWISTER_WORDS):
            u32(note + 16)[n] = i64(state + TORCH_WORDS)[n]
        place += _words_for(count)
        while place > TWISTER_WORDS:
            twist_torchs(state + TORCH_WORDS)
            place -= TWISTER_WORDS
        set_torch_place(state, place)
    return note


@inlined
def _one_normal(rng: int) -> float:
    record = rng_at(rng)
    spare, has_spare = f64(record.torch + TORCH_SPARE_NORMAL), i32(record.torch + TORCH_HAS_SPARE)
    if record.is_global and has_spare[0]:
        value, spare[0], has_spare[0] = spare[0], 0.0, 0
        return value
    angle = 2 * math.pi * torch_double(rng)
    radius = math.sqrt(-2 * math.log1p(-torch_double(rng)))
    if record.is_global:
        spare[0], has_spare[0] = radius * math.sin(angle), 1
    return radius * math.cos(angle)


@inlined
def room_for(count: int) -> int:
    """The floats that `write_noise` needs at its target."""
    return count + BLOCK + TWISTER_WORDS


@part
def write_noise(target: int, note: int, count: int) -> None:
    values, words = f32(target), _words_for(count)
    if count < BLOCK:
        for n in range(count):
            values[n] = f32(note)[n]
        return
    place, seed = i64(note)[0], i64(note)[1]
    if place < 0:
        for n in range(words):
            values[n] = np.float32(np.int32(mixed(seed, n) & 0xFFFFFF))
    else:
        state, done = target + 4 * words, 0
        for n in range(TWISTER_WORDS):  # a copy, so that the plan can be run again
            u32(state)[n] = u32(note + 16)[n]
        while done < words:
            run = min(TWISTER_WORDS - place, words - done)
            to, ready = f32(target + 4 * done), u32(state + 4 * place)
            for n in range(run):
                to[n] = np.float32(np.int32(tempered(np.int64(ready[n])) & 0xFFFFFF))
            twist(state)
            done, place = done + run, 0
    _box_muller(target, target, count // BLOCK)
    if count % BLOCK:
        _box_muller(target + 4 * (count - BLOCK), target + 4 * count, 1)


@vectorised
def _box_muller(target: Value, source: Value, blocks: Value) -> None:
    """From whole numbers below 2**24. A block's first half gives the radii, and its second the angles."""
    half = BLOCK // 2
    for at in loop(0, 4 * BLOCK * blocks, 4 * BLOCK):
        first, second = (load(source + at + offset, F32, half) * 2.0**-24 for offset in (0, 4 * half))
        radius = sqrt(_log(1 - first) * -2)
        for offset, wave in zip((0, 4 * half), _cos_and_sin(second), strict=True):
            store(target + at + offset, radius * wave + 0)  # the sum makes a negative zero plain


# The Cephes library's polynomials, which torch uses. Each multiply-add is fused where torch's is, for the same bits.
_LOG = (
    7.0376836292e-2, -1.1514610310e-1, 1.1676998740e-1, -1.2420140846e-1, 1.4249322787e-1,
    -1.6668057665e-1, 2.0000714765e-1, -2.4999993993e-1, 3.3333331174e-1,
)  # fmt: skip
_COS = 2.443315711809948e-5, -1.388731625493765e-3, 4.166664568298827e-2
_SIN = -1.9515295891e-4, 8.3321608736e-3, -1.6666654611e-1
# These two are sums, whose first parts have few enough bits for exact products.
_LOG_2 = 0.693359375, -2.12194440e-4
_EIGHTH_TURN = 0.78515625, 2.4187564849853515625e-4, 3.77489497744594108e-8


def _polynomial(x: Value, coefficients: tuple[float, ...]) -> Value:
    total = fma(x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def _log(value: Value) -> Value:
    """Splits off a power of two, which leaves `1 + x` for a small `x`."""
    bits = value.view(I32)
    exponent = (bits - int(np.float32(0.5**0.5).view(np.int32))) >> 23
    x, power = (bits - (exponent << 23)).view(F32) - 1, exponent.to(F32)
    rest = fma(_polynomial(x, _LOG) * x, x * x, power * _LOG_2[1]) - x * x * 0.5
    return x + rest + power * _LOG_2[0]


def _cos_and_sin(turns: Value) -> tuple[Value, Value]:
    angle = turns * (2 * math.pi)
    eighths = (angle * (4 / math.pi)).to(I32) + 1 & -2
    for piece in _EIGHTH_TURN:
        angle = fma(eighths.to(F32), -piece, angle)
    square = angle * angle
    cos = fma(_polynomial(square, _COS) * square, square, square * -0.5) + 1
    sin = fma(_polynomial(square, _SIN) * square, angle, angle)
    is_odd, is_opposite = eighths & 2 == 2, eighths & 4 == 4
    cos, sin = where(is_odd, 0 - sin, cos), where(is_odd, cos, sin)
    return where(is_opposite, 0 - cos, cos), where(is_opposite, 0 - sin, sin)
