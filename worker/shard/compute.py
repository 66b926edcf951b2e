"""Loads a shard's stage, and turns each parcel that reaches it into the parcel for the next."""

import functools
import gc
import time
from collections import deque
from collections.abc import Callable

import torch
from transformers import __version__ as transformers_version

from tensorherd.collectives.distributed import DistributedGroup
from tensorherd.collectives.group import Group
from tensorherd.collectives.lanes import Ends, LaneGroup
from tensorherd.collectives.meeting import Ended, Meeting
from tensorherd.errors import UnsupportedModel
from tensorherd.settings import WorkerSettings
from tensorherd.specs import DeploymentSpec
from tensorherd.units import Address
from tensorherd.v1.link_pb2 import Parcel, Tensor
from tensorherd.v1.node_pb2 import Progress, ShardAssignment, Traffic
from tensorherd.v1.shard_pb2 import Step
from tensorherd.wire.certificates import holder_name
from tensorherd.wire.compression import Compression
from tensorherd.wire.tensors import decode, encode
from tensorherd.worker.engine.backends.choice import choose_backend
from tensorherd.worker.engine.backends.copies import HostCopies, staged
from tensorherd.worker.engine.backends.paging import Pager
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.loading import Keeping
from tensorherd.worker.engine.metadata import read_config
from tensorherd.worker.engine.model.examples import Examples
from tensorherd.worker.engine.model.relay import Tensors
from tensorherd.worker.engine.parcels import is_input
from tensorherd.worker.engine.proving.profile import profile
from tensorherd.worker.engine.recording.memory import give_back
from tensorherd.worker.engine.stage import Stage
from tensorherd.worker.identity import IdentityFile
from tensorherd.worker.shard.picking import Picker
from tensorherd.worker.shard.reader import Reader
from tensorherd.worker.shard.weights import AgentSource

RECENT_STEPS = 15
Finish = Callable[[], Parcel | None]
"""Gives the parcel for the next stage. Only the first tensor rank has one, and none if its meeting has ended."""


class Compute:
    """A stage with its codec, and with the samplers if it is the last."""

    def __init__(self, assignment: ShardAssignment, spec: DeploymentSpec, settings: WorkerSettings) -> None:
        assert spec.max_context
        self.assignment, self._spec, self._settings = assignment, spec, settings
        self.limits = Limits(spec.step_tokens, spec.max_batch, spec.max_context, assignment.kv_tokens)
        self._compression = Compression(spec.compression, spec.compression_level, spec.compression_min_size)
        self._picker, self._finished_at = Picker(on_device=assignment.device.startswith("cuda")), 0.0
        self._group: Group | None = None
        self.progress, self.traffic = Progress(), Traffic()
        self.busy_seconds = 0.0
        self.recent_seconds, self.recent_bytes = deque[float](maxlen=RECENT_STEPS), deque[int](maxlen=RECENT_STEPS)

    def load(self, open_source: Callable[[], AgentSource]) -> Reader | None:
        """Return what reads requests, if this is the first rank of the first stage."""
        assignment, started, source = self.assignment, time.perf_counter(), open_source()

        def show(done: int, total: int) -> None:
            self.progress.loaded_bytes, self.progress.total_bytes = done, total
            self.progress.fetched_bytes = source.fetched_bytes

        rank = (assignment.splitting, assignment.share) if assignment.HasField("share") else None
        method = assignment.method
        if assignment.proved_with != transformers_version or not method.architecture:
            proved = profile(assignment.model, source, like=method)
            if (rank and proved.splitting != assignment.splitting) or len(proved.layers) < assignment.end_layer:
                raise UnsupportedModel(f"transformers {transformers_version} cuts it in another way than was planned")
            method = proved.method
        layers = range(assignment.first_layer, assignment.end_layer)
        backend = choose_backend(assignment.device, assignment.dtype)
        examples = Examples(source)
        self._stage = Stage(read_config(source), method, examples, layers, backend, self.limits, rank)
        self.limits = self._stage.limits
        reader = Reader(source, self._stage, examples) if assignment.first_layer == assignment.share.rank == 0 else None
        pager = Pager(self._settings.dir, assignment.paged_bytes) if assignment.paged_bytes else None
        self._stage.load(source, Keeping(self._spec.quantize, source if self._spec.cache else None, pager), show)
        give_back()
        self.progress.seconds = time.perf_counter() - started
        self.cold_sizes = self._stage.flat.step_sizes if self._stage.flat else []
        self.warm_up()
        return reader

    def warm_up(self) -> None:
        """Record one more size of step."""
        if self._stage.flat:
            self._stage.flat.warm_up(self.cold_sizes.pop(0))
        # A full collection over transformers' objects would stall a step for a tenth of a second.
        gc.collect()
        gc.freeze()
        give_back()
        torch.cuda.empty_cache()

    def take(self, parcel: Parcel, link_rate: float, meeting: Meeting | None) -> Callable[[], Finish]:
        """Decode a parcel as it arrives, and return its work for the compute thread."""
        step, device = Step.FromString(parcel.header), torch.device(self.assignment.device)
        if not step.segments and not step.HasField("padded"):  # It only tests the ring.
            return lambda: lambda: parcel
        inputs = {name: staged(decode(tensor), device) for name, tensor in parcel.tensors.items()}
        return functools.partial(self._run, step, inputs, link_rate, meeting)

    def _run(self, step: Step, inputs: Tensors, link_rate: float, meeting: Meeting | None) -> Finish:
        started = time.perf_counter()
        if meeting and meeting.ended:
            return lambda: None
        try:
            outputs = self._stage.run(step, inputs, self._group_of(meeting) if meeting else None)
        except Ended:
            return lambda: None
        if self.assignment.share.rank:
            self._count_time(started)
            return lambda: None
        # A GPU has only been given its work.
        seconds = self._count_time(started) if self.assignment.device == "cpu" else None
        samples = self._stage.is_last and bool(step.segments)
        pick = self._picker.begin(step, outputs["logits"]) if samples else lambda: step
        fetched = HostCopies({} if samples else outputs)

        def finish() -> Parcel:
            header, tensors = pick(), fetched.result()
            header.seconds = step.seconds + (seconds or self._count_time(started))
            return Parcel(header=header.SerializeToString(), tensors=self._encode(tensors, link_rate))

        return finish

    def _encode(self, tensors: Tensors, link_rate: float) -> dict[str, Tensor]:
        """A caller's own inputs, and the outputs that go back to it, are never rounded."""
        encoded = {}
        for name, tensor in tensors.items():
            rounding = "exact" if self._stage.is_last or is_input(name) else self._spec.activations
            encoded[name] = encode(tensor, self._compression, link_rate, rounding)
            self.traffic.raw_bytes += tensor.nbytes
            self.traffic.wire_bytes += len(encoded[name].data) + len(encoded[name].scales)
        self.recent_bytes.append(sum(len(each.data) for each in encoded.values()))
        return encoded

    def _count_time(self, started: float) -> float:
        """A GPU is given its next step before it has finished the last, and starts only then."""
        started, self._finished_at = max(started, self._finished_at), time.perf_counter()
        self.busy_seconds += self._finished_at - started
        self.recent_seconds.append(self._finished_at - started)
        return self.recent_seconds[-1]

    def _group_of(self, meeting: Meeting) -> Group:
        if self._group is None or self._group.meeting is not meeting:
            if self._group:
                self._group.close()
            members = [(Address.parse(p.address).host, holder_name("worker", p.id)) for p in self.assignment.ranks]
            if (transport := self.assignment.transport) == "link":
                credentials = IdentityFile(self._settings.dir).credentials()
                ends = Ends(credentials, self._settings.listen.host, self._settings.port_range, members)
                self._group = LaneGroup(meeting, self._compression, ends)
            else:
                self._group = DistributedGroup(meeting, self._compression, transport, members[meeting.rank][0])
        return self._group
