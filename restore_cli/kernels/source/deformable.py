"""MB-TaylorFormer's deformable embedding."""

from restore_cli.kernels.source.product import linear
from restore_cli.kernels.source.rows import TAPS, clear, depthwise, vectors_in
from restore_cli.kernels.source.vector import (
    LANES,
    VECTOR,
    floor,
    fma,
    least,
    load,
    load_scalar,
    most,
    splat,
    store,
    store_first,
)

OFFSETS_ROW = (18 + LANES - 1) // LANES * VECTOR


def deformable_embedding(
    x: int, line: int, columns: int, width: int, limit: int,
    offset_taps: int, offset_layer: int, taps: int, layer: int, out: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """In float32. `x` has whole vectors of channels, and lies in a border of `limit + 2` zeros."""
    pixels, vectors = right - left, vectors_in(width)
    row, sums = vectors * VECTOR, scratch
    results = sums + pixels * row
    wholes = results + pixels * row
    fractions = wholes + pixels * OFFSETS_ROW
    needed = fractions + pixels * OFFSETS_ROW - scratch
    if room < needed:
        return needed
    for y in range(top, bottom):
        first = x + y * line + left * row
        for index in range(vectors):
            at, to = first - row + index * VECTOR, sums + index * VECTOR
            depthwise(at - line, at, at + line, row, pixels, offset_taps + index * TAPS, to, row)
        linear(sums, row, pixels, offset_layer, 0, 0, wholes, OFFSETS_ROW)
        for index in range(pixels * OFFSETS_ROW // VECTOR):
            # In this order, what is not a number ends up within the limit too.
            value = least(most(load(wholes + index * VECTOR), splat(-limit)), splat(limit))
            store(wholes + index * VECTOR, floor(value))
            store(fractions + index * VECTOR, value - floor(value))
        clear(sums, pixels * row)
        for tap in range(9):
            centre = first + (tap // 3 - 1) * line + (tap % 3 - 1) * row
            for pixel in range(pixels):
                at = pixel * OFFSETS_ROW + 8 * tap
                source = centre + int(load_scalar(wholes + at)) * line
                source += (pixel + int(load_scalar(wholes + at + 4))) * row
                down = splat(load_scalar(fractions + at))
                across = splat(load_scalar(fractions + at + 4))
                for index in range(vectors):
                    at, to = source + index * VECTOR, sums + pixel * row + index * VECTOR
                    upper = fma(load(at + row) - load(at), across, load(at))
                    lower = fma(load(at + line + row) - load(at + line), across, load(at + line))
                    weight = load(taps + index * TAPS + tap * VECTOR)
                    store(to, fma(fma(lower - upper, down, upper), weight, load(to)))
        linear(sums, row, pixels, layer, 0, 0, results, row)
        for pixel in range(pixels):
            to = out + (y * columns + left + pixel) * width * 4
            for index in range(vectors):
                value = load(results + pixel * row + index * VECTOR)
                ramp = least(splat(1), most(splat(0), fma(value, splat(1 / 6), splat(0.5))))
                store_first(to + index * VECTOR, value * ramp, width - index * LANES)
    return 0
