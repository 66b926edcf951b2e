"""Commands that put the daemons under systemd."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tensorherd.cli.display import printable, save_login
from tensorherd.cli.flags import flags_of
from tensorherd.cli.installation import Installation, check_systemd, systemctl
from tensorherd.cli.systemd import Service
from tensorherd.errors import ConfigError, PermissionDenied, TensorherdError
from tensorherd.settings import CoordinatorSettings, WorkerSettings
from tensorherd.tokens import Token

app = typer.Typer()
app.add_typer(commands := typer.Typer(no_args_is_help=True, help="Run the daemons under systemd."), name="service")
commands.add_typer(
    installing := typer.Typer(no_args_is_help=True, help="Write a daemon's unit and settings, and start it."),
    name="install",
)
_NOT_FOR_SERVICES = ("login", "exit_with_stdin", "rejoin")
Config = Annotated[Path | None, typer.Option(help="Settings in YAML, in place of those that the service has now.")]
OfUser = Annotated[
    bool | None, typer.Option("--user/--system", help="Whose systemd runs it. By default, the system's for root.")
]
RunAs = Annotated[
    str | None,
    typer.Option(metavar="USER", help="For a system service. By default as before, or a user that systemd makes."),
]
Start = Annotated[bool, typer.Option(help="Enable it, and start it anew.")]
Root = Annotated[Path | None, typer.Option(help="Only write the files, under this folder, as for an image.")]


@installing.command()
@flags_of(CoordinatorSettings, without=_NOT_FOR_SERVICES)
def coordinator(
    config: Config = None,
    of_user: OfUser = None,
    run_as: RunAs = None,
    start: Start = True,
    root: Root = None,
    **flags: Any,
) -> None:
    """Install the coordinator, and log in to it.

    Flags are added to the settings that it has. Run this again after an upgrade.
    """
    service, starts = _service("coordinator", of_user, root), start and not root
    installation = _install(service, Installation(service, CoordinatorSettings, (config, flags), run_as, root), starts)
    if not starts:
        return
    admin, join = (service.state(installation.settings) / f"{scope}.token" for scope in ("admin", "join"))
    if token := _if_valid(admin):
        save_login(token)
        print("You are logged in.")
    else:  # It stands by, or that token was revoked.
        print("To log in, run `tensorherd login TOKEN`.")
    if token := _if_valid(join):
        shown = token.encode() if sys.stdout.isatty() else "TOKEN"  # Anything but a terminal may be a log.
        print(
            printable(
                f"With the token in {join}, on each host:\n\n    tensorherd service install worker --join {shown}\n"
            )
        )
    else:
        print("To join a worker, make a token with `tensorherd token create NAME --scope join`.")


@installing.command()
@flags_of(WorkerSettings, without=_NOT_FOR_SERVICES)
def worker(
    config: Config = None,
    of_user: OfUser = None,
    run_as: RunAs = None,
    start: Start = True,
    root: Root = None,
    **flags: Any,
) -> None:
    """Install a worker.

    Flags are added to the settings that it has. Run this again after an upgrade.
    """
    service = _service("worker", of_user, root)
    _install(service, Installation(service, WorkerSettings, (config, flags), run_as, root), start and not root)


@commands.command()
def uninstall(
    daemon: Annotated[Literal["coordinator", "worker"], typer.Argument(help="Which of the two.")],
    of_user: OfUser = None,
) -> None:
    """Stop a daemon and remove its unit. Its state and settings stay."""
    service = _service(daemon, of_user, None)
    if not service.unit_file.exists():
        raise ConfigError(f"there is no {service.unit_file}")
    systemctl(service, "disable", "--now", service.name)
    service.unit_file.unlink()
    systemctl(service, "daemon-reload")
    print(printable(f"Removed {service.unit_file}."))


def _service(kind: str, of_user: bool | None, root: Path | None) -> Service:
    privileged = bool(root) or os.geteuid() == 0
    if of_user is False and not privileged:
        raise ConfigError("a system service needs root; use sudo, or leave out --system")
    return Service(kind, not privileged if of_user is None else of_user)


def _install(service: Service, installation: Installation, starts: bool) -> Installation:
    if starts:
        check_systemd(service)
    before = installation.write()
    if starts:
        installation.start(before)
    return installation


def _if_valid(file: Path) -> Token | None:
    from tensorherd.client.blocking import Client

    try:
        with contextlib.suppress(PermissionDenied), Client(file, timeout=5) as client:
            client.identify()
        return Token.given(file)
    except TensorherdError:
        return None
