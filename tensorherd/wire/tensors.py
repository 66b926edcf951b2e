"""torch tensors as bytes and back: bit for bit, unless a rounding is named."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch

from tensorherd.errors import BadData, InvalidRequest
from tensorherd.v1.link_pb2 import Tensor
from tensorherd.wire.codecs import Bytes, decompress
from tensorherd.wire.compression import Compression
from tensorherd.wire.dtypes import DTYPES, tensor_bytes
from tensorherd.wire.rounding import narrowed, scales_shape, widened

MAX_TENSOR_BYTES, BATCH_BYTES = 2**30, 2**20
SLOW_LINK = 3e7
"""Bytes a second, taken for a link that has not been measured."""

# `from_bytes` copies whatever is read-only before anyone can write to it.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise InvalidRequest(f"tensors of {dtype} are not supported")
    return name


def to_bytes(tensor: torch.Tensor) -> memoryview:
    """Row-major bytes, shared with the tensor where its layout allows."""
    if tensor.layout != torch.strided or tensor.is_meta:
        raise InvalidRequest("sparse and meta tensors are not supported")
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of at most one element may have any strides, and `view` objects to them.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def from_bytes(data: Bytes, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """Shares memory with `data` if that is writable."""
    kind = getattr(torch, dtype)
    if not len(data):
        return torch.empty(tuple(shape), dtype=kind)
    flat = torch.frombuffer(data, dtype=torch.uint8)
    return (flat.clone() if memoryview(data).readonly else flat).view(kind).reshape(tuple(shape))


def encode(tensor: torch.Tensor, compression: Compression, rate: float, rounding: str = "exact") -> Tensor:
    """`rounding` applies to floats that it would make smaller."""
    message = Tensor(shape=tensor.shape)
    if rounding != "exact" and tensor.is_floating_point() and tensor.itemsize > (2 if rounding == "bf16" else 1):
        message.rounded_from, (tensor, scales) = dtype_name(tensor.dtype), narrowed(tensor, rounding)
        message.scales = b"" if scales is None else bytes(to_bytes(scales))
    message.dtype = dtype_name(tensor.dtype)
    message.codec, message.data = compression.apply(to_bytes(tensor), message.dtype, rate)
    return message


def decoded_bytes(message: Tensor) -> int:
    return max(tensor_bytes(dtype, message.shape) for dtype in (message.dtype, message.rounded_from or message.dtype))


def decode(message: Tensor) -> torch.Tensor:
    if (most := decoded_bytes(message)) > MAX_TENSOR_BYTES:
        raise BadData(f"a tensor frame declares {most} bytes; the limit is {MAX_TENSOR_BYTES}")
    scales = _scales(message) if message.rounded_from else None
    size = tensor_bytes(message.dtype, message.shape)
    data = decompress(message.codec, message.data, DTYPES[message.dtype].width, size)
    tensor = from_bytes(data, message.dtype, message.shape)
    return widened(tensor, scales, getattr(torch, message.rounded_from)) if message.rounded_from else tensor


def _scales(message: Tensor) -> torch.Tensor | None:
    groups, scales = scales_shape(message.shape), message.scales
    if message.rounded_from not in ("float16", "bfloat16", "float32", "float64"):
        raise BadData(f"no tensor is rounded from {message.rounded_from}")
    if (message.dtype, len(scales)) not in (("bfloat16", 0), ("int8", 2 * math.prod(groups))):
        raise BadData("the scales of a rounded tensor do not fit it")
    return from_bytes(scales, "bfloat16", groups) if message.dtype == "int8" else None


def batches(tensors: Mapping[str, torch.Tensor], compression: Compression, rate: float) -> Iterator[dict[str, Tensor]]:
    """Each small enough for one message, if each tensor is. There is always one."""
    batch, size = dict[str, Tensor](), 0
    for name, tensor in tensors.items():
        if size >= BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        batch[name], size = encode(tensor, compression, rate), size + tensor.nbytes + len(name)
    yield batch
