"""Sends a model's chunks to their first homes. The other homes fetch theirs from those."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from tensorherd.errors import BadData, DoesNotFit, InvalidRequest
from tensorherd.store.attempts import Attempt, Fetched, first_success
from tensorherd.store.chunks import CHUNK_BYTES, Chunk, digest
from tensorherd.store.host import Host
from tensorherd.store.keys import Prefixes
from tensorherd.store.manifest import MAX_CHUNKS, entry_of, info_of, partition, to_chunks
from tensorherd.store.peers import Peer, down_last
from tensorherd.store.transfer import local_manifest
from tensorherd.v1 import store_pb2
from tensorherd.v1.catalog_pb2 import CommitRequest, Grant
from tensorherd.v1.store_pb2 import Entry, PutReply, PutRequest
from tensorherd.weights.source import Source, ahead, spans
from tensorherd.wire.codecs import Bytes

THREADS = 6
OFFERS = 16
"""After so many chunks that no home had, only one in so many is offered before it is sent."""
Progress = Callable[[int, int], object]
"""Takes the bytes that are done, and the bytes in all."""


class Upload:
    def __init__(self, host: Host, grant: Grant, patience: float) -> None:
        self._host, self._lease, self._patience = host, grant.lease, patience
        self._misses, self.newest = 0, grant.version.model
        self._previous = local_manifest(host, grant.version.model)

    def run(self, source: Source, files: dict[str, bytes], progress: Progress) -> CommitRequest:
        extra = sum(map(len, files.values()))
        request = self.finish(self.send(source, lambda done, total: progress(done, total + extra)), files)
        progress(request.size, request.size)
        return request

    def send(self, source: Source, progress: Progress = lambda *_: None) -> store_pb2.Manifest:
        """The tensors alone. Several writers' manifests may be joined before one of them finishes."""
        entries = {name: entry_of(name, info) for name, info in sorted(source.tensors.items())}
        whole = [name for name, entry in entries.items() if not entry.alias]
        total = sum(source.tensors[name].size for name in whole)
        if total // CHUNK_BYTES + len(whole) > MAX_CHUNKS:
            raise InvalidRequest(f"a version holds at most {MAX_CHUNKS} chunks of {CHUNK_BYTES} bytes")
        keys, done = bytearray(), 0

        def send_span(span: tuple[str, int, int]) -> tuple[bytes, int]:
            return self._send(entries[span[0]], span[1], source.read(*span)), span[2] - span[1]

        # Without the pin, a model as large as the cache would evict each base just before its turn.
        bases = self._previous.prefixes() if self._previous else Prefixes.of([])
        with (
            self._host.disk.pinned(bases) if self._host.disk else contextlib.nullcontext(),
            contextlib.closing(ahead(send_span, spans(source, whole), THREADS)) as sent,
        ):
            for key, size in sent:
                keys += key
                progress(done := done + size, total)
        return store_pb2.Manifest(tensors=entries.values(), keys=bytes(keys))

    def finish(self, message: store_pb2.Manifest, files: dict[str, bytes]) -> CommitRequest:
        for name, data in sorted(files.items()):
            entry = message.files.add(name=name, dtype="uint8", shape=[len(data)])
            starts = range(0, len(data), CHUNK_BYTES)
            message.keys += b"".join(self._send(entry, start, data[start : start + CHUNK_BYTES]) for start in starts)
        size = sum(info_of(entry).size for entry in (*message.tensors, *message.files) if not entry.alias)
        parts = [self._send(Entry(dtype="uint8"), 0, chunk.raw()) for chunk in to_chunks(message)]
        return CommitRequest(lease=self._lease, manifest=parts, size=size, tensors=len(message.tensors))

    def _send(self, entry: Entry, start: int, raw: Bytes) -> bytes:
        host, key = self._host, digest(raw)
        base_key = (self._previous and self._previous.counterpart(entry, start)) or b""
        chunk = host.read(key) or Chunk.of(raw, entry.dtype, key)

        def put(peer: Peer) -> Fetched:
            offered = PutReply()
            if base_key or self._misses < OFFERS or self._misses % OFFERS == 0:
                offered = peer.call("Put", PutRequest(lease=self._lease, key=key, base=base_key))
            self._misses = 0 if offered.held else self._misses + 1
            if not offered.held:
                base = host.read(base_key, touch=False) if offered.holds_base else None
                sent = chunk.against(base, raw) if base else chunk
                try:
                    peer.call("Put", PutRequest(lease=self._lease, key=key, base=base_key, chunk=sent.packed))
                except BadData:  # A base, or a chunk from this host's cache, has gone or is not sound.
                    sent = Chunk.of(raw, entry.dtype, key)
                    peer.call("Put", PutRequest(lease=self._lease, key=key, chunk=sent.packed))
                host.tally.add(transfers=1, published_bytes=len(raw), wire_bytes=len(sent.packed))
            return Fetched(chunk)

        def put_at(peer: Peer) -> Fetched:
            try:
                return put(peer)
            except DoesNotFit as error:
                raise DoesNotFit(f"{peer.member.name}: {error}") from None

        def attempts() -> Iterator[Attempt]:
            homes = (
                peer for peer in host.peers.around(partition(entry.name, start // CHUNK_BYTES)) if peer.member.weight
            )
            return (functools.partial(put_at, peer) for peer in down_last(homes))

        first_success(host, f"store {entry.name or 'the manifest'}", attempts, self._patience)
        if host.disk and base_key not in (b"", key) and host.disk.used + 2 * CHUNK_BYTES * THREADS > host.disk.budget:
            host.disk.discard(base_key)
        host.cache(key, chunk)
        return key
