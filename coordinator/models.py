"""Turns the name of a model into a version in the catalog, leases it, and finds who holds it."""

import asyncio
import contextlib
import copy
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterator, Sequence

import numpy as np

from tensorherd.coordinator.catalog import find_cached, find_stored, versions_of
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.planning.constraints import Constraints, with_left_out
from tensorherd.coordinator.planning.costs import units
from tensorherd.coordinator.planning.mending import Held
from tensorherd.coordinator.planning.shapes import no_worker
from tensorherd.coordinator.state import Lease, Node
from tensorherd.coordinator.workers import Workers
from tensorherd.errors import DoesNotFit, NeedsUpload, NotFound, TensorherdError
from tensorherd.recent import Recent
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import ModelProfile, PinnedModel
from tensorherd.v1.state_pb2 import PlacedShard
from tensorherd.v1.store_pb2 import FillRequest, Version
from tensorherd.weights.names import HERD, SHARE, is_on_hub

SURVEYED, SURVEY_SECONDS = 32, 1
PROFILES_KEPT = 32


class Models:
    def __init__(self, ledger: Ledger, workers: Workers) -> None:
        self._ledger, self._state, self.workers = ledger, ledger.state, workers
        self._profiles = Recent[bytes, ModelProfile](PROFILES_KEPT)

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

    @contextlib.asynccontextmanager
    async def profiled(self, spec: DeploymentSpec, *, anywhere: bool = False) -> AsyncIterator[ModelProfile]:
        """A spec's model as it is now, proved by a worker that may run it, or else by any."""
        node = self._prover(spec, anywhere)
        async with self.reading(spec.model, spec.nodes) as version:
            yield await self._profile(version.model, node)

    @contextlib.asynccontextmanager
    async def deployed(self, spec: DeploymentSpec, stored: ModelProfile) -> AsyncIterator[ModelProfile]:
        """A stored profile that does not say how the model runs or splits is made again."""
        whole = stored.HasField("method") or not stored.layers
        yield stored if whole else await self._profile(stored.model, self._prover(spec, anywhere=True))

    def _prover(self, spec: DeploymentSpec, anywhere: bool) -> Node:
        constraints = Constraints(self._state, spec, now := time.monotonic())
        others = [node for node in self._state.live_nodes(now) if anywhere and node.heartbeat.devices]
        if nodes := constraints.nodes() or others:
            return nodes[0]
        raise DoesNotFit(with_left_out(no_worker(spec), constraints.left_out()))

    async def _profile(self, model: PinnedModel, node: Node) -> ModelProfile:
        key = model.SerializeToString()
        stored = (each.record.wanted.profile for each in self._state.deployments.values())
        known = self._profiles.get(key) or next((p for p in stored if p.model == model and p.HasField("method")), None)
        return self._profiles.put(key, known or await self.workers.profile(model, node))

    async def held(self, profile: ModelProfile, nodes: Sequence[Node]) -> Held:
        """A worker that is slow to answer is taken to hold nothing."""
        found = {}

        async def ask(node: Node) -> None:
            with contextlib.suppress(TensorherdError, TimeoutError):
                async with asyncio.timeout(SURVEY_SECONDS):
                    bits = np.unpackbits(np.frombuffer(await self.workers.survey(profile.model, node), np.uint8))
                shares = []
                for unit in units(profile):
                    runs = list(zip(unit.chunks[::2], unit.chunks[1::2], strict=True))
                    shares.append(sum(int(bits[a:b].sum()) for a, b in runs) / max(sum(b - a for a, b in runs), 1))
                found[node.record.id] = np.array(shares)

        await asyncio.gather(*map(ask, nodes[:SURVEYED]))
        return found

    async def prefetch(self, profile: ModelProfile, shards: Sequence[PlacedShard]) -> None:
        async def fill(shard: PlacedShard) -> None:
            needed = [profile.embedding] if shard.first_layer == 0 else []
            if shard.end_layer == len(profile.layers):
                needed.append(profile.head)
            needed += [profile.shared, *profile.layers[shard.first_layer : shard.end_layer]]
            request = FillRequest(model=profile.model, chunks=[bound for unit in needed for bound in unit.chunks])
            await self.workers.fill(request, self._state.nodes[shard.node], lambda _: None)

        await asyncio.gather(*map(fill, shards))

    async def _pin(self, model: str, preferred: Collection[str], lease: Lease) -> None:
        nodes = sorted(self._state.live_nodes(time.monotonic()), key=lambda node: node.record.name not in preferred)
        if not nodes:
            raise DoesNotFit("no worker is available; start one with `tensorherd worker --join TOKEN`")
        try:
            pinned, node = await self.workers.locate(model, nodes, preferred)
        except NotFound as error:
            if not is_on_hub(model):
                raise
            stored = versions_of(self._state, HERD + model.partition("@")[0])
            hint = f" Did you mean {HERD}{model}?" if stored else ""
            raise NotFound(f"{error} Nor is it a path on the caller's machine.{hint}") from None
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
