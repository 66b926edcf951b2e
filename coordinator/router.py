"""Picks a replica for each request, and relays its tokens."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

import grpc

from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.state import Route
from tensorherd.coordinator.views import condition
from tensorherd.errors import TensorherdError, Unavailable, look_up
from tensorherd.sampling import check_sampling
from tensorherd.settings import CoordinatorSettings
from tensorherd.states import DeploymentState
from tensorherd.tasks import run_together, wait_for_event
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece
from tensorherd.v1.shard_pb2 import Answer, Order
from tensorherd.v1.shard_pb2_grpc import ReplicaStub
from tensorherd.wire.certificates import Credentials
from tensorherd.wire.dialer import Dialer
from tensorherd.wire.link import PURPOSE_KEY, Stream
from tensorherd.wire.status import from_message, to_message


class _Session:
    """One stream to a replica's first stage, which all its requests share."""

    def __init__(self, replica: str, dialer: Dialer, connect_timeout: float) -> None:
        self._replica, self.dialer, self._connect_timeout = replica, dialer, connect_timeout
        self._ids = itertools.count()
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self.requests: dict[int, asyncio.Queue[Answer]] = {}
        self.ready_at = time.monotonic()
        self.task = asyncio.create_task(dialer.run(self._open))

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Piece, None]:
        number, answers, finished = next(self._ids), asyncio.Queue[Answer](), False
        self.requests[number] = answers
        self._orders.put_nowait(Order(id=number, request=request))
        try:
            while not finished:
                answer = await answers.get()
                if answer.HasField("error"):
                    raise from_message(answer.error)
                finished = bool(answer.piece.finish_reason)
                yield answer.piece
        finally:
            del self.requests[number]
            if not finished:
                self._orders.put_nowait(Order(id=number))

    def fail(self, error: TensorherdError) -> None:
        for answers in self.requests.values():
            answers.put_nowait(Answer(error=to_message(error)))

    async def _open(self, channel: grpc.aio.Channel) -> Callable[[], Awaitable[None]]:
        stream = Stream(ReplicaStub(channel).Serve(metadata=((PURPOSE_KEY, self._replica),)), "it")
        await stream.accepted(self._connect_timeout)
        self._orders = asyncio.Queue()

        async def send() -> None:
            while True:
                await stream.write(await self._orders.get())

        async def relay() -> None:
            while True:
                for answer in (await stream.read()).answers:
                    if answer.id in self.requests:
                        self.requests[answer.id].put_nowait(answer)

        async def use() -> None:
            try:
                await run_together(relay(), send())
            except TensorherdError:
                self.fail(Unavailable("the replica's first stage was lost in mid-answer; try again"))
                raise

        return use


class Router:
    def __init__(self, ledger: Ledger, settings: CoordinatorSettings, credentials: Callable[[], Credentials]) -> None:
        self._ledger, self._settings, self._credentials = ledger, settings, credentials
        self._sessions: dict[str, _Session] = {}

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Piece, None]:
        """Wait for a replica, and return the answer's pieces. The caller closes them."""
        check_sampling(request.sampling)
        state, deadline = self._ledger.state, time.monotonic() + self._settings.route_timeout
        while True:
            changed, now = self._ledger.next_change, time.monotonic()
            deployment = look_up("deployment", request.deployment, state.deployments)
            if ready := [self._sessions[each.id] for each in deployment.record.replicas if state.is_ready(each, now)]:
                return min(ready, key=lambda session: len(session.requests)).generate(request)
            shown, reason = condition(state, deployment, now)
            if now >= deadline or shown == DeploymentState.FAILED or deployment.lack:
                raise Unavailable(f"{request.deployment} is not ready ({shown}){f': {reason}' * bool(reason)}")
            await wait_for_event(changed, deadline - now)

    def follow(self, now: float) -> None:
        """Keep a session to each replica that is placed, and end the requests that one can no longer answer."""
        state = self._ledger.state
        placed = {placement.id: (deployment, placement) for deployment, placement in state.placements()}
        for replica in self._sessions.keys() - placed.keys():
            self._close(replica, "the deployment was removed, or moved off a lost worker, in mid-answer")
        for replica, (deployment, placement) in placed.items():
            session = self._sessions.get(replica) or self._start(replica)
            session.dialer.aim(state.peer(placement, 0))
            if state.is_ready(placement, now):
                session.ready_at = now
            elif session.requests and (deployment.lack or now - session.ready_at > self._settings.route_timeout):
                session.fail(Unavailable(f"{deployment.spec.name} stopped: {condition(state, deployment, now)[1]}"))

    def close(self) -> None:
        for replica in list(self._sessions):
            self._close(replica, "the coordinator is stopping")

    def _start(self, replica: str) -> _Session:
        def changed() -> None:
            route = Route(dialer.connected, to_message(dialer.problem) if dialer.problem else None)
            self._ledger.state.routes[replica] = route
            self._ledger.announce()

        dialer = Dialer("the coordinator", self._settings, self._credentials, changed)
        session = self._sessions[replica] = _Session(replica, dialer, self._settings.connect_timeout)
        return session

    def _close(self, replica: str, reason: str) -> None:
        session = self._sessions.pop(replica)
        session.task.cancel()
        session.fail(Unavailable(reason))
        self._ledger.state.routes.pop(replica, None)
