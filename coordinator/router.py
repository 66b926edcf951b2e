"""Relays the tokens of each request from a replica, and carries it over to another when that one fails.

Failover is the same request again with a resume record: a digest of the weights and precision, the seed, and the tokens
so far. The text that was delivered follows from those. A client resumes with that same record.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from tensorherd.coordinator.assignments import is_stranded
from tensorherd.coordinator.batches import spread
from tensorherd.coordinator.choosing import choose_session
from tensorherd.coordinator.events import Events
from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.reconciler import Goal
from tensorherd.coordinator.session import Interrupted, Session
from tensorherd.coordinator.state import Deployment
from tensorherd.coordinator.views import condition
from tensorherd.errors import InvalidRequest, NotFound, Overloaded, TensorherdError, Unavailable, look_up
from tensorherd.retries import Budget, note_delivered
from tensorherd.sampling import check_sampling
from tensorherd.states import DeploymentState
from tensorherd.tasks import wait_for_event
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece
from tensorherd.v1.state_pb2 import Placement
from tensorherd.wire.certificates import Credentials

CRASHES = 3
"""Under one request, with no token in between, after which it is taken for their cause."""
POLL_SECONDS = 0.25


@dataclass
class _Traffic:
    """Of one deployment."""

    budget: Budget = field(default_factory=Budget)
    probation: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Requests that were there at a crash go again one at a time, so that a second crash shows which is to blame."""
    waiting: int = 0


@dataclass
class _Call:
    deployment: Deployment
    request: GenerateRequest
    key: str
    stalled_since: float
    """Since when it has had no token for want of a replica. Time in a replica's queue does not count."""
    retries: int = 0
    crashes: int = 0
    """Both count since its last token."""
    avoided: set[Session] = field(default_factory=set)


class Router:
    def __init__(self, ledger: Ledger, events: Events, credentials: Callable[[], Credentials]) -> None:
        self._ledger, self._state, self._events, self._credentials = ledger, ledger.state, events, credentials
        self._sessions: dict[str, Session] = {}
        self._traffic = WeakKeyDictionary[Deployment, _Traffic]()

    def generate(self, request: GenerateRequest, address: str) -> AsyncGenerator[Piece, None]:
        check_sampling(request.sampling)
        deployment = look_up("deployment", request.deployment, self._state.deployments)
        if request.task in (GenerateRequest.FORWARD, GenerateRequest.EMBED):
            return spread(request, deployment, lambda part: self._route(deployment, part, address))
        if request.task not in (GenerateRequest.GENERATE, GenerateRequest.COUNT):
            raise InvalidRequest("a request's task is GENERATE, FORWARD, EMBED or COUNT")
        return self._route(deployment, request, address)

    async def _route(
        self, deployment: Deployment, request: GenerateRequest, address: str
    ) -> AsyncGenerator[Piece, None]:
        traffic, sticky = self._traffic.setdefault(deployment, _Traffic()), deployment.spec.sticky
        key = "" if sticky == "off" else request.session or (address if sticky == "address" else "")
        call, first = _Call(deployment, request, key, time.monotonic()), True
        traffic.budget.earn(deployment.spec.retry_budget)
        deployment.used_at = call.stalled_since
        if deployment.asleep:
            deployment.asleep = False
            self._ledger.announce()
        while True:
            async with contextlib.AsyncExitStack() as probation:
                with self._waiting(call):
                    if call.retries:
                        await asyncio.sleep(deployment.spec.backoff.delay(call.retries, random.random()))
                    if call.crashes:
                        await probation.enter_async_context(traffic.probation)
                    session = await self._choose(call)
                if first:
                    call.stalled_since, first = math.inf, False
                try:
                    async with contextlib.aclosing(self._attempt(call, session)) as pieces:
                        async for piece in pieces:
                            if call.crashes:
                                await probation.aclose()
                            call.stalled_since, call.retries, call.crashes = math.inf, 0, 0
                            note_delivered(request, piece)
                            yield piece
                    return
                except (Interrupted, TensorherdError) as error:
                    self._allow_retry(call, session, error)

    def follow(self, now: float) -> None:
        """Keep a session to each replica that is placed, and take its requests from one that cannot answer them."""
        state, placed = self._state, {placement.id: (d, placement) for d, placement in self._state.placements()}
        for replica in self._sessions.keys() - placed.keys():
            self._sessions.pop(replica).close("its replica was stopped")
        for replica, (deployment, placement) in placed.items():
            if replica not in self._sessions:
                self._sessions[replica] = Session(self._ledger, deployment, placement, self._credentials)
            session, crashes = self._sessions[replica], {s.id: state.report(s).crashes for s in placement.shards}
            crashed = any(count > session.crashes.get(shard, count) for shard, count in crashes.items())
            moved = crashes.keys() != session.crashes.keys()
            session.placement, session.crashes = placement, crashes
            session.dialer.aim(state.peer(placement.shards[0]))
            session.route.connected &= session.dialer.connected
            if crashed or not state.is_ready(placement, now):
                # A neighbour may report the broken link before the crash itself is heard of.
                session.interrupt(
                    condition(state, deployment, now)[1] or "a shard stopped", crashed=crashed or not moved
                )
        for session in self._sessions.values():
            if session.route.under_way and not session.route.health.healthy:
                others = self._ready(session.deployment, self._weights(session), now)
                overdue = now - session.answered_at > session.deployment.spec.retry_deadline
                if overdue or any(other.route.health.healthy for other in others):
                    session.interrupt("its replica fails its health checks", crashed=False)

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close("the coordinator is stopping")

    async def _attempt(self, call: _Call, session: Session) -> AsyncGenerator[Piece, None]:
        start, first = time.monotonic(), True
        async with contextlib.aclosing(session.generate(call.request)) as pieces:
            async for piece in pieces:
                if first:
                    first = False
                    seconds, lately = time.monotonic() - start, session.response_seconds
                    session.response_seconds = lately + (seconds - lately) / 4 if lately else seconds
                    call.avoided.clear()
                if piece.finish_reason:
                    session.route.breaker.record(call.deployment.spec, time.monotonic(), succeeded=True)
                yield piece

    def _allow_retry(self, call: _Call, session: Session, error: Interrupted | TensorherdError) -> None:
        """Raise unless the request may go again. Neither a caller's mistake nor a full queue is a replica's failure."""
        deployment, name, now = call.deployment, call.deployment.spec.name, time.monotonic()
        call.stalled_since = min(call.stalled_since, now)
        if isinstance(error, InvalidRequest):
            raise error
        if isinstance(error, TensorherdError):
            call.avoided.add(session)
            if not isinstance(error, Overloaded):
                session.route.breaker.record(deployment.spec, now, succeeded=False)
            if call.avoided.issuperset(self._ready(deployment, call.request.resume.weights, now)):
                raise error
            if isinstance(error, Overloaded):
                return
        elif not error.crashed:
            return
        else:
            call.crashes += 1
        call.retries += 1
        reason = error.reason if isinstance(error, Interrupted) else str(error)
        if call.crashes >= CRASHES:
            self._events.add(name, f"a request is failed, since shards crashed under it {CRASHES} times")
            raise TensorherdError(f"shards of {name} crashed under this request {CRASHES} times; last, {reason}")
        if call.retries > 1 and not self._traffic[deployment].budget.spend():
            raise Unavailable(f"{name} has used up its budget of retries; last, {reason}")

    @contextlib.contextmanager
    def _waiting(self, call: _Call) -> Iterator[None]:
        traffic, awaited, weights = self._traffic[call.deployment], call.deployment.awaited, call.request.resume.weights
        traffic.waiting += 1
        awaited[weights] += 1
        try:
            yield
        finally:
            traffic.waiting -= 1
            awaited -= Counter([weights])

    async def _choose(self, call: _Call) -> Session:
        deployment, weights = call.deployment, call.request.resume.weights
        while True:
            changed, now, spec = self._ledger.next_change, time.monotonic(), deployment.spec
            if not self._state.is_deployed(deployment):
                raise NotFound(f"{spec.name} was undeployed")
            ready = self._ready(deployment, weights, now)
            if ready and now - call.stalled_since <= spec.retry_deadline:
                untried = [each for each in ready if each not in call.avoided]
                return choose_session(self._state, spec, untried or ready, call.request, call.key, now)
            self._check_worth_waiting(call, now)
            await wait_for_event(changed, POLL_SECONDS)

    def _check_worth_waiting(self, call: _Call, now: float) -> None:
        deployment, spec, record = call.deployment, call.deployment.spec, call.deployment.record
        weights, (shown, reason) = call.request.resume.weights, condition(self._state, deployment, now)
        if weights and weights not in map(deployment.resume_key, (record.wanted, record.previous)):
            raise Unavailable(f"{spec.name} no longer runs the weights and options that began this answer")
        waking = spec.loading == "lazy" and shown == DeploymentState.DEPLOYING
        if (record.HasField("previous") or waking) and not deployment.setbacks and not call.retries:
            call.stalled_since = now  # Weights are being loaded, which takes as long as it takes.
        fresh = not weights and not call.retries
        down = deployment.lack and all(self._is_down(deployment, each) for each in record.replicas)
        if record.HasField("failure") or (fresh and down) or now - call.stalled_since > spec.retry_deadline:
            raise Unavailable(f"{spec.name} is not ready ({shown}){f': {reason}' if reason else ''}")
        if fresh and self._traffic[deployment].waiting > (most := spec.replicas * (spec.max_batch + spec.max_queue)):
            raise Overloaded(f"the queue of {spec.name} is full, at {most} requests; try again shortly")

    def _is_down(self, deployment: Deployment, placement: Placement) -> bool:
        """Rather than pausing."""
        setback = deployment.setbacks.get(placement.id)
        unmended = setback is not None and setback.hopeless and setback.goal == Goal.MEND.name
        return unmended or placement.retiring or is_stranded(self._state, deployment, placement)

    def _weights(self, session: Session) -> bytes:
        return session.deployment.resume_key(session.deployment.revision(session.placement))

    def _ready(self, deployment: Deployment, weights: bytes, now: float) -> list[Session]:
        """An answer that has begun needs the same weights, and may have them from a replica that is retiring."""
        state, found = self._state, []
        for placement in deployment.record.replicas:
            session = self._sessions.get(placement.id)
            if session and placement.proven and session.placement == placement and state.is_ready(placement, now):
                leaving = placement.retiring or is_stranded(state, deployment, placement)
                suits = self._weights(session) == weights if weights else not leaving
                if suits:
                    found.append(session)
        return found
