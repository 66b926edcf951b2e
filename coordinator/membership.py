"""The `Membership` service: workers join, renew their certificates, and hold one stream each."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.errors import AlreadyExists, InvalidRequest, PermissionDenied
from tensorherd.fields import check_name
from tensorherd.settings import CoordinatorSettings
from tensorherd.tasks import wait_for_event
from tensorherd.v1.node_pb2 import (
    Assignment,
    Certificate,
    Epoch,
    Heartbeat,
    JoinReply,
    JoinRequest,
    RenewRequest,
)
from tensorherd.v1.state_pb2 import NodeRecord
from tensorherd.v1.store_pb2 import Directory
from tensorherd.wire.certificates import holder_name, key_id, proven_key
from tensorherd.wire.server import Call, Context

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Attachment:
    run: str
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class Membership:
    def __init__(self, ledger: Ledger, access: Access, settings: CoordinatorSettings) -> None:
        self._ledger, self._state, self._access, self._settings = ledger, ledger.state, access, settings
        self._attachments: dict[str, _Attachment] = {}
        self._assigned: Mapping[str, Assignment] = {}
        self._counter, self._coordinators = 0, list[str]()
        self._directory: Directory | None = None

    def assign(self, shards: Mapping[str, Assignment]) -> None:
        """Send each worker its whole assignment, if that has changed."""
        changed = {key for key in {*shards, *self._assigned} if shards.get(key) != self._assigned.get(key)}
        self._assigned, self._counter = shards, self._counter + bool(changed)
        for key, attachment in self._attachments.items():
            if key in changed or key not in self._state.nodes:
                attachment.wake.set()

    def publish(self, directory: Directory) -> None:
        if directory != self._directory:
            self._directory = directory
            self._wake_all()

    def name_coordinators(self, addresses: list[str]) -> None:
        if addresses != self._coordinators:
            self._coordinators = addresses
            self._wake_all()

    def _wake_all(self) -> None:
        for attachment in self._attachments.values():
            attachment.wake.set()

    async def Join(self, request: JoinRequest, _: Context) -> JoinReply:
        key, token = proven_key(request.signing_request), self._access.mint()
        try:
            record = NodeRecord(id=key_id(key), name=check_name(request.name), digest=token.digest)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None

        def decide() -> Changes:
            if any(node.record.name == record.name and at != record.id for at, node in self._state.nodes.items()):
                raise AlreadyExists(
                    f"another worker is already named {record.name}; choose another --name, "
                    f"or free this one with `tensorherd node remove {record.name}`"
                )
            return {f"node/{record.id}": record}

        await self._ledger.change(decide)
        log.info("the worker %s has joined", record.name)
        return JoinReply(token=token.encode(), certificate=self._certificate(request.signing_request))

    async def Renew(self, request: RenewRequest, context: Context) -> Certificate:
        if key_id(proven_key(request.signing_request)) != self._access.caller(Call.of(context)).name:
            raise PermissionDenied("that is not the key with which this worker joined")
        return self._certificate(request.signing_request)

    async def Attach(self, heartbeats: AsyncIterator[Heartbeat], context: Context) -> AsyncIterator[Assignment]:
        node_id = self._access.caller(Call.of(context)).name
        if (first := await anext(heartbeats, None)) is None:
            return
        await self._outlast_other_run(node_id, first.run)
        attachment = self._attachments[node_id] = _Attachment(first.run)
        self._hear(node_id, first)
        listening = asyncio.create_task(self._listen(node_id, attachment, heartbeats))
        listening.add_done_callback(lambda _: attachment.wake.set())
        sent = None
        try:
            while not listening.done():
                attachment.wake.clear()
                epoch = Epoch(cluster=self._ledger.authority.pin.hex(), term=self._ledger.term, counter=self._counter)
                interval = self._settings.heartbeat_interval
                news, sent = self._directory if self._directory is not sent else None, self._directory
                assignment = Assignment(
                    epoch=epoch, heartbeat_seconds=interval, directory=news, coordinators=self._coordinators
                )
                assignment.MergeFrom(self._assigned.get(node_id) or Assignment())
                yield assignment
                await attachment.wake.wait()
        finally:
            listening.cancel()
            if self._attachments.get(node_id) is attachment:
                del self._attachments[node_id]
                if node_id in self._state.nodes:
                    self._state.disconnect(node_id, time.monotonic())
                    self._ledger.announce()

    async def _outlast_other_run(self, node_id: str, run: str) -> None:
        """A host that crashed leaves a stream that goes silent. A copy of its directory leaves one that does not."""
        deadline = time.monotonic() + self._settings.failure_timeout + self._settings.heartbeat_interval
        while (other := self._attachments.get(node_id)) and other.run != run:
            if not self._state.is_live(node_id, time.monotonic()):
                return
            if time.monotonic() > deadline:
                name = self._state.node_name(node_id)
                raise AlreadyExists(f"the worker {name} is already running; this directory is a copy of its own")
            await wait_for_event(self._ledger.next_change, self._settings.heartbeat_interval / 4)

    async def _listen(self, node_id: str, attachment: _Attachment, heartbeats: AsyncIterator[Heartbeat]) -> None:
        async for heartbeat in heartbeats:
            if self._attachments.get(node_id) is not attachment:
                return
            self._hear(node_id, heartbeat)

    def _hear(self, node_id: str, heartbeat: Heartbeat) -> None:
        if node := self._state.nodes.get(node_id):
            now, old = time.monotonic(), node.heartbeat
            routine = self._state.is_live(node_id, now) and _gist(old) == _gist(heartbeat)
            self._state.hear(node_id, heartbeat, now)
            if not routine or heartbeat.HasField("holdings"):
                self._ledger.announce(store=heartbeat.HasField("holdings"))

    def _certificate(self, signing_request: bytes) -> Certificate:
        key = proven_key(signing_request)
        name = holder_name("worker", key_id(key))
        return Certificate(pem=self._ledger.authority.issue(name, key, self._settings.certificate_ttl))


def _gist(heartbeat: Heartbeat) -> object:
    """The part of a heartbeat whose change calls for action at once."""
    shards = {key: (each.state, each.port, each.loaded, each.crashes) for key, each in heartbeat.shards.items()}
    return len(heartbeat.devices), heartbeat.stopping, shards, dict(heartbeat.jobs)
