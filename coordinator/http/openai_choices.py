"""One answer as OpenAI's API shows it, whole or piece by piece. A whole one is a stream of a single piece."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

from tensorherd.coordinator.http.exchange import Json
from tensorherd.coordinator.http.openai_requests import Completion
from tensorherd.v1.inference_pb2 import Opening, Piece, Score
from tensorherd.wire.messages import joined

LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


def _text(score: Score) -> str:
    return score.text.decode(errors="backslashreplace")


def _logprob(score: Score) -> float:
    return max(LEAST_LOGPROB, score.logprob)


class Choice:
    NAMES: ClassVar[tuple[str, str, str]]
    """What its id starts with, and the kinds of object that hold a whole answer and a part."""

    def __init__(self, index: int) -> None:
        self._index, self.opening, self.answered = index, Opening(), 0

    def part(self, piece: Piece) -> Json | None:
        if piece.HasField("opening"):
            self.opening = piece.opening
        self.answered += len(piece.token_ids)
        shown = self._shown(piece)
        return (
            None
            if shown is None
            else {"index": self._index, "logprobs": None, "finish_reason": piece.finish_reason or None} | shown
        )

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return self.part(joined(pieces)) or {}

    def _shown(self, piece: Piece) -> Json | None:
        raise NotImplementedError


class TextChoice(Choice):
    NAMES = ("cmpl", "text_completion", "text_completion")

    def __init__(self, index: int, prompt: str | list[int], body: Completion) -> None:
        super().__init__(index)
        self._prompt, self._body, self._offset = prompt, body, 0

    def part(self, piece: Piece) -> Json | None:
        return super().part(Piece(opening=piece.opening, finish_reason="length") if self._body.only_echoes else piece)

    def _shown(self, piece: Piece) -> Json | None:
        text, scores = piece.text, [*piece.opening.scores, *piece.scores]
        if piece.HasField("opening"):
            prompt = self._prompt if isinstance(self._prompt, str) else piece.opening.text
            text, self._offset = (prompt + text, 0) if self._body.echo else (text, len(prompt))
        if self._body.logprobs is None:
            return {"text": text} if text or piece.finish_reason else None
        lengths = [sum(byte & 0xC0 != 0x80 for byte in each.text) for each in scores]  # The characters that it begins.
        if piece.opening.scores and not text.encode().startswith(scores[0].text):
            lengths[0] = 0  # The tokenizer has put it there.
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        unscored = [None] * bool(piece.opening.scores)
        # Where two tokens are spelt alike, the likelier has the last word.
        tops = [{_text(top): _logprob(top) for top in (each, *reversed(each.top))} for each in scores[len(unscored) :]]
        logprobs = [*unscored, *map(_logprob, scores[len(unscored) :])]
        found = {"tokens": list(map(_text, scores)), "token_logprobs": logprobs, "text_offset": offsets}
        return {"text": text, "logprobs": found | {"top_logprobs": [*unscored, *tops]}}


class ChatChoice(Choice):
    NAMES = ("chatcmpl", "chat.completion", "chat.completion.chunk")
    _calls = 0

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choice = super().whole(pieces)
        message = choice["message"] = choice.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return choice

    def _shown(self, piece: Piece) -> Json | None:
        delta: Json = {"role": "assistant", "content": ""} if piece.HasField("opening") else {}
        delta |= {"content": piece.text} if piece.text else {}
        delta |= {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        for call in piece.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            delta.setdefault("tool_calls", []).append(
                {"index": self._calls, "id": call.id, "type": "function", "function": function}
            )
            self._calls += 1
        shown: Json = {"finish_reason": "tool_calls"} if self._calls and piece.finish_reason == "stop" else {}
        if piece.scores:
            content = [_entry(each) | {"top_logprobs": list(map(_entry, each.top))} for each in piece.scores]
            shown["logprobs"] = {"content": content, "refusal": None}
        return shown | {"delta": delta} if delta or shown or piece.finish_reason else None


def _entry(score: Score) -> Json:
    return {"token": _text(score), "logprob": _logprob(score), "bytes": list(score.text)}
