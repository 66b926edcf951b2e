"""The threads on which a shard computes and encodes, so that its event loop stays free for the network."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def _use_threads(count: int) -> None:
    """For the calling thread. On its first use of torch, a thread takes the count that any other has last set."""
    torch.get_num_threads()
    torch.set_num_threads(count)


class ComputeThread:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(1, "compute", _use_threads, (threads,))
        self._beside = ThreadPoolExecutor(1, "encode", _use_threads, (1,))
        _use_threads(1)

    def submit(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Calls run in the order given."""
        return asyncio.wrap_future(self._pool.submit(function, *args))

    def submit_halves(self, first: Callable[[], Callable[[], T]], *, crowded: bool) -> asyncio.Future[T]:
        """What `first` returns runs beside the next call, if others are about."""
        if not crowded:
            return self.submit(lambda: first()())
        second = self._pool.submit(first)
        return asyncio.wrap_future(self._beside.submit(lambda: second.result()()))
