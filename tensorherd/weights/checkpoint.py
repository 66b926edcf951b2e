"""A model in the layout that `save_pretrained` writes, read by byte ranges."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.weights.source import TensorInfo
from tensorherd.wire.codecs import Bytes
from tensorherd.wire.dtypes import DTYPES

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_FILE_BYTES = 100 * 2**20
"""For a header, an index, a config or a tokenizer file. It is also the limit of safetensors itself."""
SIDE_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_SAMPLE_BYTES = 4096
_DTYPE_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items() if dtype.safetensors}


class Origin(Protocol):
    """Files that cannot change while they are read: a Hub commit, or a folder that is watched."""

    @property
    def label(self) -> str:
        """The model as the user named it."""

    @property
    def names(self) -> frozenset[str]: ...

    def size(self, name: str) -> int: ...

    def read(self, name: str, start: int, stop: int) -> Bytes:
        """Exactly that range, or as much of it as the file has."""


def parse_json(data: Bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise BadData(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadData(f"{what} is not a JSON object")
    return value


class Checkpoint:
    """A `Source` over safetensors files. Only the files that the index names are opened."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._counting = origin, threading.Lock()
        self.fetched_bytes = 0
        self.files = [name for name in SIDE_FILES if name in origin.names]
        self.tensors: dict[str, TensorInfo] = {}
        self._places: dict[str, tuple[str, int]] = {}
        index = self._index()
        files = sorted(set(index.values())) or [SINGLE]
        with ThreadPoolExecutor(8) as pool:
            for file, header in zip(files, pool.map(self._header, files), strict=True):
                for name, (info, offset) in header.items():
                    if not index or index.get(name) == file:
                        self.tensors[name], self._places[name] = info, (file, offset)
        if missing := sorted(index.keys() - self.tensors.keys()):
            raise BadData(f"{origin.label}: {INDEX} puts {missing[0]} in {index[missing[0]]}, which lacks it")

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        file, offset = self._places[tensor]
        data = self._read(file, offset + start, offset + stop)
        if len(data) != stop - start:
            raise BadData(f"{self._origin.label}: {file} is truncated inside {tensor}")
        return data

    def read_file(self, name: str) -> bytes:
        size = self._origin.size(name)
        if size > MAX_FILE_BYTES:
            raise BadData(f"{self._origin.label}: {name} is larger than {MAX_FILE_BYTES // 2**20} MiB")
        return bytes(self._read(name, 0, size))

    def fingerprint(self) -> str:
        """Equal for copies of a folder. It samples every tensor, since a fine-tune has the headers of its base."""
        digest = hashlib.sha256()
        for name in self.files:
            digest.update(name.encode() + self.read_file(name))
        for name, info in sorted(self.tensors.items()):
            digest.update(repr((name, info.dtype, info.shape)).encode())
            for start in sorted({0, info.size // 2, max(info.size - _SAMPLE_BYTES, 0)}):
                digest.update(self.read(name, start, min(start + _SAMPLE_BYTES, info.size)))
        return digest.hexdigest()[:40]

    def _read(self, file: str, start: int, stop: int) -> Bytes:
        data = self._origin.read(file, start, stop) if stop > start else b""
        with self._counting:
            self.fetched_bytes += len(data)
        return data

    def _index(self) -> dict[str, str]:
        """The file of each tensor, or nothing for a single file, which transformers also prefers."""
        label, names = self._origin.label, self._origin.names
        if SINGLE in names:
            return {}
        if INDEX not in names:
            if any(name.lower().endswith(".gguf") for name in names):
                raise UnsupportedModel(f"{label} holds GGUF files, which are llama.cpp's; use the original model")
            raise UnsupportedModel(f"{label} has no {SINGLE} or {INDEX}")
        index = parse_json(self.read_file(INDEX), f"{label}: {INDEX}").get("weight_map")
        if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise BadData(f"{label}: {INDEX} has no weight_map from tensors to files")
        if missing := sorted(set(index.values()) - names):
            raise BadData(f"{label}: {INDEX} names {missing[0]!r}, which is not among its files")
        return index

    def _header(self, file: str) -> dict[str, tuple[TensorInfo, int]]:
        what, size = f"{self._origin.label}: {file}", self._origin.size(file)
        start = bytes(self._read(file, 0, min(8, size)))
        if start == b"version ":
            raise BadData(f"{what} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if start.startswith(b"GGUF"):
            raise UnsupportedModel(f"{what} is a GGUF file, which is llama.cpp's; use the original model")
        body = 8 + int.from_bytes(start, "little")
        if body > min(size, MAX_FILE_BYTES):
            raise BadData(f"{what} is truncated, or is not a safetensors file")
        header = parse_json(self._read(file, 8, body), f"{what}'s header")
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            try:
                info, (first, end) = (
                    TensorInfo(_DTYPE_NAMES[entry["dtype"]], tuple(entry["shape"])),
                    entry["data_offsets"],
                )
                sound = all(type(n) is int and n >= 0 for n in (first, end, *info.shape)) and end - first == info.size
            except (KeyError, TypeError, ValueError):
                sound = False
            if not sound:
                raise BadData(f"{what} describes {name[:200]!r} with an unknown dtype or an impossible size")
            if body + end > size:
                raise BadData(f"{what} is truncated: it has {size} bytes, and {name} ends at {body + end}")
            tensors[name] = (info, body + first)
        return tensors
