"""The one thread on which a shard loads and computes, so that its event loop stays free for the network."""

import asyncio
import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import __version__ as transformers_version

from tensorherd.collectives.distributed import DistributedGroup
from tensorherd.collectives.group import Group
from tensorherd.collectives.meeting import Ended, Meeting
from tensorherd.errors import UnsupportedModel
from tensorherd.specs import DeploymentSpec
from tensorherd.units import Address
from tensorherd.v1.link_pb2 import Parcel
from tensorherd.v1.node_pb2 import Progress, ShardAssignment, Traffic
from tensorherd.v1.shard_pb2 import Step
from tensorherd.wire.compression import Compression
from tensorherd.wire.tensors import decode, encode
from tensorherd.worker.engine.batch import Limits
from tensorherd.worker.engine.examples import Examples
from tensorherd.worker.engine.loading import Keeping
from tensorherd.worker.engine.memory import give_back
from tensorherd.worker.engine.metadata import read_config
from tensorherd.worker.engine.paging import Pager
from tensorherd.worker.engine.profile import profile
from tensorherd.worker.engine.sampler import FAILED, Sampler
from tensorherd.worker.engine.stage import Stage, choose_backend
from tensorherd.worker.shard.reader import Reader
from tensorherd.worker.shard.weights import AgentSource

T = TypeVar("T")


class ComputeThread:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(1, "compute", torch.set_num_threads, (threads,))

    def submit(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Jobs run in the order given."""
        return asyncio.wrap_future(self._pool.submit(function, *args))


class Compute:
    """A stage with its codec, and with the samplers if it is the last. Its methods run on the compute thread."""

    def __init__(self, assignment: ShardAssignment, spec: DeploymentSpec, folder: Path) -> None:
        assert spec.max_context
        self.assignment, self._spec, self._folder = assignment, spec, folder
        self.limits = Limits(spec.step_tokens, spec.max_batch, spec.max_context, assignment.kv_tokens)
        self._compression = Compression(spec.compression, spec.compression_level, spec.compression_min_size)
        self._samplers: dict[int, Sampler] = {}
        self._group: Group | None = None
        self.progress, self.traffic = Progress(), Traffic()
        self.busy_seconds = 0.0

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
        self._stage = Stage(
            read_config(source), method, examples := Examples(source), layers, backend, self.limits, rank
        )
        self.limits = self._stage.limits
        reader = Reader(source, self._stage, examples) if assignment.first_layer == assignment.share.rank == 0 else None
        pager = Pager(self._folder, assignment.paged_bytes) if assignment.paged_bytes else None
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

    def process(self, parcel: Parcel, link_rate: float, meeting: Meeting | None) -> Parcel | None:
        """Return the parcel for the next stage. Only the first tensor rank has one, and none if `meeting` has ended."""
        step, started = Step.FromString(parcel.header), time.perf_counter()
        if not step.segments and not step.HasField("job"):
            return parcel
        if meeting and meeting.ended:
            return None
        try:
            inputs = {name: decode(tensor) for name, tensor in parcel.tensors.items()}
            outputs = self._stage.run(step, inputs, self._group_of(meeting) if meeting else None)
        except Ended:
            return None
        if self.assignment.share.rank:
            result = None
        elif self._stage.is_last and step.segments:
            result = Parcel(header=self._sample(step, outputs["logits"]).SerializeToString())
        else:
            encoded = {name: encode(tensor, self._compression, link_rate) for name, tensor in outputs.items()}
            result = Parcel(header=step.SerializeToString(), tensors=encoded)
            self.traffic.raw_bytes += sum(tensor.nbytes for tensor in outputs.values())
            self.traffic.wire_bytes += sum(len(tensor.data) for tensor in encoded.values())
        self.busy_seconds += time.perf_counter() - started
        return result

    def _group_of(self, meeting: Meeting) -> Group:
        if self._group is None or self._group.meeting is not meeting:
            if (transport := self.assignment.transport) == "link":
                self._group = Group(meeting, self._compression)
            else:
                host = Address.parse(self.assignment.ranks[meeting.rank].address).host
                self._group = DistributedGroup(meeting, self._compression, transport, host)
        return self._group

    def _sample(self, step: Step, logits: torch.Tensor) -> Step:
        result = Step(incarnation=step.incarnation, number=step.number)
        sampling = [segment for segment in step.segments if segment.sample]
        for segment, row in zip(sampling, logits.float().cpu().numpy(), strict=True):
            if segment.HasField("setup"):
                self._samplers[segment.slot] = Sampler(segment.setup)
            if segment.passage.HasField("error"):
                result.errors.append(segment.passage.error)
                token, logprob = FAILED, 0.0
            else:
                token, logprob = self._samplers[segment.slot].sample(row, segment.start + segment.count)
            result.sampled.append(token)
            result.logprobs.append(logprob)
        return result
