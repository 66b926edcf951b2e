"""The first stage's own work: taking requests, starting steps round the ring, and writing the answers."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tensorherd.errors import Overloaded, TensorherdError
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.inference_pb2 import GenerateRequest, Resume
from tensorherd.v1.node_pb2 import ShardAssignment
from tensorherd.v1.shard_pb2 import Answer, Answers, Order, Step
from tensorherd.weights.names import version_name
from tensorherd.wire.status import to_message
from tensorherd.worker.engine.prompts import Generation, Prompts
from tensorherd.worker.engine.sampler import NOT_FINITE
from tensorherd.worker.engine.scheduler import Scheduler, Sequence

RESUMED_ROOM = 4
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
    reading: asyncio.Future[Generation] | None = None
    generation: Generation | None = None


class Front:
    def __init__(
        self, spec: DeploymentSpec, assignment: ShardAssignment, scheduler: Scheduler, start: Callable[[Step], None]
    ) -> None:
        self._version, self._weights = version_name(assignment.model), assignment.resume_key
        self._spec, self.scheduler, self._start = spec, scheduler, start
        self.prompts: asyncio.Future[Prompts] = asyncio.Future()
        self._tokenising = ThreadPoolExecutor(1, "tokenise")
        self._requests: set[_Request] = set()
        self._owners: dict[Sequence, _Request] = {}
        self._incarnation = self._number = 0
        self.whole = False
        """The empty first step of this incarnation has been round the ring."""

    def reset(self) -> None:
        self.scheduler.reset()
        self._incarnation, self._number, self.whole = secrets.randbits(64), 0, False
        self._start(Step(incarnation=self._incarnation, pages=self.scheduler.usage.kv_pages))

    def on_return(self, result: Step) -> None:
        """Take what the last stage sent."""
        if result.broken:
            self.reset()
        elif result.incarnation == self._incarnation:
            grown = self.scheduler.complete(result) if self.whole else []
            self.whole = True
            for sequence, token, logprob in grown:
                request = self._owners[sequence]
                assert request.generation
                if token == NOT_FINITE:
                    self._answer(request, Answer(error=to_message(_NOT_FINITE)))
                else:
                    answer = Answer(piece=request.generation.piece(token, logprob))
                    answer.piece.version = self._version
                    if len(sequence.tokens) == sequence.prompt_length + 1:
                        answer.piece.resume.CopyFrom(Resume(weights=self._weights, seed=sequence.sampling.seed))
                    self._answer(request, answer)
            self._advance()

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
                self._accept(_Request(caller, order.id), order.request, await asyncio.shield(self.prompts))

    def _accept(self, request: _Request, asked: GenerateRequest, prompts: Prompts) -> None:
        def admit(reading: asyncio.Future[Generation]) -> None:
            if request not in self._requests:
                return
            if error := reading.exception():
                known = (
                    error if isinstance(error, TensorherdError) else TensorherdError(f"the tokenizer failed: {error!r}")
                )
                self._answer(request, Answer(error=to_message(known)))
                return
            request.generation = reading.result()
            self._owners[request.generation] = request
            self.scheduler.add(request.generation)
            self._advance()

        request.caller.requests[request.id] = request
        self._requests.add(request)
        most = self._spec.max_batch + self._spec.max_queue
        # An answer that has begun elsewhere was let in once, and is not turned away for a queue that is merely full.
        if len(self._requests) > most * (RESUMED_ROOM if asked.HasField("resume") else 1):
            full = Overloaded(f"the queue of {self._spec.name} is full, at {most} requests; try again shortly")
            self._answer(request, Answer(error=to_message(full)))
        else:
            request.reading = asyncio.wrap_future(self._tokenising.submit(prompts.begin, asked))
            request.reading.add_done_callback(admit)

    def _answer(self, request: _Request, answer: Answer) -> None:
        answer.id = request.id
        request.caller.answers.append(answer)
        request.caller.wake.set()
        if answer.HasField("error") or answer.piece.finish_reason:
            self._drop(request)

    def _drop(self, request: _Request) -> None:
        self._requests.remove(request)
        del request.caller.requests[request.id]
        if request.generation:
            del self._owners[request.generation]
            self.scheduler.remove(request.generation)
        elif request.reading:
            request.reading.cancel()

    def _advance(self) -> None:
        while self.whole and (step := self.scheduler.next_step()):
            self._number += 1
            step.incarnation, step.number = self._incarnation, self._number
            self._start(step)
