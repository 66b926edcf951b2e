"""Makes the shards that run match the assignment, and restarts those that die."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.states import ShardState
from tensorherd.store.tally import Tally
from tensorherd.tasks import run_together
from tensorherd.v1.model_pb2 import Error
from tensorherd.v1.node_pb2 import ShardAssignment, ShardReport
from tensorherd.v1.shard_pb2 import Task
from tensorherd.wire.status import to_message
from tensorherd.worker.children import Child, Children
from tensorherd.worker.output import SEE_LOGS

log = logging.getLogger(__name__)

SERVING_SHARE = 0.05
WATCH_SECONDS = 0.25
LOADING_PATIENCE = 12
"""Compiling a kernel or opening a tokenizer can keep a process from reporting."""


@dataclass
class _Shard:
    assignment: ShardAssignment
    report: ShardReport = field(default_factory=lambda: ShardReport(state=ShardState.PENDING))
    child: Child | None = None
    crashes: int = 0
    failed_starts: int = 0
    last_error: Error = field(default_factory=Error)
    quiet: float = 0
    """Seconds since it was last seen idle or making progress."""
    supervisor: asyncio.Task[None] = field(init=False)

    def __str__(self) -> str:
        if self.assignment.HasField("parameters"):
            return f"shard {self.assignment.parameters.number} of the parameter server {self.assignment.spec['name']}"
        layers = f"{self.assignment.first_layer}-{self.assignment.end_layer - 1}"
        rank = f" (rank {share.rank} of {share.ranks})" if (share := self.assignment.share).ranks else ""
        return f"layers {layers}{rank} of {self.assignment.spec['name']} on {self.assignment.device}"


class Shards:
    def __init__(self, settings: WorkerSettings, children: Children, changed: Callable[[], None], tally: Tally) -> None:
        self._settings, self._children, self._changed, self._tally = settings, children, changed, tally
        self._shards: dict[str, _Shard] = {}

    @property
    def reports(self) -> dict[str, ShardReport]:
        """A shard is reported until its process has gone."""
        return {key: shard.report for key, shard in self._shards.items()}

    @property
    def serving(self) -> bool:
        return any(shard.report.busy > SERVING_SHARE for shard in list(self._shards.values()))

    @property
    def are_idle(self) -> bool:
        return not self.serving and all(
            each.report.loaded and not each.report.working for each in self._shards.values()
        )

    @property
    def unlinked_nodes(self) -> set[str]:
        """The peers of shards that wait for a link."""
        waiting = (
            each for each in self._shards.values() if each.report.loaded and each.report.state != ShardState.READY
        )
        return {peer.id for each in waiting for peer in (each.assignment.next, *each.assignment.ranks)}

    async def obey(self, assigned: Mapping[str, ShardAssignment]) -> None:
        """The old stop first, since the new may have been planned into their memory."""
        for key in self._shards.keys() - assigned.keys():
            shard = self._shards[key]
            shard.supervisor.cancel()
            await asyncio.wait([shard.supervisor])
            del self._shards[key]
            log.info("stopped %s", shard)
            self._changed()
        for key, assignment in assigned.items():
            if key not in self._shards:
                shard = self._shards[key] = _Shard(assignment)
                shard.supervisor = asyncio.create_task(self._supervise(shard))
            elif (shard := self._shards[key]).assignment != assignment:
                shard.assignment = assignment
                if shard.child:
                    shard.child.tell(Task(shard=assignment))

    async def close(self) -> None:
        for shard in self._shards.values():
            shard.supervisor.cancel()
        await asyncio.gather(*(shard.supervisor for shard in self._shards.values()), return_exceptions=True)

    async def _supervise(self, shard: _Shard) -> None:
        while True:
            log.info("loading %s", shard)
            try:
                shard.child = await self._children.start(Task(shard=shard.assignment))
                shard.child.tell(Task(shard=shard.assignment))  # It may have changed meanwhile.
                await run_together(self._listen(shard, shard.child), self._watch(shard, shard.child))
            except TensorherdError as error:
                name, output = str(shard.assignment.spec["name"]), shard.child.output if shard.child else None
                self._children.postmortems.add(name, str(shard), error, output)
                if not shard.report.progress.seconds:
                    self._tally.add_load(0, succeeded=False)
                shard.crashes, shard.failed_starts = shard.crashes + 1, shard.failed_starts + 1
                self._take_report(shard, ShardReport(state=ShardState.FAILED, error=to_message(error)))
            finally:
                child, shard.child = shard.child, None
                if child:
                    await child.stop()
            if shard.failed_starts > 1:
                await asyncio.sleep(self._settings.restart_delay * 2 ** min(shard.failed_starts - 2, 6))
            if shard.assignment.HasField("parameters"):  # Its state has gone, so the coordinator starts them all again.
                await asyncio.Event().wait()
            while shard.assignment.spec["recovery"] == "manual":  # noqa: ASYNC110 - an update may change that
                await asyncio.sleep(WATCH_SECONDS)

    async def _listen(self, shard: _Shard, child: Child) -> None:
        while True:
            report = (await child.report()).shard
            if not report.working or report.ticks != shard.report.ticks:
                shard.quiet = 0
            if report.state == ShardState.READY:
                shard.failed_starts = 0
            self._take_report(shard, report)

    async def _watch(self, shard: _Shard, child: Child) -> None:
        """A stall is the fault of the stage that holds the step. Sleeps are counted, as the host may freeze."""
        shard.quiet = 0
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            shard.quiet += WATCH_SECONDS
            patience = self._settings.stall_timeout * (1 if shard.report.loaded else LOADING_PATIENCE)
            if shard.quiet > patience + shard.assignment.quiet_seconds:
                stall = f"the process that runs the model made no progress for {shard.quiet:.0f} s"
                await child.show_stacks()
                raise TensorherdError(stall + SEE_LOGS)

    def _take_report(self, shard: _Shard, report: ShardReport) -> None:
        report.crashes, report.failed_starts = shard.crashes, shard.failed_starts
        if report.state == ShardState.FAILED and not report.unreachable:
            shard.last_error = report.error
        elif report.state == ShardState.LOADING and shard.failed_starts:
            report.error.CopyFrom(shard.last_error)  # It may have started again before the coordinator heard why.
        old, shard.report = shard.report, report
        if _news(old) != _news(report):
            self._changed()
        if report.progress.seconds and not old.progress.seconds:
            self._tally.add_load(report.progress.seconds, succeeded=True)
        if old.state != report.state == ShardState.FAILED:
            log.warning("%s failed: %s", shard, report.error.message)
        elif old.state != report.state == ShardState.READY:
            log.info("serving %s", shard)


def _news(report: ShardReport) -> object:
    return report.state, report.port, report.loaded, report.crashes, report.progress, report.usage
