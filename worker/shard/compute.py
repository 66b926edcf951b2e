"""The one thread on which a shard loads and computes, so that its event loop stays free for the network."""

import asyncio
import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from transformers import __version__ as transformers_version

from tensorherd.specs import DeploymentSpec
from tensorherd.store.manifest import ChunkedSource
from tensorherd.v1.link_pb2 import Parcel
from tensorherd.v1.node_pb2 import Progress, ShardAssignment, Traffic
from tensorherd.v1.shard_pb2 import Step
from tensorherd.wire.compression import Compression
from tensorherd.wire.tensors import decode, encode
from tensorherd.worker.engine.batch import Limits
from tensorherd.worker.engine.memory import give_back
from tensorherd.worker.engine.metadata import read_config, read_generation_config, read_tokenizer
from tensorherd.worker.engine.profile import profile
from tensorherd.worker.engine.prompts import Prompts
from tensorherd.worker.engine.sampler import Sampler
from tensorherd.worker.engine.stage import Stage, choose_backend

T = TypeVar("T")


class ComputeThread:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(1, "compute", torch.set_num_threads, (threads,))

    def submit(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Jobs run in the order given."""
        return asyncio.wrap_future(self._pool.submit(function, *args))


class Compute:
    """A stage with its codec, and with the samplers if it is the last. Its methods run on the compute thread."""

    def __init__(self, assignment: ShardAssignment, spec: DeploymentSpec) -> None:
        assert spec.max_context
        self._assignment = assignment
        self.limits = Limits(spec.step_tokens, spec.max_batch, spec.max_context, assignment.kv_tokens)
        self._compression = Compression(spec.compression, spec.compression_level, spec.compression_min_size)
        self._samplers: dict[int, Sampler] = {}
        self.progress, self.traffic = Progress(), Traffic()
        self.busy_seconds = 0.0

    def load(self, open_source: Callable[[], ChunkedSource]) -> Prompts | None:
        """Return what reads prompts, if this is the first stage."""
        assignment, started, source = self._assignment, time.perf_counter(), open_source()

        def count(size: int) -> None:
            self.progress.loaded_bytes += size
            self.progress.fetched_bytes = source.fetched_bytes

        if assignment.proved_with != transformers_version:
            profile(assignment.model, source)
        layers = range(assignment.first_layer, assignment.end_layer)
        backend = choose_backend(assignment.device, assignment.dtype)
        self._stage = Stage(read_config(source), source, layers, backend, self.limits)
        prompts = None
        if assignment.first_layer == 0:
            settings = (read_generation_config(source), self._stage.vocabulary, self.limits.max_context)
            prompts = Prompts(read_tokenizer(source), *settings)
        self.progress.total_bytes = self._stage.stored_bytes
        self._stage.load(count)
        give_back()
        self.progress.seconds = time.perf_counter() - started
        self.cold_sizes = self._stage.step_sizes
        self.warm_up()
        return prompts

    def warm_up(self) -> None:
        """Record one more size of step."""
        self._stage.warm_up(self.cold_sizes.pop(0))
        # A full collection over transformers' objects would stall a step for a tenth of a second.
        gc.collect()
        gc.freeze()
        give_back()

    def process(self, parcel: Parcel, link_rate: float) -> Parcel:
        """Return the parcel for the next stage."""
        step, started = Step.FromString(parcel.header), time.perf_counter()
        if not step.segments:
            return parcel
        outputs = self._stage.run(step, {name: decode(tensor) for name, tensor in parcel.tensors.items()})
        if self._stage.is_last:
            result = Parcel(header=self._sample(step, outputs["logits"]).SerializeToString())
        else:
            encoded = {name: encode(tensor, self._compression, link_rate) for name, tensor in outputs.items()}
            result = Parcel(header=parcel.header, tensors=encoded)
            self.traffic.raw_bytes += sum(tensor.nbytes for tensor in outputs.values())
            self.traffic.wire_bytes += sum(len(tensor.data) for tensor in encoded.values())
        self.busy_seconds += time.perf_counter() - started
        return result

    def _sample(self, step: Step, logits: torch.Tensor) -> Step:
        result = Step(incarnation=step.incarnation, number=step.number)
        sampling = [segment for segment in step.segments if segment.sample]
        for segment, row in zip(sampling, logits.float().cpu().numpy(), strict=True):
            if segment.HasField("setup"):
                self._samplers[segment.slot] = Sampler(segment.setup)
            token, logprob = self._samplers[segment.slot].sample(row, segment.start + segment.count)
            result.sampled.append(token)
            result.logprobs.append(logprob)
        return result
