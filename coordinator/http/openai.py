"""OpenAI's API: models, completions, chat and embeddings."""

import base64
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from aiohttp import web

from tensorherd.coordinator.access import may_call
from tensorherd.coordinator.defaults import context_for
from tensorherd.coordinator.http.bodies import BadParameter
from tensorherd.coordinator.http.exchange import Exchange, Json, Send, event, status_of
from tensorherd.coordinator.http.openai_choices import ChatChoice, Choice, TextChoice
from tensorherd.coordinator.http.openai_requests import Chatting, Completion, Embedding, Generating, listed
from tensorherd.errors import TensorherdError, Unavailable, look_up
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_KNOWN_CAUSES = {"the prompt is too long": "context_length_exceeded", "no deployment is named": "model_not_found"}


def error(cause: TensorherdError) -> tuple[int, Json]:
    status = status_of(cause)
    code = next((code for start, code in _KNOWN_CAUSES.items() if str(cause).startswith(start)), _CODES.get(status))
    name = cause.name or None if isinstance(cause, BadParameter) else None
    return status, {
        "error": {
            "message": str(cause),
            "type": _KINDS.get(status, "invalid_request_error"),
            "param": name,
            "code": code,
        }
    }


def _models(exchange: Exchange) -> dict[str, Json]:
    """With the keys that Anthropic's clients look for too."""
    leader, common = exchange.leader, {"object": "model", "type": "model", "owned_by": "tensorherd", "created": 0}
    info, common["created_at"] = leader.access.identify(exchange.visit.digest), "1970-01-01T00:00:00Z"
    return {
        name: {
            "id": name,
            "display_name": name,
            "max_model_len": context_for(each.spec, each.record.wanted.profile),
            **common,
        }
        for name, each in sorted(leader.ledger.state.deployments.items())
        if may_call(info, name) and each.record.served
    }


async def models(exchange: Exchange) -> web.StreamResponse:
    return web.json_response({"object": "list", "data": list(_models(exchange).values()), "has_more": False})


async def model(exchange: Exchange) -> web.StreamResponse:
    return web.json_response(look_up("deployment", exchange.request.match_info["name"], _models(exchange)))


async def completions(exchange: Exchange) -> web.StreamResponse:
    body = await exchange.read(Completion)
    asked = [(prompt, choice) for prompt in listed(body.prompt) for choice in range(body.n)]
    choices = [TextChoice(at, prompt, body) for at, (prompt, _) in enumerate(asked)]
    return await _answer(exchange, body, [functools.partial(body.one, *each) for each in asked], choices)


async def chat(exchange: Exchange) -> web.StreamResponse:
    body = await exchange.read(Chatting)
    requests = [functools.partial(body.one, choice) for choice in range(body.n)]
    return await _answer(exchange, body, requests, [ChatChoice(at) for at in range(body.n)])


async def _answer(
    exchange: Exchange, body: Generating, requests: Sequence[Callable[[], GenerateRequest]], choices: Sequence[Choice]
) -> web.StreamResponse:
    prefix, whole_kind, part_kind = choices[0].NAMES
    head: Json = {"id": f"{prefix}-{exchange.visit.id}", "object": part_kind if body.stream else whole_kind}
    head |= {"created": int(time.time()), "model": body.model}

    def usage() -> Json:
        openings, answered = [each.opening for each in choices[:: body.n]], sum(each.answered for each in choices)
        asked, cached = sum(each.prompt_tokens for each in openings), sum(each.cached_tokens for each in openings)
        counts = {"prompt_tokens": asked, "completion_tokens": answered, "total_tokens": asked + answered}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    async def streamed(send: Send) -> None:
        async def take(number: int, piece: Piece) -> None:
            if part := choices[number].part(piece):
                await send(event(head | {"choices": [part]}))

        await exchange.ask(body.model, requests, take)
        await send(event(head | {"choices": []} | usage()) * body.stream_options.include_usage + "data: [DONE]\n\n")

    async def whole() -> Json:
        pieces: list[list[Piece]] = [[] for _ in choices]

        async def take(number: int, piece: Piece) -> None:
            pieces[number].append(piece)

        await exchange.ask(body.model, requests, take)
        return head | {"choices": [each.whole(own) for each, own in zip(choices, pieces, strict=True)]} | usage()

    return await (exchange.stream(streamed) if body.stream else exchange.reply(whole))


async def embeddings(exchange: Exchange) -> web.StreamResponse:
    body, vectors, versions = await exchange.read(Embedding), dict[int, Any](), set[str]()

    async def take(_: int, piece: Piece) -> None:
        if piece.rows:
            found = np.frombuffer(piece.outputs["embeddings"].data, "<f4").reshape(len(piece.rows), -1)
            if body.dimensions not in (None, found.shape[1]):
                raise BadParameter("dimensions", f"this model's vectors have {found.shape[1]}")
            if not np.isfinite(found).all():
                raise TensorherdError("the model's outputs are not finite; check its weights, or its --dtype")
            versions.add(piece.version)
            for row, vector in zip(piece.rows, found, strict=True):
                vectors[row] = (
                    vector.tolist() if body.encoding_format == "float" else base64.b64encode(vector.data).decode()
                )

    async def whole() -> Json:
        await exchange.ask(body.model, [body.one], take)
        if len(versions) > 1:
            raise Unavailable(f"{body.model} was updated in the middle of this batch; ask again")
        data = [{"object": "embedding", "index": row, "embedding": vectors[row]} for row in sorted(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), exchange.visit.used["prompt_tokens"])
        return {"object": "list", "data": data, "model": body.model, "usage": usage}

    return await exchange.reply(whole)
