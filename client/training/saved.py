"""The stored form of a checkpoint: one version of a set, with a tensor for each part that a rank held, and an index."""

import functools
import json
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from tensorherd.client.tensors import load_slice
from tensorherd.errors import BadData, InvalidRequest
from tensorherd.weights.source import Source, TensorInfo
from tensorherd.wire.codecs import Bytes
from tensorherd.wire.tensors import to_bytes

FORMAT, INDEX = 1, "checkpoint.json"


def part_name(path: str, offsets: Sequence[int]) -> str:
    return f"{path}@{','.join(map(str, offsets))}"


def own_part(tensor: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    """Where this rank's values start in the whole, and those."""
    if not isinstance(tensor, DTensor):
        return [0] * tensor.ndim, tensor.detach()
    if any(each.is_partial() or type(each).__name__ == "_StridedShard" for each in tensor.placements):
        raise InvalidRequest("a tensor whose parts are partial sums, or are strided, cannot be saved; redistribute it")
    [chunk] = tensor.__create_chunk_list__()
    return list(chunk.offsets), tensor.to_local().detach()


def first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each name, the first under which that same tensor stands."""
    firsts, found = dict[object, str](), {}
    for path, tensor in tensors.items():
        own = own_part(tensor)[1]
        view = (own.device, own.data_ptr(), own.shape, own.stride(), own.dtype, own.is_conj(), own.is_neg())
        found[path] = firsts.setdefault(view, path) if own.numel() else path
    return found


class Saved:
    """The index has the step, a tree for each key of the state, and each tensor's dtype, shape and parts."""

    def __init__(self, source: Source) -> None:
        if INDEX not in source.tensors:
            raise InvalidRequest("that version holds weights, and is no checkpoint")
        self._source, self.index = source, json.loads(bytes(source.read(INDEX, 0, source.tensors[INDEX].size)))
        if self.index["format"] != FORMAT:
            raise BadData(f"the checkpoint has format {self.index['format']}; upgrade tensorherd to read it")
        self.infos = {
            path: TensorInfo(each["dtype"], tuple(each["shape"])) for path, each in self.index["tensors"].items()
        }

    def load(self, path: str, like: torch.Tensor | None = None) -> torch.Tensor:
        """Whole, or the part that this rank has of `like`."""
        info, stored = self.infos[path], self.index["tensors"][path]
        sharded = isinstance(like, DTensor)
        offsets, own = own_part(like) if sharded and like is not None else ([0] * len(info.shape), None)
        out = torch.empty(info.shape if own is None else own.shape, dtype=getattr(torch, info.dtype))
        names = {tuple(each): part_name(stored.get("alias", path), each) for each in stored["parts"]}
        parts = [
            ChunkStorageMetadata(torch.Size(at), torch.Size(self._source.tensors[name].shape))
            for at, name in names.items()
        ]
        whole = TensorStorageMetadata(TensorProperties(out.dtype), torch.Size(info.shape), parts)
        filled, wanted = 0, [ChunkStorageMetadata(torch.Size(offsets), out.shape)]
        for item in create_read_items_for_chunk_list(path, whole, wanted) if out.numel() else ():
            there, here = (
                tuple(slice(at, at + size) for at, size in zip(each, item.lengths, strict=True))
                for each in (item.storage_offsets, item.dest_offsets)
            )
            out[here] = load_slice(self._source, names[tuple(item.storage_index.offset or ())], there)
            filled += math.prod(item.lengths)
        if filled != out.numel():
            raise BadData(f"the checkpoint lacks a part of {path}")
        if isinstance(like, DTensor) and own is not None:
            return DTensor.from_local(
                out.to(own.device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            )
        return out


class Assembled:
    """A checkpoint's whole tensors under `prefix`, as a `Source`. It holds two of them at a time."""

    def __init__(self, saved: Saved, prefix: str, files: dict[str, Any]) -> None:
        self.tensors = {
            path.removeprefix(prefix): info for path, info in saved.infos.items() if path.startswith(prefix)
        }
        self._files, self.files, self._lock = files, list(files), threading.Lock()
        self._whole = functools.lru_cache(2)(lambda name: to_bytes(saved.load(prefix + name)))

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        with self._lock:
            return self._whole(tensor)[start:stop]

    def read_file(self, name: str) -> bytes:
        return bytes(self._files[name])
