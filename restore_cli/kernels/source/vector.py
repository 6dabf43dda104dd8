"""A vector of floats for Numba, with loads and stores by address."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from restore_cli.kernels import target

TARGET = target.being_compiled()
LANES, STEP, BF16 = TARGET.lanes, TARGET.step, TARGET.bf16
VECTOR = 4 * LANES  # in bytes
OPERAND = 4 // STEP  # the bytes of one input to a product
NATIVE_BF16 = BF16 and TARGET.has("avx512bf16")

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
Builder: TypeAlias = Any
Value: TypeAlias = Any
Vector: TypeAlias = Any


class BFloat(ir.Type):
    """llvmlite lacks LLVM's type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


class VectorType(types.Type):
    pass


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


vector, integer, scalar, void = VectorType("Vector"), types.int64, types.float32, types.void


def function(*takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function for kernels to call. Unless told otherwise, it takes integers."""

    def compiled(code: Callable[..., Any]) -> Any:
        options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
        signature = takes or (integer,) * code.__code__.co_argcount
        return numba.njit(signature, error_model="numpy", **options)(code)

    return compiled


def instruction(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)`, which writes LLVM's code, into a function for kernels."""

    def defined(emit: Callable[..., Any]) -> Any:
        def typer(*_: Any) -> Any:
            return returns(*takes), lambda context, b, signature, values: emit(b, *values)

        typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(typer)

    return defined


def llvm(b: Builder, name: str, returns: Any, *values: Value) -> Value:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), values)


def emit_load(b: Builder, address: Value, kind: Any = FLOATS) -> Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(b: Builder, address: Value, x: Value) -> None:
    b.store(x, b.inttoptr(address, x.type.as_pointer()), align=1)


def emit_splat(b: Builder, x: Value) -> Value:
    first = b.insert_element(ir.VectorType(x.type, LANES)(ir.Undefined), x, I32(0))
    return b.shuffle_vector(first, first, WORDS(0))


def emit_fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return llvm(b, f"fmuladd.v{LANES}f32", FLOATS, x, y, z)


def _first_lanes(b: Builder, count: Value) -> Value:
    return b.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(b, b.trunc(count, I32)))


def emit_load_first(b: Builder, address: Value, count: Value) -> Value:
    """Only the first `count` lanes touch memory; the rest are 0."""
    result = cgutils.alloca_once(b, FLOATS)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(emit_load(b, address), result)
        with part:
            where = b.inttoptr(address, FLOATS.as_pointer()), I32(1), _first_lanes(b, count)
            b.store(llvm(b, f"masked.load.v{LANES}f32.p0", FLOATS, *where, FLOATS(0.0)), result)
    return b.load(result)


def emit_store_first(b: Builder, address: Value, x: Value, count: Value) -> None:
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(b, address, x)
        with part:
            where = b.inttoptr(address, FLOATS.as_pointer()), I32(1), _first_lanes(b, count)
            llvm(b, f"masked.store.v{LANES}f32.p0", ir.VoidType(), x, *where)


def _emit_most(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_reduction(b: Builder, x: Value, join: Callable[[Value, Value], Value]) -> Value:
    for half in (8, 4, 2, 1)[LANES == 8 :]:
        x = join(x, b.shuffle_vector(x, x, WORDS([lane ^ half for lane in range(LANES)])))
    return b.extract_element(x, I32(0))


def _emit_rounded(b: Builder, x: Value) -> Value:
    """Words whose upper halves are the nearest bf16."""
    return b.add(b.bitcast(x, WORDS), WORDS(0x8000))


load = instruction(vector, integer)(lambda b, address: emit_load(b, address))
load_first = instruction(vector, integer, integer)(emit_load_first)
load_scalar = instruction(scalar, integer)(lambda b, address: emit_load(b, address, F32))
load_word = instruction(types.int32, integer)(lambda b, address: emit_load(b, address, I32))
store = instruction(void, integer, vector)(emit_store)
store_first = instruction(void, integer, vector, integer)(emit_store_first)
store_scalar = instruction(void, integer, scalar)(emit_store)
splat = instruction(vector, scalar)(emit_splat)
fma = instruction(vector, vector, vector, vector)(emit_fma)
floor = instruction(vector, vector)(lambda b, x: llvm(b, f"floor.v{LANES}f32", FLOATS, x))
absolute = instruction(vector, vector)(lambda b, x: llvm(b, f"fabs.v{LANES}f32", FLOATS, x))
sqrt = instruction(scalar, scalar)(lambda b, x: llvm(b, "sqrt.f32", F32, x))
# Where either is not a number, `most` and `least` give their second argument.
most = instruction(vector, vector, vector)(_emit_most)
least = instruction(vector, vector, vector)(
    lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y)
)
total = instruction(scalar, vector)(lambda b, x: _emit_reduction(b, x, b.fadd))
largest = instruction(scalar, vector)(
    lambda b, x: _emit_reduction(b, x, lambda x, y: _emit_most(b, x, y))
)


@instruction(vector, vector)
def as_exponent(b: Builder, x: Value) -> Value:
    """The floats whose exponent fields are the lowest bits of `x`."""
    return b.bitcast(b.shl(b.bitcast(x, WORDS), WORDS(23)), FLOATS)


@instruction(void, integer, vector)
def store_operand(b: Builder, address: Value, x: Value) -> None:
    if NATIVE_BF16:
        x = llvm(b, "x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES), x)
    elif BF16:
        x = b.trunc(b.lshr(_emit_rounded(b, x), WORDS(16)), ir.VectorType(ir.IntType(16), LANES))
    emit_store(b, address, x)


@instruction(vector, vector, vector)
def paired(b: Builder, x: Value, y: Value) -> Value:
    """Each lane holds x's and y's values as two bf16."""
    low, high = b.lshr(_emit_rounded(b, x), WORDS(16)), b.and_(_emit_rounded(b, y), WORDS(-0x10000))
    return b.bitcast(b.or_(low, high), FLOATS)


def _define_operator(python: Callable[[Any, Any], Any], name: str) -> None:
    type_callable(python)(lambda context: lambda x, y: vector if x == y == vector else None)
    lower_builtin(python, vector, vector)(lambda context, b, _, values: getattr(b, name)(*values))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
