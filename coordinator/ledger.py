"""Keeps the state and its storage in step: a record changes on the disk first, and in memory after."""

import asyncio
import time
from collections.abc import Callable, Mapping

from google.protobuf.message import Message

from tensorherd.coordinator.state import ClusterState
from tensorherd.coordinator.storage import Storage
from tensorherd.errors import ConfigError
from tensorherd.settings import CoordinatorSettings
from tensorherd.v1.state_pb2 import ClusterRecord, DeploymentRecord, NodeRecord, SetRecord, TokenRecord
from tensorherd.v1.store_pb2 import Version
from tensorherd.wire.certificates import Authority

FORMAT = 1
Changes = Mapping[str, Message | None]


class Ledger:
    def __init__(self, storage: Storage, cluster: ClusterRecord, state: ClusterState) -> None:
        self._storage, self.state = storage, state
        self.term, self.authority = cluster.term, Authority(cluster.certificate, cluster.key)
        self.store_changes = 0
        """Counts the changes that may alter the store's directory."""
        self._writing = asyncio.Lock()
        self._changed = asyncio.Event()

    @classmethod
    async def open(cls, storage: Storage, settings: CoordinatorSettings) -> "Ledger":
        """Begin a new term, and a new cluster if the storage is empty."""
        [cluster] = await storage.read("cluster", ClusterRecord) or [_new_cluster()]
        if cluster.format != FORMAT:
            raise ConfigError(f"the state in {settings.dir} has format {cluster.format}; upgrade tensorherd to read it")
        cluster.term += 1
        await storage.write({"cluster": cluster})
        state, now = ClusterState(settings.failure_timeout), time.monotonic()
        for token in await storage.read("token/", TokenRecord):
            state.apply(f"token/{token.digest}", token, now)
        for node in await storage.read("node/", NodeRecord):
            state.apply(f"node/{node.id}", node, now + settings.grace_period)
        for deployment in await storage.read("deployment/", DeploymentRecord):
            state.apply(f"deployment/{deployment.spec['name']}", deployment, now)
        for record in await storage.read("set/", SetRecord):
            state.apply(f"set/{record.name}", record, now)
        for version in await storage.read("version/", Version):
            state.apply(f"version/{version.id}", version, now)
        return cls(storage, cluster, state)

    async def change(self, decide: Callable[[], Changes]) -> None:
        """No other change comes between `decide` and its effect. A caller that leaves cannot cut it in half."""

        async def commit() -> None:
            async with self._writing:
                if changes := decide():
                    await self._storage.write(changes)
                    for key, record in changes.items():
                        self.state.apply(key, record, time.monotonic())
                    self.announce(store=True)

        await asyncio.shield(commit())

    @property
    def next_change(self) -> asyncio.Event:
        """Set when the state next changes. Take it before reading the state, and no change is missed."""
        return self._changed

    def announce(self, *, store: bool = False) -> None:
        self.store_changes += store
        self._changed.set()
        self._changed = asyncio.Event()


def _new_cluster() -> ClusterRecord:
    authority = Authority.create()
    return ClusterRecord(format=FORMAT, certificate=authority.certificate, key=authority.key)
