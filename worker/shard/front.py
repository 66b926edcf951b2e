"""The first stage's own work: taking requests, starting steps round the ring, and writing the answers."""

import asyncio
import functools
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tensorherd.errors import InvalidRequest, Overloaded, TensorherdError
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece, Resume
from tensorherd.v1.link_pb2 import Parcel, Tensor
from tensorherd.v1.node_pb2 import ShardAssignment
from tensorherd.v1.shard_pb2 import Answer, Answers, Order, PaddedBatch, Step
from tensorherd.weights.names import version_name
from tensorherd.wire.compression import Compression
from tensorherd.wire.status import to_message
from tensorherd.wire.tensors import decode, encode
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.model.relay import Tensors
from tensorherd.worker.engine.parcels import padded_inputs, sequence_inputs
from tensorherd.worker.engine.requests.generation import Generation
from tensorherd.worker.engine.requests.packer import Packer
from tensorherd.worker.engine.requests.tasks import Task
from tensorherd.worker.engine.sampler import FAILED, NOT_FINITE
from tensorherd.worker.engine.scheduling.scheduler import Scheduler, Sequence
from tensorherd.worker.shard.reader import Reader

log = logging.getLogger(__name__)

RESUMED_ROOM = 4
_PLAIN = Compression("none")
_NOT_FINITE = TensorherdError("the model's logits are not finite; check its weights, or deploy with --dtype float32")


@dataclass(eq=False)
class _Caller:
    """One coordinator's stream."""

    requests: dict[int, "_Request"] = field(default_factory=dict)
    answers: list[Answer] = field(default_factory=list)
    wake: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class _Request:
    caller: _Caller
    id: int
    reading: asyncio.Future[Generation | Task] | None = None
    work: Generation | Task | None = None


class Front:
    def __init__(
        self, spec: DeploymentSpec, assignment: ShardAssignment, scheduler: Scheduler, start: Callable[[Parcel], None]
    ) -> None:
        self._version, self._weights = version_name(assignment.model), assignment.resume_key
        self._spec, self.scheduler, self._start, self._stages = spec, scheduler, start, assignment.stages
        self.reader: asyncio.Future[Reader] = asyncio.Future()
        self._tokenising = ThreadPoolExecutor(1, "tokenise")
        self._requests: set[_Request] = set()
        self._owners: dict[Sequence | Task, _Request] = {}
        self._incarnation = self._number = 0
        self.whole = False
        """The empty first step of this incarnation has been round the ring."""

    def reset(self) -> None:
        self.scheduler.reset()
        self._packer.reset()
        self._incarnation, self._number, self.whole = secrets.randbits(64), 0, False
        first = Step(incarnation=self._incarnation, pages=self.scheduler.usage.kv_pages)
        self._start(Parcel(header=first.SerializeToString()))

    def rearrange(self, limits: Limits, stages: int) -> None:
        """The ring has other stages or pages now."""
        self._stages = stages
        self.scheduler.rearrange(limits, stages)
        if self.reader.done():
            self.reset()

    def on_return(self, parcel: Parcel) -> None:
        """Take what the last stage sent."""
        result = Step.FromString(parcel.header)
        if result.broken and self.reader.done():
            self.reset()
        elif result.incarnation == self._incarnation and not result.broken:
            if result.HasField("padded"):
                self._take_outputs(result.padded, {name: decode(tensor) for name, tensor in parcel.tensors.items()})
            elif self.whole:
                self._take_tokens(result)
            self.whole = True
            self._advance()

    @property
    def _packer(self) -> Packer:
        return self.reader.result().packer

    def _take_tokens(self, result: Step) -> None:
        failed = (at for at, token in enumerate(result.sampled) if token == FAILED)
        errors = dict(zip(failed, result.errors, strict=True))
        for sequence, at in self.scheduler.complete(result):
            request = self._owners[sequence]
            assert isinstance(request.work, Generation)
            if at in errors:
                self._answer(request, Answer(error=errors[at]))
            elif result.sampled[at] == NOT_FINITE:
                self._fail(request, _NOT_FINITE)
            else:
                try:
                    self._answer(request, Answer(piece=self._piece(request.work, result, at)))
                except InvalidRequest as error:
                    self._fail(request, error)

    def _piece(self, generation: Generation, result: Step, at: int) -> Piece:
        piece = generation.piece(result.sampled[at], result.scores[at])
        piece.version = self._version
        if len(generation.tokens) == generation.prompt_length + 1:
            piece.resume.CopyFrom(Resume(weights=self._weights, seed=generation.sampling.seed))
            piece.opening.CopyFrom(generation.opening())
        return piece

    def _take_outputs(self, batch: PaddedBatch, outputs: Tensors) -> None:
        for task, rows, made in self._packer.complete(batch, outputs):
            if isinstance(made, TensorherdError):
                self._fail(self._owners[task], made)
                continue
            piece = Piece(
                outputs=_encoded(made), rows=rows, version=self._version, finish_reason="" if task.rows_left else "stop"
            )
            piece.opening.prompt_tokens, task.uncounted = task.uncounted, 0
            self._answer(self._owners[task], Answer(piece=piece))

    async def serve(self, orders: AsyncIterator[Order]) -> AsyncIterator[Answers]:
        """The body of `Replica.Serve`."""
        caller = _Caller()
        reader = asyncio.create_task(self._take_orders(caller, orders))
        reader.add_done_callback(lambda _: caller.wake.set())
        try:
            while not reader.done():
                answers, caller.answers = caller.answers, []
                caller.wake.clear()
                yield Answers(answers=answers)
                await caller.wake.wait()
        finally:
            reader.cancel()
            for request in list(caller.requests.values()):
                self._drop(request)

    async def _take_orders(self, caller: _Caller, orders: AsyncIterator[Order]) -> None:
        async for order in orders:
            if order.id in caller.requests:
                self._drop(caller.requests[order.id])
                self._advance()
            if order.HasField("request"):
                self._accept(_Request(caller, order.id), order.request, await asyncio.shield(self.reader))

    def _accept(self, request: _Request, asked: GenerateRequest, reader: Reader) -> None:
        request.caller.requests[request.id] = request
        self._requests.add(request)
        most = self._spec.max_batch + self._spec.max_queue
        # An answer that has begun elsewhere was let in once, and is not turned away for a queue that is merely full.
        if len(self._requests) > most * (RESUMED_ROOM if asked.HasField("resume") else 1):
            self._fail(
                request, Overloaded(f"the queue of {self._spec.name} is full, at {most} requests; try again shortly")
            )
        else:
            request.reading = asyncio.wrap_future(self._tokenising.submit(reader.begin, asked))
            request.reading.add_done_callback(functools.partial(self._admit, request, asked))

    def _admit(self, request: _Request, asked: GenerateRequest, reading: asyncio.Future[Generation | Task]) -> None:
        if request not in self._requests:
            return
        if error := reading.exception():
            if not isinstance(error, TensorherdError):
                error = TensorherdError(f"the tokenizer or processor failed: {error!r}")
            self._fail(request, error)
            return
        work = reading.result()
        if isinstance(work, Generation) and asked.task == GenerateRequest.COUNT:
            self._answer(request, Answer(piece=Piece(opening=work.opening(), finish_reason="stop")))
            return
        if asked.id:
            verb = "resumed" if asked.HasField("resume") else "begun"
            log.info("request=%s deployment=%s %s", asked.id, self._spec.name, verb)
        request.work, self._owners[work] = work, request
        if isinstance(work, Task):
            self._packer.add(work)
        else:
            self.scheduler.add(work)
        self._advance()

    def _fail(self, request: _Request, error: TensorherdError) -> None:
        self._answer(request, Answer(error=to_message(error)))

    def _answer(self, request: _Request, answer: Answer) -> None:
        answer.id = request.id
        request.caller.answers.append(answer)
        request.caller.wake.set()
        if answer.HasField("error") or answer.piece.finish_reason:
            self._drop(request)

    def _drop(self, request: _Request) -> None:
        self._requests.remove(request)
        del request.caller.requests[request.id]
        if work := request.work:
            del self._owners[work]
            if isinstance(work, Task):
                self._packer.remove(work)
            else:
                self.scheduler.remove(work)
        elif request.reading:
            request.reading.cancel()

    def _advance(self) -> None:
        while self.whole and (step := self.scheduler.next_step()):
            self._send(step, sequence_inputs(self.scheduler.starting(step)))
        while self.whole and (due := self._packer.next_batch(self._stages)):
            batch, inputs = due
            self._send(Step(padded=batch), padded_inputs(inputs))

    def _send(self, step: Step, tensors: Tensors) -> None:
        self._number += 1
        step.incarnation, step.number = self._incarnation, self._number
        self._start(Parcel(header=step.SerializeToString(), tensors=_encoded(tensors)))


def _encoded(tensors: Tensors) -> dict[str, Tensor]:
    return {name: encode(tensor, _PLAIN, math.inf) for name, tensor in tensors.items()}
