"""Fetches the chunks of one model, each from the best source that has it, and from the next when that fails.

It asks peers which chunks they hold, and takes each from the one that has lately been quickest and has fewest calls
open. Each chunk is a call of its own, so it can go to another peer. A client is one more host, which serves nothing.

Workers that are told to fetch together form a chain, in which each link carries each chunk once. Others find one
another chunk by chunk: a holder that is busy sends a caller on to the last worker that took the same chunk. That
redirection, at a chunk's first home, also sees to it that only one worker takes the chunk from an origin.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from tensorherd.errors import BadData, TensorherdError
from tensorherd.store.attempts import Attempt, CutOff, Fetched, first_success
from tensorherd.store.chunks import Chunk
from tensorherd.store.host import Host
from tensorherd.store.manifest import MAX_PARTS, Manifest, partition
from tensorherd.store.peers import Peer, down_last
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.store_pb2 import GetRequest, ReadRequest
from tensorherd.weights.checkpoint import Origin
from tensorherd.weights.names import describe
from tensorherd.wire.codecs import Bytes

WINDOW = 6
"""Chunks on their way from peers. Fewer leave gaps in a chain, where requests queue behind outgoing chunks."""
SURVEYED = 32
SURVEY_SECONDS = 1
SLOW = 4
"""A relay that is this many times slower than the holder is passed over."""
BASES = 4
UPSTREAM_MISSES = 8
OpenOrigin = Callable[[bool], Origin]
"""Raises if this host cannot read the origin. Unless it is told to be patient, also if it cannot tell at once."""


def manifest_chunk(host: Host, model: PinnedModel, key: bytes, patience: float) -> Chunk:
    def ask(peer: Peer) -> Fetched | None:
        packed = peer.call("Get", GetRequest(key=key)).chunk
        return _verified(host, peer, packed, key, None) if packed else None

    def attempts() -> Iterator[Attempt]:
        peers = down_last(host.peers.around(partition("", 0)))
        return (functools.partial(ask, peer) for peer in peers if peer.member.id != host.id)

    if (chunk := host.read(key)) is None:
        chunk = first_success(host, f"fetch the manifest of {describe(model)}", attempts, patience).chunk
        host.cache(key, host.memory.put(key, chunk))
    return chunk


def fetch_manifest(host: Host, model: PinnedModel, patience: float) -> Manifest:
    return Manifest([manifest_chunk(host, model, key, patience).raw() for key in model.manifest[:MAX_PARTS]])


def local_manifest(host: Host, model: PinnedModel) -> Manifest | None:
    chunks = [chunk for key in model.manifest if (chunk := host.read(key, touch=False))]
    return Manifest([chunk.raw() for chunk in chunks]) if 0 < len(chunks) == len(model.manifest) else None


def _verified(host: Host, peer: Peer, packed: bytes, expected: bytes | None, base: Chunk | None) -> Fetched:
    try:
        chunk = Chunk(packed)
        if expected not in (None, chunk.digest):
            raise BadData("it is another chunk than the one asked for")
        return Fetched(chunk, chunk.raw(base))
    except BadData as error:
        peer.fail()
        host.tally.add(damaged=1)
        raise BadData(f"{peer.member.name} sent a bad chunk: {error}") from None


class Transfer:
    """It may be used from several threads."""

    def __init__(
        self, host: Host, model: PinnedModel, manifest: Manifest, patience: float, origin: OpenOrigin | None = None
    ) -> None:
        self._host, self._model, self.manifest, self._patience, self._origin = host, model, manifest, patience, origin
        self._window, self._preparing = threading.Semaphore(WINDOW), threading.Lock()
        self._bases: list[Manifest] | None = None
        self._holds: dict[str, bytes] = {}
        self._cut_off: set[str] = set()
        """Peers that cannot read the origin."""
        self.upstream, self._upstream_misses = "", 0

    def fetch(
        self, number: int, *, bypass: bool = False, relayed: bool = False, keep: bool = False, promising: bool = False
    ) -> Fetched:
        """`relayed` is on behalf of a host that cannot read the origin. With `keep`, a full disk is an error."""
        host, key = self._host, self.manifest.key(number)
        with host.fetching(key) as (chunk, announce):
            if chunk := chunk or host.read(key, cached=not bypass):
                host.tally.add(hits=1, cache_bytes=chunk.size)
                fetched = Fetched(chunk)
            else:
                host.tally.add(misses=1)
                self._prepare()
                attempts = functools.partial(self._attempts, number, bypass, relayed, lambda: announce(None))
                what = f"fetch {self.manifest.locate(number)[0].name} of {describe(self._model)}"
                fetched = first_success(host, what, attempts, 0 if relayed else self._patience)
                if not bypass and not keep:
                    host.cache(key, fetched.chunk)
            if keep and host.disk:
                host.disk.write(key, fetched.chunk, promising=promising)
            announce(fetched.chunk)
            return fetched

    def raw(self, number: int, *, bypass: bool = False) -> tuple[Bytes, bool]:
        """A chunk's verified bytes, and whether they came from elsewhere."""
        fetched, key = self.fetch(number, bypass=bypass), self.manifest.key(number)
        if fetched.raw is not None:
            return fetched.raw, True
        with contextlib.suppress(BadData):
            return fetched.chunk.raw(), False
        if self._host.disk:
            self._host.disk.reject(key)
        return self.fetch(number, bypass=True).chunk.raw(), True

    def _prepare(self) -> None:
        """Ask who holds what, and find the other versions that this host holds. A late answer counts when it comes."""

        def survey(peer: Peer) -> None:
            with contextlib.suppress(TensorherdError):
                self._holds[peer.member.id] = peer.call("Survey", self._model).chunks

        with self._preparing:
            if self._bases is None:
                host, pool = self._host, ThreadPoolExecutor(SURVEYED, "survey")
                peers = sorted((peer for key, peer in host.peers.by_id.items() if key != host.id), key=host.peers.cost)
                surveys = [pool.submit(survey, peer) for peer in peers[:SURVEYED]]
                pool.shutdown(wait=False)
                self._bases = self._find_bases()
                wait(surveys, SURVEY_SECONDS)

    def _find_bases(self) -> list[Manifest]:
        versions = [each.version for each in self._host.directory.listings]
        versions = sorted((v for v in versions if v.model.origin == self._model.origin), key=lambda v: -v.created_at)
        models = [each for version in versions[:BASES] for each in (version.model, version.parent)]
        distinct = {tuple(each.manifest): each for each in models if each.manifest != self._model.manifest}
        return [manifest for each in distinct.values() if (manifest := local_manifest(self._host, each))]

    def _attempts(self, number: int, bypass: bool, relayed: bool, let_go: Callable[[], None]) -> Iterator[Attempt]:
        """Others wait for the first attempt alone, so that no two hosts can wait for each other."""
        host, place = self._host, int(self.manifest.partitions[number])
        others = {key: peer for key, peer in host.peers.by_id.items() if key != host.id}
        upstream = others.get(self.upstream) if self._upstream_misses < UPSTREAM_MISSES else None
        if upstream and not upstream.is_down:
            yield functools.partial(self._follow, upstream, number)
            self._upstream_misses += 1
            let_go()
        holders = [peer for key, peer in others.items() if self._is_held(key, number) and not peer.is_down]
        for peer in host.peers.ranked(holders):
            yield functools.partial(self._get, peer, number, bypass)
            let_go()
        if self.manifest.is_origin:
            if self._origin:
                yield functools.partial(self._claim, number, bypass)
            let_go()
            gateways = (p for p in host.peers.around(place) if p.member.id in others and not p.is_down)
            for peer in sorted(() if relayed else gateways, key=lambda each: each.member.id in self._cut_off):
                yield functools.partial(self._through, peer, number, bypass)
        rest = (peer for peer in host.peers.around(place) if peer.member.id in others)
        for peer in () if relayed else down_last(rest):
            yield functools.partial(self._get, peer, number, bypass)
            let_go()
        if self._origin and not relayed:
            yield functools.partial(self._take, number, patient=True)

    def _is_held(self, member: str, number: int) -> bool:
        bits = self._holds.get(member, b"")
        byte, bit = divmod(number, 8)
        return byte < len(bits) and bool(bits[byte] & (0x80 >> bit))

    def _get(self, peer: Peer, number: int, bypass: bool, *, claim: bool = False) -> Fetched | None:
        host, (base_key, base) = self._host, (b"", None) if bypass else self._base(number)
        request = GetRequest(
            key=self.manifest.key(number), base=base_key, relays=bool(host.id) and not bypass, claim=claim
        )
        limit = math.inf if claim else SLOW * host.peers.cost(peer)
        request.avoid.extend(
            key for key in self._holds.copy() if (p := host.peers.by_id.get(key)) and (p.is_down or p.seconds > limit)
        )
        with self._window:
            reply = peer.call("Get", request)
            if reply.redirect:
                with contextlib.suppress(TensorherdError, KeyError):
                    relay = host.peers.by_id[reply.redirect]
                    if packed := relay.call("Get", GetRequest(key=request.key, base=base_key, wait=True)).chunk:
                        return self._received(relay, number, packed, base_key, base)
                reply = peer.call("Get", request)  # A caller that comes back is not sent on again.
        return self._received(peer, number, packed, base_key, base) if (packed := reply.chunk) else None

    def _follow(self, upstream: Peer, number: int) -> Fetched | None:
        base_key, base = self._base(number)
        with self._window:
            request = GetRequest(key=self.manifest.key(number), base=base_key, wait=True, follows=True)
            packed = upstream.call("Get", request).chunk
        return self._received(upstream, number, packed, base_key, base) if packed else None

    def _through(self, peer: Peer, number: int, bypass: bool) -> Fetched:
        try:
            reply = peer.call("Read", ReadRequest(model=self._model, number=number, bypass=bypass))
        except TensorherdError as error:
            self._cut_off.add(peer.member.id)
            raise error from (None if peer.is_down else CutOff())
        return self._received(peer, number, reply.chunk, b"", None)

    def _claim(self, number: int, bypass: bool) -> Fetched:
        self._open_origin(patient=False)
        peers = self._host.peers
        arbiters = (peer for peer in peers.around(int(self.manifest.partitions[number])) if not peer.is_down)
        if not bypass and len(peers.by_id) > 1 and (arbiter := next(arbiters, None)):
            with contextlib.suppress(TensorherdError):
                if fetched := self._get(arbiter, number, bypass, claim=True):
                    return fetched
        return self._take(number, patient=False)

    def _take(self, number: int, *, patient: bool) -> Fetched:
        origin, (entry, span) = self._open_origin(patient=patient), self.manifest.locate(number)
        raw = origin.read(entry.file, entry.offset + span.start, entry.offset + span.stop)
        if len(raw) != len(span):
            raise BadData(f"{entry.file} of {origin.label} is truncated")
        self._host.tally.add(transfers=1, origin_bytes=len(raw))
        return Fetched(Chunk.of(raw, entry.dtype), raw)

    def _open_origin(self, *, patient: bool) -> Origin:
        assert self._origin
        try:
            return self._origin(patient)
        except TensorherdError as error:
            raise error from CutOff()

    def _base(self, number: int) -> tuple[bytes, Chunk | None]:
        entry, span = self.manifest.locate(number)
        for manifest in self._bases or ():
            if (key := manifest.counterpart(entry, span.start)) and (chunk := self._host.read(key, touch=False)):
                return key, chunk
        return b"", None

    def _received(self, peer: Peer, number: int, packed: bytes, base_key: bytes, base: Chunk | None) -> Fetched:
        host, key = self._host, self.manifest.key(number)
        fetched = _verified(host, peer, packed, None if self.manifest.is_origin else key, base)
        assert fetched.raw is not None
        if len(fetched.raw) != len(self.manifest.locate(number)[1]):
            raise BadData(f"{peer.member.name} sent a chunk of the wrong size")
        host.tally.add(transfers=1, peer_bytes=len(fetched.raw), wire_bytes=len(packed))
        if fetched.chunk.is_difference and host.id:
            host.memory.put(key + base_key, fetched.chunk)
        return Fetched(fetched.chunk.whole(fetched.raw), fetched.raw)
