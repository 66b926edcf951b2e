"""Small files that must be whole and private."""

import codecs
import errno
import os
import tempfile
from pathlib import Path

from tensorherd.errors import ConfigError
from tensorherd.units import format_size


def expanded(path: str | Path) -> Path:
    """A path that a user gave, with its `~` as a shell takes it."""
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"{Path(path).parts[0][:80]} is no user's home") from None


def make_directory(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot use the directory {path}: {error.strerror}") from None


def is_within(path: Path, folder: Path) -> bool:
    """Wherever the links on the way lead."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def write_private(path: Path, data: bytes) -> None:
    """Replace `path` at once with a file of mode 0600 that is on the disk when this returns."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_text(path: Path, limit: int) -> str:
    """In UTF-8, or in the UTF-16 that PowerShell's `>` writes. Any failure is an OSError that does not quote it."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise OSError(errno.EFBIG, f"it is larger than {format_size(limit)}")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise OSError(errno.EILSEQ, f"line {line} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
