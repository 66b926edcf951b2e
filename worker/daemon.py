"""The agent: it stays light, so that nothing a shard does can cost a heartbeat."""

import asyncio
import logging
from collections.abc import Callable

import psutil

from tensorherd.daemon import notify, run_daemon
from tensorherd.errors import ConfigError, PermissionDenied
from tensorherd.settings import EVERY_DEVICE, WorkerSettings
from tensorherd.tasks import run_together
from tensorherd.v1.model_pb2 import ModelProfile, PinnedModel
from tensorherd.v1.node_pb2 import Assignment, Device, Heartbeat, LocateRequest
from tensorherd.v1.node_pb2_grpc import add_AgentServicer_to_server
from tensorherd.v1.shard_pb2 import DeviceList, Task
from tensorherd.wire.certificates import COORDINATOR
from tensorherd.wire.server import Call, Context, Server, check_free
from tensorherd.worker.children import Children
from tensorherd.worker.hardware import Hardware, usable_cores
from tensorherd.worker.membership import Membership
from tensorherd.worker.origins import locate
from tensorherd.worker.shards import Shards

log = logging.getLogger(__name__)


def run_worker(settings: WorkerSettings) -> None:
    if settings.share and not settings.share.is_dir():
        raise ConfigError(f"--share {settings.share} is not a directory")
    resolved = settings.model_copy(update={"threads": settings.threads or usable_cores()})
    run_daemon(settings, settings.dir, lambda: Agent(resolved).serve())


class Agent:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._membership, self._children = Membership(settings), Children(settings)
        self._shards = Shards(settings, self._children, self._membership.changed.set)
        self._assignments: asyncio.Queue[Assignment] = asyncio.Queue()
        self._hardware: Hardware | None = None
        self._port = 0

    async def serve(self) -> None:
        settings = self._settings
        ports = settings.port_range[:1] if settings.listen.port else settings.port_range
        # Whatever may be a mistake in the settings comes before joining, so that it leaves no node behind.
        check_free(settings.listen.host, ports)
        if {*settings.device} - {"cpu"} or settings.memory.keys() - {EVERY_DEVICE}:
            await self._measure()
        name = await self._membership.join()
        server = Server(settings, _guard, self._membership.identity.credentials, mutual=True)
        add_AgentServicer_to_server(self, server.grpc)  # type: ignore[arg-type]
        self._port = server.listen(settings.listen.host, ports)
        await server.start("tensorherd.v1.Agent")
        log.info("worker %s listens on port %d", name, self._port)
        notify("READY=1")
        try:
            await run_together(self._membership.run(self._heartbeat, self._assignments.put_nowait), self._work())
        finally:
            await self._shards.close()
            await server.stop()

    async def Locate(self, request: LocateRequest, _: Context) -> PinnedModel:
        return await asyncio.to_thread(locate, request.model, self._settings)

    async def Profile(self, model: PinnedModel, _: Context) -> ModelProfile:
        return (await self._children.ask(Task(profile=model))).profile

    async def _measure(self) -> None:
        wanted = DeviceList(devices=[Device(name=name) for name in self._settings.device])
        measured = list((await self._children.ask(Task(measure=wanted))).measured.devices)
        self._hardware = Hardware(measured, self._settings)
        self._membership.changed.set()
        for device in measured:
            speeds = (device.bandwidth / 1e9, device.flops / 1e9)
            log.info("%s (%s) reads %.0f GB/s and computes %.0f GFLOP/s", device.name, device.description, *speeds)

    async def _work(self) -> None:
        if not self._hardware:
            await self._measure()
        while True:
            assignment = await self._assignments.get()
            if self._assignments.empty():
                await self._shards.obey(assignment.shards)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(
            port=self._port,
            zone=self._settings.zone,
            labels=self._settings.label,
            devices=self._hardware.devices() if self._hardware else [],
            load=psutil.cpu_percent() / 100,
            shards=self._shards.reports,
        )


def _guard(call: Call) -> Callable[[], None]:
    def check() -> None:
        if call.holder != COORDINATOR:
            raise PermissionDenied("only a coordinator may call this")

    return check
