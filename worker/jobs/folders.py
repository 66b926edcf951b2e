"""A job's folder on a worker: `work`, where it runs, and `logs`. It stays until twenty later jobs have run there."""

import os
import pwd
import shutil
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path

from tensorherd.errors import ConfigError
from tensorherd.settings import WorkerSettings
from tensorherd.training import ARCHIVE
from tensorherd.weights.source import Source, read_parts

KEPT = 20


def job_user(settings: WorkerSettings) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(settings.job_user) if settings.job_user else None
    except KeyError:
        raise ConfigError(f"--job-user: this host has no user {settings.job_user!r}") from None


def folder_of(settings: WorkerSettings, job_id: str) -> Path:
    return (settings.job_dir or settings.dir / "jobs") / job_id


def unpack(settings: WorkerSettings, job_id: str, files: Source, running: Collection[str]) -> None:
    """Only once, so a restart finds what the job has written, and nothing is unpacked among the job's own links."""
    folder, user = folder_of(settings, job_id), job_user(settings)
    (folder / "logs").mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in (folder, folder.parent) if user else ():
        each.chmod(each.stat().st_mode | 0o111)
    others = [each for each in folder.parent.iterdir() if each.name not in running and (each / "logs").is_dir()]
    for old in sorted(others, key=lambda each: each.stat().st_mtime)[:-KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    if (folder / "work").exists():
        return
    fresh = Path(tempfile.mkdtemp(dir=folder))
    with tempfile.TemporaryFile(dir=folder) as archive:
        archive.writelines(read_parts(files, [ARCHIVE]))
        archive.seek(0)
        with tarfile.open(fileobj=archive, mode="r:") as opened:
            opened.extractall(fresh, filter="data")
    for path in (*fresh.rglob("*"), fresh) if user else ():
        os.lchown(path, user.pw_uid, user.pw_gid)  # type: ignore[union-attr]
    fresh.rename(folder / "work")
