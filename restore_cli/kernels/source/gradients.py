"""The gradient of a 3x3 convolution's weights, by Winograd's method."""

from restore_cli.kernels.source.convolution import A, B, locate_tile, read_tile
from restore_cli.kernels.source.product import multiply
from restore_cli.kernels.source.rows import pitch, vectors_in
from restore_cli.kernels.source.vector import LANES, VECTOR, fma, function, load_first, splat, store

TILES = 48  # summed at once


@function()
def _transform_gradients(
    x: int, step: int, lanes: int, pixels: int, out: int, out_step: int
) -> None:
    """Up to four outputs' gradients -> those of their six products."""
    g0 = load_first(x, lanes)
    g1 = load_first(x + step, lanes if pixels > 1 else 0)
    g2 = load_first(x + 2 * step, lanes if pixels > 2 else 0)
    g3 = load_first(x + 3 * step, lanes if pixels > 3 else 0)
    store(out, g0)
    even, odd = fma(splat(A * A), g2, g0), fma(splat(A * A), g3, g1)
    store(out + out_step, fma(splat(A), odd, even))
    store(out + 2 * out_step, fma(splat(-A), odd, even))
    even, odd = fma(splat(B * B), g2, g0), fma(splat(B * B), g3, g1)
    store(out + 3 * out_step, fma(splat(B), odd, even))
    store(out + 4 * out_step, fma(splat(-B), odd, even))
    store(out + 5 * out_step, g3)


def winograd_gradient(
    x: int, maps: int, height: int, columns: int, width: int, gradient: int, outputs: int,
    sums: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """The gradient of the transformed weights: (36, width, outputs)."""
    in_row, out_row = vectors_in(width) * VECTOR, vectors_in(outputs) * VECTOR
    in_plane, out_plane = pitch(TILES * in_row), pitch(TILES * out_row)
    products = scratch + 36 * in_plane
    spare = products + 36 * out_plane
    needed = spare + 36 * (VECTOR + in_row) - scratch
    if room < needed:
        return needed
    tiles, first, pixel = maps * ((height + 3) // 4) * ((columns + 3) // 4), 0, outputs * 4
    while first < tiles:
        count = min(TILES, tiles - first)
        for index in range(count):
            number, top, left = locate_tile(first + index, 0, height, 0, columns)
            origin = number * height * columns
            read_tile(
                x + origin * width * 4, height, columns, width, top - 1, left - 1,
                scratch + index * in_row, in_plane, spare,
            )  # fmt: skip
            for part in range(vectors_in(outputs)):
                at = gradient + (origin + top * columns + left) * pixel + part * VECTOR
                to = products + index * out_row + part * VECTOR
                for i in range(min(4, height - top)):
                    _transform_gradients(
                        at + i * columns * pixel, pixel, outputs - part * LANES, columns - left,
                        spare + i * VECTOR, 4 * VECTOR,
                    )  # fmt: skip
                for j in range(6):
                    _transform_gradients(
                        spare + 4 * j * VECTOR, VECTOR, LANES, height - top,
                        to + j * out_plane, 6 * out_plane,
                    )  # fmt: skip
        for point in range(36):
            total = sums + point * width * pixel
            multiply(
                scratch + point * in_plane, 4, in_row, width,
                products + point * out_plane, VECTOR, out_row, count, outputs, 0,
                total if first else 0, pixel, total, pixel, VECTOR,
            )  # fmt: skip
        first += count
    return 0
