"""The agent's child processes. Importing torch takes seconds, so one is kept ready."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.v1.shard_pb2 import Task, TaskReport
from tensorherd.wire.status import from_message
from tensorherd.worker.pipe import Pipe

_AGENT_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_", "TENSORHERD_")


class Child:
    def __init__(self, process: subprocess.Popen[bytes], pipe: Pipe) -> None:
        self._process, self._pipe = process, pipe

    @classmethod
    async def start(cls, settings: WorkerSettings) -> "Child":
        ours, theirs = socket.socketpair()
        pipe = await Pipe.over(ours)
        command = ["-P", "-m", "tensorherd.worker.shard.process", str(theirs.fileno())]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_AGENT_ONLY)}
        threads = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), str(settings.threads))
        with theirs:
            process = subprocess.Popen(  # noqa: ASYNC220 - it returns at once, and leaves no moment to be cancelled in
                [sys.executable, *command, settings.model_dump_json(exclude={"join"})],
                env=environment | threads | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        return cls(process, pipe)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def tell(self, task: Task) -> None:
        self._pipe.send(task)

    async def report(self) -> TaskReport:
        """The next report. Raises the error that the child reported, or how it died."""
        report = await self._pipe.receive(TaskReport)
        if report is None:
            code = await asyncio.to_thread(self._process.wait)
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise TensorherdError(
                f"the process that runs models {how}" + ", perhaps for lack of memory" * (code == -signal.SIGKILL)
            )
        if report.HasField("error"):
            raise from_message(report.error)
        return report

    async def stop(self) -> None:
        """A child keeps nothing that would need saving."""
        self._process.kill()
        self._pipe.close()
        await asyncio.to_thread(self._process.wait)


class Children:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._spares: list[Child] = []
        self._asking = asyncio.Lock()

    async def take(self) -> Child:
        while self._spares:
            if (spare := self._spares.pop()).alive:
                return spare
            await spare.stop()
        return await Child.start(self._settings)

    async def replenish(self) -> None:
        if self._settings.spare and not self._spares:
            self._spares.append(await Child.start(self._settings))

    async def ask(self, task: Task) -> TaskReport:
        """Have a spare do a task that leaves it a spare. A process that has touched a GPU would keep memory on it."""
        async with self._asking:
            child, reusable = await self.take(), False
            try:
                child.tell(task)
                report = await child.report()
                reusable = all(device.name == "cpu" for device in report.measured.devices)
                return report
            except TensorherdError:
                reusable = child.alive
                raise
            finally:
                if reusable:
                    await self.close()
                    self._spares.append(child)
                else:
                    await child.stop()

    async def close(self) -> None:
        while self._spares:
            with contextlib.suppress(OSError):
                await self._spares.pop().stop()
