"""What kernels do to a row of pixels between their products."""

import math

import numpy as np

from restore_cli.kernels.source.vector import (
    BF16,
    LANES,
    OPERAND,
    VECTOR,
    Vector,
    absolute,
    as_exponent,
    fma,
    function,
    least,
    load,
    load_first,
    most,
    paired,
    splat,
    sqrt,
    store,
    store_operand,
    total,
    vector,
)

TAPS = 10 * VECTOR  # a depthwise 3x3's weights and bias, for one vector of channels
EPSILON = np.float32(1e-5)
# Abramowitz and Stegun, 7.1.28: erfc(x) is this polynomial to the power -16, within 3e-7.
ERFC = (1, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638)
TAIL = tuple(c * 2 ** (1 / 16 - n / 2) for n, c in enumerate(ERFC))
POWER = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef
)
ROUNDER = 1.5 * 2**23 + 127  # a sum with it has no fraction, and ends in a biased exponent


@function(vector)
def gelu(x: Vector) -> Vector:
    a = least(splat(6), absolute(x))
    p = fma(fma(fma(splat(TAIL[6]), a, splat(TAIL[5])), a, splat(TAIL[4])), a, splat(TAIL[3]))
    p = fma(fma(fma(p, a, splat(TAIL[2])), a, splat(TAIL[1])), a, splat(TAIL[0]))
    p = p * p
    p = p * p
    p = p * p
    return most(splat(0), x) - a / (p * p)


@function(vector)
def exp(x: Vector) -> Vector:
    """Bounded below, well clear of the subnormal numbers that slow a processor down."""
    x = most(splat(-80), x * splat(1 / math.log(2)))
    whole = x + splat(ROUNDER)
    r = x - (whole - splat(ROUNDER))
    p = fma(fma(fma(splat(POWER[5]), r, splat(POWER[4])), r, splat(POWER[3])), r, splat(POWER[2]))
    return fma(fma(p, r, splat(POWER[1])), r, splat(POWER[0])) * as_exponent(whole)


@function()
def vectors_in(width: int) -> int:
    return (width + LANES - 1) // LANES


@function()
def pitch(size: int) -> int:
    """At least `size` bytes, as an odd number of cache lines, which spreads rows over the cache."""
    return (size + 63) // 64 * 64 | 64


@function()
def clear(address: int, size: int) -> None:
    for index in range(size // VECTOR):
        store(address + index * VECTOR, splat(0))


@function()
def normalise(x: int, pixels: int, width: int, centred: int, out: int, out_row: int) -> None:
    """LayerNorm into operands. Its gain and bias are folded into the layer that follows."""
    share, count = np.float32(1 / width), vectors_in(width)
    for _ in range(pixels):
        sums = squares = splat(0)
        for index in range(count):
            value = load_first(x + index * VECTOR, width - index * LANES)
            sums, squares = sums + value, fma(value, value, squares)
        mean = total(sums) * share
        variance = total(squares) * share - mean * mean
        scale = np.float32(1) / sqrt(abs(variance) + EPSILON)
        times, plus = splat(scale), splat(-mean * scale * np.float32(centred))
        for index in range(count):
            value = load_first(x + index * VECTOR, width - index * LANES)
            store_operand(out + index * LANES * OPERAND, fma(value, times, plus))
        x, out = x + 4 * width, out + out_row


@function()
def depthwise(
    above: int, here: int, below: int, row: int, pixels: int, taps: int, out: int, out_row: int
) -> None:
    """A 3x3 over one vector of channels. Each column is loaded once, for three sums under way."""
    k0, k1, k2 = load(taps), load(taps + VECTOR), load(taps + 2 * VECTOR)
    k3, k4, k5 = load(taps + 3 * VECTOR), load(taps + 4 * VECTOR), load(taps + 5 * VECTOR)
    k6, k7, k8 = load(taps + 6 * VECTOR), load(taps + 7 * VECTOR), load(taps + 8 * VECTOR)
    one = two = splat(0)
    for column in range(pixels + 2):
        at = column * row
        a, b, c = load(above + at), load(here + at), load(below + at)
        if column >= 2:
            store(out + (column - 2) * out_row, fma(k8, c, fma(k5, b, fma(k2, a, two))))
        two = fma(k7, c, fma(k4, b, fma(k1, a, one)))
        one = fma(k6, c, fma(k3, b, fma(k0, a, load(taps + 9 * VECTOR))))


@function()
def copy_operands(x: int, row: int, pixels: int, vectors: int, out: int, out_row: int) -> None:
    """Floats -> the left side of a product. `out` may be `x`."""
    if BF16 or out != x:
        for pixel in range(pixels):
            for index in range(vectors):
                value = load(x + pixel * row + index * VECTOR)
                store_operand(out + pixel * out_row + index * LANES * OPERAND, value)


@function()
def pair_pixels(x: int, row: int, pixels: int, vectors: int) -> None:
    """In place, floats -> a side of a product that sums over the pixels, `STEP` rows a step."""
    if BF16:
        for pair in range((pixels + 1) // 2):
            for index in range(vectors):
                at = x + 2 * pair * row + index * VECTOR
                store(at, paired(load(at), load(at + row) if 2 * pair + 1 < pixels else splat(0)))
