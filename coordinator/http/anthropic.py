"""Anthropic's API: the same chat, in other shapes."""

import json
from collections.abc import Iterator

from aiohttp import web

from tensorherd.coordinator.http.anthropic_requests import Counting, Messaging
from tensorherd.coordinator.http.exchange import Exchange, Json, Send, event, status_of
from tensorherd.errors import TensorherdError
from tensorherd.v1.inference_pb2 import Piece
from tensorherd.wire.messages import joined

_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error(cause: TensorherdError) -> tuple[int, Json]:
    kind = _KINDS.get(status := status_of(cause), "api_error")
    return status, {"type": "error", "error": {"type": kind, "message": str(cause)}}


def _blocks(piece: Piece) -> Iterator[tuple[Json, Json, Json]]:
    """Each block as it starts, what this piece adds to it in a stream, and what it holds when whole."""
    if thought := piece.reasoning:
        start = {"type": "thinking", "thinking": "", "signature": ""}
        yield start, {"type": "thinking_delta", "thinking": thought}, {"thinking": thought}
    if piece.text:
        yield {"type": "text", "text": ""}, {"type": "text_delta", "text": piece.text}, {"text": piece.text}
    for call in piece.tool_calls:
        added = {"type": "input_json_delta", "partial_json": call.arguments}
        yield (
            {"type": "tool_use", "id": call.id, "name": call.name, "input": {}},
            added,
            {"input": json.loads(call.arguments)},
        )


class _Message:
    def __init__(self, exchange: Exchange, model: str) -> None:
        self._head = {"id": f"msg_{exchange.visit.id}", "type": "message", "role": "assistant", "model": model}
        self._used, self._open, self._index, self._called = exchange.visit.used, dict[str, object](), -1, False

    def whole(self, piece: Piece) -> Json:
        self._called = bool(piece.tool_calls)
        return (
            self._start(piece) | self._ending(piece) | {"content": [start | full for start, _, full in _blocks(piece)]}
        )

    def events(self, piece: Piece) -> Iterator[Json]:
        if piece.HasField("opening"):
            yield {"type": "message_start", "message": self._start(piece)}
        for start, delta, _ in _blocks(piece):
            if start != self._open:
                yield from self._close()
                self._open, self._index, self._called = start, self._index + 1, self._called or "id" in start
                yield {"type": "content_block_start", "index": self._index, "content_block": start}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
        if piece.finish_reason:
            yield from self._close()
            yield {
                "type": "message_delta",
                "delta": self._ending(piece),
                "usage": {"output_tokens": self._used["answer_tokens"]},
            }
            yield {"type": "message_stop"}

    def _close(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": self._index}] if self._open else []

    def _start(self, piece: Piece) -> Json:
        cached = piece.opening.cached_tokens
        usage = {"input_tokens": piece.opening.prompt_tokens - cached, "cache_read_input_tokens": cached}
        usage |= {"cache_creation_input_tokens": 0, "output_tokens": self._used["answer_tokens"]}
        return self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _ending(self, piece: Piece) -> Json:
        stopped = "tool_use" if self._called else "stop_sequence" if piece.stop_string else "end_turn"
        return {
            "stop_reason": "max_tokens" if piece.finish_reason == "length" else stopped,
            "stop_sequence": piece.stop_string or None,
        }


async def _collected(exchange: Exchange, body: Counting) -> Piece:
    pieces = []

    async def take(_: int, piece: Piece) -> None:
        pieces.append(piece)

    await exchange.ask(body.model, [body.one], take)
    return joined(pieces)


async def messages(exchange: Exchange) -> web.StreamResponse:
    body = await exchange.read(Messaging)
    message = _Message(exchange, body.model)

    async def streamed(send: Send) -> None:
        async def take(_: int, piece: Piece) -> None:
            if text := "".join(event(each, each["type"]) for each in message.events(piece)):
                await send(text)

        await exchange.ask(body.model, [body.one], take)

    async def whole() -> Json:
        return message.whole(await _collected(exchange, body))

    return await (exchange.stream(streamed, "error") if body.stream else exchange.reply(whole))


async def count_tokens(exchange: Exchange) -> web.StreamResponse:
    counted = await _collected(exchange, await exchange.read(Counting))
    return web.json_response({"input_tokens": counted.opening.prompt_tokens})
