"""A group whose tensors go through torch.distributed, which neither encrypts nor authenticates them."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed

from tensorherd.collectives.group import Group
from tensorherd.collectives.meeting import Meeting
from tensorherd.wire.compression import Compression

PATIENCE = datetime.timedelta(days=1)
"""A member that is lost ends the meeting, so the backend's own timeout has no part to play."""
_abandoned: list[Any] = []
"""Dropping a Gloo backend waits for its operations, and one with a frozen peer does not end."""


class _Store(distributed.Store):  # type: ignore[misc, name-defined]
    """The backends find each other through the meeting, so they need no port for that."""

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self._meeting = meeting

    def set(self, key: str, value: bytes) -> None:
        self._meeting.set(key, value)

    def get(self, key: str) -> bytes:
        return self._meeting.get(key)

    def wait(self, keys: Sequence[str], _: object = None) -> None:
        for key in keys:
            self._meeting.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(map(self._meeting.has, keys))


class DistributedGroup(Group):
    """`backend` is gloo or nccl, and `host` the address at which the others reach this member."""

    def __init__(self, meeting: Meeting, compression: Compression, backend: str, host: str) -> None:
        super().__init__(meeting, compression)
        self._name, self._host, self._store = backend, host, _Store(meeting)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        own = self._copy(tensor)
        self._complete(lambda: self._backend.allreduce([own]))
        tensor.copy_(own)

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        shapes = super().all_gather(torch.tensor(tensor.shape))
        sizes = [int(shape.prod()) for shape in shapes]
        own = self._copy(torch.nn.functional.pad(tensor.flatten(), (0, max(sizes) - tensor.numel())))
        found = [torch.empty_like(own) for _ in sizes]
        self._complete(lambda: self._backend.allgather([found], [own]))
        parts = zip(found, sizes, shapes, strict=True)
        return [each[:size].view(shape.tolist()).to(tensor.device) for each, size, shape in parts]

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self.all_gather(tensor)[: self.size * (self.rank == 0)]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """An operation that is abandoned may yet write to its tensors."""
        return tensor.to("cpu" if self._name == "gloo" else tensor.device, copy=True).contiguous()

    @functools.cached_property
    def _backend(self) -> Any:
        kind: Any = getattr(distributed, "ProcessGroupGloo" if self._name == "gloo" else "ProcessGroupNCCL")
        options = kind._Options() if self._name == "gloo" else kind.Options()
        options._timeout = PATIENCE
        if self._name == "gloo":
            options._devices, options._threads = [kind.create_device(hostname=self._host)], 1
        return kind(self._store, self.rank, self.size, options)

    def _complete(self, start: Callable[[], Any]) -> None:
        meeting, work = self.meeting, None
        try:
            work = start()
            if self._name == "gloo":
                future = work.get_future()
                future.add_done_callback(lambda _: meeting.wake())
                meeting.until(future.done)
            while self._name == "nccl" and not meeting.until(work.is_completed, 0):  # Nothing says when a GPU is done.
                meeting.waiting = True
            work.wait()
        except RuntimeError as error:
            meeting.fail(f"{self._name} failed between the tensor ranks: {error}")
        finally:
            if meeting.ended and work is not None and not work.is_completed():
                _abandoned.append(self._backend)
                with contextlib.suppress(RuntimeError):
                    self._backend.abort()
