"""`client.weights`: the cluster's store of tensors."""

import builtins
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.empty_pb2 import Empty

from tensorherd.client.connection import Connection
from tensorherd.client.export import write_folder
from tensorherd.client.lease import leased
from tensorherd.client.requests import ModelName, as_path, model_name, texts, with_torch
from tensorherd.client.results import Description, Statistics, StoredVersion
from tensorherd.client.sources import (
    Rescued,
    files_of,
    inheriting,
    loaded_with,
    open_hub,
    open_layout,
    open_path,
    side_files,
)
from tensorherd.client.upload import Progress, Upload
from tensorherd.errors import ConfigError, InvalidRequest, NeedsUpload, Unavailable, look_up
from tensorherd.specs import PublicationSpec
from tensorherd.store.disk import Disk
from tensorherd.store.manifest import ChunkedSource
from tensorherd.store.tally import Tally
from tensorherd.store.transfer import Transfer, fetch_manifest
from tensorherd.v1 import catalog_pb2
from tensorherd.v1.catalog_pb2 import LeaseRequest, PrefetchRequest
from tensorherd.v1.store_pb2 import Version
from tensorherd.weights.checkpoint import Layout
from tensorherd.weights.folder import Folder, snapshot
from tensorherd.weights.names import is_on_hub, version_name
from tensorherd.weights.source import Source

if TYPE_CHECKING:
    import torch

DISK_SHARE = 0.1
WRITE_ATTEMPTS = 3
Names = Sequence[str] | None


def _quietly(*_: object) -> None:
    pass


class Weights:
    """A model is `herd:NAME[@VERSION]`, `org/name[@revision]` or `share:NAME`."""

    def __init__(self, connection: Connection, disk: int | None) -> None:
        self._connection, self._budget, self._tally = connection, DISK_SHARE if disk is None else disk, Tally()

    def publish(
        self,
        name: str,
        weights: Any,
        *,
        base: ModelName | None = None,
        copies: int | None = None,
        ack: str = "quorum",
        keep: int | None = None,
        dtype: "torch.dtype | str | None" = None,
        progress: Progress | None = None,
    ) -> int:
        """Store a state dict, a model, a path or a named model as the next version of `name`, and return its number.

        The config and tokenizer files that it lacks come from `base`. `dtype` is for its floats. If it is sharded,
        every rank calls this, and the first gathers it.
        """
        spec = PublicationSpec.parse({"name": name, "copies": copies, "ack": ack, "keep": keep})
        if isinstance(weights, str | os.PathLike):
            if dtype is not None:
                raise InvalidRequest("dtype is for a state dict or a model; load the weights first")
            return self.write(spec, weights, base, progress, reuse=False)[0]

        tensors = with_torch("client.tensors")

        def write(source: Source) -> int:
            return self._write_with_files(spec, source, tensors.unwrapped(weights), base, progress, reuse=False)[0]

        return int(tensors.write_from_memory(weights, dtype, write))

    def load(
        self,
        model: ModelName,
        names: Names = None,
        *,
        slices: Mapping[str, Any] | None = None,
        cache: bool = True,
        progress: Progress | None = None,
    ) -> dict[str, "torch.Tensor"]:
        """The tensors in `names`, and `tensor[index]` for each in `slices`. With neither, all the tensors."""
        tensors = with_torch("client.tensors")
        if not isinstance(slices, Mapping | None):
            raise InvalidRequest("slices is a dict from a tensor's name to an index, such as slice(0, 8)")
        with self._tally.loading(), self.open(model, cache) as source:
            sliced = _chosen(source, builtins.list(slices or ()))
            asked = (names or []) if slices else names
            whole = [name for name in _chosen(source, asked) if name not in sliced]
            total = sum(source.tensors[name].size for name in {source.tensors[each].alias or each for each in whole})
            count = _counting(progress, total + sum(source.tensors[name].size for name in sliced))
            loaded: dict[str, torch.Tensor] = tensors.load_whole(source, whole, count)
            for name, index in (slices or {}).items():
                loaded[name] = tensors.load_slice(source, name, index)
                count(source.tensors[name].size)
            return loaded

    def pull(
        self,
        model: ModelName,
        folder: str | os.PathLike[str],
        names: Names = None,
        *,
        cache: bool = True,
        progress: Progress | None = None,
    ) -> Path:
        """Write a folder that `from_pretrained` opens."""
        path = as_path(Path(folder) if isinstance(folder, str) else folder)
        if path is None:
            raise InvalidRequest("folder must be a path")
        with self._tally.loading(), self.open(model, cache) as source:
            chosen = _chosen(source, names)
            write_folder(source, chosen, path, _counting(progress, sum(source.tensors[each].size for each in chosen)))
        return path

    def prefetch(
        self, model: ModelName, nodes: Names = None, *, progress: Callable[[str, int, int], object] | None = None
    ) -> None:
        """Return when the workers hold the model: by default, all. `progress` takes a worker's name first."""
        if as_path(model):
            raise InvalidRequest(f"{model} is a path; publish it, and prefetch its version")
        request = PrefetchRequest(model=model_name(model), nodes=texts("nodes", nodes or []))
        try:
            if nodes is None or request.nodes:
                self._prefetch(request, progress)
        except NeedsUpload as error:
            raise NeedsUpload(f"{error}. If this machine can read it, publish it and prefetch that.") from None

    def _prefetch(self, request: PrefetchRequest, progress: Callable[[str, int, int], object] | None) -> None:
        for reply in self._connection.stream("Prefetch", request):
            for node, each in sorted(reply.nodes.items()):
                (progress or _quietly)(node, each.held_bytes, each.total_bytes)

    def list(self) -> builtins.list[StoredVersion]:
        """Every version, with the Hub commits and shared folders that are cached."""
        return [StoredVersion.of(each) for each in self._connection.call("List", Empty()).versions]

    def info(self, model: ModelName) -> Description:
        """The names, dtypes and shapes of a model's tensors, without fetching any."""
        if not as_path(model):
            try:
                with self._read(model, cache=True) as (version, read):
                    files = {name: read.manifest.sizes[place] for name, place in read.manifest.files.items()}
                    return Description(version.model.origin, version.model.revision, version.size, read.tensors, files)
            except NeedsUpload:
                pass
        with self.open(model, True) as source:
            files = {name: len(source.read_file(name)) for name in source.files}
            size = sum(files.values()) + sum(each.size for each in source.tensors.values() if not each.alias)
            return Description(str(model), "", size, source.tensors, files)

    def remove(self, model: ModelName) -> builtins.list[StoredVersion]:
        """Remove one version, or all those of a name, and return them."""
        removed = self._connection.call("Remove", catalog_pb2.ModelName(model=model_name(model)))
        return [StoredVersion.of(each) for each in removed.versions]

    def stats(self) -> Statistics:
        return Statistics.of(self._connection.call("Stats", Empty()).nodes, self._tally.snapshot())

    def write(
        self,
        spec: PublicationSpec,
        weights: ModelName | Layout,
        base: ModelName | None,
        progress: Progress | None,
        *,
        reuse: bool,
    ) -> tuple[int, bool]:
        """Return the version's number, and whether it is new. With `reuse`, the newest serves if it is the same."""
        with self.open(weights) as source:
            return self._write_with_files(spec, source, weights, base, progress, reuse=reuse)

    def write_source(
        self,
        spec: PublicationSpec,
        source: Source,
        files: dict[str, bytes],
        progress: Progress | None = None,
        *,
        reuse: bool = False,
    ) -> tuple[int, bool]:
        for attempts_left in reversed(range(WRITE_ATTEMPTS)):
            with self.uploading(spec) as upload:
                request = upload.run(source, files, progress or _quietly)
                if reuse and request.manifest == upload.newest.manifest:
                    return int(upload.newest.revision), False
                try:
                    return self.commit(request), True
                except Unavailable:  # A worker was lost with chunks that only it had. The others keep theirs.
                    if not attempts_left:
                        raise
        raise AssertionError

    @contextlib.contextmanager
    def uploading(self, spec: PublicationSpec, *, cache: bool = True) -> Iterator[Upload]:
        request = LeaseRequest(write=spec.to_struct())
        with leased(self._connection, request, self._disk if cache else None, self._tally) as (grant, host):
            yield Upload(host, grant, self._connection.timeout)

    def commit(self, request: catalog_pb2.CommitRequest) -> int:
        """Within `uploading`."""
        try:
            return int(self._connection.call("Commit", request, long=True, repeatable=False).model.revision)
        except Unavailable:
            if number := self._committed(request.lease):
                return number
            raise

    def files_for(self, weights: Any, own: dict[str, bytes], base: ModelName | None = None) -> dict[str, bytes]:
        return inheriting(own, self._inherited(weights, base))

    def _write_with_files(
        self,
        spec: PublicationSpec,
        source: Source,
        weights: Any,
        base: ModelName | None,
        progress: Progress | None,
        *,
        reuse: bool,
    ) -> tuple[int, bool]:
        if not source.tensors:
            raise InvalidRequest("there are no tensors to publish")
        files = self.files_for(weights, files_of(source), base)
        return self.write_source(spec, source, files, progress, reuse=reuse)

    def _committed(self, lease: str) -> int:
        versions = (each.version for each in self._connection.call("List", Empty()).versions)
        return next((int(version.model.revision) for version in versions if version.id == lease), 0)

    def _inherited(self, weights: Any, base: ModelName | None) -> dict[str, bytes]:
        """A transformers model has its tokenizer where it was loaded from."""
        if base is None:
            return loaded_with(str(getattr(weights, "name_or_path", "") or ""))
        if path := as_path(base):
            files = side_files(Folder(snapshot(path), str(path)))
        else:
            with self.open(base, True) as source:
                files = files_of(source)
        if not files:
            raise InvalidRequest(f"the base {base} has neither a config nor a tokenizer")
        return files

    @contextlib.contextmanager
    def open(self, model: ModelName | Layout, cache: bool = True) -> Iterator[Source]:
        """What no worker can fetch from the Hub, this machine fetches itself."""
        with contextlib.ExitStack() as stack:
            if isinstance(model, Layout):
                source = open_layout(model)
            elif path := as_path(model):
                source = open_path(path)
            else:
                try:
                    version, source = stack.enter_context(self._read(model, cache=cache))
                    source = Rescued(source, version_name(version.model)) if is_on_hub(model) else source
                except NeedsUpload:
                    if not is_on_hub(model):
                        raise
                    source = open_layout(Layout(open_hub(str(model))))
            yield source

    @contextlib.contextmanager
    def _read(self, model: ModelName, *, cache: bool) -> Iterator[tuple[Version, ChunkedSource]]:
        request, patience = LeaseRequest(read=model_name(model)), self._connection.timeout
        with leased(self._connection, request, self._disk if cache else None, self._tally) as (grant, host):
            manifest = fetch_manifest(host, grant.version.model, patience)
            transfer = Transfer(host, grant.version.model, manifest, patience)
            yield grant.version, ChunkedSource(manifest, functools.partial(transfer.raw, bypass=not cache))

    @functools.cached_property
    def _disk(self) -> Disk | None:
        """What this user last sent and received, so that the next version can travel as a difference."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        with contextlib.suppress(ConfigError):  # A home that cannot be written to costs only speed.
            return Disk(home / "tensorherd" / "chunks", self._budget, self._tally) if self._budget else None
        return None


def _chosen(source: Source, names: Names) -> list[str]:
    chosen = list(source.tensors) if names is None else list(dict.fromkeys(texts("names", names)))
    for name in chosen:
        look_up("tensor", name, source.tensors)
    return chosen


def _counting(progress: Progress | None, total: int) -> Callable[[int], None]:
    done = 0

    def count(size: int) -> None:
        nonlocal done
        (progress or _quietly)(done := done + size, total)

    return count
