"""Turns a request into tokens and a complete set of sampling values, or refuses it."""

import secrets
from dataclasses import dataclass
from typing import Any

from tensorherd.errors import BadData, InvalidRequest
from tensorherd.sampling import check_sampling
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece, Sampling
from tensorherd.worker.engine.scheduler import Sequence
from tensorherd.worker.engine.transcript import Transcript

MAX_CHARACTERS_A_TOKEN = 64
"""Text longer than this for each token of the context is refused without being tokenised."""
_ASKS_FOR_CHANCE = ("top_k", "top_p", "min_p", "seed")


@dataclass(eq=False)
class Generation(Sequence):
    """A sequence that knows how its answer reads and ends."""

    transcript: Transcript
    end_tokens: frozenset[int]

    def piece(self, token: int, logprob: float) -> Piece:
        """For the token that was just appended."""
        ended = token in self.end_tokens
        full = len(self.tokens) - self.prompt_length >= self.sampling.max_tokens
        text = self.transcript.add(None if ended else token, last=ended or full)
        piece = Piece(text=text, token_ids=[token], logprobs=[logprob] if self.sampling.logprobs else [])
        if ended or full or self.transcript.stopped:
            piece.finish_reason = "stop" if ended or self.transcript.stopped else "length"
            piece.prompt_tokens = self.prompt_length
        return piece


class Prompts:
    def __init__(self, tokenizer: Any, generation_config: dict[str, Any], vocabulary: int, max_context: int) -> None:
        self._tokenizer, self._vocabulary, self._max_context = tokenizer, vocabulary, max_context
        self._samples = bool(generation_config.get("do_sample"))
        ends = generation_config.get("eos_token_id", [])
        # A chat model's turn may end with a token that only one of the two names.
        ends = [*(ends if isinstance(ends, list) else [ends]), getattr(tokenizer, "eos_token_id", None)]
        self._end_tokens = frozenset(token for token in ends if isinstance(token, int))
        values = {"temperature": 1.0, "max_tokens": generation_config.get("max_new_tokens", max_context)}
        values |= {
            name: generation_config[name] for name in Sampling.DESCRIPTOR.fields_by_name if name in generation_config
        }
        try:
            self._defaults = Sampling(**values)
            self._defaults.top_k = max(self._defaults.top_k, 0)
            check_sampling(self._defaults)
        except (InvalidRequest, TypeError, ValueError) as error:
            raise BadData(f"generation_config.json has a value that cannot be used: {error}") from None

    def begin(self, request: GenerateRequest) -> Generation:
        tokens, asked = self._tokens(request), request.sampling
        if not tokens:
            raise InvalidRequest("the prompt is empty")
        if len(tokens) >= self._max_context:
            raise self._too_long(f"{len(tokens)} tokens")
        answered = list(request.resume.token_ids)
        if (stray := next((each for each in tokens + answered if not 0 <= each < self._vocabulary), None)) is not None:
            raise InvalidRequest(f"token id {stray} is out of range: this model's are 0 to {self._vocabulary - 1}")
        if asked.stop and self._tokenizer is None:
            raise InvalidRequest("stop strings need a tokenizer, and this model has none")
        sampling = Sampling()
        sampling.CopyFrom(self._defaults)
        if not self._samples and not any(asked.HasField(name) for name in _ASKS_FOR_CHANCE):  # type: ignore[arg-type]
            sampling.temperature = 0
        if not sampling.HasField("seed"):
            sampling.seed = secrets.randbits(63)
        sampling.MergeFrom(asked)
        if request.HasField("resume"):
            sampling.seed = request.resume.seed
        sampling.max_tokens = min(sampling.max_tokens, self._max_context - len(tokens))
        transcript = Transcript(self._decode, [] if request.HasField("chat") else tokens, sampling.stop)
        ends = frozenset() if asked.ignore_eos else self._end_tokens
        generation = Generation(tokens, len(tokens), sampling, transcript, ends)
        for token in answered:  # The transcript then holds back just what it did before.
            generation.tokens.append(token)
            if generation.piece(token, 0).finish_reason:
                raise InvalidRequest("the answer that is to be resumed has already ended")
        return generation

    def _tokens(self, request: GenerateRequest) -> list[int]:
        if not request.text and not request.chat.messages:
            return list(request.token_ids.ids)
        if self._tokenizer is None:
            raise InvalidRequest("this model has no tokenizer; give it token ids")
        text = request.text or self._render(request)
        if len(text) > MAX_CHARACTERS_A_TOKEN * self._max_context:
            raise self._too_long(f"{len(text)} characters")
        # A chat template writes its own special tokens.
        return list(self._tokenizer.encode(text, add_special_tokens=bool(request.text), verbose=False))

    def _render(self, request: GenerateRequest) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this model has no chat template; give it plain text, with `generate` or `chat --raw`")
        if not all(message.role for message in request.chat.messages):
            raise InvalidRequest("every message needs a role")
        messages = [{"role": message.role, "content": message.content} for message in request.chat.messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from None

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _too_long(self, size: str) -> InvalidRequest:
        return InvalidRequest(
            f"the prompt is too long: {size}, where the context holds {self._max_context} tokens with the answer. "
            "Shorten it, or deploy with a larger --max-context."
        )
