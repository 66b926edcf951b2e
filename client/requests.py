"""Builds the messages that both clients send, and refuses arguments that cannot be sent."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from tensorherd.errors import InvalidRequest, suggest
from tensorherd.retries import note_delivered
from tensorherd.specs import NameSpec, TokenSpec
from tensorherd.v1.cluster_pb2 import CreateTokenRequest, Event, EventsRequest, Named
from tensorherd.v1.inference_pb2 import Chat, ChatMessage, GenerateRequest, Piece, Sampling, TokenIds
from tensorherd.wire.channels import MAX_MESSAGE_BYTES

ModelName = str | os.PathLike[str]
Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, str]]
MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES // 2
"""The rest of a message is for the tokens of an answer that is resumed."""


class SamplingOptions(TypedDict, total=False):
    """What is left out, or None, comes from the model's generation_config.json."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: bool
    session: str | None
    """Requests with the same key go to the same replica."""


def generate_request(deployment: str, prompt: Prompt | Messages, options: SamplingOptions) -> GenerateRequest:
    try:
        sampling = _sampling({name: value for name, value in options.items() if name != "session"})
        session = "" if options.get("session") is None else str(options["session"])
        request = GenerateRequest(deployment=deployment, sampling=sampling, session=session, **_prompt(prompt))
    except UnicodeError:
        raise InvalidRequest("the text is not valid Unicode") from None
    if request.ByteSize() > MAX_REQUEST_BYTES:
        raise InvalidRequest(
            f"the prompt is too long: {request.ByteSize()} bytes, where a request holds {MAX_REQUEST_BYTES}"
        )
    return request


def note_piece(request: GenerateRequest, piece: Piece) -> bool:
    """Make the request one for what follows, and say whether anything does."""
    note_delivered(request, piece)
    return not piece.finish_reason


def note_event(request: EventsRequest, event: Event) -> bool:
    request.after = event.number
    return True


def as_messages(messages: Messages) -> Messages:
    listed = list(messages) if isinstance(messages, Iterable) and not isinstance(messages, str | Mapping) else [None]
    if not all(isinstance(message, Mapping) for message in listed):
        raise InvalidRequest('chat takes a list of messages such as {"role": "user", "content": "Hello"}')
    return listed  # type: ignore[return-value]


def named(name: str) -> Named:
    return Named(name=NameSpec.parse({"name": name}).name)


def as_path(model: object) -> Path | None:
    """A model is a path if it exists here, or can be nothing else."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    exists = bool(model) and os.path.exists(path)  # noqa: PTH110 - Path.exists raises on a name that is too long
    return path if exists or not isinstance(model, str) or model.startswith(("/", ".", "~")) else None


def model_name(model: object) -> str:
    if not isinstance(model, str) or not model.isprintable() or not 0 < len(model) <= 4096:
        raise InvalidRequest(f"{repr(model)[:200]} is not the name of a model")
    return model


def texts(what: str, given: object) -> list[str]:
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(each, str) and each.isprintable() for each in listed):
        raise InvalidRequest(f"{what} is a list of names")
    return list(map(str, listed))


def token_request(name: str, scope: str, ttl: float | str | None) -> CreateTokenRequest:
    spec = TokenSpec.parse({"name": name, "scope": scope, "ttl": ttl})
    return CreateTokenRequest(name=spec.name, scope=spec.scope, ttl_seconds=spec.ttl)


def _sampling(options: Mapping[str, Any]) -> Sampling:
    sampling = Sampling()
    for name, value in options.items():
        if name not in SamplingOptions.__annotations__:
            raise InvalidRequest(f"unknown option {name!r}; {suggest(name, list(SamplingOptions.__annotations__))}")
        try:
            field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
            sampling.MergeFrom(Sampling(**field))
        except (TypeError, ValueError, OverflowError):
            raise InvalidRequest(f"{name} cannot be {repr(value)[:80]}") from None
    return sampling


def _prompt(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    items: list[Any] = (
        list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping) else [None]
    )
    if items and isinstance(items[0], Mapping):
        return {"chat": Chat(messages=map(_message, items))}
    try:
        return {"token_ids": TokenIds(ids=[operator.index(item) for item in items])}
    except TypeError:
        raise InvalidRequest("a prompt is a string, a list of token ids, or a list of messages") from None
    except (ValueError, OverflowError):
        raise InvalidRequest("a token id is out of range") from None


def _message(message: Any) -> ChatMessage:
    plain = isinstance(message, Mapping) and message.keys() == {"role", "content"}
    if not plain or not all(isinstance(text, str) for text in message.values()):
        raise InvalidRequest('a message has exactly two strings, "role" and "content"')
    return ChatMessage(role=message["role"], content=message["content"])
