"""Commands that run daemons."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorherd.cli.display import save_login
from tensorherd.cli.flags import flags_of
from tensorherd.errors import ConfigError
from tensorherd.settings import HTTP_PORT, CoordinatorSettings, WorkerSettings, state_home

app = typer.Typer()
_UPS_OWN = ("dir", "name", "join", "listen", "advertise", "coordinator")
"""The variables that `up` does not pass on, since each of its daemons needs its own value."""
_STORAGE = "dir$|etcd|cluster_key$"
Config = Annotated[Path | None, typer.Option(help="A YAML file with the same keys as the flags.")]


@app.command()
@flags_of(CoordinatorSettings)
def coordinator(config: Config = None, **flags: Any) -> None:
    """Run the coordinator. Each flag is also a TENSORHERD_* variable and a key of the config file."""
    settings = CoordinatorSettings.load(flags, config, os.environ)
    from tensorherd.coordinator.daemon import run_coordinator

    run_coordinator(settings)


@app.command()
@flags_of(CoordinatorSettings, without=[key for key in CoordinatorSettings.model_fields if not re.match(_STORAGE, key)])
def restore(
    file: Annotated[Path, typer.Argument(help="From `tensorherd backup`.")],
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Call the workers to a new address. Leave it out for a drill.")
    ] = False,
    config: Config = None,
    **flags: Any,
) -> None:
    """Fill an empty directory or etcd from a backup.

    Stop the old coordinator first, and start the new one afterwards.
    """
    settings = CoordinatorSettings.load(flags, config, os.environ)
    from tensorherd.coordinator.restoring import restore

    restore(file, settings, take_over=take_over)
    print("Restored. Start the coordinator; once its catalog looks right, run `tensorherd weights collect`.")


@app.command()
@flags_of(WorkerSettings)
def worker(config: Config = None, **flags: Any) -> None:
    """Run a worker. Each flag is also a TENSORHERD_* variable and a key of the config file."""
    settings = WorkerSettings.load(flags, config, os.environ)
    from tensorherd.worker.daemon import run_worker

    run_worker(settings)


@app.command()
def up(
    workers: Annotated[int, typer.Option(min=1, help="How many workers.")] = 1,
    dir: Annotated[Path | None, typer.Option(help="Where state and logs are kept, for the next time too.")] = None,
    share: Annotated[Path | None, typer.Option(help="A directory whose folders can be deployed as share:NAME.")] = None,
    memory: Annotated[str | None, typer.Option(help="Each worker's budget.")] = None,
) -> None:
    """Run a whole cluster on this machine, until Ctrl-C.

    It logs this user in. The TENSORHERD_* variables of both daemons apply.
    """
    from tensorherd.local import LocalCluster
    from tensorherd.tokens import Token
    from tensorherd.wire.server import check_free

    for number in (signal.SIGINT, signal.SIGTERM):  # A shell starts background jobs with the first ignored.
        signal.signal(number, signal.default_int_handler)
    flags: dict[str, Any] = {key: value for key, value in {"share": share, "memory": memory}.items() if value}
    settings, coordinating = (
        {key: value for key, value in declared.variables(os.environ).items() if key not in _UPS_OWN}
        for declared in (WorkerSettings, CoordinatorSettings)
    )
    with contextlib.suppress(ConfigError):  # Otherwise it takes any free port.
        coordinating.setdefault("http", f"127.0.0.1:{check_free('127.0.0.1', range(HTTP_PORT, HTTP_PORT + 1))}")
    print("Starting the daemons. The first time, they compile their kernels, which can take a minute...", flush=True)
    with (
        contextlib.suppress(KeyboardInterrupt),
        LocalCluster(workers, dir=dir or state_home("up"), coordinator=coordinating, **settings | flags) as local,
    ):
        save_login(Token.parse(local.token))
        if url := local.url:
            print(f"The APIs and the dashboard are at {url}")
        print(f"Ready, with logs in {local.dir}. In another terminal: tensorherd deploy MODEL", flush=True)
        while True:
            local.check()
            time.sleep(0.5)
