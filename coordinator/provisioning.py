"""Runs the coordinator's own `scale_out_command` to get a worker. No spec can choose or alter the command."""

import asyncio
import os
import shlex
import signal
import subprocess

from tensorherd.coordinator.events import Events
from tensorherd.settings import CoordinatorSettings


class Provisioner:
    def __init__(self, settings: CoordinatorSettings, events: Events) -> None:
        self._settings, self._events = settings, events
        self._runs: dict[str, asyncio.Task[None]] = {}

    def ask(self, deployment: str, reason: str) -> None:
        if self._settings.scale_out_command and deployment not in self._runs:
            self._runs[deployment] = task = asyncio.create_task(self._run(deployment, reason))
            task.add_done_callback(lambda _: self._runs.pop(deployment))

    def close(self) -> None:
        for task in self._runs.values():
            task.cancel()

    async def _run(self, deployment: str, reason: str) -> None:
        rest = asyncio.get_running_loop().time() + self._settings.scale_out_interval
        environment = {key: value for key, value in os.environ.items() if not key.startswith("TENSORHERD_")}
        environment |= {"TENSORHERD_DEPLOYMENT": deployment, "TENSORHERD_REASON": reason}
        self._events.add(deployment, "runs the scale-out command")
        try:
            command = shlex.split(self._settings.scale_out_command or "")
            process = await asyncio.create_subprocess_exec(
                *command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
            )
            try:
                async with asyncio.timeout_at(rest):
                    ending = f"exited with status {await process.wait()}"
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        except TimeoutError:
            ending = "took longer than scale_out_interval, and was killed"
        except OSError as error:
            ending = f"cannot be run: {error.strerror}"
        self._events.add(deployment, f"the scale-out command {ending}")
        await asyncio.sleep(rest - asyncio.get_running_loop().time())
