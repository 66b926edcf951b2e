"""The one interface through which models are read."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorherd.wire.codecs import Bytes
from tensorherd.wire.dtypes import tensor_bytes

PART_BYTES = 2 * 2**20
"""Also the size of a chunk, and so part of a stored format."""
PARTS_AHEAD = 8
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]
    alias: str = ""
    """The name of the tensor that it is tied to."""

    @property
    def size(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


def is_tensor_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name not in ("", "__metadata__")


class Source(Protocol):
    """One model at one fixed content. It may be read from several threads."""

    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    @property
    def files(self) -> Sequence[str]:
        """The config and tokenizer files."""

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        """A range of one tensor's row-major bytes."""

    def read_file(self, name: str) -> bytes: ...


class _Piece(NamedTuple):
    """What one part holds of a range."""

    name: str
    start: int
    stop: int
    place: NDArray[np.uint8]
    completes: NDArray[np.uint8] | None


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `map`, with a bounded number of calls running ahead."""
    pool, running = ThreadPoolExecutor(threads, "ahead"), deque[Future[R]]()
    try:
        for item in items:
            try:
                running.append(pool.submit(function, item))
            except RuntimeError:  # Pools refuse work once the main thread has ended, and a last save may outlast that.
                running.append(Future())
                running[-1].set_result(function(item))
            if len(running) >= 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def spans(source: Source, names: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """The parts of each tensor, as arguments of `read`."""
    for name in names:
        size = source.tensors[name].size
        yield from ((name, at, min(at + PART_BYTES, size)) for at in range(0, size, PART_BYTES))


def read_parts(source: Source, names: Iterable[str]) -> Generator[Bytes, None, None]:
    return ahead(lambda span: source.read(*span), spans(source, names), PARTS_AHEAD)


def read_ranges(
    source: Source, ranges: Iterable[tuple[str, int, int]], on_bytes: Callable[[int], None] = lambda _: None
) -> Generator[memoryview, None, None]:
    """Yield ranges of tensors in order. A part that holds several neighbours is read once."""

    def pieces() -> Iterator[_Piece]:
        for name, start, stop in ranges:
            whole = np.empty(stop - start, np.uint8)
            bounds = [start, *range((start // PART_BYTES + 1) * PART_BYTES, stop, PART_BYTES), stop]
            for first, end in itertools.pairwise(bounds):
                yield _Piece(name, first, end, whole[first - start : end - start], whole if end == stop else None)

    def fill(part: list[_Piece]) -> list[_Piece]:
        start, stop = min(each.start for each in part), max(each.stop for each in part)
        data = np.frombuffer(source.read(part[0].name, start, stop), np.uint8)
        for piece in part:
            piece.place[:] = data[piece.start - start : piece.stop - start]  # numpy lets the GIL go.
        return part

    parts = (list(part) for _, part in itertools.groupby(pieces(), lambda it: (it.name, it.start // PART_BYTES)))
    with contextlib.closing(ahead(fill, parts, PARTS_AHEAD)) as filled:
        for piece in itertools.chain.from_iterable(filled):
            on_bytes(piece.stop - piece.start)
            if piece.completes is not None:
                yield memoryview(piece.completes.data)


def read_tensors(
    source: Source, names: Iterable[str], on_bytes: Callable[[int], None] = lambda _: None
) -> Iterator[memoryview]:
    """Yield whole tensors in order."""
    return read_ranges(source, ((name, 0, source.tensors[name].size) for name in names), on_bytes)
