"""The one matrix product that every kernel uses.

It sums over *steps* of 32 bits, each one float32 or two bf16, into float32. A *layer* is the
address of packed weights: a header with the steps and outputs, then for each vector of outputs
its bias and its weights, step by step.
"""

from itertools import product

from llvmlite import ir
from numba.core import cgutils

from restore_cli.kernels.source import vector as v
from restore_cli.kernels.source.vector import (
    FLOATS,
    I64,
    LANES,
    VECTOR,
    WORDS,
    Builder,
    Value,
    function,
    load_word,
)
from restore_cli.kernels.target import HEADER_BYTES

WIDEST = 4 if LANES == 16 else 2  # the vectors that six rows of sums leave registers for
SHAPES = sorted({*product((4, 6), range(1, WIDEST + 1)), (4, 3)})  # rows and vectors


def _multiply_add(b: Builder, x: Value, weight: Value, sums: Value) -> Value:
    if v.NATIVE_BF16:
        pairs = (b.bitcast(y, ir.VectorType(v.BFloat(), 2 * LANES)) for y in (x, weight))
        return v.llvm(b, "x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    if not v.BF16:
        return v.emit_fma(b, x, weight, sums)
    for half, bits in ((b.shl, 16), (b.and_, -0x10000)):
        both = (b.bitcast(half(b.bitcast(y, WORDS), WORDS(bits)), FLOATS) for y in (x, weight))
        sums = v.emit_fma(b, next(both), next(both), sums)
    return sums


def _emit_tiles(b: Builder, height: int, vectors: int, arguments: list[Value]) -> None:
    """Tiles one below the other, each with its sums in registers. Where there are fewer rows than
    the height, the spare ones repeat the last, which needs no further code."""
    tiles, a, a_row, a_step, rows, w, w_vector, w_step, steps, outputs, bias = arguments[:11]
    start, start_row, out, out_row, out_vector = arguments[11:]

    def at(base: Value, *terms: tuple[Value, Value]) -> Value:
        for index, distance in terms:
            base = b.add(base, b.mul(index, distance))
        return base

    down = [v.llvm(b, "smin.i64", I64, I64(row), b.sub(rows, I64(1))) for row in range(height)]
    across = [I64(column) for column in range(vectors)]
    counts = [*[I64(LANES)] * (vectors - 1), b.sub(outputs, I64(LANES * (vectors - 1)))]
    cells = list(product(range(height), range(vectors)))
    sums = {cell: cgutils.alloca_once(b, FLOATS) for cell in cells}
    with cgutils.for_range(b, tiles) as tile:
        top = b.mul(tile.index, I64(height))
        for cell in cells:
            b.store(FLOATS(0.0), sums[cell])
        with b.if_then(b.icmp_signed("!=", bias, I64(0))):
            for row, column in cells:
                b.store(v.emit_load(b, at(bias, (across[column], w_vector))), sums[row, column])
        with cgutils.for_range(b, steps) as step:
            weights = [v.emit_load(b, at(w, (c, w_vector), (step.index, w_step))) for c in across]
            for row in range(height):
                address = at(a, (top, a_row), (step.index, a_step), (down[row], a_row))
                x = v.emit_splat(b, v.emit_load(b, address, v.F32))
                for column, weight in enumerate(weights):
                    held = sums[row, column]
                    b.store(_multiply_add(b, x, weight, b.load(held)), held)
        with b.if_then(b.icmp_signed("!=", start, I64(0))):
            for row, column in cells:
                address = at(start, (top, start_row), (down[row], start_row))
                address = b.add(address, I64(column * VECTOR))
                before = v.emit_load_first(b, address, counts[column])
                b.store(b.fadd(before, b.load(sums[row, column])), sums[row, column])
        for row, column in cells:
            address = at(out, (top, out_row), (across[column], out_vector), (down[row], out_row))
            v.emit_store_first(b, address, b.load(sums[row, column]), counts[column])


@v.instruction(v.void, v.types.UniTuple(v.integer, 18))
def _tiles(b: Builder, packed: Value) -> None:
    height, vectors, *arguments = cgutils.unpack_tuple(b, packed)
    for rows, across in SHAPES:
        tests = b.icmp_signed("==", height, I64(rows)), b.icmp_signed("==", vectors, I64(across))
        with b.if_then(b.and_(*tests)):
            _emit_tiles(b, rows, across, arguments)


@function()
def multiply(
    a: int, a_row: int, a_step: int, rows: int,
    w: int, w_vector: int, w_step: int, steps: int, outputs: int, bias: int,
    start: int, start_row: int, out: int, out_row: int, out_vector: int,
) -> None:  # fmt: skip
    """out = start + bias + a @ w, where `start` and `bias` may be 0, and `start` may be `out`."""
    while outputs > 0:
        left = (outputs + LANES - 1) // LANES
        vectors = 3 if left == WIDEST + 1 else min(left, WIDEST)  # a lone vector is slow
        row = 0
        while row < rows:
            rest = rows - row
            height = 4 if vectors > WIDEST or rest <= 4 or 6 < rest <= 8 else 6
            tiles = max(1, rest // 4 if height == 4 else rest // 6 - (0 < rest % 6 <= 2))
            _tiles((
                height, vectors, tiles, a + row * a_row, a_row, a_step, rest,
                w, w_vector, w_step, steps, outputs, bias,
                start + row * start_row if start else 0, start_row,
                out + row * out_row, out_row, out_vector,
            ))  # fmt: skip
            row += tiles * height
        w, out = w + vectors * w_vector, out + vectors * out_vector
        bias = bias + vectors * w_vector if bias else 0
        start = start + vectors * VECTOR if start else 0
        outputs -= vectors * LANES


@function()
def inputs_bytes(layer: int) -> int:
    return 4 * load_word(layer)


@function()
def outputs_of(layer: int) -> int:
    return load_word(layer + 4) + 0


@function()
def linear_part(
    a: int, a_row: int, rows: int, layer: int, first: int, outputs: int,
    start: int, start_row: int, out: int, out_row: int, out_vector: int,
) -> None:  # fmt: skip
    """Some of a layer's outputs, from its vector number `first` on."""
    steps = load_word(layer)
    w_vector = (steps + 1) * VECTOR
    bias = layer + HEADER_BYTES + first * w_vector
    multiply(
        a, a_row, 4, rows, bias + VECTOR, w_vector, VECTOR, steps, outputs, bias,
        start, start_row, out, out_row, out_vector,
    )  # fmt: skip


@function()
def linear(
    a: int, a_row: int, rows: int, layer: int, start: int, start_row: int, out: int, out_row: int
) -> None:
    linear_part(a, a_row, rows, layer, 0, outputs_of(layer), start, start_row, out, out_row, VECTOR)
