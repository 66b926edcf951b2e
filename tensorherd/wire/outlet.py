"""A link that is kept open to wherever it is aimed. While it is down, parcels are dropped."""

import asyncio
import math
from collections.abc import Awaitable, Callable

import grpc

from tensorherd.tasks import run_together
from tensorherd.v1.link_pb2 import Parcel
from tensorherd.v1.node_pb2 import Peer
from tensorherd.wire.dialer import Dialer
from tensorherd.wire.link import Link


def link_name(sender: str, receiver: str) -> str:
    return f"{sender}>{receiver}"


class Outlet:
    """`turned` is called whenever the link has opened or closed."""

    def __init__(self, sender: str, dialer: Dialer, connect_timeout: float, turned: Callable[[], None]) -> None:
        self._sender, self.dialer, self._connect_timeout, self._turned = sender, dialer, connect_timeout, turned
        self._queue: asyncio.Queue[Parcel] | None = None
        self._link: Link | None = None

    @property
    def is_open(self) -> bool:
        return self._queue is not None

    @property
    def rate(self) -> float:
        return self._link.rate if self._link else math.inf

    def seconds(self, size: float) -> float:
        """For so many bytes to arrive."""
        return self._link.latency + size / self._link.rate if self._link else 0

    def aim(self, peer: Peer) -> None:
        self.dialer.aim(peer)

    def send(self, parcel: Parcel) -> None:
        if self._queue:
            self._queue.put_nowait(parcel)

    async def run(self) -> None:
        await self.dialer.run(self._open)

    async def _open(self, channel: grpc.aio.Channel, peer: Peer) -> Callable[[], Awaitable[None]]:
        link, queue = Link(channel, link_name(self._sender, peer.shard), "it"), asyncio.Queue[Parcel]()
        await link.open(self._connect_timeout)
        await link.measure()

        async def drain() -> None:
            while True:
                await link.send(await queue.get())

        async def use() -> None:
            self._link, self._queue = link, queue
            try:
                self._turned()
                await run_together(link.watch(), drain())
            finally:
                self._link = self._queue = None  # A call that is kept would keep its connection open.
                self._turned()

        return use
