"""A worker's dealings with the coordinator: joining, renewing its certificate, and the stream of heartbeats."""

import asyncio
import contextlib
import logging
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING

import grpc

from tensorherd.errors import AlreadyExists, ConfigError, StaysRemoved, TensorherdError, Unauthenticated, Unavailable
from tensorherd.settings import WorkerSettings
from tensorherd.tasks import in_thread, run_together, wait_for_event
from tensorherd.tokens import Token
from tensorherd.units import Address
from tensorherd.v1.node_pb2 import Assignment, Epoch, Heartbeat, JoinRequest, Paths, RenewRequest
from tensorherd.v1.node_pb2_grpc import MembershipStub
from tensorherd.v1.store_pb2 import Holdings
from tensorherd.wire.addresses import own_addresses
from tensorherd.wire.certificates import new_key, signing_request
from tensorherd.wire.channels import Contact, contact
from tensorherd.wire.link import Stream
from tensorherd.wire.status import calling
from tensorherd.worker.identity import Identity, IdentityFile

if TYPE_CHECKING:
    from tensorherd.v1.node_pb2_grpc import MembershipAsyncStub

log = logging.getLogger(__name__)

Describe = Callable[[], tuple[Heartbeat, Holdings, Paths]]


def is_current(epoch: Epoch, obeyed: Epoch | None) -> bool:
    if obeyed is None:
        return True
    return epoch.cluster == obeyed.cluster and (epoch.term, epoch.counter) >= (obeyed.term, obeyed.counter)


class Membership:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings, self.identity = settings, IdentityFile(settings.dir)
        self._run = secrets.token_hex(8)
        self._epoch: Epoch | None = None
        self._interval, self.attached = 1.0, False
        self._coordinators: list[str] = []
        self.changed = asyncio.Event()
        """Set it to send a heartbeat now."""

    async def join(self) -> Identity:
        """A worker that has joined needs neither a token nor the coordinator for this."""
        known = self.identity.read() if self.identity.path.exists() else None
        if known and known.token:
            self._take_settings(known)
            return known
        if self.identity.removed.exists() and not self._settings.rejoin:
            raise StaysRemoved(
                "this worker was removed from the cluster; run `tensorherd service install worker --join TOKEN`"
            )
        if not self._settings.join:
            raise ConfigError(f"{self._settings.dir} has not joined a cluster yet; give --join TOKEN")
        name = self._settings.name or re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname())[:63]
        identity = Identity(name=name, key=known.key if known else new_key())
        self.identity.write(identity)
        token = Token.given(self._settings.join).also_at(self._settings.coordinator)
        async with self._connected(token, patient=False) as (stub, reached):
            request = JoinRequest(name=name, signing_request=signing_request(identity.key))
            reply = await stub.Join(request, metadata=reached.metadata, timeout=self._settings.connect_timeout)
        identity.token = Token(reached.token.addresses, reached.token.pin, Token.parse(reply.token).secret).encode()
        identity.authority, identity.certificate = reached.authority, reply.certificate.pem
        self.identity.write(identity)
        return identity

    async def run(self, describe: Describe, obey: Callable[[Assignment], None]) -> None:
        """Stay attached. Shards keep running while the coordinator is away, and only its refusal ends this."""
        last_problem = ""
        while True:
            reached = None
            try:
                async with self._connected(Token.parse(self.identity.read().token), patient=True) as (stub, reached):
                    await self._renew_if_due(stub, reached)
                    stream, last_problem = Stream(stub.Attach(metadata=reached.metadata), "the coordinator"), ""
                    beating = self._beat(stream, describe, self._own_hosts(reached))
                    await run_together(self._follow(stream, obey, reached), beating, self._keep_renewing(stub, reached))
            except AlreadyExists:
                raise
            except TensorherdError as error:
                lost, self.attached = self.attached, False
                # Only our own coordinator's refusal counts, not a stranger's at its address.
                if isinstance(error, Unauthenticated) and reached:
                    self.identity.path.replace(self.identity.removed)
                    raise Unauthenticated("this worker was removed from the cluster; it may --join again") from None
                if str(error) != last_problem:
                    log.warning("%s; trying again", last_problem := str(error))
                if not lost:
                    await asyncio.sleep(self._settings.reconnect_interval)

    def recall(self, addresses: list[Address]) -> None:
        """A restored copy of the coordinator must not draw a worker away from the one that still serves it."""
        if self.attached:
            log.warning("a coordinator at %s calls for this worker, which stays with its own", addresses[0])
        else:
            self._learn(addresses)

    def _own_hosts(self, reached: Contact) -> list[str]:
        """First the one for the coordinator."""
        listen = self._settings.listen
        if self._settings.advertise or not listen.is_wildcard:
            return [each.host for each in self._settings.advertise or [listen]]
        return list(dict.fromkeys([reached.local_host, *(each.host for each in own_addresses(listen))]))

    def _take_settings(self, known: Identity) -> None:
        """A token of the same cluster may bring new addresses, as when the coordinator has moved."""
        where, settings = self._settings.dir, self._settings
        if settings.name not in (None, known.name):
            raise ConfigError(f"{where} has joined as {known.name}; give {settings.name} its own --dir")
        with contextlib.suppress(Unauthenticated):  # A token's file may be gone once it has been used.
            own, given = Token.parse(known.token), Token.given(settings.join or known.token)
            if given.pin != own.pin:
                raise ConfigError(f"{where} belongs to another cluster than this token; give it another --dir")
            self._learn(given.addresses)
        self._learn(self._settings.coordinator)

    def _learn(self, addresses: Iterable[Address]) -> None:
        identity = self.identity.read()
        if (token := Token.parse(identity.token).also_at(addresses).encode()) != identity.token:
            identity.token = token
            self.identity.write(identity)

    def _trust(self, authority: bytes) -> None:
        if (identity := self.identity.read()).authority != authority:
            identity.authority = authority
            self.identity.write(identity)

    @contextlib.asynccontextmanager
    async def _connected(self, token: Token, *, patient: bool) -> AsyncIterator[tuple["MembershipAsyncStub", Contact]]:
        reached = await in_thread(lambda: contact(token, self._settings.connect_timeout, patient=patient))
        async with grpc.aio.secure_channel(*reached.dial(self._settings.coordinator_timeout)) as channel:
            with calling(f"the coordinator at {reached.address}"):
                yield MembershipStub(channel), reached

    async def _beat(self, stream: Stream, describe: Describe, hosts: list[str]) -> None:
        sent_holdings = sent_paths = None
        while True:
            self.changed.clear()
            heartbeat, holdings, paths = describe()
            if holdings is not sent_holdings:
                heartbeat.holdings.CopyFrom(sent_holdings := holdings)
            if paths is not sent_paths:
                heartbeat.paths.CopyFrom(sent_paths := paths)
            heartbeat.run, heartbeat.host, heartbeat.other_hosts[:] = self._run, hosts[0], hosts[1:]
            await stream.write(heartbeat)
            await wait_for_event(self.changed, self._interval)

    async def _follow(self, stream: Stream, obey: Callable[[Assignment], None], reached: Contact) -> None:
        while True:
            assignment: Assignment = await stream.read()
            if not is_current(assignment.epoch, self._epoch):
                raise Unavailable(
                    f"refused an assignment of term {assignment.epoch.term}, which is out of date "
                    "(if that coordinator is the right one, restart this worker)"
                )
            if assignment.coordinators != self._coordinators:
                self._coordinators = list(assignment.coordinators)
                self._learn(map(Address.parse, self._coordinators))
            if not self.attached:  # Only now has gRPC proved a renewed CA.
                self._trust(reached.authority)
            self.attached = True
            if self._interval != assignment.heartbeat_seconds:
                self.changed.set()
            self._epoch, self._interval = assignment.epoch, assignment.heartbeat_seconds
            obey(assignment)

    async def _keep_renewing(self, stub: "MembershipAsyncStub", reached: Contact) -> None:
        while True:
            # A host that was suspended has slept through longer than any timer says.
            await asyncio.sleep(min(max(self.identity.credentials().renew_at - time.time(), 0.5), 60))
            await self._renew_if_due(stub, reached)

    async def _renew_if_due(self, stub: "MembershipAsyncStub", reached: Contact) -> None:
        if time.time() >= self.identity.credentials().renew_at:
            request = RenewRequest(signing_request=signing_request(self.identity.read().key))
            renewed = await stub.Renew(request, metadata=reached.metadata, timeout=self._settings.connect_timeout)
            identity = self.identity.read()
            identity.certificate = renewed.pem
            self.identity.write(identity)
