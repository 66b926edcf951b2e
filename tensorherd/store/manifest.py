"""What a version holds, and which chunks make it up. Chunks are numbered through the tensors, then the files."""

import bisect
import functools
import itertools
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tensorherd.errors import BadData
from tensorherd.store.chunks import CHUNK_BYTES, KEY_BYTES, Chunk, digest
from tensorherd.store.homes import PARTITIONS
from tensorherd.store.keys import PREFIX_BYTES, Prefixes, place_key
from tensorherd.v1 import store_pb2
from tensorherd.v1.store_pb2 import Entry
from tensorherd.weights.checkpoint import MAX_FILE_BYTES, SIDE_FILES
from tensorherd.weights.source import TensorInfo
from tensorherd.wire.codecs import Bytes
from tensorherd.wire.dtypes import MAX_DIMENSIONS
from tensorherd.wire.outline import fields

FORMAT = 1
MAX_VERSION_BYTES = 2**44
MAX_CHUNKS = MAX_VERSION_BYTES // CHUNK_BYTES
MAX_PARTS = MAX_CHUNKS * KEY_BYTES // CHUNK_BYTES
"""Chunks in a manifest itself."""
MAX_ENTRIES, MAX_ENTRY_BYTES = 2**20, 2**16
_ENTRY_FIELDS = [store_pb2.Manifest.TENSORS_FIELD_NUMBER, store_pb2.Manifest.FILES_FIELD_NUMBER]


def entry_of(name: str, info: TensorInfo) -> Entry:
    return Entry(name=name, dtype=info.dtype, shape=info.shape, alias=info.alias)


def info_of(entry: Entry) -> TensorInfo:
    return TensorInfo(entry.dtype, tuple(entry.shape), entry.alias)


def partition(name: str, index: int) -> int:
    """Homes follow a chunk's place, not its content, so a home holds both sides of a difference between versions."""
    return (zlib.crc32(name.encode()) + index) % PARTITIONS


def identify(keys: Iterable[bytes]) -> bytes:
    """Names a manifest by the keys of its own chunks."""
    return digest(b"".join(keys))


def to_chunks(message: store_pb2.Manifest) -> list[Chunk]:
    entries = (message.tensors, message.files)
    _check_entries(sum(map(len, entries)), max((each.ByteSize() for each in itertools.chain(*entries)), default=0))
    message.format = FORMAT
    data = message.SerializeToString(deterministic=True)
    return [Chunk.of(data[at : at + CHUNK_BYTES], "uint8") for at in range(0, len(data), CHUNK_BYTES)]


def _check_entries(count: int, longest: int) -> None:
    if count > MAX_ENTRIES or longest > MAX_ENTRY_BYTES:
        raise BadData(f"a version holds at most {MAX_ENTRIES} tensors, each described in {MAX_ENTRY_BYTES} bytes")


def _parsed(data: bytes) -> store_pb2.Manifest:
    """Its chunks can be a thousandth of its size, and it a hundredth of the message, so each entry is seen first."""
    seen = set()
    for count, (number, content) in enumerate(fields(memoryview(data)), 1 - len(store_pb2.Manifest.DESCRIPTOR.fields)):
        _check_entries(count, len(content) * (number in _ENTRY_FIELDS))
        if number in _ENTRY_FIELDS:
            entry = Entry.FromString(bytes(content))
            if (number, entry.name) in seen or len(entry.shape) > MAX_DIMENSIONS:
                raise BadData("a manifest does not describe its chunks")
            seen.add((number, entry.name))
    return store_pb2.Manifest.FromString(data)


class Manifest:
    def __init__(self, parts: Sequence[Bytes]) -> None:
        try:
            message = _parsed(b"".join(parts))
        except DecodeError:
            raise BadData("a manifest cannot be decoded") from None
        if message.format != FORMAT:
            raise BadData(f"a manifest has format {message.format}; upgrade tensorherd to read it")
        self.id, self.is_origin, self._keys = identify(map(digest, parts)), bool(message.origin), message.keys
        self.entries = [*message.tensors, *message.files]
        self.tensors = {entry.name: info_of(entry) for entry in message.tensors}
        self._tensor_places = {entry.name: at for at, entry in enumerate(message.tensors)}
        self.files = {entry.name: len(message.tensors) + at for at, entry in enumerate(message.files)}
        """The place of each among the entries."""
        self.sizes = [0 if entry.alias else info_of(entry).size for entry in self.entries]
        self._starts = [0, *itertools.accumulate(-(-size // CHUNK_BYTES) for size in self.sizes)]
        self.count, self.size = self._starts[-1], sum(self.sizes)
        tied = all(
            self.tensors.get(info.alias) == TensorInfo(info.dtype, info.shape)
            for info in self.tensors.values()
            if info.alias
        )
        keyed = self.count <= MAX_CHUNKS and len(self._keys) == (0 if self.is_origin else self.count * KEY_BYTES)
        small = all(name in SIDE_FILES and self.sizes[at] <= MAX_FILE_BYTES for name, at in self.files.items())
        if not (tied and keyed and small):
            raise BadData("a manifest does not describe its chunks")

    def place(self, tensor: str) -> int:
        """Of the entry that holds a tensor's chunks."""
        return self._tensor_places[self.tensors[tensor].alias or tensor]

    def numbers(self, place: int) -> range:
        return range(self._starts[place], self._starts[place + 1])

    def runs(self, tensors: Iterable[str]) -> list[int]:
        """The numbers of some tensors' chunks, as pairs of a first and an end."""
        bounds: list[int] = []
        for run in map(self.numbers, sorted(set(map(self.place, tensors)))):
            if bounds[-1:] == [run.start]:
                bounds[-1] = run.stop
            else:
                bounds += [run.start, run.stop]
        return bounds

    def locate(self, number: int) -> tuple[Entry, range]:
        """A chunk's entry, and the bytes of it that the chunk holds."""
        place = bisect.bisect_right(self._starts, number) - 1
        start = (number - self._starts[place]) * CHUNK_BYTES
        return self.entries[place], range(start, min(start + CHUNK_BYTES, self.sizes[place]))

    def key(self, number: int) -> bytes:
        if self.is_origin:
            return place_key(self.id, number)
        return self._keys[number * KEY_BYTES : (number + 1) * KEY_BYTES]

    def counterpart(self, entry: Entry, start: int) -> bytes | None:
        """The key of the chunk that stands here where another version's does."""
        info = self.tensors.get(entry.name)
        if info is None or (info.dtype, info.shape) != (entry.dtype, tuple(entry.shape)):
            return None
        return self.key(self.numbers(self.place(entry.name))[start // CHUNK_BYTES])

    @functools.cached_property
    def partitions(self) -> NDArray[np.int16]:
        """Of each chunk."""
        runs = (partition(entry.name, 0) + np.arange(len(self.numbers(at))) for at, entry in enumerate(self.entries))
        return np.asarray(np.concatenate([[0], *runs])[1:] % PARTITIONS, np.int16)

    def prefixes(self, chosen: NDArray[np.bool_] | slice = slice(None)) -> Prefixes:
        """Of the chosen chunks' keys. All those of an origin share one."""
        if self.is_origin:
            return Prefixes.of([self.id])
        return Prefixes(np.frombuffer(self._keys, "<u8")[:: KEY_BYTES // PREFIX_BYTES][chosen])


class ChunkedSource:
    """A `Source` over a manifest. `fetch` gives a chunk's raw bytes, and whether they came from another host."""

    def __init__(self, manifest: Manifest, fetch: Callable[[int], tuple[Bytes, bool]]) -> None:
        self.manifest, self._fetch = manifest, fetch
        self.tensors, self.files = manifest.tensors, list(manifest.files)
        self._counting, self.fetched_bytes = threading.Lock(), 0

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        return self._read(self.manifest.place(tensor), start, stop)

    def read_file(self, name: str) -> bytes:
        place = self.manifest.files[name]
        return bytes(self._read(place, 0, self.manifest.sizes[place]))

    def _read(self, place: int, start: int, stop: int) -> Bytes:
        parts = []
        for index in range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES) if stop > start else 0):
            data, fetched = self._fetch(self.manifest.numbers(place)[index])
            if len(data) != min(self.manifest.sizes[place] - index * CHUNK_BYTES, CHUNK_BYTES):
                raise BadData("a chunk is not of the size that its manifest gives")
            with self._counting:
                self.fetched_bytes += fetched * len(data)
            parts.append(memoryview(data)[max(start - index * CHUNK_BYTES, 0) : stop - index * CHUNK_BYTES])
        return parts[0] if len(parts) == 1 else b"".join(parts)
