"""Makes the jobs that run match the assignment."""

import asyncio
import json
import logging
import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

from tensorherd.errors import ConfigError, TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.tasks import in_thread
from tensorherd.training import JobSpec
from tensorherd.v1.job_pb2 import Exit, JobAssignment, JobReport, LogLine, LogLines, LogRequest
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.weights.source import Source
from tensorherd.wire.server import check_free
from tensorherd.worker.jobs import folders, logs, variables

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Run:
    """One generation of a job."""

    assignment: JobAssignment
    report: JobReport
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    stopping: bool = False
    task: asyncio.Task[None] = field(init=False)


class Launcher:
    def __init__(
        self, settings: WorkerSettings, open_files: Callable[[PinnedModel], Source], changed: Callable[[], None]
    ) -> None:
        self._settings, self._open_files, self._changed = settings, open_files, changed
        self._runs: dict[str, _Run] = {}
        self._assigned: Mapping[str, JobAssignment] = {}

    @property
    def reports(self) -> dict[str, JobReport]:
        return {key: run.report for key, run in self._runs.items()}

    def obey(self, assigned: Mapping[str, JobAssignment]) -> None:
        """Whatever a coordinator says, only a worker with the role runs a job."""
        self._assigned = assigned = assigned if "jobs" in self._settings.role else {}
        for key, run in self._runs.items():
            if key in assigned and assigned[key].generation == run.assignment.generation:
                run.assignment = assigned[key]
                run.changed.set()
            elif not run.stopping:
                run.stopping = True
                run.task.cancel()
        for key in assigned.keys() - self._runs.keys():
            run = self._runs[key] = _Run(assigned[key], JobReport(generation=assigned[key].generation))
            run.task = asyncio.create_task(self._keep(key, run))
            run.task.add_done_callback(lambda _, key=key: self._forget(key))  # type: ignore[misc]

    async def close(self) -> None:
        self.obey({})
        await asyncio.gather(*(run.task for run in self._runs.values()), return_exceptions=True)

    async def logs(self, asked: LogRequest) -> AsyncIterator[LogLines]:
        batches = logs.read(folders.folder_of(self._settings, os.path.basename(asked.job)) / "logs", asked.cursors[""])  # noqa: PTH119
        while batch := await asyncio.to_thread(next, batches, None):
            yield LogLines(
                lines=(LogLine(restarts=each[0], rank=each[1], text=each[2]) for each in batch[0]), cursor=batch[1]
            )

    def _forget(self, key: str) -> None:
        del self._runs[key]
        self.obey(self._assigned)
        self._changed()

    async def _keep(self, key: str, run: _Run) -> None:
        try:
            if run.assignment.master_port:  # It was started before this agent was.
                run.report.lost = True
            else:
                await self._run(key, run, JobSpec.from_struct(run.assignment.spec))
        except Exception as error:  # A task that ended would be started again at once.
            if not isinstance(error, TensorherdError | OSError):
                log.exception("a job could not be run")
            run.report.error = str(error)[:1000]
        self._changed()
        await asyncio.Event().wait()

    async def _run(self, key: str, run: _Run, spec: JobSpec) -> None:
        settings, folder, user = (
            self._settings,
            folders.folder_of(self._settings, key),
            folders.job_user(self._settings),
        )
        await in_thread(lambda: folders.unpack(settings, key, self._open_files(run.assignment.files), list(self._runs)))
        own, options, program = variables.inherited(), dict[str, object](cwd=str(folder / "work")), spec.command[0]
        if user:
            own = {
                name: value for name, value in own.items() if name not in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")
            }
            own |= {"HOME": user.pw_dir, "USER": user.pw_name}
            options |= {
                "user": user.pw_uid,
                "group": user.pw_gid,
                "extra_groups": os.getgrouplist(user.pw_name, user.pw_gid),
            }
        if not shutil.which(
            folder / "work" / program if "/" in program else program, path=spec.env.get("PATH", own["PATH"])
        ):
            raise ConfigError(f"there is no program {program[:200]!r}")
        # The last of the range, which shards are the least likely to take before the job has.
        promised = {each.report.port for each in self._runs.values() if each.report.port}
        if not (ports := [port for port in reversed(settings.port_range) if port not in promised]):
            raise ConfigError("other jobs have all of the worker's --ports")
        run.report.port = check_free(settings.listen.host, ports)
        self._changed()
        while not (run.assignment.master_port and run.assignment.master_host):
            run.changed.clear()
            await run.changed.wait()
        first = run.assignment.node_rank * spec.procs_per_node
        ranks = [(first + at, variables.for_rank(run.assignment, spec, at, own)) for at in range(spec.procs_per_node)]
        log.info("starting the job %s in %s", spec.name, folder / "work")
        orders = {"command": spec.command, "ranks": ranks, "options": options, "logs": str(folder / "logs")}
        await self._watch(run, orders | {"restarts": run.assignment.restarts})

    async def _watch(self, run: _Run, orders: dict[str, object]) -> None:
        pipe, module = asyncio.subprocess.PIPE, "tensorherd.worker.jobs.warden"
        warden = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            module,
            stdin=pipe,
            stdout=pipe,
            env=variables.inherited(),
            start_new_session=True,
        )
        assert warden.stdin and warden.stdout
        try:
            warden.stdin.write(json.dumps(orders).encode() + b"\n")
            async for line in warden.stdout:
                if isinstance(said := json.loads(line), str):
                    run.report.error = said
                else:
                    run.report.exits[said[0]].CopyFrom(Exit(code=said[1], time=said[2]))
                self._changed()
            run.report.lost = True
        finally:
            warden.stdin.close()
            await warden.wait()
