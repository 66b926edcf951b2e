"""`client.checkpoints`: every rank stores its share in the background, and one commit makes the checkpoint exist."""

import contextlib
import functools
import json
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tensorherd.client.export import write_folder
from tensorherd.client.tensors import StateDict, files_of, unwrapped
from tensorherd.client.training import states
from tensorherd.client.training.attending import name_of_run, world
from tensorherd.client.training.group import Group
from tensorherd.client.training.saved import FORMAT, INDEX, Assembled, Saved, own_part, part_name
from tensorherd.client.upload import Upload
from tensorherd.errors import InvalidRequest, NotFound, TensorherdError, named
from tensorherd.specs import PublicationSpec
from tensorherd.training import MAX_NOTE_BYTES
from tensorherd.v1 import store_pb2
from tensorherd.weights.names import HERD
from tensorherd.wire.tensors import dtype_name, from_bytes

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


class Checkpoints:
    """Every rank calls `save`, `maybe_save` and `restore`. A plain tensor is taken to be the same on them all."""

    def __init__(
        self, client: "Client", spec: PublicationSpec, every: tuple[int | None, float | None], timeout: float
    ) -> None:
        self._client, self._spec, self._every, self._timeout = client, spec, every, timeout
        self._saved_at = time.monotonic()
        self._last: _Saving | None = None
        self._buffers: Tensors = {}
        self._group = functools.cache(self._join)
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
        steps, seconds = self._every
        if not (steps or seconds):
            raise InvalidRequest("maybe_save needs every_steps or every_seconds")
        due = bool(steps and step % steps == 0) or bool(
            seconds and self._shared("now", time.monotonic() - self._saved_at >= seconds)[0]
        )
        return self.save(state, step, metadata) if due else None

    def save(self, state: Mapping[str, Any], step: int, metadata: Mapping[str, Any] | None = None) -> Future[int]:
        """It returns once the state is copied, after the last save has ended. The future gives the version."""
        self.wait()
        tensors, rank = Tensors(), world()[0]
        plans = self._together("now", lambda: _plan(state, step, metadata, tensors))
        index, owners = _merge(plans)
        buffers, self._buffers = self._buffers, {}
        for path, tensor in tensors.items():
            offsets, own = own_part(tensor)
            if owners.get(name := part_name(path, offsets)) == rank:
                spare = buffers.pop(name, None)
                if spare is None or (spare.shape, spare.dtype) != (own.shape, own.dtype):
                    spare = torch.empty(own.shape, dtype=own.dtype)
                self._buffers[name] = spare.copy_(own)
        self._saved_at, self._last = time.monotonic(), _Saving()
        self._last.set_running_or_notify_cancel()
        # It is no daemon, so a program that ends meanwhile waits for it.
        threading.Thread(target=self._last.run, args=(lambda: self._store(state, index, plans[0]["note"]),)).start()
        return self._last

    def wait(self) -> None:
        """For the last save. If that has failed, and nobody has asked its future, this raises."""
        last, self._last = self._last, None
        if last and not last.asked:
            last.result()

    def restore(self, state: dict[str, Any], step: int | None = None) -> int | None:
        """Load the newest, or that of `step`, at any world size. Return its step, or None if there is none yet."""
        self.wait()
        version = self._together("now", lambda: 0 if world()[0] else self._version(step))[0]
        if not version:
            return None
        with self._client.weights.open(f"{HERD}{self._spec.name}@{version}", cache=False) as source:
            saved, own = Saved(source), Tensors()
            if absent := state.keys() - saved.index["state"].keys():
                raise NotFound(f"the checkpoint has no {min(absent)!r}; it has {', '.join(saved.index['state'])}")
            for key in state:
                with contextlib.suppress(InvalidRequest):  # What is there now is only replaced.
                    states.flatten(states.template_of(key, state), key, own)
            _check_fit(saved, own, [key for key, each in state.items() if isinstance(each, torch.nn.Module)])
            for key in state:
                states.load_into(
                    key, state, states.rebuild(saved.index["state"][key], lambda path: saved.load(path, own.get(path)))
                )
        self.metadata = saved.index["metadata"]
        return int(saved.index["step"])

    def export(self, folder: str | os.PathLike[str], step: int | None = None, key: str | None = None) -> Path:
        """Write whole tensors as safetensors. With the `key` of a transformers model, `from_pretrained` opens that."""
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

    def _version(self, step: int | None) -> int:
        found = [each.version for each in self.list() if step in (None, each.step)]
        if step is not None and not found:
            raise NotFound(f"{self._spec.name} has no checkpoint of step {step}")
        return max(found, default=0)

    def _store(self, state: Mapping[str, Any], index: dict[str, Any], note: str) -> int:
        first, weights, uploads = world()[0] == 0, self._client.weights, list[Upload]()

        def send() -> str:
            uploads.append(lease.enter_context(weights.uploading(self._spec, cache=False)))
            text = json.dumps(index).encode()
            extra = {INDEX: from_bytes(text, "uint8", (len(text),))} if first else {}
            return uploads[0].send(StateDict(self._buffers | extra, {})).SerializeToString().hex()

        def commit() -> int:
            message = store_pb2.Manifest()
            for part in (store_pb2.Manifest.FromString(bytes.fromhex(each)) for each in parts):
                message.tensors.extend(part.tensors)
                message.keys += part.keys
            model = next((unwrapped(each) for each in state.values() if isinstance(each, torch.nn.Module)), None)
            (request := uploads[0].finish(message, weights.files_for(model, files_of(model)))).note = note
            return weights.commit(request)

        with contextlib.ExitStack() as lease:  # Each rank's chunks are pinned by its own, until the commit.
            parts = self._together("background", send)
            return int(self._together("background", commit if first else int)[0])

    def _together(self, purpose: str, work: Callable[[], Any]) -> Any:
        """What each rank's `work` gives, as JSON. If that fails on any, it raises on all."""
        try:
            own = {"made": work()}
        except TensorherdError as error:
            own = {"failed": [type(error).__name__, str(error)]}
        found = self._shared(purpose, own)
        for rank, each in enumerate(found):
            if "failed" in each:
                raise named(each["failed"][0], f"rank {rank}: " * (len(found) > 1) + each["failed"][1])
        return [each["made"] for each in found]

    def _shared(self, purpose: str, own: object) -> Any:
        return [own] if world()[1] == 1 else list(map(json.loads, self._group(purpose).share(json.dumps(own).encode())))

    def _join(self, purpose: str) -> Group:
        rank, size = world()
        return self._client.group(name_of_run(f"{purpose}-{self._spec.name}"), size, rank, timeout=self._timeout)


def _plan(state: Mapping[str, Any], step: int, metadata: Mapping[str, Any] | None, tensors: Tensors) -> dict[str, Any]:
    """What this rank has."""
    try:
        note = json.dumps({"step": step.__index__(), "metadata": dict(metadata or {})})
    except (TypeError, ValueError, AttributeError):
        raise InvalidRequest("a step is a whole number, and metadata is a dict that JSON can hold") from None
    if len(note) > MAX_NOTE_BYTES or not all(isinstance(key, str) and "/" not in key for key in state):
        raise InvalidRequest(
            f"the keys of a state are text without a slash, and metadata has at most {MAX_NOTE_BYTES} bytes"
        )
    trees, held, firsts = (
        {key: states.flatten(states.state_of(key, state), key, tensors) for key in state},
        {},
        dict[object, str](),
    )
    for path, tensor in tensors.items():
        offsets, own = own_part(tensor)
        first = (
            firsts.setdefault((own.device, own.data_ptr(), own.shape, own.stride(), own.dtype), path)
            if own.numel()
            else path
        )
        held[path] = {
            "dtype": dtype_name(own.dtype),
            "shape": list(tensor.shape),
            "at": offsets,
            "size": own.nbytes,
            "alias": first,
        }
    return {"note": note, "state": trees, "tensors": held}


def _merge(plans: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, int]]:
    """The index, and the rank that stores each part: of those that have it, the one with the least so far."""
    index, owners, loads = (
        {"format": FORMAT, **json.loads(plans[0]["note"]), "state": {}, "tensors": {}},
        {},
        Counter[int](),
    )
    if len(steps := {json.loads(plan["note"])["step"] for plan in plans}) > 1:
        raise InvalidRequest(f"the ranks are saving different steps: {sorted(steps)}")
    for key in dict.fromkeys(key for plan in plans for key in plan["state"]):
        first, *others = (plan["state"][key] for plan in plans if key in plan["state"])
        if any(json.dumps(each) != json.dumps(first) for each in others):
            raise InvalidRequest(f"{key!r} differs between the ranks; put the rank into the key of what is its own")
        index["state"][key] = first
    for path in dict.fromkeys(path for plan in plans for path in plan["tensors"]):
        held = {rank: plan["tensors"][path] for rank, plan in enumerate(plans) if path in plan["tensors"]}
        if len({(each["dtype"], *each["shape"]) for each in held.values()}) > 1:
            raise InvalidRequest(
                f"{path} has different shapes on the ranks; put the rank into the key of what is its own"
            )
        like, holders = next(iter(held.values())), {rank: each for rank, each in held.items() if each["size"]}
        aliases = {each["alias"] for each in holders.values()}
        alias, parts = (
            aliases.pop() if len(aliases) == 1 else path,
            sorted({tuple(each["at"]) for each in holders.values()}),
        )
        index["tensors"][path] = {"dtype": like["dtype"], "shape": like["shape"], "parts": parts, "alias": alias}
        for offsets in parts if alias == path else ():
            owner = min((rank for rank, each in holders.items() if tuple(each["at"]) == offsets), key=loads.__getitem__)
            owners[part_name(path, offsets)], loads[owner] = owner, loads[owner] + holders[owner]["size"]
    return index, owners


def _check_fit(saved: Saved, own: Tensors, models: list[str]) -> None:
    """Before anything has been changed."""
    for path in (path for path in own.keys() ^ saved.infos.keys() if path.partition("/")[0] in models):
        raise InvalidRequest(f"{path} is only in the {'model' if path in own else 'checkpoint'}")
    for path in own.keys() & saved.infos.keys():
        if tuple(own[path].shape) != saved.infos[path].shape and (
            path.partition("/")[0] in models or own[path].numel()
        ):
            raise InvalidRequest(
                f"{path} has the shape {list(own[path].shape)}, and in the checkpoint {list(saved.infos[path].shape)}"
            )
