"""Keeps the state and its storage in step: a record changes on the disk first, and in memory after."""

import asyncio
import time
from collections.abc import Callable, Mapping

from google.protobuf.message import Message

from tensorherd.coordinator.adoption import adopted, renewed
from tensorherd.coordinator.authority import Authority
from tensorherd.coordinator.state import ClusterState
from tensorherd.coordinator.storage import Storage
from tensorherd.errors import ConfigError
from tensorherd.settings import CoordinatorSettings
from tensorherd.v1.cluster_pb2 import Event
from tensorherd.v1.group_pb2 import GroupRecord, ValueRecord
from tensorherd.v1.job_pb2 import JobRecord
from tensorherd.v1.parameters_pb2 import ServerRecord
from tensorherd.v1.state_pb2 import ClusterRecord, DeploymentRecord, NodeRecord, SetRecord, TokenRecord
from tensorherd.v1.store_pb2 import Version

FORMAT = 1
Changes = Mapping[str, Message | None]
_KINDS: dict[str, type[Message]] = {
    "cluster": ClusterRecord,
    "token": TokenRecord,
    "node": NodeRecord,
    "deployment": DeploymentRecord,
    "set": SetRecord,
    "version": Version,
    "job": JobRecord,
    "server": ServerRecord,
    "group": GroupRecord,
    "value": ValueRecord,
}


def read_cluster(data: bytes) -> ClusterRecord:
    cluster = ClusterRecord.FromString(data)
    if cluster.format != FORMAT:
        raise ConfigError(f"the cluster's state has format {cluster.format}; upgrade tensorherd to read it")
    return cluster


class Ledger:
    def __init__(self, storage: Storage, state: ClusterState, stored_events: list[Event]) -> None:
        self._storage, self.state, self.stored_events = storage, state, stored_events
        self.term, self.authority = state.cluster.term, _authority(state.cluster)
        self.store_changes = 0
        """Counts the changes that may alter the store's directory."""
        self._writing = asyncio.Lock()
        self._changed = asyncio.Event()

    @classmethod
    async def open(cls, storage: Storage, settings: CoordinatorSettings) -> "Ledger":
        """Begin a new term, and a new cluster if the storage is empty."""
        records = await storage.read()
        if records and "cluster" not in records:
            raise ConfigError("the state is from a restore that was cut short; run `tensorherd restore` again")
        cluster = read_cluster(records["cluster"]) if records else _new_cluster(settings)
        if records and settings.ca_certificate:
            cluster.chain = renewed(_authority(cluster), settings.ca_certificate).chain
        cluster.term += 1
        records["cluster"] = cluster.SerializeToString()
        await storage.write({"cluster": records["cluster"]})
        state, events = ClusterState(settings, now := time.monotonic()), []
        for key, data in records.items():
            if (kind := key.partition("/")[0]) == "event":
                events.append(Event.FromString(data))
            else:
                state.apply(key, _KINDS[kind].FromString(data), now + settings.grace_period * (kind == "node"))
        return cls(storage, state, events)

    async def change(self, decide: Callable[[], Changes], *, store: bool = True) -> None:
        """No other change comes between `decide` and its effect. A caller that leaves cannot cut it in half."""

        async def commit() -> None:
            async with self._writing:
                if changes := decide():
                    await self._storage.write(_serialised(changes))
                    for key, record in changes.items():
                        self.state.apply(key, record, time.monotonic())
                    self.announce(store=store)

        await asyncio.shield(commit())

    async def note(self, changes: Changes) -> None:
        """Store records that are no part of the state."""

        async def commit() -> None:
            async with self._writing:
                await self._storage.write(_serialised(changes))

        await asyncio.shield(commit())

    async def records(self) -> dict[str, bytes]:
        async with self._writing:
            return await self._storage.read()

    async def close(self) -> None:
        """Wait for the write under way, and allow no other."""
        await self._writing.acquire()

    @property
    def next_change(self) -> asyncio.Event:
        """Set when the state next changes. Take it before reading the state, and no change is missed."""
        return self._changed

    def announce(self, *, store: bool = False) -> None:
        self.store_changes += store
        self._changed.set()
        self._changed = asyncio.Event()


def _serialised(changes: Changes) -> dict[str, bytes | None]:
    return {key: None if record is None else record.SerializeToString() for key, record in changes.items()}


def _authority(cluster: ClusterRecord) -> Authority:
    return Authority(cluster.certificate, cluster.key, cluster.chain)


def _new_cluster(settings: CoordinatorSettings) -> ClusterRecord:
    made = adopted(settings.ca_certificate, settings.ca_key) if settings.ca_certificate else Authority.create()
    return ClusterRecord(format=FORMAT, certificate=made.pinned, key=made.key, chain=made.chain)
