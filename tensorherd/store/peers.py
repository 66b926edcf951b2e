"""The workers that a host exchanges chunks with, over connections that carry nothing else."""

import contextlib
import copy
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import grpc

from tensorherd.errors import Disconnected, Unavailable
from tensorherd.store.homes import Homes
from tensorherd.units import Address
from tensorherd.v1.store_pb2 import Member
from tensorherd.v1.store_pb2_grpc import StoreStub
from tensorherd.wire.certificates import Credentials
from tensorherd.wire.channels import dial_worker
from tensorherd.wire.status import calling, unreachable

Selection = Literal["nearest", "round-robin"]
OTHER_ZONE = 4
"""How many times faster a peer in another zone must be to count as equal."""
DOWN_SECONDS = 3
"""After a failure, a peer is the last resort for this long. That doubles until it answers again."""


@dataclass(frozen=True)
class Dialling:
    credentials: Callable[[], Credentials]
    keepalive: float
    connect_timeout: float
    chunk_timeout: float | None
    name: str = "this machine"
    serving: Callable[[], bool] = bool
    """Whether this host is serving a model."""


class Peer:
    def __init__(self, member: Member, dialling: Dialling) -> None:
        self.member, self._dialling = member, dialling
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._connection: tuple[grpc.Channel, StoreStub] | None = None
        self._closed = self._serving = False
        self._down_until, self._rest = 0.0, DOWN_SECONDS
        self.calls = 0
        self.seconds = 0.001
        """What a chunk has lately taken, which follows both distance and load."""

    @property
    def is_down(self) -> bool:
        return time.monotonic() < self._down_until

    def fail(self) -> None:
        if not self.is_down:
            self._down_until, self._rest = time.monotonic() + self._rest, min(2 * self._rest, 32 * DOWN_SECONDS)

    def call(self, method: str, request: Any) -> Any:
        """While either side serves a model, chunks go one at a time, and the link rests as long as each took."""
        paced = method != "Survey" and (self._serving or self._dialling.serving())
        with self._turn if paced else contextlib.nullcontext(), self._counted() as sharing:
            start = time.monotonic()
            try:
                reply, self._rest = self._call(method, request), DOWN_SECONDS
            except Disconnected as error:
                raise unreachable(self._dialling.name, self.member.name, self.member.address, error) from None
            if method != "Survey":
                self._serving, seconds = reply.serving, time.monotonic() - start - getattr(reply, "waited_seconds", 0)
                if method in ("Put", "Keep") or reply.HasField("chunk"):
                    self.seconds += (seconds / sharing - self.seconds) / 4
                    time.sleep(paced * max(seconds, 0))
        return reply

    def close(self) -> None:
        self._closed = True
        self._hang_up(self._connection)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[int]:
        with self._lock:
            self.calls += 1
        try:
            yield self.calls
        finally:
            with self._lock:
                self.calls -= 1

    def _call(self, method: str, request: Any) -> Any:
        member, dialling = self.member, self._dialling
        with self._lock:
            if self._closed:
                raise Unavailable(f"{member.name} has left")
            if self._connection is None:
                target, tls, options = dial_worker(
                    member.address, member.id, dialling.credentials(), dialling.keepalive
                )
                # gRPC takes the least back-off as the time that a connection may take.
                options.append(("grpc.min_reconnect_backoff_ms", int(dialling.connect_timeout * 1000)))
                channel = grpc.secure_channel(target, tls, options)
                self._connection = (channel, StoreStub(channel))
            connection = self._connection
        with calling("it"):
            try:
                return getattr(connection[1], method)(request, timeout=dialling.chunk_timeout)
            except ValueError:
                raise Disconnected("the connection was closed") from None
            except grpc.RpcError as error:
                if not error.trailing_metadata():  # The connection failed. The next may need a renewed certificate.
                    self.fail()
                    self._hang_up(connection)
                raise

    def _hang_up(self, connection: tuple[grpc.Channel, StoreStub] | None) -> None:
        with self._lock:
            if connection is None or connection is not self._connection:
                return
            self._connection = None
        connection[0].close()


def down_last(peers: Iterable[Peer]) -> Iterator[Peer]:
    down = []
    for peer in peers:
        if peer.is_down:
            down.append(peer)
        else:
            yield peer
    yield from down


class Peers:
    def __init__(self, dialling: Dialling, selection: Selection = "nearest", zone: str = "") -> None:
        self._dialling, self._selection, self._zone = dialling, selection, zone
        self._turns = itertools.count()
        self.by_id: dict[str, Peer] = {}
        self.homes_without = functools.cache(functools.partial(Homes, []))
        """Takes the members that have no room for a version."""

    def update(self, members: Iterable[Member], fastest: Mapping[str, str] | None = None) -> None:
        """Calls to a member that has left end at once. `fastest` has the hosts to dial, by id."""
        old, listed = self.by_id, {member.id: member for member in members}
        for key, host in (fastest or {}).items():
            if key in listed and host in listed[key].other_hosts:
                member = listed[key] = copy.copy(listed[key])
                member.address = str(Address.parse(member.address)._replace(host=host))
        if listed != {key: peer.member for key, peer in old.items()}:
            kept = {key: peer for key, peer in old.items() if peer.member == listed.get(key)}
            self.by_id = {key: kept.get(key) or Peer(member, self._dialling) for key, member in listed.items()}
            self.homes_without = functools.cache(functools.partial(Homes, list(listed.values())))
            for key in old.keys() - kept.keys():
                old[key].close()

    def around(self, partition: int) -> Iterator[Peer]:
        """Every peer, in an order that all hosts share, with the partition's homes first."""
        peers, homes = self.by_id, self.homes_without(())
        first = [member.id for member in homes.order(partition, 3)]
        yield from (peers[key] for key in first if key in peers)
        others = sorted(peers.keys() - {*first}, key=lambda key: (not peers[key].member.weight, key))
        yield from map(peers.__getitem__, others)

    def cost(self, peer: Peer) -> float:
        return peer.seconds * (OTHER_ZONE if peer.member.zone != self._zone else 1)

    def ranked(self, peers: list[Peer]) -> list[Peer]:
        if self._selection == "nearest":
            return sorted(peers, key=lambda peer: (peer.calls + 1) * self.cost(peer))
        turn, ordered = next(self._turns) % max(len(peers), 1), sorted(peers, key=lambda peer: peer.member.id)
        return ordered[turn:] + ordered[:turn]
