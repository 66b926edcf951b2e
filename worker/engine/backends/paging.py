"""Keeps some of a stage's matrices in a file, and each in memory only while it is multiplied by."""

import math
import mmap
import os
import tempfile
from pathlib import Path

import torch

from tensorherd.errors import DoesNotFit
from tensorherd.worker.engine.backends.backend import Backend, Matrix
from tensorherd.worker.engine.formats.quantising import Form, Quantised
from tensorherd.worker.engine.recording.tape import opaque

_SPARE_BYTES = 2**35
"""Address space for the matrix that crosses the planned size."""
_NOTHING = torch.empty(0)
"""What paging writes to, so that a tape is fused as it would be without."""


class Pager:
    """The file has no name, so it goes with the process. It holds the first `size` bytes of the matrices asked for."""

    def __init__(self, folder: Path, size: int) -> None:
        self._folder, self._size, self._end = folder, size, 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.truncate(size + _SPARE_BYTES)
        self._map = mmap.mmap(self._file.fileno(), 0)
        self._memory = torch.frombuffer(self._map, dtype=torch.uint8)

    def matrix(self, backend: Backend, outputs: int, inputs: int, form: Form) -> Matrix:
        if (start := self._end) >= self._size:
            return backend.matrix(outputs, inputs, form)
        inner = backend.matrix(outputs, inputs, form, self._take)
        return _PagedMatrix(inner, self._map, range(start, self._end))

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        start, size = self._end, math.prod(shape) * dtype.itemsize
        self._end += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        try:  # A full disk would otherwise show as a bus error.
            os.posix_fallocate(self._file.fileno(), start, self._end - start)
        except OSError as error:
            raise DoesNotFit(f"cannot keep the streamed layers in {self._folder}: {error.strerror}") from None
        return self._memory[start : start + size].view(dtype).view(shape)


class _PagedMatrix:
    def __init__(self, inner: Matrix, file: mmap.mmap, place: range) -> None:
        self._inner, self._file, self._place = inner, file, place

    def fill(self, first: int, rows: torch.Tensor | Quantised) -> None:
        self._inner.fill(first, rows)
        self._release()

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        opaque(self._read_ahead, _NOTHING)
        product = self._inner.multiply(x, bias, live)
        opaque(self._release, _NOTHING)
        return product

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        found = self._inner.rows(indices)
        opaque(self._release, _NOTHING)
        return found

    def _read_ahead(self, _: torch.Tensor) -> None:
        """This matrix, and as much again of what follows it, which is usually the next to be used."""
        self._file.madvise(mmap.MADV_WILLNEED, self._place.start, 2 * len(self._place))

    def _release(self, _: torch.Tensor | None = None) -> None:
        """The system may keep the pages in its cache, for as long as it has no better use for them."""
        self._file.madvise(mmap.MADV_DONTNEED, self._place.start, len(self._place))
