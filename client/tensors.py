"""Between torch's tensors and a `Source`."""

import contextlib
import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tensorherd.errors import InvalidRequest, Unavailable
from tensorherd.v1.inference_pb2 import Piece
from tensorherd.v1.link_pb2 import Tensor
from tensorherd.weights.checkpoint import ADAPTER_CONFIG
from tensorherd.weights.source import PART_BYTES, PARTS_AHEAD, Source, TensorInfo, ahead, is_tensor_name, read_tensors
from tensorherd.wire.compression import Compression
from tensorherd.wire.tensors import decode, dtype_name, encode, from_bytes, to_bytes


class StateDict:
    """A `Source` over tensors on any device. Only the part that is being read is ever copied."""

    def __init__(
        self, tensors: Mapping[Any, Any], files: Mapping[str, bytes], dtype: torch.dtype | None = None
    ) -> None:
        self._tensors, self._files, self.files = dict(tensors), files, list(files)
        self.tensors: dict[str, TensorInfo] = {}
        firsts: dict[object, str] = {}
        for name, tensor in self._tensors.items():
            if not is_tensor_name(name):
                raise InvalidRequest(f"{repr(name)[:80]} cannot be the name of a tensor")
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise InvalidRequest(f"{name} is a {type(tensor).__name__}, not a plain tensor")
            if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
                raise InvalidRequest(f"{name} is sparse, nested or on the meta device, which cannot be stored")
            info = (dtype_name(dtype if dtype and tensor.is_floating_point() else tensor.dtype), tuple(tensor.shape))
            view = (tensor.device, tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg(), info)
            first = firsts.setdefault(view, name) if tensor.numel() else name
            self.tensors[name] = TensorInfo(*info, alias=first * (first != name))

    def read(self, tensor: str, start: int, stop: int) -> bytes:
        """A copy, so that the hash and the payload agree even if the tensor changes meanwhile."""
        whole, dtype = self._tensors[tensor].detach(), getattr(torch, self.tensors[tensor].dtype)
        return bytes(to_bytes(_elements(whole, start // dtype.itemsize, stop // dtype.itemsize).to(dtype)))

    def read_file(self, name: str) -> bytes:
        return self._files[name]


def _elements(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Those from `start` to `stop` in row-major order."""
    if tensor.is_contiguous():
        return tensor.reshape(-1)[start:stop]
    row = tensor.numel() // len(tensor)
    first, end = start // row, -(-stop // row)
    if row <= stop - start:
        return tensor[first:end].reshape(-1)[start - first * row : stop - first * row]
    rows = range(first, end)
    return torch.cat([_elements(tensor[at], max(start - at * row, 0), min(stop - at * row, row)) for at in rows])


def write_from_memory(given: Any, dtype: torch.dtype | str | None, write: Callable[[Source], int]) -> int:
    """A state dict, a transformers model with its config, or any other module. Return what `write` does."""
    if not isinstance(given, Mapping | torch.nn.Module):
        raise InvalidRequest(
            f"weights are a state dict, a model, a path or a model's name, not a {type(given).__name__}"
        )
    kind = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if kind is not None and not (isinstance(kind, torch.dtype) and kind.is_floating_point):
        raise InvalidRequest(f"dtype is one of floats, such as bfloat16, not {dtype!r}")
    tensors, files = given if isinstance(given, Mapping) else given.state_dict(), files_of(unwrapped(given), kind)
    if not (sharded := [each for each in tensors.values() if hasattr(each, "full_tensor")]):
        return write(StateDict(tensors, files, kind))
    first, whole, number = torch.distributed.get_rank() == 0, {}, torch.zeros((), dtype=torch.int64)
    for name, each in tensors.items():
        gathered = each.full_tensor() if hasattr(each, "full_tensor") else each
        whole[name] = gathered.to("cpu", kind if gathered.is_floating_point() else None) if first else None
    try:
        number += write(StateDict(whole, files)) if first else 0
    finally:
        torch.distributed.broadcast(number := number.to(sharded[0].device), 0)
    if not number:
        raise Unavailable("rank 0 has failed to publish the weights")
    return int(number)


def unwrapped(given: Any) -> Any:
    model = given.module if isinstance(given, torch.nn.parallel.DistributedDataParallel) else given
    return getattr(model, "_orig_mod", model)


def files_of(model: Any, dtype: torch.dtype | None = None) -> dict[str, bytes]:
    """The configs of a transformers model."""
    files = {}
    named = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    if named is not model and "default" in model.peft_config:
        options = model.peft_config["default"].to_dict()
        files[ADAPTER_CONFIG] = json.dumps(options, default=lambda each: sorted(each)).encode()
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = copy.deepcopy(model.config)
        config.dtype, config.architectures = dtype or model.dtype, [type(named).__name__.removeprefix("FSDP")]
        files["config.json"] = config.to_json_string().encode()
    if generation := getattr(model, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def load_whole(source: Source, names: Sequence[str], on_bytes: Callable[[int], None]) -> dict[str, torch.Tensor]:
    """Tied names share one tensor."""
    stored = list(dict.fromkeys(source.tensors[name].alias or name for name in names))
    loaded = {
        name: from_bytes(data, source.tensors[name].dtype, source.tensors[name].shape)
        for name, data in zip(stored, read_tensors(source, stored, on_bytes), strict=True)
    }
    return {name: loaded[source.tensors[name].alias or name] for name in names}


def load_slice(source: Source, name: str, index: Any) -> torch.Tensor:
    """`tensor[index]` for integers and slices. Only the rows that it touches are read, a few at a time."""
    info, parts = source.tensors[name], list(index) if isinstance(index, tuple) else [index]
    dtype = getattr(torch, info.dtype)
    if not all(type(part) in (int, slice) or part is ... for part in parts) or parts.count(...) > 1:
        raise InvalidRequest(f"the slice of {name} may hold integers, slices and one ellipsis")
    try:
        out = torch.empty(torch.empty(info.shape, device="meta")[tuple(parts)].shape, dtype=dtype)
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidRequest(f"{name} has the shape {list(info.shape)}: {error}") from None
    if ... in parts:
        parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * (len(info.shape) - len(parts) + 1)
    pieces = _pieces(out, 0, info.shape, dtype.itemsize, parts) if out.numel() else ()

    def read(piece: "_Piece") -> None:
        target, start, shape, rest = piece
        data = source.read(name, start, start + math.prod(shape) * dtype.itemsize)
        target.copy_(from_bytes(data, info.dtype, shape)[tuple(rest)])

    with contextlib.closing(ahead(read, pieces, PARTS_AHEAD // 2)) as reads:
        for _ in reads:
            pass
    return out


_Piece = tuple[torch.Tensor, int, tuple[int, ...], list[Any]]
"""Where it goes, then the offset and the shape of a block of the stored tensor, and the index into that block."""
BLOCK_BYTES = 2 * PART_BYTES


def _pieces(out: torch.Tensor, start: int, shape: tuple[int, ...], width: int, parts: list[Any]) -> Iterator[_Piece]:
    if not shape:
        yield out, start, shape, []
        return
    row, (first, *rest) = math.prod(shape[1:]) * width, parts or [slice(None)]
    if isinstance(first, int):
        yield from _pieces(out, start + first % shape[0] * row, shape[1:], width, rest)
        return
    rows = range(shape[0])[first]
    group = max(BLOCK_BYTES // (row * rows.step), 1)
    for at in range(0, len(rows), group):
        some, offset = rows[at : at + group], start + rows[at] * row
        if row > BLOCK_BYTES:
            yield from _pieces(out[at], offset, shape[1:], width, rest)
        else:
            block = (some[-1] - some[0] + 1, *shape[1:])
            yield out[at : at + group], offset, block, [slice(None, None, rows.step), *rest]


def to_input(name: str, value: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidRequest(f"{name} is not a tensor, an array or a regular list of numbers: {error}") from None
    return encode(tensor, Compression("none"), math.inf)


def joined(pieces: Sequence[Piece]) -> dict[str, torch.Tensor]:
    """After a failover, some rows come twice."""
    rows, outputs = max((max(piece.rows, default=0) + 1 for piece in pieces), default=0), dict[str, torch.Tensor]()
    for piece in pieces:
        for name, tensor in ((name, decode(each)) for name, each in piece.outputs.items()):
            if list(piece.rows) in ([], list(range(rows))):
                outputs[name] = tensor
                continue
            if name not in outputs:
                outputs[name] = tensor.new_empty(rows, *tensor.shape[1:])
            outputs[name][list(piece.rows)] = tensor
    return outputs
