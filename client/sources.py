"""Models that the caller itself can read: files, the Hub, and its cache of the Hub."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants

from tensorherd.client.requests import as_path, with_torch
from tensorherd.errors import InvalidRequest, NeedsUpload, NotFound, Unavailable
from tensorherd.weights.checkpoint import (
    ADAPTER_CONFIG,
    SIDE_FILES,
    VOCABULARIES,
    Checkpoint,
    Layout,
    Origin,
    is_pickled,
    parse_json,
    read_file,
)
from tensorherd.weights.folder import Folder, cached_repository, snapshot
from tensorherd.weights.hub import HubRepository
from tensorherd.weights.source import Source
from tensorherd.wire.codecs import Bytes

HUB_SECONDS = 30
T = TypeVar("T")


def open_path(path: Path) -> Source:
    """A folder, a repository in a Hub cache, or one file of weights with the config and tokenizer beside it."""
    if os.path.isdir(path):  # noqa: PTH112
        return open_layout(Layout(Folder(snapshot(path), str(path))))
    folder = Folder(path.parent, str(path.parent))
    if path.name in folder.names:
        return open_layout(Layout(folder, path.name))
    if os.path.lexists(path):
        raise InvalidRequest(f"{path} is not a folder, a .safetensors file, or a .bin, .pt or .pth file")
    raise NotFound(f"there is no file or folder {path}")


def open_layout(layout: Layout) -> Source:
    """An adapter alone comes with the base that it names."""
    if not layout.lacks_base:
        return _open_files(layout)
    origin = layout.origin
    config = parse_json(read_file(origin, ADAPTER_CONFIG), ADAPTER_CONFIG) if ADAPTER_CONFIG in origin.names else {}
    if not (name := str(config.get("base_model_name_or_path") or "")):
        raise InvalidRequest(f"{origin.label} is an adapter, and no {ADAPTER_CONFIG} names its base_model_name_or_path")
    # Only the caller's own adapter may name a folder on this machine.
    path, revision = as_path(name) if isinstance(origin, Folder) else None, config.get("revision")
    try:
        base = Layout(Folder(snapshot(path), name) if path else open_hub(f"{name}@{revision}" if revision else name))
    except (NotFound, InvalidRequest) as error:
        raise type(error)(f"the base of the adapter {origin.label} cannot be opened: {error}") from None
    if ADAPTER_CONFIG in base.side_files:
        raise InvalidRequest(f"the base of the adapter {origin.label} has an adapter of its own; merge that first")
    return Adapted(_open_files(base), _open_files(layout))


class Adapted:
    def __init__(self, base: Source, adapter: Source) -> None:
        self._base, self._adapter, self.tensors = base, adapter, {**base.tensors, **adapter.tensors}
        self._files = inheriting(files_of(adapter), files_of(base))
        self.files = list(self._files)

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        return (self._adapter if tensor in self._adapter.tensors else self._base).read(tensor, start, stop)

    def read_file(self, name: str) -> bytes:
        return self._files[name]


def _open_files(layout: Layout) -> Source:
    if not any(map(is_pickled, layout.files)):
        return Checkpoint(layout)
    pickles = with_torch("weights.pickles")
    for file in layout.files if isinstance(layout.origin, Folder) else ():
        pickles.check_sums(layout.origin, file)
    try:
        return Checkpoint(layout, pickles.header)
    except NeedsUpload:
        found = layout.gather(lambda file: pickles.load(layout.origin, file))
        tensors = {name: tensor for name, (_, tensor) in found.items()}
        source: Source = with_torch("client.tensors").StateDict(tensors, side_files(layout.origin))
        return source


def files_of(source: Source) -> dict[str, bytes]:
    return {name: source.read_file(name) for name in source.files}


def side_files(origin: Origin) -> dict[str, bytes]:
    return {name: read_file(origin, name) for name in SIDE_FILES if name in origin.names}


def cached_on_this_host(model: str) -> Folder | None:
    name, _, revision = model.partition("@")
    repository = cached_repository(Path(constants.HF_HUB_CACHE), name)
    with contextlib.suppress(NotFound):
        return Folder(snapshot(repository, revision), name)
    return None


def loaded_with(name_or_path: str) -> dict[str, bytes]:
    """The side files of where a transformers model came from. It does not record its revision."""
    if os.path.isdir(name_or_path):  # noqa: PTH112
        return side_files(Folder(Path(name_or_path), name_or_path))
    snapshots = (
        cached_repository(Path(constants.HF_HUB_CACHE), name_or_path).glob("snapshots/*") if name_or_path else ()
    )
    found = [_tokenizer(side_files(Folder(each, name_or_path))) for each in snapshots]
    if any(each != found[0] for each in found):
        raise InvalidRequest(f"the cached revisions of {name_or_path} differ in their tokenizer; name one with base=")
    return found[0] if found else {}


def _tokenizer(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if name not in ("config.json", "generation_config.json")}


def inheriting(own: Mapping[str, bytes], base: Mapping[str, bytes]) -> dict[str, bytes]:
    """A tokenizer is inherited whole or not at all, since the files of two would open as neither."""
    mixed = _tokenizer(base) if VOCABULARIES & own.keys() else {}
    return {name: data for name, data in base.items() if name not in mixed} | dict(own)


class Rescued:
    """Reads through the cluster until that fails for want of the Hub, and from this machine's own Hub after."""

    def __init__(self, source: Source, model: str) -> None:
        self._source, self._own = source, functools.cache(lambda: open_layout(Layout(open_hub(model))))
        self.tensors, self.files = source.tensors, source.files

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        return self._either(lambda source: source.read(tensor, start, stop))

    def read_file(self, name: str) -> bytes:
        return self._either(lambda source: source.read_file(name))

    def _either(self, read: Callable[[Source], T]) -> T:
        try:
            return read(self._source)
        except NeedsUpload:
            self._source = self._own()
            return read(self._source)


def open_hub(model: str) -> Origin:
    try:
        return HubRepository(model, HUB_SECONDS)
    except Unavailable as error:
        if cached := cached_on_this_host(model):
            return cached
        raise Unavailable(f"no worker can fetch {model}, and neither can this machine: {error}") from None
