"""Keeps an answer to a JSON schema, by saying before each token which ones may come."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Collection, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import llguidance.hf
import numpy as np
from llguidance import LLMatcher

from tensorherd.errors import InvalidRequest
from tensorherd.jsontext import check_values, containers
from tensorherd.units import format_size
from tensorherd.v1.inference_pb2 import Chat
from tensorherd.worker.engine.chat.dialects import HERMES, Schemas
from tensorherd.worker.engine.chat.replies import Form, Mode

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
"""With free whitespace, a small model may write nothing else."""
_OBJECT = {"type": "object"}
MAX_BYTES, MAX_VALUES = 2**19, 2**15
"""Of the schemas of a request's tools together, and of its answer's."""
MAX_PROPERTIES, MAX_PATTERNS, MAX_PATTERN_LENGTH = 2048, 128, 2**14
_COSTLY = {
    "properties": MAX_PROPERTIES,
    "required": MAX_PROPERTIES,
    "patternProperties": MAX_PATTERNS,
    "pattern": MAX_PATTERN_LENGTH,
}
"""Their members or characters in one schema, which take far longer to compile than to read."""
_STACK_BYTES = MAX_VALUES * 2**13
T = TypeVar("T")


def _json(schema: Mapping[str, Any], what: str, before: str = "") -> str:
    """`before` is the text of the schemas that it shares its limits with."""
    text = f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"
    if len(together := (before + text).encode()) > MAX_BYTES:
        raise InvalidRequest(f"{what} cannot be enforced: its schemas take more than {format_size(MAX_BYTES)}")
    check_values(together, f"{what} cannot be enforced: it", InvalidRequest, MAX_VALUES)
    objects = [each for _, each in containers(schema) if isinstance(each, dict)]
    for keyword, most in _COSTLY.items():
        if sum(len(each[keyword]) for each in objects if isinstance(each.get(keyword), Sized)) > most:
            raise InvalidRequest(f"{what} cannot be enforced: in its schema, `{keyword}` is longer than {most} in all")
    return text


def _with_deep_stack(compile_: Callable[[], T]) -> T:
    """llguidance recurses along `$ref`, at some KiB a level, and a stack that overflows ends the process."""
    with ThreadPoolExecutor(1, "grammar") as pool:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            outcome = pool.submit(compile_)
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _tool(name: str, schema: Mapping[str, Any], before: str, *, strict: bool) -> str:
    """Where a schema that is not strict is beyond the grammar, any object will do."""
    if strict:
        return _json(_OBJECT | dict(schema), f"the tool {name[:128]}", before)
    with contextlib.suppress(InvalidRequest):
        own = _tool(name, schema, before, strict=True)
        if not _with_deep_stack(lambda: LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {own}"))):
            return own
    return _json(_OBJECT, name)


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
        matcher = _with_deep_stack(lambda: LLMatcher(self._trie, LLMatcher.grammar_from_lark(lark), log_level=0))
        if matcher.is_error():
            raise InvalidRequest(f"{what} cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return matcher

    def calls(self, tools: Schemas, strict: Collection[str]) -> str:
        """The rule `call`."""
        heads = (json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in tools)
        rules = ["call: " + " | ".join(f'{head} tool{number} "}}"' for number, head in enumerate(heads))]
        written: dict[str, str] = {}
        for name in sorted(tools, key=lambda name: name not in strict):
            written[name] = _tool(name, tools[name], "".join(written.values()), strict=name in strict)
        rules += [f"tool{number}: {written[name]}" for number, name in enumerate(tools)]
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
                f"start: value{marked}\nvalue: {_json(schema, 'response_format')}\n{calls}", "response_format"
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
