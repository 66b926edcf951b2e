"""Sorts an answer's text, as it comes, into reasoning, content and tool calls."""

import enum
import json
import re
import secrets
import string
from dataclasses import dataclass, field

from tensorherd.v1.inference_pb2 import Piece
from tensorherd.worker.engine.chat.dialects import HARMONY, MALFORMED, PLAIN, Dialect, Schemas, read_json
from tensorherd.worker.engine.chat.transcript import overlap

_HEADER_END, _MESSAGE_END = "<|message|>", "<|end|>"


class Mode(enum.Enum):
    TEXT = enum.auto()
    THOUGHT = enum.auto()
    CALL = enum.auto()
    HEADER = enum.auto()
    """Of a message of Harmony, which says what its body is."""


@dataclass(frozen=True)
class Form:
    """What to look for in one answer."""

    dialect: Dialect | None = None
    thinking: tuple[str, str] | None = None
    first: Mode = Mode.TEXT
    tools: Schemas = field(default_factory=dict)
    forced: bool = False
    """A grammar makes all but the reasoning a list of calls in JSON."""
    one_call: bool = False

    @property
    def markers(self) -> list[str]:
        found = [*(self.thinking or ()), *((self.dialect.opener, self.dialect.closer) if self.dialect else ())]
        inner = ("<|channel|>", _HEADER_END, _MESSAGE_END, "<|constrain|>") if self.dialect is HARMONY else ()
        return [each for each in (*found, *inner) if each]


def new_call_id() -> str:
    """Mistral's templates take nothing but nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Reply:
    """Whitespace next to a marker is dropped. A call that cannot be read is content after all."""

    def __init__(self, form: Form) -> None:
        self._form, self._mode, self._held, self._opened_by = form, form.first, "", ""
        self._dialect = form.dialect if form.tools and form.dialect else PLAIN
        self._fresh, self._after_marker, self._searched = True, form.first is not Mode.TEXT, 0
        self.calls, self.done = 0, False

    def sort(self, piece: Piece, *, last: bool) -> None:
        """Deal out the text of `piece` among its fields."""
        self._held, piece.text = self._held + piece.text, ""
        while not self.done and getattr(self, f"_in_{self._mode.name.lower()}")(piece, last):
            pass

    def _in_text(self, piece: Piece, last: bool) -> bool:
        form, start = self._form, self._held.lstrip()
        opener = form.thinking[0] if form.thinking and self._fresh and not form.forced else ""
        if opener and start.startswith(opener):
            return self._turn(Mode.THOUGHT, start[len(opener) :])
        if (
            self._fresh
            and start
            and form.tools
            and (form.forced or start[0] in self._dialect.bare)
            and not self._begun(start)
        ):
            return self._turn(Mode.CALL, self._held)
        if self._fresh and not last and (opener or form.tools) and opener.startswith(start):
            return False
        if form.dialect is HARMONY:
            return self._pour(piece, "text", _MESSAGE_END, Mode.HEADER, last)
        return self._pour(piece, "text", self._dialect.opener, Mode.CALL, last)

    def _begun(self, start: str) -> bool:
        return (
            bool(self._dialect.opener)
            and not self._form.forced
            and self._dialect.opener.startswith(start[: len(self._dialect.opener)])
        )

    def _in_thought(self, piece: Piece, last: bool) -> bool:
        if self._form.dialect is HARMONY:
            return self._pour(piece, "reasoning", _MESSAGE_END, Mode.HEADER, last)
        assert self._form.thinking
        return self._pour(piece, "reasoning", self._form.thinking[1], Mode.TEXT, last)

    def _in_header(self, _: Piece, __: bool) -> bool:
        header, found, body = self._held.partition(_HEADER_END)
        if found and "to=" in header:
            return self._turn(Mode.CALL, self._held)
        return bool(found) and self._turn(Mode.THOUGHT if "analysis" in header else Mode.TEXT, body)

    def _in_call(self, piece: Piece, last: bool) -> bool:
        closer = "" if self._form.forced else self._dialect.closer
        while closer and (at := self._held.find(closer, self._searched)) >= 0:  # It may stand inside an argument.
            if self._take_calls(piece, self._held[:at]):
                return self._turn(
                    Mode.HEADER if self._dialect is HARMONY else Mode.TEXT, self._held[at + len(closer) :]
                )
            self._searched = at + 1
        if last and not self._take_calls(piece, self._held):
            unread, found, rest = self._held.partition(closer) if closer else (self._held, "", "")
            piece.text += self._opened_by + unread + found
            return bool(found) and self._turn(Mode.TEXT, rest)
        return False

    def _take_calls(self, piece: Piece, body: str) -> bool:
        try:
            found = list((read_json if self._form.forced else self._dialect.read)(body, self._form.tools))
            calls = [(name, json.dumps({**given}, ensure_ascii=False, allow_nan=False)) for name, given in found]
            known = all(re.fullmatch(r"[\w.:/-]{1,128}", name) and text.encode() for name, text in calls)
        except MALFORMED:
            return False
        # Without a marker, only the name tells a call from an answer that happens to be JSON.
        marked = self._opened_by or self._dialect is HARMONY
        if not calls or not known or not (marked or all(name in self._form.tools for name, _ in calls)):
            return False
        for name, arguments in calls[: 1 if self._form.one_call else None]:
            piece.tool_calls.add(id=new_call_id(), name=name, arguments=arguments)
        self.calls, self.done = self.calls + len(calls), self._form.one_call
        return True

    def _pour(self, piece: Piece, into: str, marker: str, then: Mode, last: bool) -> bool:
        """Pass on what comes before `marker`, and say whether that was reached."""
        held = self._held.lstrip() if self._after_marker else self._held
        before, found, after = held.partition(marker) if marker else (held, "", "")
        if found or (marker and not last):
            before = before[: len(before) - (0 if found else overlap(before, marker))].rstrip()
        if before:
            setattr(piece, into, getattr(piece, into) + before)
            self._fresh, self._after_marker = self._fresh and into != "text", False
        self._held = held[len(before) :]
        return bool(found) and self._turn(then, after, marker)

    def _turn(self, mode: Mode, held: str, marker: str = "") -> bool:
        self._mode, self._held, self._opened_by, self._after_marker, self._searched = mode, held, marker, True, 0
        return True
