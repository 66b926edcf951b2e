"""The agent's child processes.

Importing torch and transformers takes seconds and hundreds of megabytes. So one warm process imports them, and does
nothing else: it starts no thread and touches neither gRPC nor a GPU. Children are forks of it, and share its pages.
"""

import asyncio
import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import sys
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess

import psutil

from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.tasks import in_thread
from tensorherd.v1.node_pb2 import Peer
from tensorherd.v1.shard_pb2 import Task, TaskReport
from tensorherd.wire.status import from_message
from tensorherd.worker.output import SEE_LOGS, Output, Postmortems
from tensorherd.worker.pipe import Pipe

STACKS_SECONDS = 0.1


def _enter(*arguments: object) -> None:
    importlib.import_module("tensorherd.worker.shard.process").main(*arguments)


class Child:
    def __init__(self, process: BaseProcess, pipe: Pipe, output: Output) -> None:
        self._process, self._pipe, self.output = process, pipe, output

    async def show_stacks(self) -> None:
        """Have it print where each of its threads stands."""
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGUSR1)
            await asyncio.sleep(STACKS_SECONDS)

    def tell(self, task: Task) -> None:
        self._pipe.send(task)

    async def report(self) -> TaskReport:
        """The next report. Raises the error that the child reported, or how it died."""
        report = await self._pipe.receive(TaskReport)
        if report is None:
            code = await self._exit_code()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            cause = ", perhaps for lack of memory" * (code == -signal.SIGKILL)
            raise TensorherdError(f"the process that runs the model {how}{cause}{SEE_LOGS}")
        if report.HasField("error"):
            raise from_message(report.error)
        return report

    async def stop(self) -> None:
        """A child keeps nothing that would need saving."""
        self._process.kill()
        self._pipe.close()
        await self._exit_code()
        self._process.close()

    async def _exit_code(self) -> int:
        while (code := self._process.exitcode) is None:  # noqa: ASYNC110 - a thread's join could outlive `close`
            await asyncio.sleep(0.005)
        return code


class Children:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings.model_copy(update={"join": None})
        self.agent = Peer()
        """Where children read models."""
        self.postmortems = Postmortems()
        self.asking = 0
        """Children at work on a task that is no shard."""
        for name in [name for name in os.environ if name.startswith("TENSORHERD_")]:
            del os.environ[name]
        os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), str(settings.threads))
        os.environ |= {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
        os.environ.setdefault("MALLOC_ARENA_MAX", "1")  # Or each thread that reads weights keeps a heap of its own.
        # Apple's frameworks do not survive a fork.
        self._context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        self._context.set_forkserver_preload(["tensorherd.worker.shard.warm"])

    async def start(self, task: Task) -> Child:
        (ours, theirs), (heard, spoken) = socket.socketpair(), socket.socketpair()
        output, pipe = Output(heard), await Pipe.over(ours)
        process = self._context.Process(target=_enter, args=(theirs, spoken, self._settings), daemon=True)  # type: ignore[attr-defined]
        try:
            await in_thread(_start, process, theirs, spoken)
        except BaseException:
            pipe.close()
            raise
        task.agent.CopyFrom(self.agent)
        pipe.send(task)
        return Child(process, pipe, output)

    async def ask(self, task: Task) -> TaskReport:
        child = await self.start(task)
        self.asking += 1
        try:
            return await child.report()
        except TensorherdError as error:
            self.postmortems.add(
                task.profile.origin or task.describe.origin, "the check before placing", error, child.output
            )
            raise
        finally:
            self.asking -= 1
            await child.stop()


def end_descendants() -> None:
    """The warm process would notice that the agent has gone only once it has imported everything."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _start(process: BaseProcess, theirs: socket.socket, spoken: socket.socket) -> None:
    # Ctrl-C is the agent's to handle. The warm process inherits this thread's mask, which the tracker's start clears.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with theirs, spoken:
        try:
            process.start()
        except (OSError, EOFError) as error:
            raise TensorherdError(f"cannot start a process with torch ({error!r}); see the worker's log") from None
