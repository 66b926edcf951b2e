"""The one interface through which models are read."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from tensorherd.wire.codecs import Bytes
from tensorherd.wire.dtypes import tensor_bytes

PART_BYTES = 4 * 2**20
PARTS_AHEAD = 6


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


class Source(Protocol):
    """One model at one fixed content. It may be read from several threads."""

    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    @property
    def files(self) -> Sequence[str]:
        """The config and tokenizer files."""

    @property
    def fetched_bytes(self) -> int:
        """All that has been taken from the origin so far."""

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        """A range of one tensor's row-major bytes."""

    def read_file(self, name: str) -> bytes: ...


def read_tensors(
    source: Source, names: Iterable[str], on_bytes: Callable[[int], None] = lambda _: None
) -> Iterator[bytearray]:
    """Yield whole tensors in order, fetching a bounded number of parts ahead."""
    sizes = [(name, source.tensors[name].size) for name in names]
    ranges = ((name, at, min(at + PART_BYTES, size)) for name, size in sizes for at in range(0, size, PART_BYTES))
    pool = ThreadPoolExecutor(PARTS_AHEAD, "read")
    ahead: deque[Future[Bytes]] = deque()

    def assemble(size: int) -> bytearray:
        data = bytearray(size)
        for at in range(0, size, PART_BYTES):
            while len(ahead) < PARTS_AHEAD and (wanted := next(ranges, None)):
                ahead.append(pool.submit(source.read, *wanted))
            part = ahead.popleft().result()
            memoryview(data)[at : at + PART_BYTES] = part
            on_bytes(len(part))
        return data

    try:
        for _, size in sizes:
            yield assemble(size)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
