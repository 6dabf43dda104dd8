"""Restormer's block in two passes: one that sums attention's statistics, and one that applies it
and runs the feed-forward network. Uformer's LeFF is that second pass too.

Both open with a norm, a 1x1 product and a depthwise 3x3. The product goes into a *ring*: for each
vector of channels, the last three rows with a pixel more at each end.
"""

from restore_cli.kernels.source.product import (
    inputs_bytes,
    linear,
    linear_part,
    multiply,
    outputs_of,
)
from restore_cli.kernels.source.rows import (
    TAPS,
    clear,
    copy_operands,
    depthwise,
    gelu,
    normalise,
    pair_pixels,
    pitch,
    vectors_in,
)
from restore_cli.kernels.source.vector import (
    LANES,
    OPERAND,
    STEP,
    VECTOR,
    fma,
    function,
    load,
    splat,
    store,
    store_operand,
)

GROUP = 4  # the vectors that go from the product to the 3x3 together


@function()
def ring_bytes(layer: int, pixels: int) -> int:
    """With the normalised row, which follows the ring."""
    ring = 3 * outputs_of(layer) * 4
    return (pixels + 2) * (ring + pitch(vectors_in(inputs_bytes(layer) // OPERAND) * VECTOR))


@function()
def _separable(
    source: int, y: int, columns: int, width: int, left: int, right: int,
    centred: int, layer: int, activated: int, taps: int, ring: int,
    first: int, vectors: int, out: int, out_row: int, out_vector: int,
) -> None:  # fmt: skip
    """Take row `y` in, and give `vectors` of row `y - 1`, from vector `first` on.

    `source` is the row's first pixel within the map, or 0 for a row outside. `out` may be 0.
    """
    slab, begin = (right - left + 2) * VECTOR, max(left - 1, 0)
    pixels = min(right + 1, columns) - begin
    normed = ring + 3 * slab * (outputs_of(layer) // LANES)
    normed_row = pitch(vectors_in(width) * LANES * OPERAND)
    if source and not first:
        normalise(source, pixels, width, centred, normed, normed_row)
    ring += 3 * slab * first
    newest = ring + y % 3 * slab + (begin - left + 1) * VECTOR
    if source:
        outputs = vectors * LANES
        linear_part(
            normed, normed_row, pixels, layer, first, outputs, 0, 0, newest, VECTOR, 3 * slab
        )
    for index in range(vectors):
        if not source:
            clear(newest, pixels * VECTOR)
        elif activated:
            for pixel in range(pixels):
                store(newest + pixel * VECTOR, gelu(load(newest + pixel * VECTOR)))
        if out:
            depthwise(
                ring + (y + 1) % 3 * slab, ring + (y + 2) % 3 * slab, ring + y % 3 * slab, VECTOR,
                right - left, taps + (first + index) * TAPS, out + index * out_vector, out_row,
            )  # fmt: skip
        ring, newest = ring + 3 * slab, newest + 3 * slab


@function()
def project_row(
    x: int, height: int, columns: int, width: int, centred: int, layer: int, taps: int,
    y: int, left: int, right: int, ring: int, out: int, out_row: int,
) -> None:  # fmt: skip
    """Take row `y` of the map in, and give q, k and v for row `y - 1`."""
    source = x + (y * columns + max(left - 1, 0)) * width * 4 if 0 <= y < height else 0
    first, vectors = 0, outputs_of(layer) // LANES
    while first < vectors:
        count = GROUP if vectors - first > GROUP + 1 else vectors - first
        _separable(
            source, y, columns, width, left, right, centred, layer, 0, taps, ring,
            first, count, out + first * VECTOR if out else 0, out_row, VECTOR,
        )  # fmt: skip
        first += count


@function()
def add_statistics(
    a: int, b: int, row: int, pixels: int, heads: int, head: int, squared: int, sums: int
) -> None:
    """Add to (heads, head + 2, head) `sums` each head's Gram matrix, then the sums of a's and of
    b's channels, or of their squares. Spoils `a` and `b`."""
    vectors, size = head // LANES, head * 4
    for _ in range(heads):
        for side in range(2):
            for index in range(vectors):
                at, part = (b if side else a) + index * VECTOR, splat(0)
                for pixel in range(pixels):
                    value = load(at + pixel * row)
                    part = fma(value, value, part) if squared else part + value
                at = sums + (head + side) * size + index * VECTOR
                store(at, load(at) + part)
            pair_pixels(b if side else a, row, pixels, vectors)
        multiply(
            a, 4, STEP * row, head, b, VECTOR, STEP * row, (pixels + STEP - 1) // STEP, head, 0,
            sums, size, sums, size, VECTOR,
        )  # fmt: skip
        a, b, sums = a + size, b + size, sums + (head + 2) * size


def project(
    x: int, height: int, columns: int, width: int, centred: int, layer: int, taps: int, out: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """q, k and v as one map."""
    needed = ring_bytes(layer, right - left)
    if room < needed:
        return needed
    clear(scratch, needed)
    row = outputs_of(layer) * 4
    for y in range(top - 1, bottom + 1):
        to = out + ((y - 1) * columns + left) * row if y > top else 0
        project_row(
            x, height, columns, width, centred, layer, taps, y, left, right, scratch, to, row
        )
    return 0


def channel_scan(
    x: int, height: int, columns: int, width: int, centred: int, layer: int, taps: int,
    heads: int, v: int, sums: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """v as a map of operands, and the statistics of q and k, which are never stored."""
    pixels, inner = right - left, outputs_of(layer) // 3
    qkv, row = scratch + ring_bytes(layer, pixels), pitch(3 * inner * 4)
    needed = qkv + pixels * row - scratch
    if room < needed:
        return needed
    clear(scratch, qkv - scratch)
    for y in range(top - 1, bottom + 1):
        to = qkv if y > top else 0
        project_row(
            x, height, columns, width, centred, layer, taps, y, left, right, scratch, to, row
        )
        if to:
            to = v + ((y - 1) * columns + left) * inner * OPERAND
            copy_operands(qkv + 8 * inner, row, pixels, inner // LANES, to, inner * OPERAND)
            add_statistics(qkv, qkv + 4 * inner, row, pixels, heads, inner // heads, 1, sums)
    return 0


def feed_forward(
    x: int, height: int, columns: int, width: int, mixed: int, attention: int,
    centred: int, layer: int, taps: int, gated: int, closing: int, out: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """out = y + network(norm(y)), where y = x + attention(mixed), or x if `mixed` is 0.

    A `gated` network's vectors alternate between gate and value. LeFF has a GELU on each side of
    its 3x3 instead.
    """
    pixels, vectors, row = right - left, outputs_of(layer) // LANES, width * 4
    begin, line, column = max(left - 1, 0), pitch((pixels + 2) * row), pixels * VECTOR
    hidden_row = pitch(inputs_bytes(closing))
    streams = scratch + ring_bytes(layer, pixels)
    filtered = streams + 2 * line
    hidden = filtered + GROUP * column
    needed = hidden + pixels * hidden_row - scratch
    if room < needed:
        return needed
    clear(scratch, streams - scratch)
    previous = 0
    for y in range(top - 1, bottom + 1):
        source = x + (y * columns + begin) * row if 0 <= y < height else 0
        if source and mixed:
            stream, size = streams + y % 2 * line, inputs_bytes(attention)
            at, count = mixed + (y * columns + begin) * size, min(right + 1, columns) - begin
            linear(at, size, count, attention, source, row, stream, row)
            source = stream
        for group in range((vectors + GROUP - 1) // GROUP):
            first = group * GROUP
            count = min(GROUP, vectors - first)
            _separable(
                source, y, columns, width, left, right, centred, layer, 1 - gated, taps, scratch,
                first, count, filtered if y > top else 0, VECTOR, column,
            )  # fmt: skip
            for index in range(count >> gated if y > top else 0):
                at = filtered + (index << gated) * column
                to = hidden + ((first >> gated) + index) * LANES * OPERAND
                for pixel in range(pixels):
                    value = gelu(load(at + pixel * VECTOR))
                    if gated:
                        value = value * load(at + column + pixel * VECTOR)
                    store_operand(to + pixel * hidden_row, value)
        if y > top:
            start, to = previous + (left - begin) * row, out + ((y - 1) * columns + left) * row
            linear(hidden, hidden_row, pixels, closing, start, row, to, row)
        previous = source
    return 0
