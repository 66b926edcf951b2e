"""Times the way to other workers at each of their addresses, on joining and now and then."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.tasks import wait_for_event
from tensorherd.units import Address
from tensorherd.v1.node_pb2 import Path, Paths
from tensorherd.v1.store_pb2 import Member
from tensorherd.wire.certificates import Credentials
from tensorherd.wire.channels import worker_channel
from tensorherd.wire.link import PROBE_BYTES, PROBES, Link

PURPOSE = "probe"
MOST_PEERS = 64
PEERS_AN_INTERVAL = 12
"""With more than this, each is probed less often, so the cost does not grow with the cluster."""
PINGS = 5
SOON_SECONDS = 2
SLOWEST_SECONDS = 20
FASTEST = 1e9
"""Bytes a second. A probe is too short to tell faster links apart, and TLS carries no more."""
CHANGE = 1.3
"""A path is reported again, or left for another address, only for a change by this factor."""


def _seconds(path: Path) -> float:
    return path.latency + 2**16 / path.bandwidth if path.host else math.inf


@dataclass
class _Peer:
    member: Member
    path: Path = field(default_factory=Path)
    last: dict[str, Path] = field(default_factory=dict)
    """The sample before this one, by host. A busy host only ever looks slower, so the better of two counts."""
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)


class Prober:
    def __init__(
        self, settings: WorkerSettings, own_id: str, credentials: Callable[[], Credentials], changed: Callable[[], None]
    ) -> None:
        self._settings, self._id, self._credentials, self._changed = settings, own_id, credentials, changed
        self._peers: dict[str, _Peer] = {}
        self._dialling, self._filling = asyncio.Semaphore(16), asyncio.Lock()
        self.paths = Paths()
        """A new object after each change."""

    @property
    def hosts(self) -> dict[str, str]:
        return {key: peer.path.host for key, peer in self._peers.items()}

    def follow(self, members: Iterable[Member]) -> None:
        """In a large cluster, those of its own zone first, and then the next by id, which differ from host to host."""
        others = (each for each in members if each.id != self._id)
        nearest = sorted(others, key=lambda each: (each.zone != self._settings.zone, each.id < self._id, each.id))
        wanted = {
            each.id: Member(id=each.id, address=each.address, other_hosts=each.other_hosts)
            for each in nearest[:MOST_PEERS]
        }
        if wanted == {key: peer.member for key, peer in self._peers.items()}:
            return
        for key in [key for key, peer in self._peers.items() if peer.member != wanted.get(key)]:
            self._peers.pop(key).task.cancel()
        for key in wanted.keys() - self._peers.keys():
            peer = self._peers[key] = _Peer(wanted[key])
            peer.task = asyncio.create_task(self._keep_probing(peer))
        self._publish()

    def hurry(self, node_ids: Iterable[str]) -> None:
        for peer in filter(None, map(self._peers.get, node_ids)):
            peer.wake.set()

    def _publish(self) -> None:
        self.paths = Paths(to={key: peer.path for key, peer in self._peers.items()})
        self._changed()

    async def _keep_probing(self, peer: _Peer) -> None:
        """The first samples come soon, since hosts that have just started are busy."""
        first, rest = Address.parse(peer.member.address), SOON_SECONDS / 2
        while True:
            peer.wake.clear()
            addresses, answered = (
                [first._replace(host=host) for host in (first.host, *peer.member.other_hosts)],
                peer.path.host,
            )
            doubted = any(await asyncio.gather(*(self._sample(peer, address) for address in addresses)))
            usual = self._settings.probe_interval * max(len(self._peers) / PEERS_AN_INTERVAL, 1)
            rest = min(SOON_SECONDS if answered and not peer.path.host else 2 * rest, usual)
            until = time.monotonic() + min(SOON_SECONDS if doubted else rest, rest) * random.uniform(0.75, 1.25)
            await asyncio.sleep(min(SOON_SECONDS, usual) / 2)
            await wait_for_event(peer.wake, until - time.monotonic())

    async def _sample(self, peer: _Peer, address: Address) -> bool:
        """Return whether the sample needs a second to confirm it."""
        sample, before = await self._measure(peer.member.id, address), peer.last.get(address.host)
        peer.last[address.host] = sample
        if sample.host and before and before.host:
            latency, bandwidth = min(sample.latency, before.latency), max(sample.bandwidth, before.bandwidth)
            sample = Path(host=sample.host, latency=latency, bandwidth=bandwidth)
        current = peer.path.host == address.host
        if current and _seconds(sample) > CHANGE * _seconds(peer.path):
            others = (each for host, each in peer.last.items() if host != address.host)
            better = min(others, key=_seconds, default=sample)
            self._adopt(peer, better if CHANGE * _seconds(better) < _seconds(sample) else sample)
        elif CHANGE * _seconds(sample) < _seconds(peer.path):
            self._adopt(peer, sample)
        return _seconds(peer.last[address.host]) > 2 * _seconds(sample)

    def _adopt(self, peer: _Peer, path: Path) -> None:
        peer.path = path
        self._publish()

    async def _measure(self, node_id: str, address: Address) -> Path:
        settings = self._settings
        with contextlib.suppress(TensorherdError):
            async with (
                self._dialling,
                worker_channel(str(address), node_id, self._credentials(), settings.keepalive) as channel,
            ):
                link = Link(channel, PURPOSE, "it")
                await link.open(settings.connect_timeout)
                async with self._filling:  # Two at once would each get half of this host's link.
                    try:
                        await asyncio.wait_for(link.measure(), SLOWEST_SECONDS)
                    except TimeoutError:
                        return Path(
                            host=address.host, latency=link.latency, bandwidth=PROBES * PROBE_BYTES / SLOWEST_SECONDS
                        )
                await link.ping(PINGS)  # The first pings may have queued behind the peer's own probe.
                return Path(host=address.host, latency=link.latency, bandwidth=min(link.rate, FASTEST))
        return Path()
