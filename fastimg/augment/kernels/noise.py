"""torch's `normal_` for float32. Planning only steps over its random words, and a kernel makes the values later."""

import math

import numpy as np

from fastimg.augment.kernels import draws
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
from fastimg.augment.kernels.simd import f32, f64, i32, i64, u32
from fastimg.augment.rng import NOISE_BYTES, TORCH, TWISTER_WORDS

BLOCK = 16
"""torch makes this many values at a time. For fewer in all, it uses doubles and another order."""


@inlined
def _words_for(count: int) -> int:
    """A last block that isn't full is drawn again, so that it overlaps the one before."""
    return count + (BLOCK if count % BLOCK else 0)


@part
def plan_noise(rng: int, count: int) -> int:
    """Moves the generator past `count` values. Returns the address of what `write_noise` needs."""
    record = draws.rng_at(rng)
    note, state = record.noise, record.torch
    record.noise += NOISE_BYTES
    if count < BLOCK:
        for n in range(count):
            f32(note)[n] = _one_normal(rng)
    elif not record.is_global:
        i64(note)[0], i64(note)[1] = -1, draws.mixed(record.counter, draws.word(rng, TORCH))
    else:
        place = draws.torch_place(state)
        i64(note)[0] = place
        for n in range(TWISTER_WORDS):
            u32(note + 16)[n] = i64(state + draws.TORCH_WORDS)[n]
        place += _words_for(count)
        while place > TWISTER_WORDS:
            draws.twist_torchs(state + draws.TORCH_WORDS)
            place -= TWISTER_WORDS
        draws.set_torch_place(state, place)
    return note


@inlined
def _one_normal(rng: int) -> float:
    record = draws.rng_at(rng)
    spare, has_spare = f64(record.torch + draws.TORCH_SPARE_NORMAL), i32(record.torch + draws.TORCH_HAS_SPARE)
    if record.is_global and has_spare[0]:
        value, spare[0], has_spare[0] = spare[0], 0.0, 0
        return value
    angle = 2 * math.pi * draws.torch_double(rng)
    radius = math.sqrt(-2 * math.log1p(-draws.torch_double(rng)))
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
            values[n] = np.float32(np.int32(draws.mixed(seed, n) & 0xFFFFFF))
    else:
        state, done = target + 4 * words, 0
        for n in range(TWISTER_WORDS):  # a copy, so that the plan can be run again
            u32(state)[n] = u32(note + 16)[n]
        while done < words:
            run = min(TWISTER_WORDS - place, words - done)
            to, ready = f32(target + 4 * done), u32(state + 4 * place)
            for n in range(run):
                to[n] = np.float32(np.int32(draws.tempered(np.int64(ready[n])) & 0xFFFFFF))
            draws.twist(state)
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
