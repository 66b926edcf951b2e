"""One HTTP request: its body, its answers from the router, and a response that stays alive while they are awaited."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, Self

from aiohttp import web

from tensorherd.coordinator.gate import Visit
from tensorherd.coordinator.http.bodies import MAX_BODY_BYTES, B, Bodies, TooLarge
from tensorherd.coordinator.leader import Leader
from tensorherd.errors import InvalidRequest, TensorherdError
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece

AT_ONCE = 32
"""Of the answers that one request asks for. A token with a limit gets one at a time."""
MAX_SCORES = 2**19
Json = dict[str, Any]
Describe = Callable[[TensorherdError], tuple[int, Json]]
Send = Callable[[str], Awaitable[None]]
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}


def status_of(error: TensorherdError) -> int:
    return 413 if isinstance(error, TooLarge) else _STATUSES.get(error.status, 500)


def event(data: Json, name: str = "") -> str:
    """For a stream."""
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Exchange:
    VISIT = web.RequestKey("visit", Visit)

    def __init__(self, request: web.Request, leader: Leader, digest: str, bodies: Bodies, describe: Describe) -> None:
        self.request, self.leader, self._bodies, self._describe = request, leader, bodies, describe
        self.visit = request[self.VISIT] = Visit(digest, "http", request.remote or "")
        self._sizes: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bodies.release(sum(self._sizes))

    async def read(self, kind: type[B]) -> B:
        return await self._bodies.read(self.request, kind, self._sizes.append)

    async def ask(
        self,
        model: str,
        requests: Sequence[Callable[[], GenerateRequest]],
        take: Callable[[int, Piece], Awaitable[None]],
    ) -> None:
        """Give `take` each piece, with the number of its request. The first failure ends them all."""
        gate, numbered, scores = self.leader.gate, enumerate(requests), 0
        copies = max(MAX_BODY_BYTES // max(sum(self._sizes), 1), 1)

        async def work() -> None:
            nonlocal scores
            for number, make in numbered:
                pieces: AsyncGenerator[Piece, None] = gate.generate(self.visit, _built(make))
                async with contextlib.aclosing(pieces):
                    async for piece in pieces:
                        self.leader.access.identify(self.visit.digest)
                        scores += sum(1 + len(each.top) for each in (*piece.scores, *piece.opening.scores))
                        if scores > MAX_SCORES:
                            raise TooLarge(f"a request gets at most {MAX_SCORES} logprobs; ask for fewer at a time")
                        await take(number, piece)

        with gate.admit(self.visit, model) as info:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(1 if info.max_requests else min(len(requests), AT_ONCE, copies)):
                        group.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def stream(self, produce: Callable[[Send], Awaitable[None]], error_event: str = "") -> web.StreamResponse:
        """Server-sent events, with a comment whenever there has been nothing else for a while."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
        if error := await self._keeping_alive(response, produce, ": keep-alive\n\n"):
            await response.write(event(self._describe(error)[1], error_event).encode())
        return response

    async def reply(self, produce: Callable[[], Awaitable[Json]]) -> web.StreamResponse:
        """JSON, after as much white space as it takes. An error after that breaks the connection, to show as one."""
        response = web.StreamResponse(headers={"Content-Type": "application/json", "X-Accel-Buffering": "no"})

        async def whole(send: Send) -> None:
            await send(json.dumps(await produce()))

        if error := await self._keeping_alive(response, whole, " "):
            await response.write(json.dumps(self._describe(error)[1]).encode())
            if self.request.transport:
                self.request.transport.close()
        return response

    async def _keeping_alive(
        self, response: web.StreamResponse, produce: Callable[[Send], Awaitable[None]], filler: str
    ) -> TensorherdError | None:
        """The status waits for the first bytes, so an early error is raised. A later one is returned."""
        patience, opening, sent = self.leader.ledger.state.settings.http_keepalive, asyncio.Lock(), 0

        async def send(text: str) -> None:
            nonlocal sent
            async with opening:
                await response.prepare(self.request)
            sent += 1
            await response.write(text.encode())

        producing = asyncio.ensure_future(produce(send))
        try:
            while True:
                before = sent
                if (await asyncio.wait([producing], timeout=patience))[0]:
                    return producing.result()
                if sent == before:
                    await send(filler)
        except TensorherdError as error:
            if not response.prepared:
                raise
            return error
        finally:
            producing.cancel()
            await asyncio.gather(producing, return_exceptions=True)


def _built(make: Callable[[], GenerateRequest]) -> GenerateRequest:
    try:
        return make()
    except (ValueError, OverflowError) as error:
        raise InvalidRequest(f"a value is out of range: {error}") from None
