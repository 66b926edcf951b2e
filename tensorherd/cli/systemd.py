"""Fits the units in `deploy/` to one installation."""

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
from tensorherd.units import Address

PACKAGE = Path(tensorherd.__file__).parent
_SANDBOX = (
    "Protect",
    "Private",
    "Restrict",
    "SystemCall",
    "Capability",
    "Lock",
    "Dynamic",
    "State",
    "Cache",
    "ExecPaths",
)
"""How the names of the directives start that only the system's manager can carry out."""
_CHANGING_USER = "CAP_SETUID CAP_SETGID CAP_CHOWN CAP_KILL CAP_DAC_OVERRIDE CAP_FOWNER"
_CACHES = "HOME=%C/tensorherd-worker NUMBA_CACHE_DIR=%C/tensorherd-worker/kernels"
_NEEDED_ONCE = ("join", "ca_key")
"""The unit has a stand-in for each, so that its file can be put away."""
_HOMES, _TEMPORARY = ("/home", "/root"), ("/tmp", "/var/tmp")
_STOPPING_SECONDS, _FIRST_FREE_PORT = 30, 1024
Settings = CoordinatorSettings | WorkerSettings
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

    def state(self, settings: Settings) -> Path:
        own = self.of_user or "dir" in settings.model_fields_set
        return settings.dir if own else Path(f"/var/lib/tensorherd-{self.kind}")

    def unit(self, settings: Settings, run_as: str | None) -> str:
        """Each file in `copied` is handed to the daemon by systemd, since the daemon's own user cannot read it."""
        template = (PACKAGE / "deploy" / self.name).read_text()
        command = [sys.executable, "-P", "-m", "tensorherd", self.kind, "--dir", self.state(settings)]
        arguments, copied = [_quoted(each).replace("$", "$$") for each in command], {"config": self.config_file}
        edits = {"Environment": [_quoted(f"PATH={Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin")]}
        if isinstance(settings, WorkerSettings):
            arguments.append("--no-rejoin")
            copied["join"] = self.folder / "join.token"
            edits["EnvironmentFile"] = [f"-{_escaped(self.folder / 'worker.env')}"]
            edits["TimeoutStopSec"] = [f"{settings.drain_timeout + _STOPPING_SECONDS:.0f}"]
            edits["Environment"] += [_CACHES] * (not self.of_user)
        else:
            arguments.append("--no-login")
            copied |= {} if self.of_user else _hidden_files(settings)
        arguments += [f"--{key.replace('_', '-')} ${{CREDENTIALS_DIRECTORY}}/{key}" for key in copied]
        edits["ExecStart"] = [" ".join(arguments)]
        edits["LoadCredential"] = [f"{key}:{_escaped(path)}" for key, path in copied.items()]
        edits["SetCredential"] = [f"{key}:used" for key in _NEEDED_ONCE if key in copied]
        if self.of_user:
            return _edited(template, {**edits, **_as_own_user(template, settings, run_as)})
        return _edited(template, {**edits, **_as_system_user(settings, run_as)})


def user_of(unit_file: Path) -> str | None:
    lines = unit_file.read_text().splitlines() if unit_file.exists() else []
    return next((line.removeprefix("User=") for line in lines if line.startswith("User=")), None)


def _as_own_user(template: str, settings: Settings, run_as: str | None) -> Edits:
    if run_as or getattr(settings, "job_user", None):
        raise ConfigError("--run-as and --job-user need a system service; run this as root")
    sandbox = [line.partition("=")[0] for line in template.splitlines() if line.startswith(_SANDBOX)]
    return {**{key: [] for key in (*sandbox, "Wants", "After")}, "WantedBy": ["default.target"]}


def _as_system_user(settings: Settings, run_as: str | None) -> Edits:
    written = [getattr(settings, key) for key in ("dir", "job_dir") if key in settings.model_fields_set]
    installed = [Path(sys.executable), Path(sys.executable).resolve(), Path(sysconfig.get_path("platlib")), PACKAGE]
    read = [*installed, *filter(None, [getattr(settings, "share", None)])]
    edits: dict[str, Sequence[str]] = {"ReadWritePaths": [_quoted(path) for path in written]}
    if any(_is_under(path, _HOMES) for path in (*read, *written)):
        edits["ProtectHome"] = ["read-only"]
    if temporary := [path for path in (*read, *written) if _is_under(path, _TEMPORARY)]:
        if not run_as:
            raise ConfigError(
                f"a service has a /tmp of its own, and would not see {temporary[-1]}; move that, or add --run-as USER"
            )
        edits["PrivateTmp"] = []
    if getattr(settings, "job_user", None):
        if run_as != "root":
            raise ConfigError("--job-user needs --run-as root, since only root can run a job as another user")
        edits["CapabilityBoundingSet"] = [_CHANGING_USER]
    if any(0 < (each.port or 0) < _FIRST_FREE_PORT for _, each in settings if isinstance(each, Address)):
        edits["AmbientCapabilities"] = ["CAP_NET_BIND_SERVICE"]
        edits["CapabilityBoundingSet"] = [*edits.get("CapabilityBoundingSet", ()), "CAP_NET_BIND_SERVICE"]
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


def _hidden_files(settings: CoordinatorSettings) -> dict[str, Path]:
    """Keys and certificates that the service's user, or its sandbox, cannot read."""
    files = {key: value for key, value in settings if isinstance(value, Path) and value.is_file()}
    return {key: path for key, path in files.items() if _closed_to_others(path) or _is_under(path, _HOMES + _TEMPORARY)}


def _is_under(path: Path, folders: Sequence[str]) -> bool:
    return any(map(path.is_relative_to, folders))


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
