"""Keeps an answer to a JSON schema, by saying before each token which ones may come."""

import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher

from tensorherd.errors import InvalidRequest
from tensorherd.v1.inference_pb2 import Chat
from tensorherd.worker.engine.chat.dialects import HERMES, Schemas
from tensorherd.worker.engine.chat.replies import Form, Mode

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
"""With free whitespace, a small model may write nothing else."""
_OBJECT = {"type": "object"}


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


class Vocabulary:
    """Its trie takes a second to build, so that waits for the first grammar."""

    def __init__(self, tokenizer: Any, size: int, ends: Collection[int]) -> None:
        self._tokenizer, self._size, self.ends = tokenizer, size, ends

    def token(self, text: str) -> int | None:
        """The one token that spells it."""
        found = self._tokenizer.encode(text, add_special_tokens=False)
        return int(found[0]) if len(found) == 1 else None

    def mask(self, tokens: Collection[int], *, only: bool) -> bytes:
        return np.packbits(np.isin(np.arange(self._size), list(tokens)) == only, bitorder="little").tobytes()

    def matcher(self, lark: str, what: str) -> LLMatcher:
        if (matcher := LLMatcher(self._trie, LLMatcher.grammar_from_lark(lark), log_level=0)).is_error():
            raise InvalidRequest(f"{what} cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return matcher

    def calls(self, tools: Schemas, strict: Collection[str]) -> str:
        """The rule `call`. Where a schema that is not strict is beyond the grammar, any object will do."""
        heads = (json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in tools)
        rules = ["call: " + " | ".join(f'{head} tool{number} "}}"' for number, head in enumerate(heads))]
        for number, (name, schema) in enumerate(tools.items()):
            own = _json(_OBJECT | dict(schema))
            beyond = name not in strict and LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {own}"))
            rules.append(f"tool{number}: {_json(_OBJECT) if beyond else own}")
        return "\n".join(rules)

    @functools.cached_property
    def _trie(self) -> Any:
        try:
            size = max(self._size, len(self._tokenizer))
            return llguidance.hf.from_tokenizer(self._tokenizer, size, sorted(self.ends))
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"a JSON schema cannot be enforced with this model's tokenizer: {error}") from None


class Constraint:
    """`allowed` has a bit for each token that may come next, or is empty if any may."""

    def __init__(
        self, vocabulary: Vocabulary, form: Form, schema: Mapping[str, Any] | None, chat: Chat, budget: int
    ) -> None:
        self._vocabulary, self._budget = vocabulary, budget
        self._opener, self._closer = list(map(vocabulary.token, form.thinking or ())) or [None, None]
        self._thought = 0 if form.first is Mode.THOUGHT else None
        """The tokens of reasoning so far, while that lasts."""
        self._trigger: int | None = None
        self._whole = self._each = self._matcher = None
        calls = vocabulary.calls(form.tools, chat.strict) if form.tools else ""
        opener = form.dialect.opener if form.dialect else ""
        trigger = vocabulary.token(opener) if opener else None
        if form.forced:
            more = "" if form.one_call else ' (", " call)*'
            self._whole = vocabulary.matcher(f'start: "[" call{more} "]"\n{calls}', "tool_choice")
        elif schema is not None:  # A call begins with its marker, which no value does.
            marked = (
                f" | ({json.dumps(opener)}{f' | <[{trigger}]>' * (trigger is not None)})" + ' "\\n"? call'
            ) * bool(calls)
            self._whole = vocabulary.matcher(
                f"start: value{marked}\nvalue: {_json(schema)}\n{calls}", "response_format"
            )
        elif chat.strict:
            if form.dialect is not HERMES or trigger is None:
                raise InvalidRequest(
                    "strict cannot be honoured for this model's tool calls, unless tool_choice forces one"
                )
            self._trigger, self._each = trigger, vocabulary.matcher(f'start: "\\n"? call "\\n"?\n{calls}', "strict")
        self._matcher = self._whole if self._thought is None else None
        self._settle()

    def take(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
            if self._each and self._matcher.is_accepting():
                self._matcher = None
        elif self._thought is not None:
            self._thought, self._matcher = (None, self._whole) if token == self._closer else (self._thought + 1, None)
        elif token == self._opener:
            self._thought = 0
        elif token == self._trigger and self._each:
            self._matcher = self._each.deep_copy()
        self._settle()

    def _settle(self) -> None:
        self.allowed = self._matcher.compute_bitmask() if self._matcher else b""
        if self._matcher and self._matcher.is_error():
            raise InvalidRequest(
                f"the JSON schema cannot be followed: {self._matcher.get_error().splitlines()[0][:300]}"
            )
        if self._thought is not None and self._closer is not None and 0 < self._budget <= self._thought:
            self.allowed = self._vocabulary.mask([self._closer], only=True)
        elif self._thought is not None and self._whole:
            self.allowed = self._unending

    @functools.cached_property
    def _unending(self) -> bytes:
        return self._vocabulary.mask(self._vocabulary.ends, only=False)
