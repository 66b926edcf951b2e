"""The body of Anthropic's messages, translated into OpenAI's."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from tensorherd.coordinator.http import openai_requests as openai
from tensorherd.coordinator.http.bodies import Body, Listed
from tensorherd.coordinator.http.openai_requests import Unread
from tensorherd.jsontext import MAX_TOOLS
from tensorherd.v1.inference_pb2 import GenerateRequest


class Block(Body):
    cache_control: Unread = None


class Text(Block):
    type: Literal["text"]
    text: str
    citations: Unread = None
    parsed_output: Unread = None

    def part(self) -> openai.TextPart:
        return openai.TextPart(type="text", text=self.text)


class Source(Body):
    type: Literal["base64"]
    data: str
    media_type: Unread = None


class Image(Block):
    type: Literal["image"]
    source: Source

    def part(self) -> openai.ImagePart:
        return openai.ImagePart(type="image_url", image_url=f"data:;base64,{self.source.data}")


class ToolUse(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: Unread = None


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Listed[Annotated[Text | Image, Field(discriminator="type")]] = ""
    is_error: bool = False


class Thought(Block):
    type: Literal["thinking"]
    thinking: str
    signature: Unread = None


def _blocks(content: Any) -> list[Any]:
    return [Text(type="text", text=content)] if isinstance(content, str) else list(content)


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Listed[Annotated[Text | Image | ToolUse | ToolResult | Thought, Field(discriminator="type")]]

    def messages(self) -> Iterator[openai.Message]:
        own = openai.Message(role=self.role, content=[])
        assert isinstance(own.content, list)
        for block in _blocks(self.content):
            if isinstance(block, ToolResult):
                parts = [each.part() for each in (*_blocks("Error:") * block.is_error, *_blocks(block.content))]
                yield openai.Message(role="tool", tool_call_id=block.tool_use_id, content=parts)
            elif isinstance(block, ToolUse):
                own.tool_calls.append(
                    openai.ToolCall(id=block.id, function=openai.Called(name=block.name, arguments=block.input))
                )
            elif isinstance(block, Thought):
                own.reasoning += block.thinking
            else:
                own.content.append(block.part())
        if own.content or own.tool_calls or own.reasoning:
            yield own


class Tool(Block):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    input_schema: dict[str, Any]
    description: str = ""
    type: Literal["custom"] = "custom"
    strict: bool = False
    defer_loading: Literal[False] = False
    eager_input_streaming: Unread = None

    def function(self) -> openai.Tool:
        own = openai.Function(
            name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict
        )
        return openai.Tool(type="function", function=own)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int = Field(0, ge=0, lt=2**62)
    display: Literal["summarized"] = "summarized"


class Format(Body):
    type: Literal["json_schema"]
    given: dict[str, Any] = Field(alias="schema")


class Output(Body):
    format: Format | None = None
    effort: str = "high"
    """That is the same as none given."""


class Edit(Body):
    """Chat templates leave out the reasoning of earlier turns by themselves."""

    type: str = Field(pattern="^clear_thinking_")
    keep: Unread = None


class ContextManagement(Body):
    edits: Listed[Edit] = Field(default_factory=list)


class Counting(Body):
    model: str
    messages: Listed[Turn] = Field(min_length=1)
    system: str | Listed[Text] = ""
    tools: Listed[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    context_management: ContextManagement | None = None
    output_config: Output = Field(default_factory=Output)
    cache_control: Unread = None

    def one(self) -> GenerateRequest:
        request = self._request({})
        request.task = GenerateRequest.COUNT
        return request

    def _request(self, sampling: dict[str, Any]) -> GenerateRequest:
        turns, choice = [Turn(role="system", content=_blocks(self.system or [])), *self.messages], self.tool_choice
        named, shape = {"type": "function", "function": {"name": choice.name}}, self.output_config.format
        allowed = "" if not self.thinking else "none" if self.thinking.type == "disabled" else "allowed"
        effort = self.output_config.effort
        translated = {
            "model": self.model,
            "messages": [message for turn in turns for message in turn.messages()],
            "tools": [each.function() for each in self.tools],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": allowed if allowed == "none" or effort == "high" else effort,
            "continue_final_message": self.messages[-1].role == "assistant",
            "response_format": shape and {"type": "json_schema", "json_schema": {"schema": shape.given}},
        }
        request = openai.Chatting.model_validate(translated | sampling).one(0)
        request.chat.reasoning_budget = self.thinking.budget_tokens if self.thinking else 0
        return request


class Messaging(Counting):
    max_tokens: int
    stop_sequences: Listed[str] = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=0)
    stream: bool = False
    metadata: Unread = None
    service_tier: Unread = None

    def one(self) -> GenerateRequest:
        return self._request(
            self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}) | {"stop": self.stop_sequences}
        )
