"""Models that the caller itself can read: files, the Hub, and its cache of the Hub."""

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from tensorherd.errors import InvalidRequest, NeedsUpload, NotFound, Unavailable
from tensorherd.weights.checkpoint import SIDE_FILES, Checkpoint, Layout, Origin, is_pickled, read_file
from tensorherd.weights.folder import Folder, cached_repository, snapshot
from tensorherd.weights.hub import HubRepository
from tensorherd.weights.source import Source

HUB_SECONDS = 30


def with_torch(module: str) -> Any:
    """torch is imported only when a tensor is touched."""
    return importlib.import_module(f"tensorherd.{module}")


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
    if not any(map(is_pickled, layout.files)):
        return Checkpoint(layout)
    pickles = with_torch("weights.pickles")
    try:
        return Checkpoint(layout, pickles.header)
    except NeedsUpload:
        found = layout.gather(lambda file: pickles.load(layout.origin, file))
        tensors = {name: tensor for name, (_, tensor) in found.items()}
        source: Source = with_torch("client.tensors").StateDict(tensors, side_files(layout.origin))
        return source


def side_files(origin: Origin) -> dict[str, bytes]:
    return {name: read_file(origin, name) for name in SIDE_FILES if name in origin.names}


def cached_on_this_host(model: str) -> Folder | None:
    name, _, revision = model.partition("@")
    repository = cached_repository(Path(constants.HF_HUB_CACHE), name)
    with contextlib.suppress(NotFound):
        return Folder(snapshot(repository, revision), name)
    return None


def open_hub(model: str) -> Origin:
    try:
        return HubRepository(model, HUB_SECONDS)
    except Unavailable as error:
        if cached := cached_on_this_host(model):
            return cached
        raise Unavailable(f"no worker can fetch {model}, and neither can this machine: {error}") from None
