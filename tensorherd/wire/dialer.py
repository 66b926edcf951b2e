"""Keeps one stream to a worker open, and says why when it cannot."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import grpc

from tensorherd.errors import TensorherdError
from tensorherd.settings import DaemonSettings
from tensorherd.tasks import run_together
from tensorherd.v1.node_pb2 import Peer
from tensorherd.wire.certificates import Credentials
from tensorherd.wire.channels import worker_channel
from tensorherd.wire.status import unreachable

Opener = Callable[[grpc.aio.Channel, Peer], Awaitable[Callable[[], Awaitable[None]]]]
"""Opens the stream, and returns what uses it until it breaks."""


class Dialer:
    def __init__(
        self, caller: str, settings: DaemonSettings, credentials: Callable[[], Credentials], changed: Callable[[], None]
    ) -> None:
        self._caller, self._settings, self._credentials, self._changed = caller, settings, credentials, changed
        self.peer, self._moved = Peer(), asyncio.Event()
        self.connected = False
        self.problem: TensorherdError | None = None
        """Set once one address has failed for the whole of `connect_timeout`."""

    def aim(self, peer: Peer) -> None:
        """An address that the coordinator has not learnt again yet is no reason to drop the one that works."""
        if peer != self.peer and (peer.address or peer.shard != self.peer.shard):
            self.peer = peer
            self.connected, self.problem = False, None
            self._moved.set()

    async def run(self, open_stream: Opener) -> None:
        while True:
            self._moved.clear()
            self._report(False, None)
            if self.peer.address:
                await run_together(self._moved.wait(), self._hold(self.peer, open_stream))
            await self._moved.wait()

    async def _hold(self, peer: Peer, open_stream: Opener) -> None:
        failing_since = time.monotonic()
        while True:
            try:
                async with worker_channel(
                    peer.address, peer.id, self._credentials(), self._settings.keepalive
                ) as channel:
                    use = await open_stream(channel, peer)
                    self._report(True, None)
                    await use()
            except TensorherdError as error:
                if self.connected:
                    failing_since = time.monotonic()
                problem = unreachable(self._caller, peer.name, peer.address, error)
                self._report(
                    False, problem if time.monotonic() - failing_since >= self._settings.connect_timeout else None
                )
            await asyncio.sleep(self._settings.reconnect_interval)

    def _report(self, connected: bool, problem: TensorherdError | None) -> None:
        self.connected, self.problem = connected, problem
        self._changed()
