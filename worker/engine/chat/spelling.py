"""Tokens as text, and as the exact bytes that logprobs name them by."""

import functools
import re
from collections.abc import Collection
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tensorherd.v1.inference_pb2 import Score

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


class Spelling:
    """Without a tokenizer, there is no text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._spelt = tokenizer, functools.cache(self._spell)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = {token: each.content for token, each in added.items() if each.special}

    def decode(self, tokens: list[int], *, special: bool = False) -> str:
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def decode_with(self, hidden: Collection[int], tokens: list[int]) -> str:
        return self.decode([token for token in tokens if token not in hidden], special=True)

    def hidden_but(self, markers: Collection[str]) -> set[int]:
        """The special tokens that are no part of a call or of reasoning. Calls have markers inside them too."""
        inner = ("[ARGS]", "[CALL_ID]", "tool\u2581", "arg_")
        return {
            token
            for token, text in self._special.items()
            if not any(text in each for each in markers) and not any(each in text for each in inner)
        }

    def name(self, score: Score) -> Score:
        for each in (score, *score.top):
            each.text = self._spelt(each.token_id)
        return score

    def _spell(self, token: int) -> bytes:
        if self._tokenizer is None or (stored := self._tokenizer.convert_ids_to_tokens(token)) is None:
            return b"token_id:%d" % token
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", stored):
            return bytes.fromhex(byte[1])
        # Alone, a token may lose the space that it starts with.
        text = self.decode([*self._anchor, token], special=True)[len(self.decode(self._anchor, special=True)) :]
        return (
            bytes(map(_BYTES.__getitem__, stored)) if "\ufffd" in text and {*stored} <= _BYTES.keys() else text.encode()
        )

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return list(self._tokenizer.encode("a", add_special_tokens=False))
