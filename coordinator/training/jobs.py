"""The `Jobs` service, and the loop that starts, restarts and ends jobs and parameter servers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from google.protobuf.empty_pb2 import Empty
from google.protobuf.struct_pb2 import Struct

from tensorherd.coordinator.catalog import versions_of
from tensorherd.coordinator.events import Events
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.planning.policies import find_placement
from tensorherd.coordinator.training import progress, queue, servers
from tensorherd.coordinator.workers import Workers
from tensorherd.coordinator.workloads import Job
from tensorherd.errors import AlreadyExists, DoesNotFit, InvalidRequest, NeedsUpload, Overloaded, Unavailable, look_up
from tensorherd.states import JobState
from tensorherd.tasks import wait_for_event
from tensorherd.training import JOB_FILES, JobSpec
from tensorherd.v1.job_pb2 import JobDifference, JobRecord, LogLine, LogLines, LogRequest
from tensorherd.weights.names import HERD
from tensorherd.wire.server import Context

TICK_SECONDS = 0.1
MOST_WAITING, MOST_ENDED = 1000, 100


class JobService:
    """`planning` is held by whoever promises memory."""

    def __init__(self, ledger: Ledger, events: Events, workers: Workers, planning: asyncio.Lock) -> None:
        self._ledger, self._state, self._events, self._workers, self._planning = (
            ledger,
            ledger.state,
            events,
            workers,
            planning,
        )

    async def Submit(self, asked: JobRecord, _: Context) -> Empty:
        state, spec = self._state, JobSpec.from_struct(asked.spec)
        find_placement(spec.placement)
        for name in spec.on:
            state.node_named(name)
        if not any("jobs" in node.heartbeat.roles or not node.heartbeat.roles for node in state.nodes.values()):
            raise DoesNotFit("no worker takes jobs; start one with --role serve,store,jobs")

        def decide() -> Changes:
            if (old := state.jobs.get(spec.name)) and old.record.id == asked.id:
                return {}
            if old and (old.is_active or self._lingers(old)):
                raise AlreadyExists(f"a job named {spec.name} is {old.record.state}; cancel it, or choose another name")
            if sum(job.is_active for job in state.jobs.values()) >= MOST_WAITING:
                raise Overloaded(f"the queue is full, at {MOST_WAITING} jobs")
            versions = (each.model for each in versions_of(state, HERD + JOB_FILES))
            if (files := next((each for each in versions if each.revision == asked.files.revision), None)) is None:
                raise NeedsUpload("the job's files are not in the store")
            record = JobRecord(
                id=asked.id, spec=spec.to_struct(), files=files, state=JobState.QUEUED, submitted_at=time.time()
            )
            return {f"job/{spec.name}": record}

        if not (asked.id.isalnum() and asked.id.isascii() and len(asked.id) <= 32):
            raise InvalidRequest("a job's id is up to 32 letters and digits")
        await self._ledger.change(decide)
        return Empty()

    async def Compare(self, asked: Struct, _: Context) -> JobDifference:
        spec = JobSpec.from_struct(asked)
        if (job := self._state.jobs.get(spec.name)) is None:
            return JobDifference()
        keys = [key for key, value in spec if key != "workdir" and value != getattr(job.spec, key)]
        return JobDifference(listed=True, keys=keys)

    async def Cancel(self, asked: LogRequest, _: Context) -> Empty:
        job = look_up("job", asked.job, self._state.jobs)
        await self._commit(
            lambda: _named(job, progress.ended(job, JobState.CANCELLED, "", time.time())) if job.is_active else None
        )
        while self._lingers(job):
            await wait_for_event(self._ledger.next_change, TICK_SECONDS)
        return Empty()

    async def Logs(self, asked: LogRequest, _: Context) -> AsyncIterator[LogLines]:
        state, job, missed = self._state, look_up("job", asked.job, self._state.jobs), set[str]()
        if not 0 <= asked.rank < (ranks := job.spec.nodes * job.spec.procs_per_node):
            raise InvalidRequest(f"{asked.job} has no rank {asked.rank}; its last is {ranks - 1}")
        told = ""
        while True:
            last = not asked.follow or not (job.is_active or self._lingers(job))
            for key in list(job.record.visited):
                try:
                    if not state.is_live(key, time.monotonic()):
                        raise Unavailable
                    own = LogRequest(job=job.record.id, cursors={"": asked.cursors[key]})
                    async for lines in self._workers.logs(own, state.nodes[key]):
                        lines.node, asked.cursors[key] = key, lines.cursor
                        yield lines
                except Unavailable:
                    if key not in missed:
                        yield LogLines(
                            lines=[LogLine(rank=-1, text=f"the log on {state.node_name(key)} is out of reach")]
                        )
                    missed.add(key)
            if last:
                return
            if (news := job.wait or job.record.reason * job.is_active) and news != told:
                told = news
                text = f"{asked.job} waits: {news}" if job.wait else f"{asked.job} restarts, since {news}"
                yield LogLines(lines=[LogLine(rank=-1, text=text)])
            await asyncio.sleep(3 * TICK_SECONDS)

    async def run(self) -> None:
        while True:
            changed = self._ledger.next_change
            if self._state.servers or self._state.jobs:
                async with self._planning:
                    with contextlib.suppress(Unavailable):
                        await self._commit(self._next_change)
            await asyncio.sleep(TICK_SECONDS / 5)
            await wait_for_event(changed, TICK_SECONDS)

    def _next_change(self) -> tuple[Changes, str, str] | None:
        state, now, wall = self._state, time.monotonic(), time.time()
        for job in state.jobs.values():
            if job.record.state == JobState.RUNNING and (change := progress.advance(state, job, now, wall)):
                return _named(job, change)
        for name, server in state.servers.items():
            if moved := servers.advance(state, server, now):
                return {f"server/{name}": moved[0]}, name, moved[1]
        if start := queue.next_start(state, now, wall):
            return _named(start[0], progress.started(state, *start))
        over = sorted((job for job in state.jobs.values() if not job.is_active), key=lambda job: job.record.ended_at)
        return ({f"job/{over[0].spec.name}": None}, "", "") if len(over) > MOST_ENDED else None

    async def _commit(self, decide: Callable[[], tuple[Changes, str, str] | None]) -> None:
        made: list[tuple[Changes, str, str]] = []

        def changes() -> Changes:
            made.extend(filter(None, [decide()]))
            return made[0][0] if made else {}

        await self._ledger.change(changes)
        for _, subject, event in made:
            if event:
                self._events.add(subject, event)

    def _lingers(self, job: Job) -> bool:
        return any(job.record.id in node.heartbeat.jobs for node in self._state.live_nodes(time.monotonic()))


def _named(job: Job, change: progress.Change) -> tuple[Changes, str, str]:
    return {f"job/{job.spec.name}": change[0]}, job.spec.name, change[1]
