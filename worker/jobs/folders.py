"""A job's folder on a worker: `work`, where it runs, and `logs`. It stays until twenty later jobs have run there."""

import os
import pwd
import shutil
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path

from tensorherd.errors import BadData, ConfigError
from tensorherd.files import is_within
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
            extract(opened, fresh)
    for path in (*fresh.rglob("*"), fresh) if user else ():
        os.lchown(path, user.pw_uid, user.pw_gid)  # type: ignore[union-attr]
    fresh.rename(folder / "work")


def extract(archive: tarfile.TarFile, folder: Path) -> None:
    """tarfile's own filters came with Python 3.11.4, and Debian 12 has 3.11.2.

    Links are made last, so nothing is written through one.
    """
    members = sorted(archive, key=tarfile.TarInfo.issym)
    for member in members:
        if not is_within((path := folder / member.name).parent, folder) or not is_within(path, folder):
            raise BadData(f"{member.name[:200]!r} lies outside the job's folder")
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if member.issym():
            path.symlink_to(member.linkname)
        elif source := archive.extractfile(member):
            with path.open("wb") as file:
                shutil.copyfileobj(source, file)
            path.chmod(member.mode & 0o755 | 0o600)
            os.utime(path, (member.mtime, member.mtime))
    if outward := [each.name for each in members if not is_within(folder / each.name, folder)]:
        raise BadData(f"the link {outward[0][:200]!r} leads outside the job's folder")
