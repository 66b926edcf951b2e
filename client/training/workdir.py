"""A job's working directory as one archive, without what git ignores."""

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tensorherd.errors import InvalidRequest, NotFound
from tensorherd.files import expanded, is_within
from tensorherd.units import format_size

MAX_BYTES, MAX_FILES = 2**28, 50_000


def pack(given: str | None) -> bytes:
    try:
        folder = expanded(given or ".").resolve()
    except ValueError as error:
        raise InvalidRequest(f"workdir: {error}") from None
    if not folder.is_dir():
        raise NotFound(f"there is no folder {folder}")
    if given is None and folder in (Path.home(), Path("/")):
        raise InvalidRequest(
            f"this would send all of {folder} to the workers; run it in the project, or give --workdir"
        )
    written, paths = io.BytesIO(), [folder / name for name in sorted(_names(folder)) if os.path.lexists(folder / name)]
    if (size := sum(each.lstat().st_size for each in paths)) > MAX_BYTES or len(paths) > MAX_FILES:
        limit = f"{format_size(MAX_BYTES)} in {MAX_FILES} files"
        raise InvalidRequest(
            f"{folder} has {format_size(size)} in {len(paths)} files that git does not ignore; a job takes {limit}"
        )
    try:
        with tarfile.open(fileobj=written, mode="w") as archive:
            for path in paths:
                if path.is_symlink() and (path.readlink().is_absolute() or not is_within(path, folder)):
                    raise InvalidRequest(
                        f"{folder} cannot be sent: the link {path.relative_to(folder)} leads outside it"
                    )
                if not (path.is_symlink() or path.is_file() or path.is_dir()):
                    raise InvalidRequest(f"{folder} cannot be sent: {path.relative_to(folder)} is a special file")
                archive.add(path, str(path.relative_to(folder)), recursive=False)
    except OSError as error:
        raise InvalidRequest(f"{folder} cannot be sent: {error}") from None
    return written.getvalue()


def _names(folder: Path) -> set[str]:
    """A folder that is in no repository, or is itself ignored, goes by its own .gitignore files."""
    if not shutil.which("git"):
        if any(folder.rglob(".gitignore")):
            raise InvalidRequest(f"{folder} has a .gitignore, and it takes git to read that")
        return {str(each.relative_to(folder)) for each in folder.rglob("*") if ".git" not in each.parts}
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    asked = subprocess.run(["git", *listing], cwd=folder, capture_output=True, check=False)
    if asked.returncode and any((each / ".git").exists() for each in (folder, *folder.parents)):
        raise InvalidRequest(f"git cannot say what it ignores in {folder}: {os.fsdecode(asked.stderr).strip()}")
    if asked.returncode or (not (listed := asked.stdout) and _is_ignored(folder)):
        with tempfile.TemporaryDirectory() as empty:
            subprocess.run(["git", "init", "--quiet", "--bare", empty], capture_output=True, check=True)
            command = ["git", f"--git-dir={empty}", "--work-tree=.", *listing]
            listed = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    names = {os.fsdecode(each).rstrip("/") for each in listed.split(b"\0") if each}
    inner = (name for name in names if (folder / name / ".git").exists() and not (folder / name).is_symlink())
    return names | {f"{name}/{each}" for name in inner for each in _names(folder / name)}


def _is_ignored(folder: Path) -> bool:
    return not subprocess.run(
        ["git", "check-ignore", "-q", "."], cwd=folder, capture_output=True, check=False
    ).returncode
