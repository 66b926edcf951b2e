"""The Hub and the shared folders, as this worker sees them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from tensorherd.errors import BadData, NeedsUpload
from tensorherd.settings import WorkerSettings
from tensorherd.store.manifest import entry_of
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.store_pb2 import Entry, Manifest
from tensorherd.weights.checkpoint import Checkpoint, Header, Layout, Origin, file_size
from tensorherd.weights.folder import shared_folder
from tensorherd.weights.hub import HubRepository
from tensorherd.weights.names import SHARE, version_name

PROBE_SECONDS = 2
"""A Hub that is silent for longer is not waited for while a peer may be able to read it."""
RETRY_SECONDS = 10


def locate(model: str, settings: WorkerSettings) -> PinnedModel:
    if model.startswith(SHARE):
        return PinnedModel(origin=model, revision=shared_folder(settings.share, model).identity)
    repository = HubRepository(model, settings.hub_timeout)
    return PinnedModel(origin=repository.label, revision=repository.commit)


def open_origin(model: PinnedModel, settings: WorkerSettings) -> Origin:
    if not model.origin.startswith(SHARE):
        return HubRepository(version_name(model), settings.hub_timeout)
    folder = shared_folder(settings.share, model.origin)
    if folder.identity != model.revision:
        raise BadData(f"{model.origin} has changed since it was pinned; deploy it again")
    return folder


def describe(model: PinnedModel, layout: Layout, pickled: Callable[[Origin, str], Header] | None = None) -> Manifest:
    """It depends on the origin alone, so any worker makes the same one."""
    if layout.lacks_base:
        raise NeedsUpload(
            f"{model.origin} is an adapter without its base; deploy it by its path, or put both in one folder"
        )
    checkpoint, manifest = Checkpoint(layout, pickled), Manifest(origin=version_name(model))
    for name, info in checkpoint.tensors.items():
        entry = entry_of(name, info)
        entry.file, entry.offset = checkpoint.places[name]
        manifest.tensors.append(entry)
    for name in checkpoint.files:
        manifest.files.append(Entry(name=name, dtype="uint8", shape=[file_size(layout.origin, name)], file=name))
    return manifest


class Probe:
    """Opens an origin once, in the background, and again a while after a failure."""

    def __init__(self, model: PinnedModel, settings: WorkerSettings) -> None:
        self._model, self._settings, self._lock = model, settings, threading.Lock()
        self._opening: Future[Origin] | None = None
        self._first_at = self._last_at = 0.0

    def __call__(self, patient: bool) -> Origin:
        with self._lock:
            now, opening = time.monotonic(), self._opening
            if opening is None or (opening.done() and opening.exception() and now - self._last_at > RETRY_SECONDS):
                pool = ThreadPoolExecutor(1, "probe")
                opening = self._opening = pool.submit(open_origin, self._model, self._settings)
                pool.shutdown(wait=False)
                self._first_at, self._last_at = self._first_at or now, now
        if not wait([opening], None if patient else max(self._first_at + PROBE_SECONDS - now, 0)).done:
            raise NeedsUpload("the Hub does not answer")
        if error := opening.exception():
            raise type(error)(*error.args)  # Raising the same one again would grow its traceback for ever.
        return opening.result()
