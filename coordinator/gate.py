"""What every call to a model passes, by gRPC or HTTP: its token's limits, the counting, and one line in the log."""

import asyncio
import contextlib
import copy
import itertools
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field

from tensorherd.coordinator.access import Access, may_call
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.metrics import Metrics
from tensorherd.coordinator.router import Router
from tensorherd.coordinator.storage import MOST_CHANGES
from tensorherd.errors import Overloaded, PermissionDenied, Unavailable, look_up
from tensorherd.v1.cluster_pb2 import TokenInfo
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece

log = logging.getLogger(__name__)

SAVE_SECONDS = 10


@dataclass
class Visit:
    """One call. It may ask for several answers."""

    digest: str
    interface: str
    address: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    deployment: str = ""
    used: Counter[str] = field(default_factory=Counter)


class Gate:
    def __init__(self, ledger: Ledger, access: Access, router: Router, metrics: Metrics) -> None:
        self._ledger, self._access, self._router, self._metrics = ledger, access, router, metrics
        self._under_way, self._unsaved = Counter[str](), defaultdict[str, Counter[str]](Counter)

    @contextlib.contextmanager
    def admit(self, visit: Visit, deployment: str) -> Iterator[TokenInfo]:
        info, started, outcome = self._access.identify(visit.digest), time.monotonic(), "ok"
        if not may_call(info, deployment):
            raise PermissionDenied(f"the token {info.name} may call only {', '.join(info.models)}")
        known = {name: name for name in self._ledger.state.deployments if may_call(info, name)}
        visit.deployment = look_up("deployment", deployment, known)
        self._under_way[visit.digest] += 1
        try:
            if 0 < info.max_requests < self._under_way[visit.digest]:
                raise Overloaded(f"the token {info.name} may have {info.max_requests} requests under way at once")
            visit.used["requests"] = 1
            yield info
        except BaseException as error:
            outcome = type(error).__name__ if isinstance(error, Exception) else "cancelled"
            raise
        finally:
            self._under_way[visit.digest] -= 1
            self._unsaved[visit.digest] += visit.used
            self._metrics.requests.labels(deployment, visit.interface, outcome).inc()
            facts = {"request": visit.id, "deployment": deployment, "caller": info.name, "interface": visit.interface}
            facts |= {name: str(visit.used[name]) for name in ("prompt_tokens", "answer_tokens")}
            log.info(
                "%s seconds=%.3f outcome=%s",
                " ".join(map("=".join, facts.items())),
                time.monotonic() - started,
                outcome,
            )

    async def generate(self, visit: Visit, request: GenerateRequest) -> AsyncGenerator[Piece, None]:
        """Within `admit`."""
        name, metrics, last = visit.deployment, self._metrics, time.monotonic()
        request.deployment, request.caller, request.id = name, visit.digest[:32], visit.id
        answered, first = metrics.tokens.labels(name, "answer"), not request.HasField("resume")
        async with contextlib.aclosing(self._router.generate(request, visit.address)) as pieces:
            async for piece in pieces:
                if piece.HasField("opening") and request.task != GenerateRequest.COUNT:
                    visit.used["prompt_tokens"] += piece.opening.prompt_tokens
                    metrics.tokens.labels(name, "prompt").inc(piece.opening.prompt_tokens)
                if count := len(piece.token_ids):
                    metrics.note_token(name, now := time.monotonic(), now - last, first=first)
                    answered.inc(count)
                    visit.used["answer_tokens"] += count
                    last, first = now, False
                yield piece

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await self.save()

    async def save(self) -> None:
        """Add what has been used to the tokens' records."""
        while taken := {key: self._unsaved.pop(key) for key in list(itertools.islice(self._unsaved, MOST_CHANGES))}:
            try:
                await self._ledger.change(lambda taken=taken: self._with_usage(taken))  # type: ignore[misc]
            except Unavailable:
                for key, used in taken.items():
                    self._unsaved[key] += used
                return

    def _with_usage(self, taken: dict[str, Counter[str]]) -> Changes:
        records = {
            key: copy.copy(self._ledger.state.tokens[key]) for key in taken.keys() & self._ledger.state.tokens.keys()
        }
        for key, record in records.items():
            for name, count in taken[key].items():
                setattr(record.info.usage, name, getattr(record.info.usage, name) + count)
        return {f"token/{key}": record for key, record in records.items()}
