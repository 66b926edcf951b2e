"""Builds the messages that both clients send, and refuses arguments that cannot be sent."""

import importlib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from tensorherd.client.media import chat_message
from tensorherd.errors import InvalidRequest, suggest
from tensorherd.retries import note_delivered
from tensorherd.specs import MAX_INPUT_BYTES, NameSpec, TokenSpec
from tensorherd.units import format_size
from tensorherd.v1.cluster_pb2 import CreateTokenRequest, Event, EventsRequest, Named
from tensorherd.v1.inference_pb2 import Chat, GenerateRequest, Piece, Sampling, Text, TokenIds
from tensorherd.wire.channels import MAX_MESSAGE_BYTES

ModelName = str | os.PathLike[str]
Prompt = str | Sequence[int] | Mapping[str, Any] | None
"""Text, token ids, or named tensors."""
Messages = Sequence[Mapping[str, Any]]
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


def generate_request(deployment: str, prompt: Prompt | Messages, options: Mapping[str, Any]) -> GenerateRequest:
    """An option that is an array, and no sampling option, is an input."""
    inputs = {
        name: each
        for name, each in options.items()
        if hasattr(each, "shape") and name not in SamplingOptions.__annotations__
    }
    if isinstance(prompt, Mapping) and prompt and all(hasattr(each, "shape") for each in prompt.values()):
        inputs, prompt = {**prompt, **inputs}, None
    try:
        sampling = _sampling({name: value for name, value in options.items() if name not in ("session", *inputs)})
        session = "" if options.get("session") is None else str(options["session"])
        given = _prompt(prompt) if prompt is not None or not inputs else {}
        request = GenerateRequest(deployment=deployment, sampling=sampling, session=session, **given)
    except UnicodeError:
        raise InvalidRequest("the text is not valid Unicode") from None
    images = sum(len(part.image) for message in request.chat.messages for part in message.parts)
    if (size := request.ByteSize() - images) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"the prompt is too long: {size} bytes, where a request holds {MAX_REQUEST_BYTES}")
    return _with_inputs(request, inputs)


def forward_request(deployment: str, inputs: Mapping[str, Any]) -> GenerateRequest:
    given = {name: each for name, each in inputs.items() if each is not None}
    return _with_inputs(GenerateRequest(deployment=deployment, task=GenerateRequest.FORWARD), given)


def embed_request(deployment: str, texts: Any) -> GenerateRequest:
    if isinstance(texts, Mapping) or not isinstance(texts, Iterable):
        raise InvalidRequest("embed takes a list of texts, or of lists of token ids")
    request = GenerateRequest(deployment=deployment, task=GenerateRequest.EMBED)
    try:
        request.texts.extend(Text(**_prompt(each)) for each in ([texts] if isinstance(texts, str) else texts))
    except (ValueError, InvalidRequest):
        raise InvalidRequest("embed takes a list of texts in valid Unicode, or of lists of token ids") from None
    return _with_inputs(request, {})


def _with_inputs(request: GenerateRequest, inputs: Mapping[str, Any]) -> GenerateRequest:
    for name, value in inputs.items():
        request.inputs[name].CopyFrom(with_torch("client.tensors").to_input(name, value))
    if (size := request.ByteSize()) > MAX_INPUT_BYTES:
        raise InvalidRequest(
            f"the inputs take {format_size(size)}, where a request holds {format_size(MAX_INPUT_BYTES)}"
        )
    return request


def with_torch(module: str) -> Any:
    """torch is imported only when a tensor is touched."""
    return importlib.import_module(f"tensorherd.{module}")


def is_of_one_version(pieces: Sequence[Piece]) -> bool:
    """An update may have come between the parts of a large batch."""
    return len({piece.version for piece in pieces} - {""}) <= 1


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


def token_request(**given: Any) -> CreateTokenRequest:
    spec = TokenSpec.parse(given)
    return CreateTokenRequest(**spec.model_dump(exclude={"ttl"}), ttl_seconds=spec.ttl)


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
        return {"chat": Chat(messages=map(chat_message, items))}
    try:
        return {"token_ids": TokenIds(ids=[operator.index(item) for item in items])}
    except TypeError:
        raise InvalidRequest("a prompt is a string, a list of token ids, or a list of messages") from None
    except (ValueError, OverflowError):
        raise InvalidRequest("a token id is out of range") from None
