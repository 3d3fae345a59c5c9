"""Explicit float32 vectors for numba kernels, in generic LLVM code that any processor can run.

LLVM's own vectorizer neither keeps a block of sums in registers nor handles bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast, models, register_model

_CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

LANES = 16 if "+avx512f" in _CPU_FEATURES else 8
"""Channels in a vector. A strip of these must fit in the registers."""

STRIP = 8
"""Vectors in a strip: enough independent sums to hide the latency of a multiply-add."""

VECTOR_BYTES = 4 * LANES

_FLOAT, _SHORT, _INT, _LONG = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)


class _FloatVectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(_FloatVectorType)
class _FloatVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _FloatVectorType) -> None:
        super().__init__(manager, vector_type, ir.VectorType(_FLOAT, vector_type.lanes))


_VECTOR, _STRIP, _INDEX = _FloatVectorType(LANES), _FloatVectorType(LANES * STRIP), types.int64


def _define_instruction(signature: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit(builder, *values)` callable in kernels as `emit(*values)`.

    Scalars broadcast.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        function = name or emit

        class Typing(AbstractTemplate):
            key = function

            def generic(self, argument_types: Any, _keywords: Any) -> Any:
                # Operators on scalars keep numba's definition.
                return signature if name is None or _VECTOR in argument_types else None

        @lower_builtin(function, *signature.args)
        def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if signature.return_type == types.void else result

        infer_global(function, types.Function(Typing))
        return function

    return decorate


@lower_cast(types.Number, _FloatVectorType)
def _cast_to_vector(context: Any, builder: Any, number: Any, vector_type: _FloatVectorType, value: Any) -> Any:
    return _broadcast(builder, context.cast(builder, value, number, types.float32), vector_type.lanes)


def _broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
    return builder.shuffle_vector(single, single, _make_constant(_INT, 0, lanes))


def _make_constant(element: Any, value: float, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)([value] * lanes)


def _to_pointer(builder: Any, address: Any, element: Any, lanes: int = LANES) -> Any:
    return builder.inttoptr(address, ir.VectorType(element, lanes).as_pointer())


def _call_intrinsic(builder: Any, name: str, result: Any, *values: Any) -> Any:
    llvm_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, llvm_type, name), values)


def _make_arithmetic_emitter(opcode: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, opcode)(left, right, flags=["contract"])


for _opcode, _operators in {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub, operator.isub),
    "fmul": (operator.mul, operator.imul),
    "fdiv": (operator.truediv, operator.itruediv),
}.items():
    for _operator in _operators:
        _define_instruction(_VECTOR(_VECTOR, _VECTOR), _operator)(_make_arithmetic_emitter(_opcode))


@_define_instruction(_VECTOR(_VECTOR))
def broadcast_vector(builder: Any, number: Any) -> Any:
    """Return `number` in every lane."""
    return number


@_define_instruction(_VECTOR(_VECTOR, _VECTOR, _VECTOR, _VECTOR))
def select_if_less(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `left < right`, and `if_false` in the others, including NaN lanes."""
    return builder.select(builder.fcmp_ordered("<", left, right), if_true, if_false)


@_define_instruction(_VECTOR(_VECTOR))
def shift_to_exponent(builder: Any, value: Any) -> Any:
    """Return the float whose biased exponent is the lowest bits of `value`."""
    bits = builder.bitcast(value, ir.VectorType(_INT, LANES))
    return builder.bitcast(builder.shl(bits, _make_constant(_INT, 23)), value.type)


@_define_instruction(_VECTOR(_INDEX))
def load_vector(builder: Any, address: Any) -> Any:
    return builder.load(_to_pointer(builder, address, _FLOAT), align=4)


@_define_instruction(types.void(_INDEX, _VECTOR))
def store_vector(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _to_pointer(builder, address, _FLOAT), align=4)


@_define_instruction(_STRIP(_STRIP))
def broadcast_strip(builder: Any, number: Any) -> Any:
    """Return `number` in every lane of a strip."""
    return number


@_define_instruction(_STRIP(_STRIP, _INDEX, _VECTOR))
def add_products(builder: Any, sums: Any, address: Any, factor: Any) -> Any:
    """Return `sums` plus `factor` times each vector of the strip at `address`."""
    values = builder.load(_to_pointer(builder, address, _FLOAT, _STRIP.lanes), align=4)
    factors = builder.shuffle_vector(factor, factor, ir.VectorType(_INT, _STRIP.lanes)([*range(LANES)] * STRIP))
    return _call_intrinsic(builder, f"llvm.fmuladd.v{_STRIP.lanes}f32", sums.type, values, factors, sums)


@_define_instruction(types.void(_INDEX, _STRIP))
def store_strip(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _to_pointer(builder, address, _FLOAT, _STRIP.lanes), align=4)


def _make_lane_mask(builder: Any, count: Any) -> Any:
    lane = ir.VectorType(_INT, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lane, _broadcast(builder, builder.trunc(count, _INT)))


def _load_first(builder: Any, address: Any, count: Any, element: Any) -> Any:
    """Load the first `count` lanes. Full vectors avoid the masked instruction, which most processors lack."""
    pointer, llvm_type = _to_pointer(builder, address, element), ir.VectorType(element, LANES)
    result = cgutils.alloca_once(builder, llvm_type)
    with builder.if_else(builder.icmp_signed(">=", count, _LONG(LANES)), likely=True) as (full_branch, partial_branch):
        with full_branch:
            builder.store(builder.load(pointer, align=2), result)
        with partial_branch:
            name = f"llvm.masked.load.v{LANES}{element.intrinsic_name}.p0"
            mask = _make_lane_mask(builder, count)
            builder.store(_call_intrinsic(builder, name, llvm_type, pointer, _INT(2), mask, llvm_type(None)), result)
    return builder.load(result)


def _store_first(builder: Any, address: Any, count: Any, value: Any) -> None:
    pointer = _to_pointer(builder, address, value.type.element)
    with builder.if_else(builder.icmp_signed(">=", count, _LONG(LANES)), likely=True) as (full_branch, partial_branch):
        with full_branch:
            builder.store(value, pointer, align=2)
        with partial_branch:
            name = f"llvm.masked.store.v{LANES}{value.type.element.intrinsic_name}.p0"
            _call_intrinsic(builder, name, ir.VoidType(), value, pointer, _INT(2), _make_lane_mask(builder, count))


@_define_instruction(_VECTOR(_INDEX, _INDEX))
def load_float32(builder: Any, address: Any, count: Any) -> Any:
    """Load at most `count` values, and zero the remaining lanes."""
    return _load_first(builder, address, count, _FLOAT)


@_define_instruction(types.void(_INDEX, _INDEX, _VECTOR))
def store_float32(builder: Any, address: Any, count: Any, value: Any) -> None:
    _store_first(builder, address, count, value)


@_define_instruction(_VECTOR(_INDEX, _INDEX))
def load_bfloat16(builder: Any, address: Any, count: Any) -> Any:
    """Load at most `count` bfloat16 values, each as the upper half of a float32."""
    bits = builder.zext(_load_first(builder, address, count, _SHORT), ir.VectorType(_INT, LANES))
    return builder.bitcast(builder.shl(bits, _make_constant(_INT, 16)), ir.VectorType(_FLOAT, LANES))


@_define_instruction(types.void(_INDEX, _INDEX, _VECTOR))
def store_bfloat16(builder: Any, address: Any, count: Any, value: Any) -> None:
    """Store at most `count` values as bfloat16, rounding to nearest with ties to even, as torch does."""
    bits = builder.bitcast(value, ir.VectorType(_INT, LANES))
    odd = builder.and_(builder.lshr(bits, _make_constant(_INT, 16)), _make_constant(_INT, 1))
    rounded = builder.lshr(builder.add(builder.add(bits, _make_constant(_INT, 0x7FFF)), odd), _make_constant(_INT, 16))
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), _make_constant(_INT, 0x7FC0), rounded)
    _store_first(builder, address, count, builder.trunc(rounded, ir.VectorType(_SHORT, LANES)))


@_define_instruction(_INDEX(_INDEX))
def fetch_and_increment(builder: Any, address: Any) -> Any:
    """Atomically increment the int64 at `address`, and return its previous value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, _LONG.as_pointer()), _LONG(1), "monotonic")


@_define_instruction(_INDEX(_VECTOR))
def reduce_max(builder: Any, value: Any) -> Any:
    """Return the maximum over the lanes, as an integer."""
    return builder.fptosi(_call_intrinsic(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", _FLOAT, value), _LONG)


@_define_instruction(types.void(_INDEX))
def prefetch(builder: Any, address: Any) -> None:
    """Prefetch the cache line at `address`, which need not be valid."""
    _call_intrinsic(
        builder, "llvm.prefetch.p0", ir.VoidType(), _to_pointer(builder, address, _FLOAT), _INT(0), _INT(2), _INT(1)
    )
