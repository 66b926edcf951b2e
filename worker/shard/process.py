"""The entry point of an agent's child. It imports torch, waits as a spare, and does what it is told.

Measuring and profiling leave it a spare. A shard is the last thing that it does.
"""

import asyncio
import logging
import os
import socket
import sys
from typing import NoReturn

import tensorherd.worker.engine  # noqa: F401 - sets variables that transformers reads on import
from tensorherd.daemon import start_logging
from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.tasks import run_together
from tensorherd.v1.node_pb2 import ShardAssignment
from tensorherd.v1.shard_pb2 import DeviceList, Task, TaskReport
from tensorherd.wire.status import to_message
from tensorherd.worker.engine.profile import profile
from tensorherd.worker.engine.speed import measure
from tensorherd.worker.origins import open_model
from tensorherd.worker.pipe import Pipe
from tensorherd.worker.shard.compute import ComputeThread
from tensorherd.worker.shard.shard import Shard

log = logging.getLogger("tensorherd.worker.shard")


class _Child:
    def __init__(self, pipe: Pipe, settings: WorkerSettings) -> None:
        assert settings.threads
        self._pipe, self._settings = pipe, settings
        self._thread = ComputeThread(settings.threads)
        self._tasks: asyncio.Queue[Task] = asyncio.Queue()

    async def listen(self) -> None:
        """Ends when the agent does, however it died."""
        while task := await self._pipe.receive(Task):
            self._tasks.put_nowait(task)

    async def work(self) -> None:
        while True:
            task = await self._tasks.get()
            try:
                if task.HasField("shard"):
                    await self._run_shard(task.shard)
                self._pipe.send(await self._thread.submit(self._answer, task))
            except Exception as error:
                if not isinstance(error, TensorherdError):
                    log.exception("a shard process failed")
                    error = TensorherdError(f"{type(error).__name__}: {error}")
                self._pipe.send(TaskReport(error=to_message(error)))
                if task.HasField("shard"):
                    return

    def _answer(self, task: Task) -> TaskReport:
        if task.HasField("measure"):
            return TaskReport(measured=DeviceList(devices=measure([device.name for device in task.measure.devices])))
        return TaskReport(profile=profile(task.profile, open_model(task.profile, self._settings)))

    async def _run_shard(self, assignment: ShardAssignment) -> None:
        shard = Shard(assignment, self._settings, self._thread)

        async def follow() -> None:
            while True:
                shard.update((await self._tasks.get()).shard)

        await run_together(shard.run(lambda report: self._pipe.send(TaskReport(shard=report))), follow())


async def _main(descriptor: int, settings: WorkerSettings) -> NoReturn:
    child = _Child(await Pipe.over(socket.socket(fileno=descriptor)), settings)
    await run_together(child.listen(), child.work())
    os._exit(0)  # The compute thread cannot be interrupted.


if __name__ == "__main__":
    given = WorkerSettings.model_validate_json(sys.argv[2])
    start_logging(given.log_level)
    # The compute thread takes the GIL between kernels, and must not wait the default 5 ms for it.
    sys.setswitchinterval(0.0005)
    asyncio.run(_main(int(sys.argv[1]), given))
