"""A model in a folder."""

import hashlib
import os
from pathlib import Path, PurePosixPath

from tensorherd.errors import BadData, InvalidRequest, NotFound, suggest
from tensorherd.weights.checkpoint import SIDE_FILES
from tensorherd.weights.names import SHARE

_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", *(Path(name).suffix for name in SIDE_FILES)}


class Folder:
    """An `Origin` that refuses to read a file which has changed since the folder was opened."""

    def __init__(self, path: Path, label: str) -> None:
        self._path, self.label = path, label
        try:
            listed = (*path.iterdir(), *(path / name for name in SIDE_FILES if "/" in name))
            files = (file for file in listed if file.suffix.lower() in _SUFFIXES and file.is_file())
            self._stamps = {file.relative_to(path).as_posix(): _stamp(file.stat()) for file in files}
        except OSError as error:
            raise NotFound(f"cannot read {label}: {error.strerror}") from None
        self.names = frozenset(self._stamps)

    @property
    def identity(self) -> str:
        """Changes with any of the files. Hosts that mount the same ones agree on it."""
        return hashlib.sha256(ascii(sorted(self._stamps.items())).encode()).hexdigest()[:40]

    def size(self, name: str) -> int:
        return self._stamps[name][0]

    def read(self, name: str, start: int, stop: int) -> bytes:
        if name not in self._stamps:
            raise BadData(f"{self.label} has no file {name[:200]!r}")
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
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def snapshot(repository: Path, revision: str = "") -> Path:
    """The files of one revision, if this is a repository in a Hub cache. Any other folder is itself."""
    if not os.path.isdir(repository / "snapshots"):  # noqa: PTH112
        return repository
    refs = {str(ref.relative_to(repository / "refs")): ref for ref in repository.glob("refs/**/*") if ref.is_file()}
    commits = {each.name: each for each in repository.glob("snapshots/*")}
    if not revision and "main" not in refs and len(commits) == 1:
        return next(iter(commits.values()))
    wanted = revision or "main"
    commit = refs[wanted].read_text(errors="replace").strip() if wanted in refs else wanted
    if commit not in commits:
        raise NotFound(f"{repository.name} has no revision {wanted[:80]!r}; {suggest(wanted, [*refs, *commits])}")
    return commits[commit]


def cached_repository(cache: Path, name: str) -> Path:
    return cache / "--".join(["models", *name.split("/")])


def shared_folder(share: Path | None, model: str) -> Folder:
    """Open `share:NAME`, or `share:org/name[@revision]` in a Hub cache. Links that the owner made are followed."""
    name = PurePosixPath(model.removeprefix(SHARE))
    if not name.parts or name.is_absolute() or ".." in name.parts or not model.isprintable():
        raise InvalidRequest(f"{model[:200]!r} must name a folder inside the --share directory")
    if share is None or not share.is_dir():
        raise NotFound(f"{model} is not found: no worker has a --share directory")
    bare, _, revision = str(name).partition("@")
    # Path.is_dir raises on a name that is too long.
    if os.path.isdir(share / name):  # noqa: PTH112
        return Folder(snapshot(share / name), model)
    for repository in (share / bare, cached_repository(share, bare), cached_repository(share / "hub", bare)):
        if ".." not in bare.split("/") and os.path.isdir(repository / "snapshots"):  # noqa: PTH112
            return Folder(snapshot(repository, revision), model)
    hint = suggest(str(name), [each.name for each in share.iterdir() if each.is_dir()])
    raise NotFound(f"{model[:200]} is not under any worker's --share directory; {hint}")
