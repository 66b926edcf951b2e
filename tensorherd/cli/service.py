"""Commands that put the daemons under systemd."""

import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tensorherd.cli.display import printable, save_login
from tensorherd.cli.flags import flags_of
from tensorherd.cli.systemd import Service, user_of
from tensorherd.errors import ConfigError
from tensorherd.files import write_private
from tensorherd.settings import CoordinatorSettings, WorkerSettings
from tensorherd.tokens import Token
from tensorherd.yamlfile import read_mapping

app = typer.Typer()
app.add_typer(commands := typer.Typer(no_args_is_help=True, help="Run the daemons under systemd."), name="service")
commands.add_typer(
    installing := typer.Typer(no_args_is_help=True, help="Write a daemon's unit and settings, and start it."),
    name="install",
)
_NOT_FOR_SERVICES = ("login", "exit_with_stdin")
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
    service = _service("coordinator", of_user, root)
    settings = _install(service, CoordinatorSettings, config, flags, run_as, root)
    if start and not root:
        _start(service)
        if (admin := service.state(settings) / "admin.token").exists():  # One that stands by has none yet.
            save_login(Token.given(admin))
            join = admin.with_name("join.token")
            shown = Token.given(join).encode() if sys.stdout.isatty() else "FILE"
            print(f"You are logged in. On each other host:\n\n    tensorherd service install worker --join {shown}\n")
            print(printable(f"That token is in {join}."))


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
    _install(service, WorkerSettings, config, flags, run_as, root)
    if start and not root:
        _start(service)


@commands.command()
def uninstall(
    daemon: Annotated[Literal["coordinator", "worker"], typer.Argument(help="Which of the two.")],
    of_user: OfUser = None,
) -> None:
    """Stop a daemon and remove its unit. Its state and settings stay."""
    service = _service(daemon, of_user, None)
    if not service.unit_file.exists():
        raise ConfigError(f"there is no {service.unit_file}")
    _systemctl(service, "disable", "--now", service.name)
    service.unit_file.unlink()
    _systemctl(service, "daemon-reload")
    print(printable(f"Removed {service.unit_file}."))


def _service(kind: str, of_user: bool | None, root: Path | None) -> Service:
    privileged = bool(root) or os.geteuid() == 0
    if of_user is False and not privileged:
        raise ConfigError("a system service needs root; use sudo, or leave out --system")
    return Service(kind, not privileged if of_user is None else of_user)


def _install(
    service: Service,
    declared: type[CoordinatorSettings | WorkerSettings],
    config: Path | None,
    flags: Mapping[str, Any],
    run_as: str | None,
    root: Path | None,
) -> CoordinatorSettings | WorkerSettings:
    """Nothing is written until everything has been checked."""
    import yaml

    def under_root(path: Path) -> Path:
        return root / path.relative_to("/") if root else path

    config_file, token_file = under_root(service.config_file), under_root(service.folder / "join.token")
    base = config or (config_file if config_file.exists() else None)
    settings, old = declared.load(flags, base, {}), read_mapping(base)[0] if base else {}
    paths = {key: str(value) for key, value in settings if isinstance(value, Path) and key in settings.model_fields_set}
    values = {**old, **flags, **paths}
    token = Token.given(values.pop("join")) if "join" in values else None
    joined = token or token_file.exists() or under_root(service.state(settings) / "identity.json").exists()
    if declared is WorkerSettings and not joined:
        raise ConfigError("this host has not joined a cluster yet; give --join TOKEN")
    run_as = run_as or user_of(under_root(service.unit_file))
    unit, owner = service.unit(settings, run_as), _account(run_as) if run_as and not root else None

    if config or not base or values != old:
        text = yaml.safe_dump(values, allow_unicode=True) if values else ""
        if config_file.exists():  # It may have comments.
            shutil.copy2(config_file, config_file.with_suffix(".yaml.old"))
        _write(config_file, f"# The keys are the flags of `tensorherd {service.kind}`.\n{text}", 0o644)
    if token:
        _write(token_file, f"{token.encode()}\n", 0o600)
    _write(under_root(service.unit_file), unit, 0o644)
    for folder in (Path(paths[key]) for key in ("dir", "job_dir") if key in paths):
        if owner and not folder.exists():  # systemd can only open a folder for writing that is there.
            folder.mkdir(0o700, parents=True)
            os.chown(folder, owner.pw_uid, owner.pw_gid)
    return settings


def _account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise ConfigError(f"--run-as: this host has no user {name!r}") from None


def _write(path: Path, text: str, mode: int) -> None:
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)  # Whatever the umask, the service's user must get in.
    write_private(path, text.encode())
    path.chmod(mode)
    print(printable(f"Wrote {path}."))


def _start(service: Service) -> None:
    _systemctl(service, "daemon-reload")
    _systemctl(service, "enable", service.name)
    log = f"journalctl{' --user' * service.of_user} -u {service.name}"
    try:
        _systemctl(service, "restart", service.name)
    except ConfigError:
        lines = subprocess.run([*log.split(), "-n", "20", "-o", "cat"], capture_output=True, text=True, check=False)
        causes = [line.removeprefix("error: ") for line in lines.stdout.splitlines() if line.startswith("error: ")]
        raise ConfigError(
            f"{service.name} does not start{''.join(f': {each}' for each in causes[-1:])}. See `{log}`."
        ) from None
    print(f"{service.name} runs. For its log: {log}")
    if service.of_user:
        print("To keep it running after you log out: loginctl enable-linger")


def _systemctl(service: Service, *arguments: str) -> None:
    command = ["systemctl", *["--user"] * service.of_user, *arguments]
    if not shutil.which("systemctl"):
        raise ConfigError(f"this host has no systemd; run `tensorherd {service.kind}` under its own supervisor")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ConfigError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")
