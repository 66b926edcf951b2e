"""The one interface through which models are read."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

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


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `map`, with a bounded number of calls running ahead."""
    pool, running = ThreadPoolExecutor(threads, "ahead"), deque[Future[R]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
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


def read_tensors(
    source: Source, names: Sequence[str], on_bytes: Callable[[int], None] = lambda _: None
) -> Iterator[memoryview]:
    """Yield whole tensors in order."""

    def parts() -> Iterator[tuple[NDArray[np.uint8], str, int, int]]:
        for name in names:
            whole = np.empty(source.tensors[name].size, np.uint8)
            yield from ((whole, *span) for span in list(spans(source, [name])) or [(name, 0, 0)])

    def fill(part: tuple[NDArray[np.uint8], str, int, int]) -> tuple[NDArray[np.uint8], int, int]:
        whole, name, start, stop = part
        whole[start:stop] = np.frombuffer(source.read(name, start, stop), np.uint8)  # numpy lets the GIL go.
        return whole, start, stop

    with contextlib.closing(ahead(fill, parts(), PARTS_AHEAD)) as filled:
        for whole, start, stop in filled:
            on_bytes(stop - start)
            if stop == len(whole):
                yield memoryview(whole.data)
