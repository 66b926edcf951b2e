"""The models that this worker reads, for its shards and for others."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Generator

import numpy as np

from tensorherd.errors import InvalidRequest
from tensorherd.recent import Recent
from tensorherd.settings import WorkerSettings
from tensorherd.store.chunks import Chunk
from tensorherd.store.disk import Disk
from tensorherd.store.host import Host
from tensorherd.store.keys import Prefixes
from tensorherd.store.manifest import ChunkedSource, Manifest, identify, to_chunks
from tensorherd.store.peers import Dialling, Peers
from tensorherd.store.tally import Tally
from tensorherd.store.transfer import Transfer, fetch_manifest, local_manifest, manifest_chunk
from tensorherd.v1 import store_pb2
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.store_pb2 import FillProgress, FillRequest, StoreStats
from tensorherd.weights.source import PARTS_AHEAD, ahead
from tensorherd.wire.certificates import Credentials
from tensorherd.worker.identity import Identity
from tensorherd.worker.store.origins import Probe

DISK_SHARE = 0.5
IDLE_SECONDS = 3
"""After a pause this long, a transfer asks again who holds what."""


class Library:
    """Its methods block, and may be called from several threads."""

    def __init__(
        self,
        settings: WorkerSettings,
        identity: Identity,
        credentials: Callable[[], Credentials],
        serving: Callable[[], bool],
    ) -> None:
        self._settings, self.serving, tally = settings, serving, Tally()
        budget = DISK_SHARE if settings.disk is None else settings.disk
        self.disk = Disk(settings.dir / "chunks", budget, tally, settings.eviction)
        dialling = Dialling(
            credentials, settings.keepalive, settings.connect_timeout, settings.chunk_timeout, identity.name, serving
        )
        self.host = Host(self.disk, Peers(dialling, settings.peer_selection, settings.zone), tally, identity.id)
        self._manifests = Recent[bytes, Manifest](2**18, lambda manifest: len(manifest.entries) + manifest.count // 16)
        self._transfers = Recent[bytes, tuple[Transfer, float]](4)
        self._opening = [threading.Lock() for _ in range(16)]
        self._deployed: dict[bytes, contextlib.ExitStack] = {}

    def stats(self) -> StoreStats:
        stats = self.host.tally.snapshot()
        stats.disk_budget, stats.disk_bytes, stats.promised_bytes = self.disk.budget, self.disk.used, self.disk.promised
        return stats

    def manifest(self, model: PinnedModel, patience: float) -> Manifest:
        key = identify(model.manifest)
        return self._manifests.get(key) or self._manifests.put(key, fetch_manifest(self.host, model, patience))

    def add_manifest(self, model: PinnedModel, message: store_pb2.Manifest) -> PinnedModel:
        """Return the model with its manifest's keys."""
        chunks = to_chunks(message)
        for chunk in chunks:
            self.host.cache(chunk.digest, self.host.memory.put(chunk.digest, chunk))
        return PinnedModel(origin=model.origin, revision=model.revision, manifest=[each.digest for each in chunks])

    def new_transfer(self, model: PinnedModel, patience: float) -> Transfer:
        manifest = self.manifest(model, patience)
        origin = Probe(model, self._settings) if manifest.is_origin else None
        return Transfer(self.host, model, manifest, patience, origin)

    def source(self, model: PinnedModel) -> ChunkedSource:
        transfer = self.new_transfer(model, self._settings.chunk_timeout)
        return ChunkedSource(transfer.manifest, transfer.raw)

    def read(self, model: PinnedModel, number: int, *, bypass: bool, relayed: bool) -> tuple[Chunk, bool]:
        """A chunk, and whether it had to be fetched."""
        key = identify(model.manifest)
        with self._opening[key[0] % len(self._opening)]:
            transfer, used_at = self._transfers.get(key) or (None, 0)
            if transfer is None or time.monotonic() - used_at > IDLE_SECONDS:
                transfer = self.new_transfer(model, self._settings.connect_timeout)
            self._transfers.put(key, (transfer, time.monotonic()))
            if not relayed and key not in self._deployed:
                self._deployed[key] = stack = contextlib.ExitStack()
                stack.enter_context(self.disk.pinned(_all_of(model, transfer.manifest)))
        if not -len(model.manifest) <= number < transfer.manifest.count:
            raise InvalidRequest(f"the model has no chunk {number}")
        if number < 0:
            return manifest_chunk(self.host, model, model.manifest[-1 - number], self._settings.connect_timeout), False
        fetched = transfer.fetch(number, bypass=bypass, relayed=relayed)
        self._transfers.put(key, (transfer, time.monotonic()))
        return fetched.chunk, fetched.raw is not None

    def keep_deployed(self, models: Collection[PinnedModel]) -> None:
        """What a shard has read stays on the disk for as long as its model is assigned here."""
        for key in {*self._deployed} - {identify(model.manifest) for model in models}:
            self._deployed.pop(key).close()

    def survey(self, model: PinnedModel) -> bytes:
        manifest = self._manifests.get(identify(model.manifest)) or local_manifest(self.host, model)
        held = (manifest.key(number) in self.disk for number in range(manifest.count)) if manifest else ()
        return np.packbits(np.fromiter(held, bool)).tobytes()

    def fill(self, request: FillRequest) -> Generator[FillProgress, None, None]:
        """Fetch a model, or some of its chunks, into the cache."""
        with self.host.tally.loading():
            transfer = self.new_transfer(request.model, self._settings.connect_timeout)
            transfer.upstream, manifest = request.upstream, transfer.manifest
            bounds = request.chunks or [0, manifest.count]
            numbers = itertools.chain.from_iterable(map(range, bounds[::2], bounds[1::2]))
            sizes = ahead(lambda at: transfer.fetch(at, keep=True).chunk.size, numbers, PARTS_AHEAD)
            with self.disk.pinned(_all_of(request.model, manifest)), contextlib.closing(sizes):
                for held in itertools.accumulate(sizes):
                    yield FillProgress(total_bytes=manifest.size, held_bytes=held)


def _all_of(model: PinnedModel, manifest: Manifest) -> Prefixes:
    return Prefixes.union([manifest.prefixes(), Prefixes.of(model.manifest)])
