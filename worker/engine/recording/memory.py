"""Memory for weights and caches, straight from the system: zeroed, aligned, and not resident until it is touched."""

import contextlib
import ctypes
import math
import mmap

import torch

SLAB_BYTES = 64 * 2**20
HUGE_PAGE = 2 * 2**20


def reserve(size: int) -> torch.Tensor:
    """At least `size` bytes. Huge pages spare the TLB, which a sweep over the weights would otherwise thrash."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and only if built so.
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


def give_back() -> None:
    """Return freed memory to the system. glibc keeps what lies between blocks that are still in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Slabs:
    """Hands out tensors from a few large regions, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = reserve(max(size, SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        return taken.view(dtype).view(shape)
