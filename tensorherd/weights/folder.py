"""A model in a folder."""

import os
from pathlib import Path, PurePosixPath

from tensorherd.errors import BadData, InvalidRequest, NotFound, suggest

SHARE = "share:"


class Folder:
    """An `Origin` that refuses to read a file which has changed since the folder was opened."""

    def __init__(self, path: Path, label: str) -> None:
        self._path, self.label = path, label
        try:
            self._stamps = {file.name: _stamp(file.stat()) for file in path.iterdir() if file.is_file()}
        except OSError as error:
            raise NotFound(f"cannot read {label}: {error.strerror}") from None
        self.names = frozenset(self._stamps)

    def size(self, name: str) -> int:
        return self._stamps[name][0]

    def read(self, name: str, start: int, stop: int) -> bytes:
        try:
            with (self._path / name).open("rb") as file:
                file.seek(start)
                data = file.read(stop - start)
                unchanged = _stamp(os.fstat(file.fileno())) == self._stamps[name]
        except OSError as error:
            raise BadData(f"cannot read {name} of {self.label}: {error.strerror}") from None
        if not unchanged:
            raise BadData(f"{name} of {self.label} changed while it was being read")
        return data


def _stamp(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ino


def shared_folder(share: Path | None, model: str) -> Folder:
    """Open `share:NAME`. Links that the host's owner put under `share` are followed."""
    name = PurePosixPath(model.removeprefix(SHARE))
    if not name.parts or name.is_absolute() or ".." in name.parts or not model.isprintable():
        raise InvalidRequest(f"{model[:200]!r} must name a folder inside the --share directory")
    if share is None or not share.is_dir():
        raise NotFound(f"{model} is not found: no worker has a --share directory")
    if not os.path.isdir(share / name):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        hint = suggest(str(name), [each.name for each in share.iterdir() if each.is_dir()])
        raise NotFound(f"{model[:200]} is not under any worker's --share directory; {hint}")
    return Folder(share / name, model)
