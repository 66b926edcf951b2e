"""An agent's child, which does one task: it measures, describes or profiles a model, or runs a shard."""

import asyncio
import faulthandler
import logging
import multiprocessing
import os
import signal
import socket
import sys
from typing import NoReturn

import tensorherd.worker.engine  # noqa: F401 - sets variables that transformers reads on import
from tensorherd.daemon import start_logging
from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.tasks import run_together
from tensorherd.v1.shard_pb2 import DeviceList, Task, TaskReport
from tensorherd.weights import pickles
from tensorherd.weights.checkpoint import Layout
from tensorherd.wire.status import to_message
from tensorherd.worker.engine.proving.profile import profile
from tensorherd.worker.engine.speed import measure
from tensorherd.worker.output import SEE_LOGS
from tensorherd.worker.parameters.shard import ParameterShard
from tensorherd.worker.pipe import Pipe
from tensorherd.worker.shard.shard import Shard
from tensorherd.worker.shard.threads import ComputeThread
from tensorherd.worker.shard.weights import AgentSource
from tensorherd.worker.store.origins import describe, open_origin

log = logging.getLogger(__name__)


def main(end: socket.socket, output: socket.socket, settings: WorkerSettings) -> None:
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # Under any other method, the locks that numba and tqdm make would outlive a killed process as named semaphores.
    multiprocessing.set_start_method("fork", force=True)
    start_logging(settings.log_level, captured=True)
    # The compute thread takes the GIL between kernels, and must not wait the default 5 ms for it.
    sys.setswitchinterval(0.0005)
    asyncio.run(_serve(end, settings))


async def _serve(end: socket.socket, settings: WorkerSettings) -> NoReturn:
    pipe = await Pipe.over(end)
    try:
        if task := await pipe.receive(Task):
            await _do(task, pipe, settings)
    except Exception as error:
        if not isinstance(error, TensorherdError):
            log.exception("a shard process failed")
            error = TensorherdError(f"{type(error).__name__}: {error}{SEE_LOGS}")
        pipe.send(TaskReport(error=to_message(error)))
    os._exit(0)  # The compute thread cannot be interrupted.


async def _do(task: Task, pipe: Pipe, settings: WorkerSettings) -> None:
    """Ends when the agent does, however it died."""
    assert settings.threads
    thread = ComputeThread(settings.threads)
    kind: type[Shard | ParameterShard] = ParameterShard if task.shard.HasField("parameters") else Shard
    shard = kind(task.shard, task.agent, settings, thread) if task.HasField("shard") else None

    async def follow() -> None:
        while (update := await pipe.receive(Task)) and shard:
            shard.update(update.shard)

    async def answer() -> None:
        pipe.send(await thread.submit(_answer, task, settings))
        await asyncio.Event().wait()

    await run_together(follow(), shard.run(lambda report: pipe.send(TaskReport(shard=report))) if shard else answer())


def _answer(task: Task, settings: WorkerSettings) -> TaskReport:
    if task.HasField("measure"):
        return TaskReport(measured=DeviceList(devices=measure([device.name for device in task.measure.devices])))
    if task.HasField("describe"):
        layout = Layout(open_origin(task.describe, settings))
        return TaskReport(described=describe(task.describe, layout, pickles.header))
    source = AgentSource(task.profile, task.agent, settings, cache=True)
    return TaskReport(profile=profile(task.profile, source, source.manifest.runs))
