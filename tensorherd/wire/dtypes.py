"""The dtypes that tensors may have, known without importing torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorherd.errors import BadData

MAX_DIMENSIONS = 32


class Dtype(NamedTuple):
    size: int
    safetensors: str | None
    floating: bool = False
    parts: int = 1

    @property
    def width(self) -> int:
        """Bytes in one real number."""
        return self.size // self.parts


DTYPES = {
    "bool": Dtype(1, "BOOL"),
    **{f"int{8 * size}": Dtype(size, f"I{8 * size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": Dtype(size, f"U{8 * size}") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": Dtype(size, f"F{8 * size}", True) for size in (2, 4, 8)},
    "bfloat16": Dtype(2, "BF16", True),
    "float8_e4m3fn": Dtype(1, "F8_E4M3", True),
    "float8_e5m2": Dtype(1, "F8_E5M2", True),
    "float8_e4m3fnuz": Dtype(1, "F8_E4M3FNUZ", True),
    "float8_e5m2fnuz": Dtype(1, "F8_E5M2FNUZ", True),
    "float8_e8m0fnu": Dtype(1, "F8_E8M0", True),
    "float4_e2m1fn_x2": Dtype(1, None, True),
    "complex32": Dtype(4, None, True, 2),
    "complex64": Dtype(8, "C64", True, 2),
    "complex128": Dtype(16, None, True, 2),
}


def tensor_bytes(dtype: str, shape: Sequence[int]) -> int:
    """The size of a tensor whose description came from outside."""
    if dtype not in DTYPES:
        raise BadData(f"{dtype[:40]!r} is not a known dtype")
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
        raise BadData(f"{list(shape[:MAX_DIMENSIONS])} is not the shape of a tensor")
    return math.prod(shape) * DTYPES[dtype].size
