"""What numba lacks: raw pointers, explicit vectors, and an exponential that vectorises."""

import enum
import struct
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
X86, WIDE = (f"+{name}" in _FEATURES.split(",") for name in ("avx2", "avx512bw"))
"""With `WIDE`, the CPU has 32 registers of 16 floats. Otherwise the kernels count on 16 registers of 8."""

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
f32 = np.float32
Function = TypeVar("Function", bound=Callable[..., Any])
Instruction = list[int]
FIELDS = 24


class Opcode(enum.IntEnum):
    MATMUL = 1
    STORE_KV = 2
    ATTEND = 3
    NORM = 4
    ROTATE = 5
    COMBINE = 6
    EXPERTS = 7


def kernel(function: Function) -> Function:
    """Sums may be reordered, but infinities and NaNs keep their meaning."""
    options = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "no_cpython_wrapper": True}
    return cast(Function, numba.njit(no_cfunc_wrapper=True, **options)(function))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function that kernels can call out of one that emits LLVM from `(builder, *arguments)`.

    With several arguments they are passed as one tuple.
    """
    packed = len(parameters) > 1
    signature = result(numba.types.Tuple(parameters) if packed else parameters[0])

    def wrap(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return emit(builder, *(cgutils.unpack_tuple(builder, arguments[0]) if packed else arguments))

        return cast(Callable[..., Any], intrinsic(lambda _context, _argument: (signature, generate)))

    return wrap


def call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


def pointer(builder: Any, address: Any, element: Any, offset: Any = 0) -> Any:
    """A pointer to `element` at `address + offset` bytes."""
    start = builder.inttoptr(address, I8.as_pointer())
    moved = builder.gep(start, [I64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(moved, element.as_pointer())


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)(None))


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def accumulate(builder: Any, total: Any, left: Any, right: Any) -> None:
    builder.store(multiply_add(builder, left, right, builder.load(total)), total)


def prefetch(builder: Any, address: Any, offset: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, I8, offset), I32(0), I32(3), I32(1))


def _pointer_to(element: Any, llvm: Any) -> Callable[..., Any]:
    return primitive(numba.types.CPointer(element), numba.int64)(lambda builder, at: pointer(builder, at, llvm))


floats, integers = _pointer_to(numba.float32, F32), _pointer_to(numba.int64, I64)
_from_bits = primitive(numba.float32, numba.int32)(lambda builder, bits: builder.bitcast(bits, F32))
larger = primitive(numba.float32, numba.float32, numba.float32)(
    lambda builder, x, y: call(builder, "llvm.maxnum.f32", F32, x, y, fastmath=("fast",))
)
_fused = primitive(numba.float32, numba.float32, numba.float32, numba.float32)(
    lambda builder, x, y, z: call(builder, "llvm.fmuladd.f32", F32, x, y, z)
)


def float_field(value: float) -> int:
    """A float as a field of an instruction."""
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


@kernel
def read_float(field: int) -> Any:
    return _from_bits(np.int32(field))


@kernel
def exp_negative(x: Any) -> Any:
    """e to the x for x <= 0, to within 3e-7 of it; never below e to the -87, so never subnormal."""
    x = f32(-87) if x < f32(-87) else x
    power = np.floor(x * f32(1.44269504) + f32(0.5))
    rest = _fused((power, f32(2.12194440e-4), _fused((power, f32(-0.693359375), x))))
    series = f32(1 / 720)
    for coefficient in (f32(1 / 120), f32(1 / 24), f32(1 / 6), f32(1 / 2), f32(1), f32(1)):
        series = _fused((series, rest, coefficient))
    return series * _from_bits(np.int32((np.int32(power) + 127) << 23))


@kernel
def share(count: int, part: int, parts: int) -> Any:
    """One thread's part of `range(count)`."""
    return range(count * part // parts, count * (part + 1) // parts)


@kernel
def copy(to: int, source: int, count: int) -> None:
    for at in range(count):
        floats(to)[at] = floats(source)[at]
