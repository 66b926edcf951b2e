"""Collectives within one meeting. Every member makes the same calls in the same order, from one thread."""

import functools
from collections.abc import Iterable, Sequence

import torch

from tensorherd.collectives.meeting import Meeting
from tensorherd.errors import InvalidRequest
from tensorherd.sizes import DIRECT_BYTES
from tensorherd.wire.compression import Compression
from tensorherd.wire.tensors import decode, encode


class Group:
    """Sums are taken in the order of the ranks, so every member gets the same bits, whatever the size."""

    def __init__(self, meeting: Meeting, compression: Compression) -> None:
        self.meeting, self.rank, self.size, self._compression = meeting, meeting.rank, meeting.size, compression

    def close(self) -> None:
        """Once its meeting has ended."""

    def send(self, tensor: torch.Tensor, ranks: Iterable[int]) -> None:
        self.meeting.send(ranks, encode(tensor, self._compression, self.meeting.rate))

    def receive(self, sender: int, device: torch.device) -> torch.Tensor:
        return decode(self.meeting.receive(sender)).to(device)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum in place."""
        if self.size == 2 or tensor.nbytes <= DIRECT_BYTES:
            tensor.copy_(ordered_sum(self.all_gather(tensor)))
            return
        parts = tensor.flatten().tensor_split(self.size)
        for rank in self.meeting.others:
            self.send(parts[rank], [rank])
        tensor.copy_(torch.cat(self.all_gather(ordered_sum(self._collect(parts[self.rank])))).view_as(tensor))

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's tensor. Their shapes may differ."""
        self.send(tensor, self.meeting.others)
        return self._collect(tensor)

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Like `all_gather` on rank 0. The others get nothing."""
        if self.rank == 0:
            return self._collect(tensor)
        self.send(tensor, [0])
        return []

    def _collect(self, own: torch.Tensor) -> list[torch.Tensor]:
        return [own if rank == self.rank else self.receive(rank, own.device) for rank in range(self.size)]


def ordered_sum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    for rank, each in enumerate(tensors):
        if (each.dtype, each.shape) != (first.dtype, first.shape):
            raise InvalidRequest(
                f"rank 0 sums {first.dtype} {list(first.shape)}, and rank {rank} {each.dtype} {list(each.shape)}"
            )
    wide = first.float() if first.is_floating_point() and first.itemsize < 4 else first
    return functools.reduce(torch.add, tensors[1:], wide).to(first.dtype)
