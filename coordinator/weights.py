"""The `Catalog` service."""

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.catalog import Census, find_cached, find_stored, surplus, users, versions_of
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.models import Models
from tensorherd.coordinator.state import Lease, Node
from tensorherd.coordinator.storage import MOST_CHANGES
from tensorherd.errors import DoesNotFit, InUse, InvalidRequest, NotFound, PermissionDenied, Unavailable, suggest
from tensorherd.settings import CoordinatorSettings
from tensorherd.specs import PublicationSpec
from tensorherd.store.chunks import KEY_BYTES
from tensorherd.store.manifest import MAX_PARTS
from tensorherd.tasks import wait_for_event
from tensorherd.training import JOB_FILES, MAX_NOTE_BYTES
from tensorherd.v1.catalog_pb2 import (
    CommitRequest,
    Grant,
    LeaseRequest,
    ModelName,
    NodeStats,
    PrefetchProgress,
    PrefetchRequest,
    VersionList,
    VersionStatus,
)
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.state_pb2 import SetRecord
from tensorherd.v1.store_pb2 import Directory, FillRequest, Listing, Version
from tensorherd.weights.names import HERD, describe
from tensorherd.wire.certificates import holder_name, proven_key
from tensorherd.wire.server import Call, Context
from tensorherd.wire.status import from_message

DEFAULT_COPIES = 2
MAX_VERSIONS = 10_000
"""So that the directory fits in one message."""
GRANTED_VERSIONS = 8
POLL_SECONDS = 0.2


class CatalogService:
    def __init__(self, ledger: Ledger, access: Access, models: Models, settings: CoordinatorSettings) -> None:
        self._ledger, self._state, self._access = ledger, ledger.state, access
        self._models, self._workers, self._settings = models, models.workers, settings

    async def Lease(self, request: LeaseRequest, context: Context) -> AsyncIterator[Grant]:
        holder = holder_name("operator", self._access.operator_id(Call.of(context)))
        key, digest = proven_key(request.signing_request), self._access.digest(Call.of(context))
        grant = Grant(certificate=self._ledger.authority.issue(holder, key, self._settings.certificate_ttl))
        async with contextlib.AsyncExitStack() as stack:
            if request.HasField("write"):
                spec = PublicationSpec.from_struct(request.write)
                self._access.check_write(digest, spec.name)
                self._check_room(spec)
                grant.lease = stack.enter_context(self._models.leased(Lease(writes=spec)))
                related = versions_of(self._state, HERD + spec.name)
                version = related[-1] if related else None
            else:
                version = await stack.enter_async_context(self._models.reading(request.read))
                if version.model.origin == HERD + JOB_FILES and self._access.job_of(digest):
                    raise PermissionDenied("a job may not read the files of jobs")
                related = versions_of(self._state, version.model.origin)
            grant.MergeFrom(Grant(version=version))
            listings, sent = [Listing(version=each) for each in related[-GRANTED_VERSIONS:]], None
            while True:
                if (members := Census(self._state, time.monotonic()).members) != sent:
                    grant.directory.CopyFrom(Directory(members=(sent := members), listings=listings))
                    yield grant
                await asyncio.sleep(POLL_SECONDS)

    async def Commit(self, request: CommitRequest, context: Context) -> Version:
        digest, lease = self._access.digest(Call.of(context)), self._state.leases.get(request.lease)
        if lease is None or lease.writes is None or lease.version:
            raise Unavailable("the lease of this write has ended")
        if not 0 < len(request.manifest) <= MAX_PARTS or any(len(key) != KEY_BYTES for key in request.manifest):
            raise InvalidRequest(f"a manifest has from 1 to {MAX_PARTS} chunks")
        if len(request.note) > MAX_NOTE_BYTES:
            raise InvalidRequest(f"a note has at most {MAX_NOTE_BYTES} characters")
        spec, model = lease.writes, PinnedModel(origin=HERD + lease.writes.name, manifest=request.manifest)
        copies = spec.copies or DEFAULT_COPIES
        lease.version = Version(
            id=request.lease, model=model, size=request.size, tensors=request.tensors, copies=copies
        )
        version = copy.copy(lease.version)
        self._ledger.announce(store=True)

        def record() -> Changes:
            if request.lease not in self._state.leases:
                raise Unavailable("the lease of this write has ended")
            before = self._state.sets.get(spec.name, SetRecord())
            self._access.check_write(digest, spec.name)  # A job that has been restarted meanwhile commits nothing.
            after, version.note = SetRecord(name=spec.name, last_number=before.last_number + 1), request.note
            job = self._access.job_of(digest)
            after.job = job.spec.name if job and not before.last_number else before.job
            if earlier := versions_of(self._state, model.origin):  # A name that was emptied starts afresh.
                version.parent.CopyFrom(earlier[-1].model)
                after.keep = before.keep
            after.keep = spec.keep or after.keep
            version.model.revision, version.created_at = str(after.last_number), time.time()
            dropped = {f"version/{each.id}": None for each in surplus(self._state, version, after.keep)}
            return {f"set/{spec.name}": after, f"version/{version.id}": version, **dropped}

        while request.lease in self._state.leases:
            changed = self._ledger.next_change
            if self._is_acknowledged(version, spec):
                break
            await wait_for_event(changed, POLL_SECONDS)
        await self._ledger.change(record)
        return version

    async def List(self, _: Empty, context: Context) -> VersionList:
        census, used, listed = Census(self._state, time.monotonic()), users(self._state), VersionList()
        job = self._access.job_of(self._access.digest(Call.of(context)))
        for version in sorted(self._state.versions.values(), key=lambda each: (each.model.origin, each.created_at)):
            if job and version.model.origin == HERD + JOB_FILES:
                continue
            standing = census.standing(version)
            named = self._state.sets.get(version.model.origin.removeprefix(HERD), SetRecord())
            listed.versions.add(
                version=version,
                copies=standing.held,
                keep=named.keep if version.copies else 0,
                deployments=filter(None, used.get((version.model.origin, version.model.revision), ())),
                problem=standing.problem.message if standing.problem and version.copies else "",
            )
        return listed

    async def Remove(self, request: ModelName, _: Context) -> VersionList:
        doomed, removed = self._matching(request.model), VersionList()

        def decide() -> Changes:
            used = users(self._state)
            for version in doomed:
                if names := used.get((version.model.origin, version.model.revision)):
                    raise InUse(f"{describe(version.model)} is in use by {_user_text(max(names))}")
            batch = [each for each in doomed if each.id in self._state.versions][:MOST_CHANGES]
            removed.versions.extend(VersionStatus(version=each) for each in batch)
            return {f"version/{each.id}": None for each in batch}

        while any(each.id in self._state.versions for each in doomed):
            await self._ledger.change(decide)
        return removed

    async def Prefetch(self, request: PrefetchRequest, _: Context) -> AsyncIterator[PrefetchProgress]:
        now, progress = time.monotonic(), PrefetchProgress()
        nodes = [self._state.node_named(name) for name in dict.fromkeys(request.nodes)] or self._state.live_nodes(now)
        if not nodes:
            raise Unavailable("no worker is connected")
        if absent := [node for node in nodes if not self._state.is_live(node.record.id, now)]:
            raise Unavailable(f"the worker {absent[0].record.name} is not connected")

        async def fill(upstream: Node | None, node: Node) -> None:
            asked = FillRequest(model=version.model, upstream=upstream.record.id if upstream else "")
            await self._workers.fill(asked, node, progress.nodes[node.record.name].CopyFrom)

        nodes.sort(key=lambda node: node.heartbeat.zone)  # The chain enters each zone once.
        async with self._models.reading(request.model) as version:
            tasks = [asyncio.create_task(fill(*pair)) for pair in zip([None, *nodes], nodes, strict=False)]
            try:
                while not all(task.done() for task in tasks):
                    await asyncio.wait(tasks, timeout=POLL_SECONDS)
                    yield progress
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def Stats(self, _: Empty, __: Context) -> NodeStats:
        return NodeStats(nodes=await self._workers.stats(self._state.live_nodes(time.monotonic())))

    def _matching(self, model: str) -> list[Version]:
        if model.startswith(HERD):
            version = find_stored(self._state, model)
            return [version] if "@" in model else versions_of(self._state, version.model.origin)
        if found := versions_of(self._state, model) or list(filter(None, [find_cached(self._state, model)])):
            return found
        names = {each.model.origin for each in self._state.versions.values()}
        raise NotFound(f"the store holds no {model[:200]!r}; {suggest(model, names)}")

    def _check_room(self, spec: PublicationSpec) -> None:
        if (count := len(Census(self._state, time.monotonic()).keepers)) < (spec.copies or 1):
            raise DoesNotFit(
                f"{spec.name} needs {spec.copies or 1} connected workers with the role store, and there are {count}"
            )
        if len(self._state.versions) >= MAX_VERSIONS:
            raise DoesNotFit(f"the catalog is full, at {MAX_VERSIONS} versions; remove some, or publish with --keep")

    def _is_acknowledged(self, version: Version, spec: PublicationSpec) -> bool:
        standing = Census(self._state, time.monotonic()).standing(version)
        copies = spec.copies or max(standing.wanted, 1)
        needed = {"one": 1, "quorum": copies // 2 + 1, "all": copies}[spec.ack]
        if standing.attainable < needed:
            raise from_message(standing.problem) if standing.problem else Unavailable("too few workers are left")
        return standing.held >= needed


def _user_text(user: str) -> str:
    """Of a name that `users` gives."""
    if not user:
        return "a reader; try again later"
    return f"the {user}" if " " in user else f"the deployment {user}; undeploy it first"
