"""Puts a service's files in place and starts it, or leaves all as it was."""

import pwd
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tensorherd.cli.display import printable
from tensorherd.cli.systemd import Service, Settings, user_of
from tensorherd.errors import ConfigError
from tensorherd.files import write_private
from tensorherd.settings import WorkerSettings
from tensorherd.tokens import Token
from tensorherd.yamlfile import read_mapping

Files = dict[Path, bytes | None]
"""None for one that is to be gone."""
_MADE_LATER = ("dir", "job_dir", "cluster_key", "ca_key")
"""Paths that need not exist. The last is needed only on the first start."""


class Installation:
    """Making one checks everything, and writes nothing. With a `root`, it is for another machine's image."""

    def __init__(
        self,
        service: Service,
        declared: type[Settings],
        given: tuple[Path | None, Mapping[str, Any]],
        run_as: str | None,
        root: Path | None,
    ) -> None:
        self._service, self._root, (config, flags) = service, root, given
        config_file, unit_file = self._rooted(service.config_file), self._rooted(service.unit_file)
        base = config or (config_file if config_file.exists() else None)
        self.settings, old = declared.load(flags, base, {}), read_mapping(base)[0] if base else {}
        chosen = self.settings.model_fields_set
        self._paths = {key: value for key, value in self.settings if isinstance(value, Path) and key in chosen}
        values = {**old, **flags, **{key: str(path) for key, path in self._paths.items()}}
        self._run_as = run_as or user_of(unit_file)
        self._files: Files = {unit_file: service.unit(self.settings, self._run_as).encode()}
        if declared is WorkerSettings:
            self._add_workers_files(values.pop("join", None))
        if config or not base or values != old:
            heading = f"# The keys are the flags of `tensorherd {service.kind}`.\n"
            self._files[config_file] = (
                heading + (yaml.safe_dump(values, allow_unicode=True) if values else "")
            ).encode()
            if config_file.exists():  # It may have comments.
                self._files[config_file.with_suffix(".yaml.old")] = config_file.read_bytes()
        if not root:
            self._check_host()

    def write(self) -> Files:
        """Return what was there before."""
        for path in filter(None, map(self._paths.get, ("dir", "job_dir"))):
            if self._run_as and not self._root and not path.exists():  # systemd opens only a folder that is there.
                path.mkdir(0o700, parents=True)
                shutil.chown(path, self._run_as)
        before = _replace(self._files)
        for path in filter(self._files.get, self._files):
            print(printable(f"Wrote {path}."))
        return before

    def start(self, before: Files) -> None:
        service = self._service
        log = f"journalctl{' --user' * service.of_user} -u {service.name}"
        systemctl(service, "daemon-reload")
        try:
            systemctl(service, "restart", service.name)
        except ConfigError:
            cause = _last_error(log)
            systemctl(service, "stop", service.name)
            _replace(before)
            systemctl(service, "daemon-reload")
            if before[service.unit_file]:
                systemctl(service, "start", "--no-block", service.name)
            raise ConfigError(f"{service.name} does not start{cause}. All is as it was before; see `{log}`.") from None
        systemctl(service, "enable", service.name)
        print(f"{service.name} runs. For its log: {log}")
        if service.of_user:
            print("To keep it running after you log out: loginctl enable-linger")

    def _add_workers_files(self, join: str | None) -> None:
        folder, state = self._rooted(self._service.folder), self._rooted(self._service.state(self.settings))
        if join:
            self._files[folder / "join.token"] = f"{Token.given(join).encode()}\n".encode()
            self._files[state / "identity.removed"] = None
        elif not ((folder / "join.token").exists() or (state / "identity.json").exists()):
            raise ConfigError("this host has not joined a cluster yet; give --join TOKEN")
        if not (folder / "worker.env").exists():
            self._files[folder / "worker.env"] = b"# HF_TOKEN=...\n"

    def _check_host(self) -> None:
        for key, path in self._paths.items():
            if key not in _MADE_LATER and not path.exists():
                raise ConfigError(f"{key}: there is no {path}")
        for name in filter(None, (self._run_as, getattr(self.settings, "job_user", None))):
            try:
                pwd.getpwnam(name)
            except KeyError:
                raise ConfigError(f"this host has no user {name!r}") from None

    def _rooted(self, path: Path) -> Path:
        return self._root / path.relative_to("/") if self._root else path


def systemctl(service: Service, *arguments: str) -> None:
    command = ["systemctl", *["--user"] * service.of_user, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ConfigError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")


def check_systemd(service: Service) -> None:
    """As sd_booted(3) does."""
    if not Path("/run/systemd/system").is_dir():
        raise ConfigError(f"systemd does not run on this host; start `tensorherd {service.kind}` in another way")
    systemctl(service, "show", "--property=Version")


def _replace(files: Files) -> Files:
    """Settings may hold secrets, so only a unit is for all to read."""
    before = {path: path.read_bytes() if path.exists() else None for path in files}
    for path, data in files.items():
        if data is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_private(path, data)
            path.chmod(0o644 if path.suffix == ".service" else 0o600)
    return before


def _last_error(log: str) -> str:
    lines = subprocess.run([*log.split(), "-n", "20", "-o", "cat"], capture_output=True, text=True, check=False)
    return next(
        (each.removeprefix("error") for each in reversed(lines.stdout.splitlines()) if each.startswith("error: ")), ""
    )
