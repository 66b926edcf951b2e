"""Wires one shard together: its port, its links, its compute thread, and its reports to the agent."""

import asyncio
import dataclasses
import functools
import statistics
import time
from collections.abc import AsyncIterator, Callable

from tensorherd.collectives.mesh import Mesh
from tensorherd.errors import PermissionDenied
from tensorherd.settings import WorkerSettings
from tensorherd.specs import MAX_INPUT_BYTES, DeploymentSpec
from tensorherd.states import ShardState
from tensorherd.tasks import run_together, wait_for_event
from tensorherd.v1.link_pb2 import Frame, Parcel, Receipt
from tensorherd.v1.link_pb2_grpc import add_LinkServicer_to_server
from tensorherd.v1.node_pb2 import Peer, ShardAssignment, ShardReport
from tensorherd.v1.shard_pb2 import Answers, Order
from tensorherd.v1.shard_pb2_grpc import add_ReplicaServicer_to_server
from tensorherd.wire.certificates import COORDINATOR, holder_name
from tensorherd.wire.dialer import Dialer
from tensorherd.wire.link import PURPOSE_KEY, receive
from tensorherd.wire.outlet import Outlet, link_name
from tensorherd.wire.server import REFLECTION, Call, Context, Server
from tensorherd.wire.status import to_message
from tensorherd.worker.engine.scheduling.scheduler import Scheduler
from tensorherd.worker.engine.ticks import ticks
from tensorherd.worker.identity import IdentityFile
from tensorherd.worker.shard.compute import Compute
from tensorherd.worker.shard.front import Front
from tensorherd.worker.shard.ring import BROKEN, Inlet
from tensorherd.worker.shard.threads import ComputeThread
from tensorherd.worker.shard.weights import AgentSource

LINK, REPLICA = "tensorherd.v1.Link", "tensorherd.v1.Replica"
REPORT_SECONDS, IDLE_SECONDS = 0.2, 0.5
_STRANGER = "this port serves another ring"


class Shard:
    def __init__(
        self, assignment: ShardAssignment, agent: Peer, settings: WorkerSettings, thread: ComputeThread
    ) -> None:
        self._assignment, self._settings, self._thread = assignment, settings, thread
        spec, identity = DeploymentSpec.from_struct(assignment.spec), IdentityFile(settings.dir)
        self._open = functools.partial(AgentSource, assignment.model, agent, settings, cache=spec.cache)
        self._compute = Compute(assignment, spec, settings)
        self._changed, self._stepped_at = asyncio.Event(), 0.0
        self._crash: asyncio.Future[None] = asyncio.Future()
        self._loaded, self._unfinished, name = False, 0, identity.read().name

        def new_outlet(turned: Callable[[], None]) -> Outlet:
            dialer = Dialer(name, settings, identity.credentials, self._changed.set)
            return Outlet(assignment.id, dialer, settings.connect_timeout, turned)

        self._outlet: Outlet = new_outlet(lambda: self._outlet.send(BROKEN))
        self._inlet = Inlet(self._process, self._outlet.send, self._compute.limits.pages)
        self._server = Server(settings, self._guard, identity.credentials, mutual=True, most_bytes=2 * MAX_INPUT_BYTES)
        self._mesh: Mesh | None = None
        if (share := assignment.share).ranks:
            self._mesh = Mesh(share.rank, share.ranks, new_outlet, self._met, self._process)
        self._front: Front | None = None
        if assignment.first_layer == share.rank == 0:
            scheduler = Scheduler(
                self._compute.limits, assignment.stages, prefix_cache=spec.prefix_cache, speculation=spec.speculation
            )
            self._front = Front(spec, assignment, scheduler, self._process)
        self.update(assignment)

    def update(self, assignment: ShardAssignment) -> None:
        old, self._assignment = self._assignment, assignment
        self._outlet.aim(assignment.next)
        if self._mesh:
            self._mesh.aim(assignment.ranks)
            if assignment.ranks and all(rank.address for rank in assignment.ranks):
                self._compute.assignment = assignment
        if self._front and (old.stages, old.kv_tokens) != (assignment.stages, assignment.kv_tokens):
            self._rearrange(self._front)

    def _rearrange(self, front: Front) -> None:
        limits = dataclasses.replace(self._compute.limits, kv_tokens=self._assignment.kv_tokens)
        front.rearrange(limits, self._assignment.stages)

    async def run(self, report: Callable[[ShardReport], None]) -> None:
        """Runs until something fails. Links open while the weights load, so a closed port shows at once."""
        add_LinkServicer_to_server(self, self._server.grpc)  # type: ignore[arg-type]
        if self._front:
            add_ReplicaServicer_to_server(self, self._server.grpc)  # type: ignore[arg-type]
        port = self._server.listen(self._settings.listen.host, self._settings.port_range)
        loading = self._thread.submit(self._compute.load, self._open)
        await self._server.start(*([LINK, REPLICA] if self._front else [LINK]))

        async def work() -> None:
            reader = await loading
            if self._front and reader:
                self._front.reader.set_result(reader)
                self._rearrange(self._front)
            self._loaded, self._stepped_at = True, time.monotonic()
            self._changed.set()
            while self._compute.cold_sizes:  # A step that comes first records its own size.
                await asyncio.sleep(
                    max(self._stepped_at + IDLE_SECONDS - time.monotonic(), REPORT_SECONDS * self._unfinished)
                )
                if not self._unfinished and time.monotonic() >= self._stepped_at + IDLE_SECONDS:
                    await self._thread.submit(self._compute.warm_up)
            await self._crash

        links = [self._outlet.run(), *([self._mesh.run()] if self._mesh else [])]
        await run_together(work(), *links, self._keep_reporting(port, report))

    def Open(self, frames: AsyncIterator[Frame], context: Context) -> AsyncIterator[Receipt]:
        call = Call.of(context, f"/{LINK}/Open")
        return receive(frames, lambda parcel: self._receiver(call)(parcel))  # A peer that was replaced may not know it.

    def Serve(self, orders: AsyncIterator[Order], _: Context) -> AsyncIterator[Answers]:
        assert self._front
        return self._front.serve(orders)

    def _guard(self, call: Call) -> Callable[[], object]:
        def check() -> None:
            own = self._assignment.id
            if (call.holder, own if call.service == REFLECTION else call.metadata.get(PURPOSE_KEY)) != (
                COORDINATOR,
                own,
            ):
                raise PermissionDenied(_STRANGER)

        return functools.partial(self._receiver, call) if call.service == LINK else check

    def _receiver(self, call: Call) -> Callable[[Parcel], None]:
        """What takes the parcels of a link, if that comes from the previous stage or from a rank of this one."""
        claimed, assignment = (call.holder, call.metadata.get(PURPOSE_KEY)), self._assignment
        for rank, peer in enumerate([assignment.previous, *assignment.ranks], -1):
            if claimed == (holder_name("worker", peer.id), link_name(peer.shard, assignment.id)):
                if self._mesh and rank >= 0:
                    return functools.partial(self._mesh.deliver, rank)
                return self._returned if self._front else self._inlet.deliver
        raise PermissionDenied(_STRANGER)

    def _met(self) -> None:
        """A rank may have lost its cache, and steps were dropped meanwhile."""
        self._changed.set()
        if self._mesh and self._mesh.meeting and self._assignment.share.rank == 0:
            if not self._front:
                self._inlet.deliver(BROKEN)
            elif self._loaded:
                self._front.reset()

    def _process(self, parcel: Parcel) -> None:
        meeting = self._mesh.meeting if self._mesh else None
        if self._mesh and not meeting:
            return
        if meeting and meeting.rank == 0:
            meeting.notify(parcel)
        work = self._compute.take(parcel, self._outlet.rate, meeting)
        self._unfinished += 1
        self._thread.submit_halves(work, crowded=self._unfinished > 1).add_done_callback(self._processed)

    def _processed(self, done: asyncio.Future[Parcel | None]) -> None:
        self._unfinished, self._stepped_at = self._unfinished - 1, time.monotonic()
        try:
            if (parcel := done.result()) and self._assignment.share.rank == 0:
                if self._front and self._assignment.stages == 1:
                    self._returned(parcel)
                else:
                    self._outlet.send(parcel)
        except Exception as error:
            if not self._crash.done():
                self._crash.set_exception(error)

    def _returned(self, parcel: Parcel) -> None:
        assert self._front
        was_whole = self._front.whole
        self._front.on_return(parcel)
        if self._front.whole != was_whole:
            self._changed.set()

    async def _keep_reporting(self, port: int, send: Callable[[ShardReport], None]) -> None:
        compute, busy, since, spent = self._compute, 0.0, time.monotonic(), 0.0
        while True:
            self._changed.clear()
            if (now := time.monotonic()) - since >= 1:
                busy = min((compute.busy_seconds - spent) / (now - since), 1)
                since, spent = now, compute.busy_seconds
            send(self._report(port, busy))
            await wait_for_event(self._changed, REPORT_SECONDS)

    def _report(self, port: int, busy: float) -> ShardReport:
        compute, meeting = self._compute, self._mesh.meeting if self._mesh else None
        linked = self._outlet.is_open or self._assignment.stages == 1 or self._assignment.share.rank > 0
        ready = self._loaded and linked and (meeting or not self._mesh) and (not self._front or self._front.whole)
        dialers = (each.dialer for each in (self._outlet, *(self._mesh.outlets.values() if self._mesh else ())))
        problem, unreachable = next(((d.problem, d.peer.shard) for d in dialers if d.problem), (None, ""))
        return ShardReport(
            state=ShardState.FAILED if problem else ShardState.READY if ready else ShardState.LOADING,
            error=to_message(problem) if problem else None,
            port=port,
            progress=compute.progress,
            traffic=compute.traffic,
            usage=self._front.scheduler.usage if self._front else None,
            busy=busy,
            loaded=self._loaded,
            unreachable=unreachable,
            working=self._loaded and self._unfinished > 0 and not (meeting and meeting.waiting),
            ticks=ticks(),
            step_seconds=statistics.median_low(compute.recent_seconds.copy() or [0]),
            link_seconds=self._outlet.seconds(statistics.median_low(compute.recent_bytes.copy() or [0])),
        )
