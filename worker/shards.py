"""Makes the shards that run match the assignment, and restarts those that die."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.states import ShardState
from tensorherd.store.tally import Tally
from tensorherd.v1.node_pb2 import ShardAssignment, ShardReport
from tensorherd.v1.shard_pb2 import Task
from tensorherd.wire.status import to_message
from tensorherd.worker.children import Child, Children

log = logging.getLogger(__name__)

SERVING_SHARE = 0.02


@dataclass
class _Shard:
    assignment: ShardAssignment
    report: ShardReport = field(default_factory=lambda: ShardReport(state=ShardState.PENDING))
    child: Child | None = None
    supervisor: asyncio.Task[None] = field(init=False)

    def __str__(self) -> str:
        layers = f"{self.assignment.first_layer}-{self.assignment.end_layer - 1}"
        return f"layers {layers} of {self.assignment.spec['name']} on {self.assignment.device}"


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
        failures = 0
        while True:
            log.info("loading %s", shard)
            try:
                shard.child = await self._children.start(Task(shard=shard.assignment))
                shard.child.tell(Task(shard=shard.assignment))  # It may have changed meanwhile.
                while True:
                    if self._take_report(shard, (await shard.child.report()).shard) == ShardState.READY:
                        failures = 0
            except TensorherdError as error:
                if not shard.report.progress.seconds:
                    self._tally.add_load(0, succeeded=False)
                self._take_report(shard, ShardReport(state=ShardState.FAILED, error=to_message(error)))
            finally:
                child, shard.child = shard.child, None
                if child:
                    await child.stop()
            await asyncio.sleep(self._settings.restart_delay * 2 ** min(failures, 6))
            failures += 1

    def _take_report(self, shard: _Shard, report: ShardReport) -> str | None:
        """Return the shard's state if it has changed."""
        old, shard.report = shard.report, report
        if (old.state, old.port, old.progress, old.usage) != (report.state, report.port, report.progress, report.usage):
            self._changed()
        if report.progress.seconds and not old.progress.seconds:
            self._tally.add_load(report.progress.seconds, succeeded=True)
        if old.state == report.state:
            return None
        if report.state == ShardState.FAILED:
            log.warning("%s failed: %s", shard, report.error.message)
        elif report.state == ShardState.READY:
            log.info("serving %s", shard)
        return report.state
