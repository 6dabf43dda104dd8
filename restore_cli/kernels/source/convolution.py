"""Dense convolutions: any of them directly, and 3x3 by Winograd's method."""

import math

from restore_cli.kernels.source.product import inputs_bytes, linear_part, outputs_of
from restore_cli.kernels.source.rows import pitch, vectors_in
from restore_cli.kernels.source.vector import (
    BF16,
    LANES,
    OPERAND,
    STEP,
    VECTOR,
    Vector,
    fma,
    function,
    load,
    load_first,
    most,
    splat,
    store,
    store_first,
    store_operand,
)
from restore_cli.kernels.target import WINOGRAD_POINT

A, B = 1 / WINOGRAD_POINT, WINOGRAD_POINT
TILES = 24  # transformed at once


def convolve(
    x: int, height: int, columns: int, width: int, layer: int,
    size: int, stride: int, padding: int, upscale: int, skip: int, out: int, out_columns: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """With an `upscale` of 2, each pixel's outputs become 2x2 pixels, added to `skip` if given.

    Input rows are copied column by column, so that each patch is one run of memory.
    """
    span, cell = (right - left - 1) * stride + size, (width + STEP - 1) // STEP * 4
    needed = span * size * cell + VECTOR
    if room < needed:
        return needed
    outputs = outputs_of(layer)
    for y in range(top, bottom):
        patches = x + (y * columns + left) * width * 4
        if BF16 or size > 1 or stride > 1 or padding:
            patches = scratch
            for index in range(span):
                column = left * stride - padding + index
                for tap in range(size):
                    row, to = y * stride - padding + tap, patches + (index * size + tap) * cell
                    count = width if 0 <= row < height and 0 <= column < columns else 0
                    source = x + (row * columns + column) * width * 4 if count else x
                    for part in range(vectors_in(width)):
                        value = load_first(source + part * VECTOR, count - part * LANES)
                        store_operand(to + part * LANES * OPERAND, value)
        for half in range(upscale):
            at = ((y * upscale + half) * out_columns + left) * outputs * 4
            linear_part(
                patches, stride * size * cell, right - left,
                layer, half * vectors_in(outputs), outputs,
                skip + at if skip else 0, outputs * 4, out + at, outputs * 4, VECTOR,
            )  # fmt: skip
    return 0


@function()
def _transform_inputs(x: int, step: int, out: int, out_step: int) -> None:
    """Six values -> their polynomial's share at the points 0, A, -A, B, -B and infinity."""
    d0, d1, d2 = load(x), load(x + step), load(x + 2 * step)
    d3, d4, d5 = load(x + 3 * step), load(x + 4 * step), load(x + 5 * step)
    store(out, fma(splat(-A * A - B * B), d2, d0 + d4))
    even, odd = fma(splat(-B * B), d2, d4), fma(splat(-B * B), d1, d3)
    store(out + out_step, fma(splat(A), odd, even))
    store(out + 2 * out_step, fma(splat(-A), odd, even))
    even, odd = fma(splat(-A * A), d2, d4), fma(splat(-A * A), d1, d3)
    store(out + 3 * out_step, fma(splat(B), odd, even))
    store(out + 4 * out_step, fma(splat(-B), odd, even))
    store(out + 5 * out_step, fma(splat(-A * A - B * B), d3, d1 + d5))


@function()
def _transform_products(x: int, step: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Six products -> four outputs."""
    m1, m2, m3, m4 = load(x + step), load(x + 2 * step), load(x + 3 * step), load(x + 4 * step)
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        load(x) + even_a + even_b,
        fma(splat(A), odd_a, splat(B) * odd_b),
        fma(splat(A * A), even_a, splat(B * B) * even_b),
        fma(splat(A * A * A), odd_a, fma(splat(B * B * B), odd_b, load(x + 5 * step))),
    )


@function()
def read_tile(
    x: int, height: int, columns: int, width: int, top: int, left: int,
    out: int, plane: int, scratch: int,
) -> None:  # fmt: skip
    """Transform the 6x6 pixels from (top, left) on, into 36 planes."""
    count, between = vectors_in(width), scratch
    patch, down, across = x + (top * columns + left) * width * 4, columns * width * 4, width * 4
    # A last vector may reach into the next pixel, so that one must exist too.
    if top < 0 or left < 0 or top + 6 > height or left + 6 >= columns:
        source, patch = patch, scratch + 36 * VECTOR
        for i in range(6):
            for j in range(6):
                inside = 0 <= top + i < height and 0 <= left + j < columns
                for part in range(count):
                    at, value = source + i * down + j * across + part * VECTOR, splat(0)
                    if inside:
                        value = load_first(at, width - part * LANES)
                    store(patch + ((i * 6 + j) * count + part) * VECTOR, value)
        down, across = 6 * count * VECTOR, count * VECTOR
    for _ in range(count):
        for i in range(6):
            _transform_inputs(patch + i * down, across, between + i * VECTOR, 6 * VECTOR)
        for j in range(6):
            _transform_inputs(between + 6 * j * VECTOR, VECTOR, out + j * plane, 6 * plane)
        patch, out = patch + VECTOR, out + VECTOR


@function()
def _write_tile(
    products: int, plane: int, width: int, bias: int, relu: int, skip: int,
    out: int, line: int, rows: int, columns: int, scratch: int,
) -> None:  # fmt: skip
    lowest, row = splat(0 if relu else -math.inf), width * 4
    for part in range(vectors_in(width)):
        at, count = part * VECTOR, width - part * LANES
        for j in range(6):
            y0, y1, y2, y3 = _transform_products(products + at + j * plane, 6 * plane)
            store(scratch + j * VECTOR, y0)
            store(scratch + (6 + j) * VECTOR, y1)
            store(scratch + (12 + j) * VECTOR, y2)
            store(scratch + (18 + j) * VECTOR, y3)
        offset = load_first(bias + at, count)
        # Pixels past the edge get a count of 0, which spares the others a loop.
        c1, c2, c3 = count * (columns > 1), count * (columns > 2), count * (columns > 3)
        for i in range(rows):
            y0, y1, y2, y3 = _transform_products(scratch + 6 * i * VECTOR, VECTOR)
            y0, y1 = most(lowest, y0 + offset), most(lowest, y1 + offset)
            y2, y3 = most(lowest, y2 + offset), most(lowest, y3 + offset)
            if skip:
                here = skip + i * line + at
                y0, y1 = y0 + load_first(here, count), y1 + load_first(here + row, c1)
                y2, y3 = y2 + load_first(here + 2 * row, c2), y3 + load_first(here + 3 * row, c3)
            here = out + i * line + at
            store_first(here, y0, count)
            store_first(here + row, y1, c1)
            store_first(here + 2 * row, y2, c2)
            store_first(here + 3 * row, y3, c3)


@function()
def locate_tile(tile: int, top: int, bottom: int, left: int, right: int) -> tuple[int, int, int]:
    """Its map, top and left, where each map's tiles cover this region row by row."""
    down, across = (bottom - top + 3) // 4, (right - left + 3) // 4
    return tile // (down * across), top + tile // across % down * 4, left + tile % across * 4


def winograd(
    x: int, maps: int, height: int, columns: int, layers: int, layer_bytes: int,
    bias: int, relu: int, skip: int, out: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """F(4x4, 3x3) (Lavin and Gray, 2016): 36 products for 16 pixels, a quarter of the direct
    way's. It needs float32, and a width of at least half a vector."""
    width, outputs = inputs_bytes(layers) // 4, outputs_of(layers)
    in_row, out_row = vectors_in(width) * VECTOR, vectors_in(outputs) * VECTOR
    in_plane, out_plane = pitch(TILES * in_row), pitch(TILES * out_row)
    products = scratch + 36 * in_plane
    spare = products + 36 * out_plane
    needed = spare + 36 * (VECTOR + in_row) - scratch
    if room < needed:
        return needed
    tiles, first = maps * ((right - left + 3) // 4) * ((bottom - top + 3) // 4), 0
    while first < tiles:
        count = min(TILES, tiles - first)
        for index in range(count):
            number, y, column = locate_tile(first + index, top, bottom, left, right)
            source, to = x + number * height * columns * width * 4, scratch + index * in_row
            read_tile(source, height, columns, width, y - 1, column - 1, to, in_plane, spare)
        for point in range(36):
            linear_part(
                scratch + point * in_plane, in_row, count,
                layers + point * layer_bytes, 0, out_row // 4,
                0, 0, products + point * out_plane, out_row, VECTOR,
            )  # fmt: skip
        for index in range(count):
            number, y, column = locate_tile(first + index, top, bottom, left, right)
            at = ((number * height + y) * columns + column) * outputs * 4
            _write_tile(
                products + index * out_row, out_plane, outputs, bias, relu,
                skip + at if skip else 0, out + at, columns * outputs * 4,
                min(4, bottom - y), min(4, right - column), spare,
            )  # fmt: skip
        first += count
    return 0
