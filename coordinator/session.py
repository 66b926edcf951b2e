"""The router's stream to one replica's first stage, which all its requests share, and that replica's health checks.

So a step costs one message, whatever its batch.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

import grpc

from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.prefixes import RecentPrompts
from tensorherd.coordinator.state import Deployment, Route
from tensorherd.errors import Overloaded, TensorherdError
from tensorherd.tasks import run_together, wait_for_event
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece
from tensorherd.v1.node_pb2 import Peer
from tensorherd.v1.shard_pb2 import Answer, Order
from tensorherd.v1.shard_pb2_grpc import ReplicaStub
from tensorherd.v1.state_pb2 import Placement
from tensorherd.wire.certificates import Credentials
from tensorherd.wire.dialer import Dialer
from tensorherd.wire.link import PURPOSE_KEY, Stream
from tensorherd.wire.status import from_message, to_message

_PROBE = GenerateRequest(task=GenerateRequest.CHECK)
RECHECK_SECONDS = 0.2
"""Between health checks while their verdict is in doubt."""


@dataclass
class Interrupted(Exception):
    """The replica cannot go on with an answer, which another may."""

    reason: str
    crashed: bool
    """Something died while the request was there, so the request may be the cause."""


class Session:
    def __init__(
        self, ledger: Ledger, deployment: Deployment, placement: Placement, credentials: Callable[[], Credentials]
    ) -> None:
        self._ledger, self._state, self.deployment, self.placement = ledger, ledger.state, deployment, placement
        self.route = self._state.routes[placement.id] = Route()
        self.dialer = Dialer("the coordinator", self._state.settings, credentials, self._dialled)
        self._ids, self._orders = itertools.count(), asyncio.Queue[Order]()
        self._answers: dict[int, asyncio.Queue[Answer | Interrupted]] = {}
        self._probe: int | None = None
        self.answered_at = self.chosen_at = time.monotonic()
        self.response_seconds = self.due = self.stride = 0.0
        self.prefixes = RecentPrompts()
        self.crashes: dict[str, int] = {}
        self._task = asyncio.create_task(run_together(self.dialer.run(self._open), self._keep_checking()))

    async def generate(self, request: GenerateRequest, *, probe: bool = False) -> AsyncGenerator[Piece, None]:
        number, answers, finished = next(self._ids), asyncio.Queue[Answer | Interrupted](), False
        self._answers[number] = answers
        if probe:
            self._probe = number
        self._orders.put_nowait(Order(id=number, request=request))
        self._count()
        try:
            while not finished:
                if isinstance(answer := await answers.get(), Interrupted):
                    raise answer
                if answer.HasField("error"):
                    raise from_message(answer.error)
                finished = bool(answer.piece.finish_reason)
                yield answer.piece
        finally:
            self._cancel(number)

    def interrupt(self, reason: str, *, crashed: bool) -> None:
        """However many requests it ends, it is one failure to the breaker."""
        if crashed and self.route.under_way:
            self.route.breaker.record(self.deployment.spec, time.monotonic(), succeeded=False)
        for number, answers in list(self._answers.items()):
            answers.put_nowait(Interrupted(reason, crashed))
            self._cancel(number)

    def close(self, reason: str) -> None:
        self._task.cancel()
        self.interrupt(reason, crashed=False)
        del self._state.routes[self.placement.id]

    def _cancel(self, number: int) -> None:
        if self._answers.pop(number, None):
            self._orders.put_nowait(Order(id=number))
            self._count()

    def _count(self) -> None:
        self.route.under_way = len(self._answers) - (self._probe in self._answers)

    def _dialled(self) -> None:
        self.route.connected = self.dialer.connected
        self.route.problem = to_message(self.dialer.problem) if self.dialer.problem else None
        self._ledger.announce()

    async def _open(self, channel: grpc.aio.Channel, peer: Peer) -> Callable[[], Awaitable[None]]:
        stream = Stream(ReplicaStub(channel).Serve(metadata=((PURPOSE_KEY, peer.shard),)), "it")
        await stream.accepted(self._state.settings.connect_timeout)
        self._orders = asyncio.Queue()

        async def send() -> None:
            while True:
                await stream.write(await self._orders.get())

        async def relay() -> None:
            while True:
                for answer in (await stream.read()).answers:
                    self._deliver(answer)

        async def use() -> None:
            try:
                await run_together(relay(), send())
            except TensorherdError:
                self.route.connected = False
                self.interrupt(f"the first stage, on {peer.name}, was lost", crashed=True)
                raise

        return use

    def _deliver(self, answer: Answer) -> None:
        if answer.HasField("piece"):
            self.answered_at = time.monotonic()
        if answers := self._answers.get(answer.id):
            answers.put_nowait(answer)
            if answer.HasField("error") or answer.piece.finish_reason:
                del self._answers[answer.id]
                self._count()

    async def _keep_checking(self) -> None:
        """Tokens for callers show as much as a check would, so a busy replica is given none."""
        route, checked_at = self.route, 0.0
        while True:
            changed, now, spec = self._ledger.next_change, time.monotonic(), self.deployment.spec
            doubted = not route.verified or (route.health.streak > 0)
            due = checked_at + (RECHECK_SECONDS if doubted else spec.health_interval)
            if now < due or not self._state.is_ready(self.placement, now):
                await wait_for_event(changed, due - now if now < due else spec.health_interval)
                continue
            busy = route.verified and not route.step_error and route.under_way and self.answered_at > checked_at
            with contextlib.suppress(Interrupted):
                route.health.record(spec, passed=bool(busy) or await self._check())
                route.verified |= not route.step_error and self.answered_at > now
            checked_at = time.monotonic()
            if doubted or route.health.streak:
                self._ledger.announce()

    async def _check(self) -> bool:
        """A step may take any time, as long as some stage is getting on with one."""

        def ticks() -> list[int]:
            return [self._state.report(shard).ticks for shard in self.placement.shards]

        async def answered() -> None:
            async with contextlib.aclosing(self.generate(_PROBE, probe=True)) as pieces:
                await anext(pieces)

        async def stalled() -> None:
            while True:
                before, spec = ticks(), self.deployment.spec
                await asyncio.sleep(max(spec.health_timeout, 2 * self._state.settings.heartbeat_interval))
                if ticks() == before:
                    raise TimeoutError

        try:
            await run_together(answered(), stalled())
        except Overloaded:
            return True
        except TensorherdError as error:
            self.route.step_error = to_message(error)
            return False
        except TimeoutError:
            return False
        self.route.step_error = None
        return True
