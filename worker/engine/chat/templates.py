"""Puts a chat into the words of a model's own template, and says how its answer will have to be read."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorherd.errors import InvalidRequest
from tensorherd.jsontext import MAX_TOOLS, parse_object
from tensorherd.v1.inference_pb2 import Chat, ChatMessage
from tensorherd.worker.engine.chat.dialects import HARMONY, MISTRAL, PLAIN, THINKING, dialect_of
from tensorherd.worker.engine.chat.replies import Form, Mode

NO_TEMPLATE = "this model has no chat template; give it plain text, with `generate` or `chat --raw`"
PICTURED = "pictured"
"""A key of the messages that had images."""
_HELLO, _SWITCHES = {"role": "user", "content": "Hello"}, ("enable_thinking", "thinking")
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
        if len(chat.tools) > MAX_TOOLS:
            raise InvalidRequest(f"a request has at most {MAX_TOOLS} tools")
        if chat.tools:
            if "probe_tool" not in self._try([_HELLO]):
                raise InvalidRequest("tools cannot be honoured: this model's chat template has no place for them")
            if self._takes_mappings is None:
                raise InvalidRequest("tools cannot be honoured: this model's way of writing calls is not known")
            options["tools"] = list(map(_tool, chat.tools))
        options |= {"continue_final_message": True} if chat.continues else {"add_generation_prompt": True}
        messages = self._with_systems([self._message(each) for each in chat.messages])
        several = any(each.tool_calls[1:] for each in chat.messages)
        return Conversation(list(_one_by_one(messages)) if several and not self._takes_several else messages, options)

    def is_asked_to_think(self, conversation: Conversation) -> bool:
        return self._has_switch and any(conversation.options.get(name) for name in _SWITCHES)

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
        if effort and self._has_switch:
            options |= dict.fromkeys(_SWITCHES, effort != "none")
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
        made |= {PICTURED: True} if any(part.HasField("image") for part in message.parts) else {}
        made |= {"name": message.name} if message.name else {}
        made |= {"tool_call_id": self._id(message.tool_call_id)} if message.tool_call_id else {}
        if message.reasoning and not (self._dialect is HARMONY and made["content"]):
            made |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
        for call in message.tool_calls:
            if self._takes_mappings is None:
                raise InvalidRequest("tool_calls cannot be honoured: this model's chat template leaves them out")
            text = call.arguments.strip() or "{}"
            given: object = text
            if self._takes_mappings:
                given = {"arguments": text}  # A model may once have written nonsense, and that stays in the history.
                with contextlib.suppress(InvalidRequest):
                    given = _object(text, "")
            made.setdefault("tool_calls", []).append(_call(self._id(call.id), call.name, given))
        return made

    def _id(self, given: str) -> str:
        foreign = self._dialect is MISTRAL and len(given) != 9
        return hashlib.sha256(given.encode()).hexdigest()[:9] if foreign else given

    def _with_systems(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Many templates lose or refuse all system messages but one. The others then join a neighbour."""
        if all(each["role"] != "system" for each in messages[1:]) or self._takes_systems:
            return messages
        merged = messages[:1]
        for before, each in itertools.pairwise(messages):
            roles = (merged[-1]["role"], each["role"])
            if (roles[1] == "system" and roles[0] != "assistant" and PICTURED not in each) or (
                roles == ("user", "user") and before["role"] == "system" and PICTURED not in each
            ):
                merged[-1]["content"] += f"\n\n{each['content']}"
            else:
                merged.append(each | {"role": "user"} if each["role"] == "system" else each)
        return merged

    @functools.cached_property
    def _takes_systems(self) -> bool:
        roles = ("system", "system", "user", "system")
        shown = self._try([{"role": role, "content": f"probe_{at}"} for at, role in enumerate(roles)], tools=None)
        return all(f"probe_{at}" in shown for at in range(len(roles)))

    @functools.cached_property
    def _has_switch(self) -> bool:
        return len({self._try([_HELLO], tools=None, **dict.fromkeys(_SWITCHES, on)) for on in (True, False)}) > 1

    @functools.cached_property
    def _takes_mappings(self) -> bool | None:
        """Whether it wants a call's arguments as a mapping, or else as JSON. None if it shows no call we can read."""
        for mapping in (True, False):
            shown = self._try_calls(["probe_value"], mapping=mapping)
            if "probe_value" in shown and "{'key'" not in shown:
                return mapping if self._dialect or '"probe_value"}' in shown else None
        return None

    @functools.cached_property
    def _takes_several(self) -> bool:
        return "probe_second" in self._try_calls(["probe_value", "probe_second"], mapping=bool(self._takes_mappings))

    def _try_calls(self, values: list[str], *, mapping: bool) -> str:
        calls = [_call("123456789", "probe_tool", {"key": v} if mapping else json.dumps({"key": v})) for v in values]
        results = [{"role": "tool", "content": "Done", "tool_call_id": "123456789"} for _ in values]
        return self._try([_HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *results])

    def _try(self, messages: list[Any], **options: Any) -> str:
        with contextlib.suppress(InvalidRequest):
            return self.render(
                Conversation(messages, {"tools": [_PROBE_TOOL], "add_generation_prompt": True, **options})
            )
        return ""


def _one_by_one(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """For a template that shows one call in a message: each call, then its result."""
    later: dict[str, dict[str, Any]] = {}
    for message in messages:
        if call := later.pop(message.get("tool_call_id", ""), None):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        later |= {each["id"]: each for each in message.get("tool_calls", [])[1:]}
        yield message | {"tool_calls": message["tool_calls"][:1]} if "tool_calls" in message else message


def _call(key: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def _object(text: str, what: str) -> dict[str, Any]:
    return parse_object(text.encode(), what, InvalidRequest)


def _tool(text: str) -> dict[str, Any]:
    match tool := _object(text, "a tool"):
        case {"function": {"name": str(), **rest}} if isinstance(rest.get("parameters") or {}, dict):
            return tool
    raise InvalidRequest('a tool is {"function": {"name": TEXT, "parameters": SCHEMA}}')
