"""Puts a chat into the words of a model's own template, and says how its answer will have to be read."""

import contextlib
import functools
import hashlib
import inspect
import json
from dataclasses import dataclass
from typing import Any

from tensorherd.errors import InvalidRequest
from tensorherd.v1.inference_pb2 import Chat, ChatMessage
from tensorherd.worker.engine.chat.dialects import HARMONY, MISTRAL, PLAIN, THINKING, dialect_of
from tensorherd.worker.engine.chat.replies import Form, Mode

NO_TEMPLATE = "this model has no chat template; give it plain text, with `generate` or `chat --raw`"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}


@dataclass(frozen=True)
class Conversation:
    """The arguments of `apply_chat_template`."""

    messages: list[dict[str, Any]]
    options: dict[str, Any]


class Template:
    """`owner` is a tokenizer or a processor. What a template does with tools is found by trying it."""

    def __init__(self, owner: Any, tokenizer: Any) -> None:
        self._owner, known = owner, owner.chat_template or ""
        self._source = "".join(known.values()) if isinstance(known, dict) else known
        self._dialect, added = dialect_of(self._source), tokenizer.get_added_vocab()
        self._thinking = next((pair for pair in THINKING if pair[1] in self._source or pair[1] in added), None)
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}

    def conversation(self, chat: Chat) -> Conversation:
        if not self._source:
            raise InvalidRequest(NO_TEMPLATE)
        if not all(message.role for message in chat.messages):
            raise InvalidRequest("every message needs a role")
        options = _object(chat.template_options or "{}", "chat_template_kwargs")
        if reserved := options.keys() & self._reserved or {key for key in options if key.endswith("_kwargs")}:
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)[:80]}")
        options = self._reasoning(chat) | options
        if chat.tools:
            if "probe_tool" not in self._try([{"role": "user", "content": "Hello"}]):
                raise InvalidRequest("tools cannot be honoured: this model's chat template has no place for them")
            options["tools"] = [_object(tool, "a tool") for tool in chat.tools]
        options |= {"continue_final_message": True} if chat.continues else {"add_generation_prompt": True}
        return Conversation([self._message(each) for each in chat.messages], options)

    def render(self, conversation: Conversation) -> str:
        try:
            return str(self._owner.apply_chat_template(conversation.messages, tokenize=False, **conversation.options))
        except Exception as error:
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from None

    def form(self, chat: Chat, conversation: Conversation, prompt: str) -> Form:
        """`prompt` is the end of what was rendered, which may have opened the reasoning already."""
        functions = (tool["function"] for tool in conversation.options.get("tools", ()))
        tools = {each["name"]: each.get("parameters") or {} for each in functions}
        thinks = self._thinking and prompt.rstrip().endswith(self._thinking[0])
        first = (
            Mode.HEADER if self._dialect is HARMONY and not chat.continues else Mode.THOUGHT if thinks else Mode.TEXT
        )
        dialect = self._dialect or PLAIN if tools or self._dialect is HARMONY else None
        return Form(dialect, self._thinking, first, tools, chat.must_call, chat.one_call)

    def _reasoning(self, chat: Chat) -> dict[str, Any]:
        """Any model may do as `allowed` says. An effort must mean something to the template."""
        effort, options = chat.reasoning, dict[str, Any]()
        if effort and ("enable_thinking" in self._source or " thinking " in self._source):
            options |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        if effort not in ("", "none", "allowed") and "reasoning_effort" in self._source:
            options["reasoning_effort"] = effort
        always = self._dialect is HARMONY or (self._thinking is not None and self._thinking[0] in self._source)
        if not options and effort not in ("", "allowed") and (effort != "none" or always):
            raise InvalidRequest("reasoning_effort cannot be honoured: this model's chat template has no such switch")
        return options

    def _message(self, message: ChatMessage) -> dict[str, Any]:
        made: dict[str, Any] = {
            "role": message.role,
            "content": message.content + "".join(p.text for p in message.parts),
        }
        made |= {"name": message.name} if message.name else {}
        made |= {"tool_call_id": self._id(message.tool_call_id)} if message.tool_call_id else {}
        if message.reasoning and not (self._dialect is HARMONY and made["content"]):
            made |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
        for call in message.tool_calls:
            if self._takes_mappings is None:
                raise InvalidRequest("tool_calls cannot be honoured: this model's chat template leaves them out")
            text = call.arguments.strip() or "{}"
            given = _object(text, f"the arguments of {call.name[:80]}") if self._takes_mappings else text
            made.setdefault("tool_calls", []).append(_call(self._id(call.id), call.name, given))
        return made

    def _id(self, given: str) -> str:
        foreign = self._dialect is MISTRAL and len(given) != 9
        return hashlib.sha256(given.encode()).hexdigest()[:9] if foreign else given

    @functools.cached_property
    def _takes_mappings(self) -> bool | None:
        """Whether it wants a call's arguments as a mapping, or else as JSON. None if it shows neither."""
        for mapping in (True, False):
            call = _call("123456789", "probe_tool", {"key": "probe_value"} if mapping else '{"key": "probe_value"}')
            messages = [
                {"role": "user", "content": "Hello"},
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ]
            shown = self._try([*messages, {"role": "tool", "content": "Done", "tool_call_id": "123456789"}])
            if "probe_value" in shown and "{'key'" not in shown:
                return mapping
        return None

    def _try(self, messages: list[Any]) -> str:
        with contextlib.suppress(InvalidRequest):
            return self.render(Conversation(messages, {"tools": [_PROBE_TOOL], "add_generation_prompt": True}))
        return ""


def _call(key: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def _object(text: str, what: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise InvalidRequest(f"{what} must be a JSON object")
