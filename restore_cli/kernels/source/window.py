"""Uformer's attention, one window of 8x8 pixels at a time."""

from restore_cli.kernels.source.product import linear, multiply, outputs_of
from restore_cli.kernels.source.rows import (
    copy_operands,
    exp,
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
    function,
    largest,
    load,
    load_first,
    load_scalar,
    most,
    splat,
    store,
    store_first,
    store_operand,
    store_scalar,
    total,
)

WINDOW, TOKENS = 8, 64
RUN = 4  # pixels that lie together in memory, whether or not the window wraps around
TOKENS_ROW = TOKENS * 4


@function()
def _softmax(logits: int, mask: int, spare: int) -> None:
    """Of each row, in place, into operands. Each stage takes all rows, so that none waits."""
    for token in range(TOKENS):
        at, top = token * TOKENS_ROW, splat(-3e38)
        for index in range(TOKENS // LANES):
            value = load(logits + at + index * VECTOR)
            if mask:
                value = value + load(mask + at + index * VECTOR)
                store(logits + at + index * VECTOR, value)
            top = most(top, value)
        store_scalar(spare + 4 * token, largest(top))
    for token in range(TOKENS):
        at, top, sums = logits + token * TOKENS_ROW, splat(load_scalar(spare + 4 * token)), splat(0)
        for index in range(TOKENS // LANES):
            value = exp(load(at + index * VECTOR) - top)
            store(at + index * VECTOR, value)
            sums = sums + value
        store_scalar(spare + 4 * token, total(sums))
    for token in range(TOKENS):
        at, scale = logits + token * TOKENS_ROW, splat(1 / load_scalar(spare + 4 * token))
        for index in range(TOKENS // LANES):
            store_operand(at + index * LANES * OPERAND, load(at + index * VECTOR) * scale)


@function()
def _attend(q: int, inner: int, row: int, head: int, bias: int, mask: int, scratch: int) -> None:
    """One head. Its result takes the place of q."""
    k, v, vectors, steps = q + 4 * inner, q + 8 * inner, head // LANES, head // STEP
    logits, keys = scratch, scratch + TOKENS * TOKENS_ROW
    copy_operands(q, row, TOKENS, vectors, q, row)
    copy_operands(k, row, TOKENS, vectors, k, row)
    for token in range(TOKENS):
        for group in range(steps // 4):
            at, to = k + token * row + 16 * group, keys + 4 * group * TOKENS_ROW + 4 * token
            store_scalar(to, load_scalar(at))
            store_scalar(to + TOKENS_ROW, load_scalar(at + 4))
            store_scalar(to + 2 * TOKENS_ROW, load_scalar(at + 8))
            store_scalar(to + 3 * TOKENS_ROW, load_scalar(at + 12))
    multiply(
        q, row, 4, TOKENS, keys, VECTOR, TOKENS_ROW, steps, TOKENS, 0,
        bias, TOKENS_ROW, logits, TOKENS_ROW, VECTOR,
    )  # fmt: skip
    _softmax(logits, mask, keys)
    pair_pixels(v, row, TOKENS, vectors)
    multiply(
        logits, TOKENS_ROW, 4, TOKENS, v, VECTOR, STEP * row, TOKENS // STEP, head, 0,
        0, 0, q, row, VECTOR,
    )  # fmt: skip


@function()
def _place(height: int, columns: int, top: int, left: int, token: int) -> int:
    """The number of a token's pixel in the map."""
    y, column = top + token // WINDOW, left + token % WINDOW
    y, column = y - height if y >= height else y, column - columns if column >= columns else column
    return y * columns + column


def window_attention(
    x: int, height: int, columns: int, width: int, shift: int, heads: int,
    layer: int, modulation: int, biases: int, masks: int, closing: int, out: int,
    top: int, bottom: int, left: int, right: int, scratch: int, room: int,
) -> int:  # fmt: skip
    """out = x + attention(norm(x)). The rectangle is counted in windows."""
    inner, vectors = outputs_of(layer) // 3, vectors_in(width)
    head, row, narrow_row = inner // heads, pitch(3 * inner * 4), pitch(vectors * VECTOR)
    narrow, qkv = scratch, scratch + TOKENS * narrow_row
    spare = qkv + TOKENS * row
    needed = spare + (TOKENS + head) * TOKENS_ROW - scratch
    if room < needed:
        return needed
    for down in range(top, bottom):
        for across in range(left, right):
            y, column = down * WINDOW + shift, across * WINDOW + shift
            wraps = 2 * (y + WINDOW > height) + (column + WINDOW > columns)
            mask = masks + wraps * TOKENS * TOKENS_ROW if wraps else 0
            for run in range(TOKENS // RUN):
                source = x + _place(height, columns, y, column, run * RUN) * width * 4
                normalise(source, RUN, width, 1, narrow + run * RUN * narrow_row, narrow_row)
            linear(narrow, narrow_row, TOKENS, layer, modulation, 3 * inner * 4, qkv, row)
            for h in range(heads):
                bias = biases + h * TOKENS * TOKENS_ROW
                _attend(qkv + h * head * 4, inner, row, head, bias, mask, spare)
            copy_operands(qkv, row, TOKENS, inner // LANES, qkv, row)
            linear(qkv, row, TOKENS, closing, 0, 0, narrow, narrow_row)
            for token in range(TOKENS):
                at = _place(height, columns, y, column, token) * width * 4
                for index in range(vectors):
                    count, part = width - index * LANES, index * VECTOR
                    change = load_first(narrow + token * narrow_row + part, count)
                    store_first(out + at + part, load_first(x + at + part, count) + change, count)
    return 0
