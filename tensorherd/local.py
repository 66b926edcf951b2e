"""A whole cluster on this machine."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from tensorherd.client.blocking import Client
from tensorherd.errors import ConfigError, InvalidRequest
from tensorherd.files import make_directory
from tensorherd.settings import CoordinatorSettings, Role, WorkerSettings
from tensorherd.tokens import Token
from tensorherd.units import Address
from tensorherd.v1.cluster_pb2 import NodeStatus
from tensorherd.worker.hardware import usable_cores

POLL_SECONDS = 0.05


@dataclass
class Daemon:
    """One daemon's process. It stops when the process that started it does."""

    kind: str
    dir: Path
    settings: dict[str, Any]
    launcher: Sequence[str] = ()
    """A command that runs it, such as `taskset -c 0`."""

    def start(self) -> None:
        self.settings = json.loads(json.dumps(self.settings, default=str))
        (CoordinatorSettings if self.kind == "coordinator" else WorkerSettings).parse(self.settings, error=ConfigError)
        make_directory(self.dir)
        config = self.dir / "config.yaml"
        written = {**self.settings, "dir": str(self.dir), "exit_with_stdin": True}
        config.write_text(json.dumps(written, ensure_ascii=False), "utf-8")  # YAML has no surrogate pairs.
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.launcher, sys.executable, "-P", "-m", "tensorherd", self.kind, "--config", config],
                env={name: value for name, value in os.environ.items() if not name.startswith("TENSORHERD_")},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self) -> Path:
        return self.dir / "log"

    def check(self) -> None:
        if self.process.poll() is not None:
            lines = self.log.read_text(errors="replace").splitlines() or [""]
            last = next((line for line in reversed(lines[-20:]) if line.startswith("error: ")), lines[-1])
            raise ConfigError(f"{self.dir.name} stopped: {last.removeprefix('error: ')}")

    def stop(self) -> None:
        """At once. SIGTERM would drain a worker first."""
        self.process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=10)
        self.process.kill()
        self.process.wait()


def _is_up(node: NodeStatus) -> bool:
    return bool(node.devices or {*node.roles} == {"store"})


class LocalCluster:
    """A coordinator and workers named worker-1, worker-2 and so on, as real daemons on loopback.

    `workers` is a count, or each one's own settings. Other keywords are settings for them all, such as `share` or
    `memory`. With a `dir` the cluster outlasts this object; without, it lives in a temporary one.
    """

    def __init__(
        self,
        workers: int | Sequence[Mapping[str, Any]] = 2,
        *,
        dir: str | os.PathLike[str] | None = None,
        coordinator: Mapping[str, Any] | None = None,
        timeout: float = 180,
        **settings: Any,
    ) -> None:
        if not isinstance(workers, list | tuple) and not (isinstance(workers, int) and 0 <= workers <= 256):
            raise InvalidRequest(f"workers must be a number from 0 to 256, or a list of settings, not {workers!r}")
        each = [{}] * workers if isinstance(workers, int) else workers
        self._temporary, self._timeout = dir is None, timeout
        self.dir = Path(tempfile.mkdtemp(prefix="tensorherd-") if dir is None else dir).absolute()
        threads = max(usable_cores() // max(len(each), 1), 1)
        self._common = {"listen": "127.0.0.1:0", "threads": threads, "role": get_args(Role), **settings}
        self.workers: dict[str, Daemon] = {}
        self._daemons: list[Daemon] = []
        try:
            self._start_coordinator(coordinator or {})
            for own in each:
                self.add_worker(wait=False, **own)
            self.wait_for_workers()
        except BaseException:
            self.close()
            raise

    @property
    def url(self) -> str:
        """Of the HTTP port. It may change when the coordinator is started again."""
        with Client(self.token) as client:
            return client.status().http_url

    def add_worker(self, *, wait: bool = True, launcher: Sequence[str] = (), **settings: Any) -> Daemon:
        name = settings.setdefault("name", f"worker-{len(self.workers) + 1}")
        # The admin token can join too, and does not expire under a cluster that is started again next week.
        joining = {"join": self.coordinator.dir / "admin.token"}
        self.workers[name] = self._start(Daemon("worker", self.dir / name, self._common | joining | settings, launcher))
        if wait:
            self.wait_for_workers()
        return self.workers[name]

    def wait_for_workers(self) -> None:
        """Until each has joined and measured its devices."""
        with Client(self.token) as client:
            self._wait(lambda: self.workers.keys() <= {node.name for node in client.status().nodes if _is_up(node)})

    def check(self) -> None:
        """Raise if a daemon has stopped."""
        for daemon in self._daemons:
            daemon.check()

    def close(self) -> None:
        while self._daemons:
            self._daemons.pop().stop()
        if self._temporary:
            shutil.rmtree(self.dir, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_coordinator(self, settings: Mapping[str, Any]) -> None:
        token_file = self.dir / "coordinator" / "admin.token"
        make_directory(token_file.parent)
        before = token_file.stat().st_ino if token_file.exists() else None
        listen = str(Token.given(token_file).addresses[0]) if before else "127.0.0.1:0"
        defaults: dict[str, Any] = {"listen": listen, "http": "127.0.0.1:0", "login": False}
        launcher = (own := {**defaults, **settings}).pop("launcher", ())
        self.coordinator = self._start(Daemon("coordinator", token_file.parent, own, launcher))
        self._wait(lambda: token_file.exists() and token_file.stat().st_ino != before)
        token = Token.given(token_file)
        self.token = token.encode()
        """The admin token."""
        if str(own["listen"]).endswith(":0"):  # Workers know it by this port from now on.
            self.coordinator.settings["listen"] = str(
                Address.parse(own["listen"])._replace(port=token.addresses[0].port)
            )

    def _start(self, daemon: Daemon) -> Daemon:
        daemon.start()
        self._daemons.append(daemon)
        return daemon

    def _wait(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        while not done():
            self.check()
            if time.monotonic() > deadline:
                raise ConfigError(f"the cluster did not start within {self._timeout:g} s; its logs are in {self.dir}")
            time.sleep(POLL_SECONDS)
