"""One stage's place in its ring.

Whenever a link opens, or a stage sees a gap in the steps, a `broken` notice goes on round to the first stage, which
starts a new incarnation. A notice that is itself lost is replaced when the link that lost it opens again.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable

import grpc

from tensorherd.tasks import run_together
from tensorherd.v1.link_pb2 import Parcel
from tensorherd.v1.node_pb2 import Peer
from tensorherd.v1.shard_pb2 import Step
from tensorherd.wire.link import Link

_BROKEN = Parcel(header=Step(broken=True).SerializeToString())


def link_name(sender: str, receiver: str) -> str:
    return f"{sender}>{receiver}"


class Outlet:
    """The link to the next stage. While it is down, parcels are dropped."""

    def __init__(self, shard: str, connect_timeout: float) -> None:
        self._shard, self._connect_timeout = shard, connect_timeout
        self._queue: asyncio.Queue[Parcel] | None = None
        self._link: Link | None = None

    @property
    def rate(self) -> float:
        return self._link.rate if self._link else math.inf

    def send(self, parcel: Parcel) -> None:
        if self._queue:
            self._queue.put_nowait(parcel)

    async def open(self, channel: grpc.aio.Channel, peer: Peer) -> Callable[[], Awaitable[None]]:
        link, queue = Link(channel, link_name(self._shard, peer.shard), "it"), asyncio.Queue[Parcel]()
        await link.open(self._connect_timeout)

        async def drain() -> None:
            while True:
                await link.send(await queue.get())

        async def use() -> None:
            self._link, self._queue = link, queue
            self.send(_BROKEN)
            try:
                await run_together(link.watch(), drain())
            finally:
                self._queue = None

        return use


class Inlet:
    """What a stage after the first does with the parcels that reach it."""

    def __init__(self, process: Callable[[Parcel], None], pass_on: Callable[[Parcel], None], pages: int) -> None:
        self._process, self._pass_on, self._pages = process, pass_on, pages
        self._expected: tuple[int, int] | None = None

    def deliver(self, parcel: Parcel) -> None:
        step = Step.FromString(parcel.header)
        if step.pages > self._pages:  # The first stage has yet to hear of the new layout, and will start again then.
            self._expected = None
        elif not step.broken and (step.number == 0 or (step.incarnation, step.number) == self._expected):
            self._expected = (step.incarnation, step.number + 1)
            self._process(parcel)
        elif step.broken or self._expected:
            self._expected = None
            self._pass_on(_BROKEN)
