"""`client.checkpoints`: every rank stores its share in the background, and one commit makes the checkpoint exist."""

import contextlib
import functools
import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tensorherd.client.export import write_folder
from tensorherd.client.tensors import StateDict, files_of, unwrapped
from tensorherd.client.training.ranks import Ranks, world
from tensorherd.client.training.restoring import restore
from tensorherd.client.training.saved import INDEX, Assembled, Saved, own_part, part_name
from tensorherd.client.training.shares import merge, plan_of
from tensorherd.client.upload import Upload
from tensorherd.client.weights import WRITE_ATTEMPTS
from tensorherd.errors import InvalidRequest, NotFound, Unavailable
from tensorherd.specs import PublicationSpec
from tensorherd.training import Cadence
from tensorherd.v1 import store_pb2
from tensorherd.weights.names import HERD
from tensorherd.wire.tensors import from_bytes

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client

log = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Checkpoint:
    step: int
    version: int
    metadata: dict[str, Any]
    size: int
    created_at: float


class _Saving(Future[int]):
    asked = False

    def result(self, timeout: float | None = None) -> int:
        try:
            return super().result(timeout)
        finally:
            self.asked = self.done()

    def run(self, work: Callable[[], int]) -> None:
        try:
            self.set_result(work())
        except Exception as error:
            log.warning("a checkpoint is not saved: %s", error)
            self.set_exception(error)


_under_way = weakref.WeakValueDictionary[str, _Saving]()
"""By the name of the set, so that saves keep their order though each has a handle of its own."""


class Checkpoints:
    """Every rank calls `save`, `maybe_save` and `restore`. A plain tensor is taken to be the same on them all."""

    def __init__(
        self, client: "Client", spec: PublicationSpec, every: tuple[int | None, float | str | None], timeout: float
    ) -> None:
        self._client, self._spec, self._saved_at = client, spec, time.monotonic()
        self._cadence = Cadence.parse({"every_steps": every[0], "every_seconds": every[1] or None})
        self._last: _Saving | None = None
        self._buffers: Tensors = {}
        self._ranks = functools.cache(lambda purpose, place: Ranks(client, f"{purpose}-{spec.name}", place, timeout))
        self.metadata: dict[str, Any] = {}
        """Of the one that was restored."""

    def list(self) -> list[Checkpoint]:
        """Oldest first."""
        own = (each for each in self._client.weights.list() if each.name == HERD + self._spec.name and each.note)
        return [
            Checkpoint(version=int(each.version), size=each.size, created_at=each.created_at, **json.loads(each.note))
            for each in own
        ]

    def maybe_save(
        self, state: Mapping[str, Any], step: int, metadata: Mapping[str, Any] | None = None
    ) -> Future[int] | None:
        """Save if `every_steps` or `every_seconds` says so. The clock is that of rank 0."""
        steps, seconds = self._cadence.every_steps, self._cadence.every_seconds
        if not (steps or seconds):
            raise InvalidRequest("maybe_save needs every_steps or every_seconds")
        due = bool(steps and step % steps == 0) or bool(
            seconds and self._ranks("now", world()).share(time.monotonic() - self._saved_at >= seconds)[0]
        )
        return self.save(state, step, metadata) if due else None

    def save(self, state: Mapping[str, Any], step: int, metadata: Mapping[str, Any] | None = None) -> Future[int]:
        """It returns once the state is copied, after the last save has ended. The future gives the version."""
        self.wait()
        tensors, ranks = Tensors(), self._ranks("now", world())
        plans = ranks.together(lambda: plan_of(state, step, metadata, tensors))
        index, owners = merge(plans)
        buffers, self._buffers = self._buffers, {}
        for path, tensor in tensors.items():
            offsets, own = own_part(tensor)
            if owners.get(name := part_name(path, offsets)) == ranks.rank:
                spare = buffers.pop(name, None)
                if spare is None or (spare.shape, spare.dtype) != (own.shape, own.dtype):
                    spare = torch.empty(own.shape, dtype=own.dtype)
                self._buffers[name] = spare.copy_(own)
        model = next((unwrapped(each) for each in state.values() if isinstance(each, torch.nn.Module)), None)
        # The ranks are settled here, since the process group may be destroyed before the save has ended.
        store = functools.partial(self._store, self._ranks("background", world()), model, index, plans[0]["note"])
        (saving := _Saving()).set_running_or_notify_cancel()
        threading.Thread(target=saving.run, args=(store,)).start()  # No daemon, so a program that ends waits for it.
        self._saved_at, self._last = time.monotonic(), saving
        _under_way[self._spec.name] = saving
        return saving

    def wait(self) -> None:
        """For the last save. If that has failed, and nobody has asked its future, this raises."""
        self._settle()
        last, self._last = self._last, None
        if last and not last.asked:
            last.result()

    def restore(self, state: dict[str, Any], step: int | None = None) -> int | None:
        """Load the newest, or that of `step`, at any world size. Return its step, or None if there is none yet."""
        self.wait()
        ranks = self._ranks("now", world())
        if not (version := ranks.together(lambda: 0 if ranks.rank else self._version(step))[0]):
            return None
        with self._client.weights.open(f"{HERD}{self._spec.name}@{version}", cache=False) as source:
            restore(saved := Saved(source), state)
        self.metadata = saved.index["metadata"]
        return int(saved.index["step"])

    def export(self, folder: str | os.PathLike[str], step: int | None = None, key: str | None = None) -> Path:
        """Write whole tensors as safetensors. With the `key` of a transformers model, `from_pretrained` opens that."""
        self._settle()
        if not (version := self._version(step)):
            raise NotFound(f"there is no checkpoint of {self._spec.name}")
        with self._client.weights.open(f"{HERD}{self._spec.name}@{version}", cache=False) as source:
            whole = Assembled(
                Saved(source), f"{key}/" if key else "", {name: source.read_file(name) for name in source.files}
            )
            if not whole.tensors:
                raise NotFound(f"the checkpoint has no tensors under {key!r}")
            write_folder(whole, list(whole.tensors), Path(folder), lambda _: None)
        return Path(folder)

    def _settle(self) -> None:
        futures.wait([each for each in (self._last, _under_way.get(self._spec.name)) if each])

    def _version(self, step: int | None) -> int:
        found = [each.version for each in self.list() if step in (None, each.step)]
        if step is not None and not found:
            raise NotFound(f"{self._spec.name} has no checkpoint of step {step}")
        return max(found, default=0)

    def _store(self, ranks: Ranks, model: Any, index: dict[str, Any], note: str) -> int:
        for _ in range(WRITE_ATTEMPTS - 1):
            with contextlib.suppress(Unavailable):  # A lost worker, or a new coordinator, ends a write.
                return self._write(ranks, model, index, note)
        return self._write(ranks, model, index, note)

    def _write(self, ranks: Ranks, model: Any, index: dict[str, Any], note: str) -> int:
        weights, uploads = self._client.weights, list[Upload]()

        def send() -> str:
            uploads.append(lease.enter_context(weights.uploading(self._spec, cache=False)))
            extra = {} if ranks.rank else {INDEX: from_bytes(json.dumps(index).encode(), "uint8", (-1,))}
            return uploads[0].send(StateDict(self._buffers | extra, {})).SerializeToString().hex()

        def commit() -> int:
            message = store_pb2.Manifest()
            for part in (store_pb2.Manifest.FromString(bytes.fromhex(each)) for each in parts):
                message.tensors.extend(part.tensors)
                message.keys += part.keys
            (request := uploads[0].finish(message, weights.files_for(model, files_of(model)))).note = note
            return weights.commit(request)

        with contextlib.ExitStack() as lease:  # Each rank's chunks are pinned by its own, until the commit.
            parts = ranks.together(send)
            return int(ranks.together(lambda: 0 if ranks.rank else commit())[0])
