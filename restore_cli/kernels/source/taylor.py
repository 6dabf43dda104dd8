"""MB-TaylorFormer's attention. Between its two passes, q and k are kept side by side as
(heads, height, columns, 2 * head), within a border of zeros for the gate's convolution."""

import numpy as np

from restore_cli.kernels.source.product import linear, outputs_of
from restore_cli.kernels.source.rows import clear, copy_operands, exp, pitch, vectors_in
from restore_cli.kernels.source.transformer import add_statistics, project_row, ring_bytes
from restore_cli.kernels.source.vector import (
    BF16,
    LANES,
    OPERAND,
    VECTOR,
    fma,
    function,
    least,
    load,
    load_scalar,
    splat,
    sqrt,
    store,
    store_operand,
    store_scalar,
    total,
)


def taylor_scan(
    x: int, height: int, columns: int, width: int, centred: int, layer: int, taps: int,
    heads: int, constants: int, qk: int, plane: int, line: int, sums: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """Scale q and k and store them, and sum the statistics of v and k."""
    pixels, inner = right - left, outputs_of(layer) // 3
    qkv, row, head = scratch + ring_bytes(layer, pixels), pitch(3 * inner * 4), inner // heads
    lengths = qkv + pixels * row
    needed = lengths + vectors_in(pixels) * VECTOR - scratch
    if room < needed:
        return needed
    clear(scratch, needed)
    inverse_norm, guard = load_scalar(constants), load_scalar(constants + 4)
    for y in range(top - 1, bottom + 1):
        to = qkv if y > top else 0
        project_row(
            x, height, columns, width, centred, layer, taps, y, left, right, scratch, to, row
        )
        if y <= top:
            continue
        for part in range(2 * heads):
            source = qkv + part * head * 4
            to = qk + part % heads * plane + (y - 1) * line + (2 * left + part // heads) * head * 4
            for pixel in range(pixels):
                squares = splat(0)
                for index in range(head // LANES):
                    value = load(source + pixel * row + index * VECTOR)
                    squares = fma(value, value, squares)
                length = sqrt(total(squares)) * inverse_norm + guard
                store_scalar(lengths + 4 * pixel, np.float32(1) / length)
            for pixel in range(pixels):
                scale = splat(load_scalar(lengths + 4 * pixel))
                for index in range(head // LANES):
                    value = load(source + pixel * row + index * VECTOR) * scale
                    store(source + pixel * row + index * VECTOR, value)
                    store(to + pixel * head * 8 + index * VECTOR, value)
        add_statistics(qkv + 8 * inner, qkv + 4 * inner, row, pixels, heads, head, 0, sums)
    return 0


@function()
def _dot(
    x: int, row: int, pixels: int, line: int, lines: int, weights: int, vectors: int, out: int
) -> None:
    """One output of a convolution whose patch is `lines` runs of `vectors`, four pixels at once."""
    for group in range((pixels + 3) // 4):
        first, last = 4 * group, pixels - 1
        p0, p1 = x + first * row, x + min(first + 1, last) * row
        p2, p3 = x + min(first + 2, last) * row, x + min(first + 3, last) * row
        s0 = s1 = s2 = s3 = splat(0)
        for down in range(lines):
            for index in range(vectors):
                w, at = load(weights + (down * vectors + index) * VECTOR), down * line
                at += index * VECTOR
                s0, s1 = fma(w, load(p0 + at), s0), fma(w, load(p1 + at), s1)
                s2, s3 = fma(w, load(p2 + at), s2), fma(w, load(p3 + at), s3)
        store_scalar(out + 4 * first, total(s0))
        store_scalar(out + 4 * first + 4, total(s1))
        store_scalar(out + 4 * first + 8, total(s2))
        store_scalar(out + 4 * first + 12, total(s3))


def taylor_mix(
    qk: int, plane: int, line: int, columns: int, heads: int,
    numerators: int, layer_bytes: int, k_means: int, gates: int, size: int, biases: int, out: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """gate * numerator(q) / (1 + q . k_mean) for each head, as a map of operands."""
    pixels, head = right - left, outputs_of(numerators)
    vectors, row, count = head // LANES, head * 8, vectors_in(pixels)
    logits, divisors = scratch, scratch + count * VECTOR
    operands = divisors + count * VECTOR
    results = operands + pixels * head * 4
    needed = results + pixels * head * 4 - scratch
    if room < needed:
        return needed
    clear(scratch, 2 * count * VECTOR)
    for y in range(top, bottom):
        for h in range(heads):
            q, run = qk + h * plane + y * line + left * row, 2 * size * vectors
            corner, weights = q - size // 2 * (line + row), gates + h * size * run * VECTOR
            _dot(corner, row, pixels, line, size, weights, run, logits)
            _dot(q, row, pixels, 0, 1, k_means + h * head * 4, vectors, divisors)
            bias, one = splat(-load_scalar(biases + 4 * h)), splat(1)
            for index in range(count):
                at = index * VECTOR
                odds = exp(least(splat(50), bias - load(logits + at)))
                store(logits + at, one / ((one + odds) * (one + load(divisors + at))))
            if BF16:
                copy_operands(q, row, pixels, vectors, operands, head * 4)
            linear(
                operands if BF16 else q, head * 4 if BF16 else row, pixels,
                numerators + h * layer_bytes, 0, 0, results, head * 4,
            )  # fmt: skip
            for pixel in range(pixels):
                scale = splat(load_scalar(logits + 4 * pixel))
                to = out + ((y * columns + left + pixel) * heads + h) * head * OPERAND
                for index in range(vectors):
                    value = load(results + (pixel * vectors + index) * VECTOR)
                    store_operand(to + index * LANES * OPERAND, value * scale)
    return 0
