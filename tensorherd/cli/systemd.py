"""Fits the units in `deploy/` to one installation."""

import os
import stat
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tensorherd
from tensorherd.errors import ConfigError
from tensorherd.settings import CoordinatorSettings, WorkerSettings
from tensorherd.tokens import login_path

PACKAGE = Path(tensorherd.__file__).parent
_SANDBOX = ("Protect", "Private", "Restrict", "SystemCall", "Capability", "Lock", "Dynamic", "State", "Cache")
"""How the names of the directives start that only the system's manager can carry out."""
_CHANGING_USER = "CAP_SETUID CAP_SETGID CAP_CHOWN CAP_KILL CAP_DAC_OVERRIDE CAP_FOWNER"
Edits = Mapping[str, Sequence[str]]
"""The values that take the place of each directive's."""


@dataclass(frozen=True)
class Service:
    """One daemon under the system's manager, or under this user's own."""

    kind: str
    of_user: bool

    @property
    def name(self) -> str:
        return f"tensorherd-{self.kind}.service"

    @property
    def folder(self) -> Path:
        """Of its settings and its join token."""
        return login_path().parent if self.of_user else Path("/etc/tensorherd")

    @property
    def unit_file(self) -> Path:
        return (self.folder.parent / "systemd/user" if self.of_user else Path("/etc/systemd/system")) / self.name

    @property
    def config_file(self) -> Path:
        return self.folder / f"{self.kind}.yaml"

    def state(self, settings: CoordinatorSettings | WorkerSettings) -> Path:
        own = self.of_user or "dir" in settings.model_fields_set
        return settings.dir if own else Path(f"/var/lib/tensorherd-{self.kind}")

    def unit(self, settings: CoordinatorSettings | WorkerSettings, run_as: str | None) -> str:
        template = (PACKAGE / "deploy" / self.name).read_text()
        command = [sys.executable, "-P", "-m", "tensorherd", self.kind, "--config", self.config_file]
        arguments = [*(_quoted(each).replace("$", "$$") for each in (*command, "--dir", self.state(settings)))]
        environment = [_quoted(f"PATH={Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin")]
        if isinstance(settings, WorkerSettings):
            arguments.append("--join ${CREDENTIALS_DIRECTORY}/join.token")
            edits = {
                "LoadCredential": [f"join.token:{_escaped(self.folder / 'join.token')}"],
                "EnvironmentFile": [f"-{_escaped(self.folder / 'worker.env')}"],
            }
            environment += ["HOME=%C/tensorherd-worker NUMBA_CACHE_DIR=%C/tensorherd-worker/kernels"] * (
                not self.of_user
            )
        else:
            private = {} if self.of_user else _private_files(settings)
            arguments += [f"--{key.replace('_', '-')} ${{CREDENTIALS_DIRECTORY}}/{key}" for key in private]
            arguments.append("--no-login")
            edits = {
                "LoadCredential": [f"{key}:{_escaped(path)}" for key, path in private.items()],
                "SetCredential": ["ca_key:used"] * ("ca_key" in private),  # For when that file has been put away.
            }
        edits |= {"ExecStart": [" ".join(arguments)], "Environment": environment}
        if self.of_user:
            return _edited(template, {**edits, **_as_own_user(template, settings, run_as)})
        return _edited(template, {**edits, **_as_system_user(settings, run_as)})


def user_of(unit_file: Path) -> str | None:
    lines = unit_file.read_text().splitlines() if unit_file.exists() else []
    return next((line.removeprefix("User=") for line in lines if line.startswith("User=")), None)


def _as_own_user(template: str, settings: CoordinatorSettings | WorkerSettings, run_as: str | None) -> Edits:
    if run_as or getattr(settings, "job_user", None):
        raise ConfigError("--run-as and --job-user need a system service; run this as root")
    sandbox = [line.partition("=")[0] for line in template.splitlines() if line.startswith(_SANDBOX)]
    return {**{key: [] for key in (*sandbox, "Wants", "After")}, "WantedBy": ["default.target"]}


def _as_system_user(settings: CoordinatorSettings | WorkerSettings, run_as: str | None) -> Edits:
    written = [getattr(settings, key) for key in ("dir", "job_dir") if key in settings.model_fields_set]
    installed = [Path(sys.executable), Path(sys.executable).resolve(), Path(sysconfig.get_path("platlib")), PACKAGE]
    read = [*installed, *filter(None, [getattr(settings, "share", None)])]
    edits: dict[str, Sequence[str]] = {"ReadWritePaths": [_quoted(path) for path in written]}
    if any(path.is_relative_to(home) for path in (*read, *written) for home in ("/home", "/root")):
        edits["ProtectHome"] = ["read-only"]
    if temporary := [path for path in (*read, *written) if any(map(path.is_relative_to, ("/tmp", "/var/tmp")))]:
        raise ConfigError(f"a service has a /tmp of its own, and would not see {temporary[0]}; move that")
    if getattr(settings, "job_user", None):
        if run_as != "root":
            raise ConfigError("--job-user needs --run-as root, since only root can run a job as another user")
        edits["CapabilityBoundingSet"] = [_CHANGING_USER]
    if run_as:
        return {**edits, "DynamicUser": [], "User": [_escaped(run_as)]}
    if written:
        raise ConfigError(
            f"a service's user is made anew at each start, and cannot own {written[0]}; add --run-as USER"
        )
    if closed := next(filter(None, map(_closed_to_others, read)), None):
        raise ConfigError(
            f"the service's own user could not read {closed}, which it needs; install tensorherd in /opt with the "
            "system's Python, or add --run-as USER"
        )
    return edits


def _private_files(settings: CoordinatorSettings) -> dict[str, Path]:
    """Keys that the service's user cannot read. systemd hands it copies."""
    files = {key: value for key, value in settings if isinstance(value, Path) and os.path.isfile(value)}  # noqa: PTH113
    return {key: path for key, path in files.items() if _closed_to_others(path)}


def _closed_to_others(path: Path) -> Path | None:
    needs = [*((each, stat.S_IXOTH) for each in reversed(path.parents)), (path, stat.S_IROTH)]
    return next((each for each, bit in needs if each.exists() and not each.stat().st_mode & bit), None)


def _edited(template: str, edits: Edits) -> str:
    """A directive that the template lacks goes at the end of [Service]. The template's comments would mislead."""
    lines = [line for line in template.splitlines() if line and not line.startswith("#")]
    keys = [line.partition("=")[0] for line in lines]
    made = [
        "# Written by `tensorherd service install`, which replaces it. Use `systemctl edit` for changes of your own."
    ]
    for at, (key, line) in enumerate(zip(keys, lines, strict=True)):
        if line == "[Install]":
            made += [f"{new}={value}" for new, values in edits.items() if new not in keys for value in values]
        if key not in edits:
            made.append("\n" * line.startswith("[") + line)
        elif at == keys.index(key):
            made += [f"{key}={value}" for value in edits[key]]
    return "\n".join(made) + "\n"


def _escaped(value: object) -> str:
    if not str(value).isprintable() or str(value).endswith("\\"):
        raise ConfigError(f"a systemd unit cannot hold {str(value)!r}")
    return str(value).replace("%", "%%")


def _quoted(value: object) -> str:
    return '"' + _escaped(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
