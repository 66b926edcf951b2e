"""Small sums over plain TLS connections, which the summing thread writes and reads itself.

A link hands each message through five threads, whose caches a sweep over the weights has just emptied. For the sums of
tensor ranks, two in every layer, that takes several times as long as the network.
"""

import functools
import itertools
import logging
import socket
import ssl
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tensorherd.collectives.group import Group, ordered_sum
from tensorherd.collectives.meeting import Meeting
from tensorherd.errors import ConfigError, Unavailable
from tensorherd.sizes import DIRECT_BYTES
from tensorherd.units import Address
from tensorherd.wire import sockets
from tensorherd.wire.certificates import Credentials, tls_context
from tensorherd.wire.compression import Compression
from tensorherd.wire.server import bind_free

log = logging.getLogger(__name__)

OPEN_SECONDS = 2
_HELLO, _HEADER = struct.Struct("<QI"), struct.Struct("<QQ")


@dataclass(frozen=True)
class Ends:
    """Where this member may listen while the lanes open, and each member's host and name in its certificate."""

    credentials: Credentials
    host: str
    ports: range
    members: Sequence[tuple[str, str]]


class LaneGroup(Group):
    """The lanes prove the same certificates as the links, and last for one meeting. Without them, links carry all."""

    def __init__(self, meeting: Meeting, compression: Compression, ends: Ends) -> None:
        super().__init__(meeting, compression)
        self._ends, self._lanes = ends, dict[int, ssl.SSLSocket]()
        self._sums = itertools.count()
        try:
            self._open()
        except (OSError, ConfigError) as error:
            log.warning("sums between tensor ranks go over links, so more slowly: %s", error)
        if not all(map(bool, self.all_gather(torch.tensor(len(self._lanes) == self.size - 1)))):
            self.close()

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if not self._lanes or not 0 < tensor.nbytes <= DIRECT_BYTES:
            return super().all_reduce(tensor)
        own, header = tensor.cpu().contiguous(), _HEADER.pack(next(self._sums), tensor.nbytes)
        try:
            for lane in self._lanes.values():  # Its buffer has room, so this waits for no reader.
                lane.sendall(header + own.view(-1).view(torch.uint8).numpy().data)
            found = [
                own if rank == self.rank else self._receive(self._lanes[rank], header, own) for rank in range(self.size)
            ]
        except OSError as error:
            self.meeting.fail(f"a connection between the tensor ranks failed: {error}")
        tensor.copy_(ordered_sum(found))
        return None

    def _receive(self, lane: ssl.SSLSocket, header: bytes, like: torch.Tensor) -> torch.Tensor:
        self.meeting.waiting = True
        if sockets.read_exactly(lane, len(header)) != header:
            raise Unavailable("the tensor ranks have fallen out of step")
        data, self.meeting.waiting = sockets.read_exactly(lane, like.nbytes), False
        return torch.frombuffer(data, dtype=like.dtype).view(like.shape)

    def _open(self) -> None:
        """Each member dials those before it."""
        ends, meeting = self._ends, self.meeting
        try:
            listener = bind_free(ends.host, ends.ports)
        except ConfigError:
            meeting.set(f"lane {self.rank}", b"0")
            raise
        with listener:
            meeting.set(f"lane {self.rank}", b"%d" % listener.getsockname()[1])
            if not all(ports := [int(meeting.get(f"lane {rank}")) for rank in range(self.size)]):
                return
            serving, dialling = (tls_context(ends.credentials, server=each) for each in (True, False))
            for rank, (host, name) in enumerate(ends.members[: self.rank]):
                lane = sockets.dial(dialling, Address(host, ports[rank]), name, OPEN_SECONDS)
                self._keep(rank, lane).sendall(_HELLO.pack(meeting.generation, self.rank))
            listener.settimeout(OPEN_SECONDS)
            for _ in range(self.rank + 1, self.size):
                self._accept(serving, listener.accept()[0])

    def _accept(self, context: ssl.SSLContext, plain: socket.socket) -> None:
        lane, name = sockets.accept(context, plain, OPEN_SECONDS)
        generation, rank = _HELLO.unpack(sockets.read_exactly(lane, _HELLO.size))
        if (
            generation != self.meeting.generation
            or not self.rank < rank < self.size
            or name != self._ends.members[rank][1]
        ):
            lane.close()
            raise PermissionError("a stranger has dialled")
        self._keep(rank, lane)

    def _keep(self, rank: int, lane: ssl.SSLSocket) -> ssl.SSLSocket:
        lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * DIRECT_BYTES)
        lane.settimeout(None)
        self.meeting.at_end(functools.partial(sockets.hang_up, lane))  # Its other end may be a worker that was removed.
        self._lanes[rank] = lane
        return lane
