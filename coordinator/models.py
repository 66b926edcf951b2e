"""Turns the name of a model into a version in the catalog, and leases it."""

import contextlib
import copy
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterator

from tensorherd.coordinator.catalog import find_cached, find_stored, versions_of
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.state import Lease
from tensorherd.coordinator.workers import Workers
from tensorherd.errors import DoesNotFit, NeedsUpload
from tensorherd.v1.store_pb2 import Version
from tensorherd.weights.names import HERD, SHARE


class Models:
    def __init__(self, ledger: Ledger, workers: Workers) -> None:
        self._ledger, self._state, self.workers = ledger, ledger.state, workers

    @contextlib.contextmanager
    def leased(self, lease: Lease) -> Iterator[str]:
        self._state.leases[key := secrets.token_hex(16)] = lease
        self._ledger.announce(store=True)
        try:
            yield key
        finally:
            del self._state.leases[key]
            self._ledger.announce(store=True)

    @contextlib.asynccontextmanager
    async def reading(self, model: str, preferred: Collection[str] = ()) -> AsyncIterator[Version]:
        """The version is not dropped meanwhile. Of workers that share different files by one name, `preferred` win."""
        lease = Lease()

        def find() -> Changes:
            lease.version = find_stored(self._state, model)
            return {}

        with self.leased(lease):
            if model.startswith(HERD):
                await self._ledger.change(find)  # In turn, since a write under way may be dropping it.
            else:
                await self._pin(model, preferred, lease)
            assert lease.version
            yield lease.version

    async def _pin(self, model: str, preferred: Collection[str], lease: Lease) -> None:
        nodes = sorted(self._state.live_nodes(time.monotonic()), key=lambda node: node.record.name not in preferred)
        if not nodes:
            raise DoesNotFit("no worker is available; start one with `tensorherd worker --join TOKEN`")
        try:
            pinned, node = await self.workers.locate(model, nodes, preferred)
        except NeedsUpload:
            lease.version = find_cached(self._state, model)
            if lease.version is None:
                raise
            return
        for known in versions_of(self._state, pinned.origin):
            if known.model.revision == pinned.revision:
                pinned = known.model
        described = await self.workers.describe(pinned, node)
        ref = "" if model.startswith(SHARE) else model.partition("@")[2] or "main"

        def record() -> Changes:
            versions = {each.id: copy.copy(each) for each in versions_of(self._state, pinned.origin)}
            described.created_at = time.time()
            lease.version = versions.setdefault(described.id, described)
            for each in versions.values():
                named = {ref} - {"", pinned.revision} if each is lease.version else set()
                each.refs[:] = sorted({*each.refs} - {ref} | named)
            return {f"version/{key}": each for key, each in versions.items() if each != self._state.versions.get(key)}

        await self._ledger.change(record)
