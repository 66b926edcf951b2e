"""The bodies of OpenAI's API, and the requests to the router that they stand for."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tensorherd.coordinator.http.bodies import BadParameter, Body, Listed
from tensorherd.images import from_data_url
from tensorherd.jsontext import MAX_TOOLS
from tensorherd.sampling import MAX_BIASES
from tensorherd.v1 import inference_pb2 as wire

MAX_CHOICES, MAX_INPUTS = 128, 2048
Unread = Any
"""It cannot change an answer."""
Texts = (
    str
    | Annotated[Listed[int], Field(min_length=1)]
    | Annotated[Listed[str] | Listed[Listed[int]], Field(min_length=1, max_length=MAX_INPUTS)]
)
_SAMPLING = {
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "ignore_eos",
}


def listed(given: Any) -> list[Any]:
    """One or several texts, or lists of token ids."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)


def prompt_of(given: str | list[int]) -> dict[str, Any]:
    return {"text": given} if isinstance(given, str) else {"token_ids": wire.TokenIds(ids=given)}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Unread = None


class Schema(Body):
    given: dict[str, Any] = Field(default_factory=dict, alias="schema")
    name: Unread = None
    description: Unread = None
    strict: Unread = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def enforced(self) -> str:
        if self.type == "json_schema" and not self.json_schema:
            raise BadParameter("response_format.json_schema", "it is missing")
        return (
            ""
            if self.type == "text"
            else json.dumps(self.json_schema.given if self.json_schema else {"type": "object"})
        )


class Generating(Body):
    model: str
    max_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: str | Listed[str] = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    prompt_cache_key: str = ""
    user: Unread = None
    safety_identifier: Unread = None
    metadata: Unread = None
    service_tier: Unread = None
    store: Unread = None
    prompt_cache_retention: Unread = None
    prompt_cache_options: Unread = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _is_short(cls, given: Any) -> Any:
        """pydantic counts a mapping only after it has checked every item."""
        if isinstance(given, dict) and len(given) > MAX_BIASES:
            raise ValueError(f"it takes up to {MAX_BIASES} values")
        return given

    def request(self, choice: int, sampling: dict[str, Any], **prompt: Any) -> wire.GenerateRequest:
        seed = None if self.seed is None else (self.seed + choice + 2**63) % 2**64 - 2**63
        stops = [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop) if each]
        values: dict[str, Any] = self.model_dump(include=_SAMPLING) | {
            "seed": seed,
            "stop": stops,
            "top_k": self.top_k and max(self.top_k, 0),
        }
        schema = self.response_format.enforced() if self.response_format else ""
        return wire.GenerateRequest(
            sampling=wire.Sampling(**values, **sampling), session=self.prompt_cache_key, json_schema=schema, **prompt
        )


class Completion(Generating):
    prompt: Texts
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    best_of: int = 1
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if self.best_of not in (1, self.n):
            raise BadParameter("best_of", "this server can honour it only when it equals n")
        if len(listed(self.prompt)) * self.n > MAX_INPUTS:
            raise BadParameter("n", f"a request asks for at most {MAX_INPUTS} answers")
        return self

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def one(self, prompt: str | list[int], choice: int) -> wire.GenerateRequest:
        sampling = {"max_tokens": self.max_tokens + self.only_echoes, "echo": self.echo, "top_logprobs": self.logprobs}
        return self.request(choice, sampling, **prompt_of(prompt))


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Unread = None


class ImageUrl(Body):
    url: str
    detail: Unread = None
    """The model's own processor sizes the image."""


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class Called(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Unread = None


class ToolCall(Body):
    function: Called
    id: str = ""
    type: Literal["function"] = "function"
    index: Unread = None

    def sent(self) -> wire.ToolCall:
        given = self.function.arguments
        return wire.ToolCall(
            id=self.id, name=self.function.name, arguments=given if isinstance(given, str) else json.dumps(given)
        )


class Message(Body):
    role: str
    content: str | Listed[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str = ""
    tool_calls: Listed[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    annotations: Unread = None
    parsed: Unread = None
    cache_control: Unread = None
    provider_specific_fields: Unread = None

    def sent(self) -> wire.ChatMessage:
        role, calls = "system" if self.role == "developer" else self.role, map(ToolCall.sent, self.tool_calls)
        message = wire.ChatMessage(role=role, name=self.name, tool_call_id=self.tool_call_id, tool_calls=calls)
        message.reasoning = self.reasoning_content or self.reasoning
        if isinstance(self.content, str):
            message.content = self.content or self.refusal
        for part in () if isinstance(self.content, str) else self.content:
            if isinstance(part, ImagePart):
                message.parts.add(
                    image=from_data_url(part.image_url if isinstance(part.image_url, str) else part.image_url.url)
                )
            else:  # Paragraphs that came apart must not run together.
                message.parts.add(text="\n" * (bool(message.parts) and message.parts[-1].HasField("text")) + part.text)
        return message


class Function(Body):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function
    cache_control: Unread = None


class Chosen(Body):
    type: Literal["function"]
    function: Called


class Chatting(Generating):
    messages: Listed[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Listed[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Chosen = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str = ""
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: Listed[Literal["text"]] | None = None
    prediction: Unread = None

    def one(self, choice: int) -> wire.GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "it needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise BadParameter("add_generation_prompt", "it is true unless continue_final_message is")
        named = self.tool_choice.function.name if isinstance(self.tool_choice, Chosen) else None
        tools = [each for each in self.tools if self.tool_choice != "none" and named in (None, each.function.name)]
        if (forced := self.tool_choice not in ("auto", "none")) and not tools:
            raise BadParameter("tool_choice", "it asks for a tool that is not among the tools")
        shown = ({"type": "function", "function": each.function.model_dump(exclude={"strict"})} for each in tools)
        chat = wire.Chat(
            messages=map(Message.sent, self.messages),
            sorted=True,
            tools=map(json.dumps, shown),
            must_call=forced,
            one_call=bool(named) or not self.parallel_tool_calls,
            strict=[each.function.name for each in tools if each.function.strict],
            template_options=json.dumps(self.chat_template_kwargs),
            reasoning=self.reasoning_effort,
            continues=self.continue_final_message,
        )
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self.request(
            choice, {"max_tokens": most, "top_logprobs": self.top_logprobs if self.logprobs else None}, chat=chat
        )


class Embedding(Body):
    model: str
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    user: Unread = None

    def one(self) -> wire.GenerateRequest:
        texts = (wire.Text(**prompt_of(each)) for each in listed(self.input))
        return wire.GenerateRequest(task=wire.GenerateRequest.EMBED, texts=texts)
