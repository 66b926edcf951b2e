"""A worker's part of `doctor`: its report, ports for the others to try, and its own tries at theirs."""

import asyncio
import contextlib
import socket
from collections.abc import Mapping

from tensorherd.errors import ConfigError
from tensorherd.examination import examine, why_closed
from tensorherd.settings import MEMBER_PORTS, WorkerSettings
from tensorherd.store.peers import Peer
from tensorherd.tasks import in_thread
from tensorherd.units import Address
from tensorherd.v1.diagnosis_pb2 import HostReport, PortRange, Reached, ReachRequest
from tensorherd.wire.server import bind_free

OPEN_SECONDS = 30
ROOMY_PORTS = 8
"""A shorter range has none to spare."""


class Checkup:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._spares: list[socket.socket] = []
        self._closing: asyncio.TimerHandle | None = None

    async def report(self) -> HostReport:
        """A firewall may let the agent's port through and no shard's, so a port in each range is opened.

        It is from the middle, since shards take the first that are free and jobs the last.
        """
        settings = self._settings
        report = await in_thread(lambda: examine(settings.dir, computes=settings.computes))
        self.close()
        report.wants_gpus = settings.computes and not settings.device
        self._open(report.ports, settings.port_range)
        if "jobs" in settings.role:
            self._open(report.member_ports, MEMBER_PORTS)
        self._closing = asyncio.get_running_loop().call_later(OPEN_SECONDS, self.close)
        return report

    def _open(self, told: PortRange, ports: range) -> None:
        told.name = f"{ports[0]}-{ports[-1]}" if ports[0] else "1024-65535"
        if len(ports) >= ROOMY_PORTS or not ports[0]:
            with contextlib.suppress(ConfigError):
                self._spares.append(bind_free(self._settings.listen.host, ports[len(ports) // 2 :]))
                told.spare = self._spares[-1].getsockname()[1]

    def close(self) -> None:
        if self._closing:
            self._closing.cancel()
        while self._spares:
            self._spares.pop().close()


async def reach(request: ReachRequest, peers: Mapping[str, Peer]) -> Reached:
    """Only members are dialled, at the address that this worker uses for each."""
    reached = Reached()

    async def knock(key: str, address: Address) -> None:
        closed = reached.members[key]
        if cause := await in_thread(why_closed, address):
            closed.causes[address.port or 0] = cause

    hosts = {key: Address.parse(peer.member.address).host for key, peer in peers.items() if key in request.members}
    await asyncio.gather(
        *(knock(key, Address(host, port)) for key, host in hosts.items() for port in request.members[key].ports)
    )
    return reached
