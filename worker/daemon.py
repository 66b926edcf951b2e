"""The agent: it stays light, so that nothing a shard does can cost a heartbeat."""

import asyncio
import logging
import math
import random
import shutil
import time
from collections.abc import AsyncIterator, Callable

import psutil
from google.protobuf.empty_pb2 import Empty

from tensorherd.daemon import notify, run_daemon
from tensorherd.errors import ConfigError, PermissionDenied, TensorherdError
from tensorherd.settings import EVERY_DEVICE, WorkerSettings
from tensorherd.tasks import in_thread, run_together
from tensorherd.units import Address
from tensorherd.v1.diagnosis_pb2 import Failures, HostReport, Reached, ReachRequest
from tensorherd.v1.job_pb2 import LogLines, LogRequest
from tensorherd.v1.link_pb2 import Frame, Receipt
from tensorherd.v1.link_pb2_grpc import add_LinkServicer_to_server
from tensorherd.v1.model_pb2 import ModelProfile, PinnedModel
from tensorherd.v1.node_pb2 import Assignment, Device, Heartbeat, LocateRequest, Paths, Peer, RecallRequest
from tensorherd.v1.node_pb2_grpc import add_AgentServicer_to_server
from tensorherd.v1.shard_pb2 import DeviceList, Task
from tensorherd.v1.store_pb2 import Holdings, Version
from tensorherd.v1.store_pb2_grpc import add_StoreServicer_to_server
from tensorherd.weights.checkpoint import Layout, is_pickled
from tensorherd.wire.certificates import COORDINATOR, holder_name
from tensorherd.wire.link import receive
from tensorherd.wire.server import Call, Context, Server, check_free
from tensorherd.worker.checkup import Checkup, reach
from tensorherd.worker.children import Children, end_descendants
from tensorherd.worker.hardware import SAMPLES, Hardware, disk_bandwidth, usable_cores
from tensorherd.worker.jobs.folders import job_user
from tensorherd.worker.jobs.launcher import Launcher
from tensorherd.worker.membership import Membership
from tensorherd.worker.prober import Prober
from tensorherd.worker.shards import Shards
from tensorherd.worker.store.collector import Collector
from tensorherd.worker.store.keeper import Keeper
from tensorherd.worker.store.library import Library
from tensorherd.worker.store.origins import describe, locate, open_origin
from tensorherd.worker.store.service import StoreService

log = logging.getLogger(__name__)

STORE, LINK = "tensorherd.v1.Store", "tensorherd.v1.Link"
RESAMPLE_SECONDS = 5
_WORKERS, _OPERATORS = holder_name("worker", ""), holder_name("operator", "")
_STORE_CALLERS = {
    "Survey": (_WORKERS, _OPERATORS, COORDINATOR),
    "Get": (_WORKERS, _OPERATORS),
    "Read": (_WORKERS, _OPERATORS),
    "Put": (_OPERATORS,),
    "Keep": (_WORKERS,),
}
"""By the end of the name in the certificate. Every other call is for coordinators."""


def run_worker(settings: WorkerSettings) -> None:
    if settings.share and not settings.share.is_dir():
        raise ConfigError(f"--share {settings.share} is not a directory")
    job_user(settings)
    resolved = settings.model_copy(update={"threads": settings.threads or usable_cores()})
    agent = Agent(resolved)
    try:
        run_daemon(settings, settings.dir, agent.serve, agent.drain)
    finally:
        end_descendants()


class Agent:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._membership, self._children = Membership(settings), Children(settings)
        self._checkup = Checkup(settings)
        self._assignments: asyncio.Queue[Assignment] = asyncio.Queue()
        self._hardware: Hardware | None = None
        self._port, self._disk_bandwidth = 0, 0.0
        self._stopping, self._released = asyncio.Event(), False

    async def serve(self) -> None:
        settings, membership = self._settings, self._membership
        ports = settings.port_range[:1] if settings.listen.port else settings.port_range
        # Whatever may be a mistake in the settings comes before joining, so that it leaves no node behind.
        check_free(settings.listen.host, ports)
        if {*settings.device} - {"cpu"} or settings.memory.keys() - {EVERY_DEVICE}:
            await self._measure()
        identity = await membership.join()
        credentials = membership.identity.credentials
        self._library = await in_thread(Library, settings, identity, credentials, lambda: self._shards.serving)
        self._shards: Shards = Shards(settings, self._children, membership.changed.set, self._library.host.tally)
        self._jobs = Launcher(settings, self._library.source, membership.changed.set)
        self._keeper = Keeper(self._library, settings, membership.changed.set)
        self._collector = Collector(self._library, settings)
        self._store = StoreService(self._library, self._collector, settings)
        self._prober = Prober(settings, identity.id, credentials, self._reroute)
        server = Server(settings, self._guard, credentials, mutual=True)
        add_LinkServicer_to_server(self, server.grpc)  # type: ignore[arg-type]
        add_AgentServicer_to_server(self, server.grpc)  # type: ignore[arg-type]
        add_StoreServicer_to_server(self._store, server.grpc)  # type: ignore[arg-type]
        self._port = server.listen(settings.listen.host, ports)
        own_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.listen.host, settings.listen.host)
        self._children.agent = Peer(id=identity.id, address=str(Address(own_host, self._port)))
        await server.start("tensorherd.v1.Agent", STORE, LINK)
        log.info("worker %s listens on port %d", identity.name, self._port)
        notify("READY=1")
        try:
            jobs = (self._work(), self._collector.run(), self._keep_sampling(), self._drained())
            await run_together(membership.run(self._heartbeat, self._follow), *jobs)
        finally:
            self._prober.follow([])
            self._keeper.close()
            self._checkup.close()
            self._library.host.peers.update([])
            await asyncio.gather(self._shards.close(), self._jobs.close())
            await server.stop()

    def drain(self) -> bool:
        """Ask to be released, unless there is nobody to ask, or that has been asked already."""
        if self._stopping.is_set() or not self._membership.attached:
            return False
        log.info("draining; another SIGTERM, or SIGINT, stops this worker at once")
        self._stopping.set()
        self._membership.changed.set()
        return True

    async def Locate(self, request: LocateRequest, _: Context) -> PinnedModel:
        return await in_thread(locate, request.model, self._settings)

    async def Describe(self, model: PinnedModel, _: Context) -> Version:
        """A manifest that the model names is made again only if no worker has it."""
        try:
            manifest = await in_thread(self._library.manifest, model, 0)
        except TensorherdError:
            layout = await in_thread(lambda: Layout(open_origin(model, self._settings)))
            if any(map(is_pickled, layout.files)):
                message = (await self._children.ask(Task(describe=model))).described
            else:
                message = await in_thread(describe, model, layout)
            model = await in_thread(self._library.add_manifest, model, message)
            manifest = await in_thread(self._library.manifest, model, 0)
        return Version(id=manifest.id.hex()[:32], model=model, size=manifest.size, tensors=len(manifest.tensors))

    async def Profile(self, model: PinnedModel, _: Context) -> ModelProfile:
        return (await self._children.ask(Task(profile=model))).profile

    def Logs(self, request: LogRequest, _: Context) -> AsyncIterator[LogLines]:
        return self._jobs.logs(request)

    async def ListFailures(self, _: Empty, __: Context) -> Failures:
        return self._children.postmortems.listed()

    async def Examine(self, _: Empty, __: Context) -> HostReport:
        return await self._checkup.report()

    async def Reach(self, request: ReachRequest, _: Context) -> Reached:
        return await reach(request, self._library.host.peers.by_id)

    async def Recall(self, request: RecallRequest, _: Context) -> Empty:
        self._membership.recall(list(map(Address.parse, request.coordinators)))
        return Empty()

    def Open(self, frames: AsyncIterator[Frame], _: Context) -> AsyncIterator[Receipt]:
        return receive((frame async for frame in frames if frame.filler), lambda _: None)

    def _guard(self, call: Call) -> Callable[[], None]:
        callers = _STORE_CALLERS.get(call.method, COORDINATOR) if call.service == STORE else COORDINATOR

        def check() -> None:
            members = (holder_name("worker", key) for key in self._library.host.peers.by_id)
            if not (call.holder in members if call.service == LINK else call.holder.endswith(callers)):
                raise PermissionDenied("the caller's certificate does not allow this call")

        return check

    def _reroute(self) -> None:
        host = self._library.host
        host.follow(host.directory, self._prober.hosts)
        self._membership.changed.set()

    def _follow(self, assignment: Assignment) -> None:
        if assignment.HasField("directory"):
            new = assignment.directory
            self._library.host.follow(new, self._prober.hosts)
            self._prober.follow(new.members)
            self._store.follow(new)
            self._keeper.follow(new)
            self._collector.follow(new)
        self._released = assignment.released
        self._jobs.obey(assignment.jobs)
        self._assignments.put_nowait(assignment)

    async def _drained(self) -> None:
        await self._stopping.wait()
        deadline = time.monotonic() + self._settings.drain_timeout
        while self._membership.attached and not self._released and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _measure(self) -> None:
        log.info("measuring the devices; the first time on a host, compiling the kernels can take a minute")
        wanted = DeviceList(devices=[Device(name=name) for name in self._settings.device])
        measured = list((await self._children.ask(Task(measure=wanted))).measured.devices)
        hardware, self._disk_bandwidth = (
            Hardware(measured, self._settings),
            await in_thread(disk_bandwidth, self._settings.dir),
        )
        for left in reversed(range(SAMPLES)):
            await in_thread(hardware.sample_share)
            if not (left and hardware.is_contended):
                break
            await asyncio.sleep(random.uniform(0.3, 1))
        self._hardware, measured = hardware, hardware.devices()
        self._membership.changed.set()
        for device in measured:
            speeds = (device.bandwidth / 1e9, device.flops / 1e9)
            log.info("%s (%s) reads %.0f GB/s and computes %.0f GFLOP/s", device.name, device.description, *speeds)

    async def _keep_sampling(self) -> None:
        """Only while its own shards are idle, or it would take them for strangers."""
        while True:
            slowed = self._hardware and self._hardware.is_contended
            await asyncio.sleep(
                min(RESAMPLE_SECONDS if slowed else math.inf, self._settings.probe_interval) * random.uniform(0.5, 1)
            )
            if self._hardware and self._shards.are_idle and not self._children.asking:
                await in_thread(self._hardware.sample_share)

    async def _work(self) -> None:
        if not self._hardware and self._settings.computes:
            await self._measure()
            self._prober.hurry(self._prober.hosts)
        while True:
            assignment = await self._assignments.get()
            if self._assignments.empty():
                await self._shards.obey(assignment.shards)
                self._library.keep_deployed([shard.model for shard in assignment.shards.values()])

    def _heartbeat(self) -> tuple[Heartbeat, Holdings, Paths]:
        disk = self._library.disk
        peers = self._library.host.peers.by_id  # Where a link is down, another address may work.
        self._prober.hurry(key for key in self._shards.unlinked_nodes if key in peers and peers[key].member.other_hosts)
        heartbeat = Heartbeat(
            standby=self._settings.standby,
            stopping=self._stopping.is_set(),
            roles=self._settings.role,
            disk_budget=disk.budget,
            disk_free=max(shutil.disk_usage(self._settings.dir).free - max(disk.budget - disk.used, 0), 0),
            disk_bandwidth=self._disk_bandwidth,
            port=self._port,
            zone=self._settings.zone,
            labels=self._settings.label,
            devices=self._hardware.devices() if self._hardware and self._settings.computes else [],
            load=psutil.cpu_percent() / 100,
            shards=self._shards.reports,
            store=self._library.stats(),
            jobs=self._jobs.reports,
            threads=self._settings.threads or 1,
        )
        return heartbeat, self._keeper.report, self._prober.paths
