"""A model in the layout that `save_pretrained` writes, read by byte ranges."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.jsontext import parse_object
from tensorherd.weights.source import TensorInfo, ahead, is_tensor_name
from tensorherd.wire.codecs import Bytes
from tensorherd.wire.dtypes import DTYPES

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
MAX_FILE_BYTES = 100 * 2**20
"""For a header, an index, a config or a tokenizer file. It is also the limit of safetensors itself."""
ADAPTER_CONFIG, ADAPTERS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
MODULE_FOLDERS = ("1_Pooling", "2_Dense", "3_Dense", "4_Dense")
"""Of sentence-transformers."""
SIDE_FILES = (
    ADAPTER_CONFIG,
    *(f"{folder}/{name}" for folder in MODULE_FOLDERS for name in ("config.json", "model.safetensors")),
    "config_sentence_transformers.json",
    "modules.json",
    "normalizer.json",
    "sentence_bert_config.json",
    "video_preprocessor_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
VOCABULARIES = {
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
}
Header = dict[str, tuple[TensorInfo, int]]
"""The tensors of one file, each with the offset of its bytes."""
T = TypeVar("T")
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
    """One of a model's files, or a header."""
    return parse_object(bytes(data), what)


def is_pickled(file: str) -> bool:
    return file.lower().endswith((".bin", ".pt", ".pth"))


def read_file(origin: Origin, name: str) -> bytes:
    return bytes(origin.read(name, 0, size)) if (size := file_size(origin, name)) else b""


def file_size(origin: Origin, name: str) -> int:
    if (size := origin.size(name)) > MAX_FILE_BYTES:
        raise BadData(f"{origin.label}: {name} is larger than {MAX_FILE_BYTES // 2**20} MiB")
    return size


class Layout:
    """Which files hold a model's weights, in the order of transformers' preference. Strays are never opened."""

    def __init__(self, origin: Origin, only: str | None = None) -> None:
        self.origin, label = origin, origin.label
        self.side_files = [name for name in SIDE_FILES if name in origin.names]
        self._main = only or next((name for name in (SINGLE, INDEX, *PICKLED) if name in origin.names), "")
        adapter = [name for name in ADAPTERS if name in origin.names][: not only]
        self.lacks_base = bool(adapter) and not self._main
        """It is an adapter alone."""
        self._main = self._main or "".join(adapter)
        if not self._main and any(name.lower().endswith(".gguf") for name in origin.names):
            raise UnsupportedModel(f"{label} holds GGUF files, which are llama.cpp's; use the original model")
        if not self._main:
            raise UnsupportedModel(f"{label} has no {SINGLE} or {PICKLED[0]}, and no index of such files")
        self._index = self._read_index() if self._main.endswith(".index.json") else {}
        self.files = sorted(set(self._index.values())) or [self._main]
        self.files += [name for name in adapter if name not in self.files]

    def gather(self, read: Callable[[str], Mapping[str, T]]) -> dict[str, tuple[str, T]]:
        """Each tensor's file, and what `read` found of it there."""

        def checked(file: str) -> Mapping[str, T]:
            what, size = f"{self.origin.label}: {file}", self.origin.size(file)
            start = bytes(self.origin.read(file, 0, min(8, size))) if size else b""
            if start == b"version ":
                raise BadData(f"{what} is a Git LFS pointer, not the weights; run `git lfs pull`")
            if start.startswith(b"GGUF"):
                raise UnsupportedModel(f"{what} is a GGUF file, which is llama.cpp's; use the original model")
            return read(file)

        # torch.load keeps state of its own between calls.
        contents = ahead(checked, self.files, 1 if any(map(is_pickled, self.files)) else 8)
        found = {
            name: (file, each)
            for file, content in zip(self.files, contents, strict=True)
            for name, each in content.items()
            if not self._index or self._index.get(name) == file or file in ADAPTERS
        }
        for name in found:
            if not is_tensor_name(name):
                raise BadData(f"{self.origin.label} has a tensor named {name[:80]!a}, which cannot be stored")
        if missing := sorted(self._index.keys() - found.keys()):
            name = missing[0]
            raise BadData(f"{self.origin.label}: {self._main} puts {name[:200]} in {self._index[name]}, which lacks it")
        return found

    def _read_index(self) -> dict[str, str]:
        what = f"{self.origin.label}: {self._main}"
        index = parse_json(read_file(self.origin, self._main), what).get("weight_map")
        if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise BadData(f"{what} has no weight_map from tensors to files")
        if missing := sorted(set(index.values()) - self.origin.names):
            leaves = missing[0].startswith("/") or ".." in missing[0].split("/")
            raise BadData(
                f"{what} names {missing[0][:200]!r}, which {'leaves its folder and ' * leaves}is not among its files"
            )
        return index


class Checkpoint:
    """A `Source` over files that are read by ranges. `pickled` finds the tensors in one that is not safetensors."""

    def __init__(self, layout: Layout, pickled: Callable[[Origin, str], Header] | None = None) -> None:
        self._origin, self.files = layout.origin, layout.side_files
        self.tensors: dict[str, TensorInfo] = {}
        self.places: dict[str, tuple[str, int]] = {}
        firsts: dict[object, str] = {}
        found = layout.gather(lambda f: pickled(self._origin, f) if pickled and is_pickled(f) else self._header(f))
        for name, (file, (info, offset)) in found.items():
            first = firsts.setdefault((file, offset, info), name) if info.size else name
            self.tensors[name], self.places[name] = replace(info, alias=first * (first != name)), (file, offset)

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        file, offset = self.places[tensor]
        data = self._origin.read(file, offset + start, offset + stop) if stop > start else b""
        if len(data) != stop - start:
            raise BadData(f"{self._origin.label}: {file} is truncated inside {tensor}")
        return data

    def read_file(self, name: str) -> bytes:
        return read_file(self._origin, name)

    def _header(self, file: str) -> Header:
        what, size = f"{self._origin.label}: {file}", self._origin.size(file)
        start = bytes(self._origin.read(file, 0, 8)) if size else b""
        body = 8 + int.from_bytes(start, "little")
        if body > min(size, MAX_FILE_BYTES):
            raise BadData(f"{what} is truncated, or is not a safetensors file")
        header = parse_json(self._origin.read(file, 8, body) if body > 8 else b"", f"{what}'s header")
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            try:
                info, (first, end) = (
                    TensorInfo(_DTYPE_NAMES[entry["dtype"]], tuple(entry["shape"])),
                    entry["data_offsets"],
                )
                sound = all(type(n) is int and n >= 0 for n in (first, end, *info.shape)) and end - first == info.size
            except (KeyError, TypeError, ValueError, BadData):
                sound = False
            if not sound:
                raise BadData(f"{what} describes {name[:200]!r} with an unknown dtype or an impossible size")
            if body + end > size:
                raise BadData(f"{what} is truncated: it has {size} bytes, and {name[:200]!a} ends at {body + end}")
            tensors[name] = (info, body + first)
        runs = sorted((offset, offset + info.size, name) for name, (info, offset) in tensors.items() if info.size)
        for (_, end, name), (start_of_next, _, _) in itertools.pairwise(runs):
            if start_of_next < end:
                raise BadData(f"{what} is damaged: {name[:200]!a} overlaps another tensor")
        return tensors
