"""Turns a request into tokens and a complete set of sampling values, or refuses it."""

import secrets
from dataclasses import dataclass
from typing import Any

import torch

from tensorherd.errors import BadData, InvalidRequest
from tensorherd.sampling import check_sampling
from tensorherd.v1.inference_pb2 import GenerateRequest, Part, Piece, Sampling
from tensorherd.worker.engine.inputs import Inputs
from tensorherd.worker.engine.media import decode_images, see
from tensorherd.worker.engine.relay import Tensors
from tensorherd.worker.engine.rules import rules_for
from tensorherd.worker.engine.scheduler import Sequence
from tensorherd.worker.engine.transcript import Transcript

MAX_CHARACTERS_A_TOKEN = 64
"""Text longer than this for each token of the context is refused without being tokenised."""
_ASKS_FOR_CHANCE = ("top_k", "top_p", "min_p", "seed")
_NO_TEMPLATE = "this model has no chat template; give it plain text, with `generate` or `chat --raw`"


@dataclass(frozen=True)
class Senses:
    inputs: Inputs | None = None
    encoder_input: str = ""
    """The main input of its encoder, if it has one."""
    processor: Any = None
    """For images in a chat."""
    no_images: str = ""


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
            piece.prompt_tokens, piece.cached_tokens = self.prompt_length, self.cached
        return piece


class Prompts:
    """`senses` is for a model that takes more than the tokens which it continues."""

    def __init__(
        self,
        tokenizer: Any,
        generation_config: dict[str, Any],
        vocabulary: int,
        max_context: int,
        senses: Senses | None = None,
    ) -> None:
        self._tokenizer, self._vocabulary, self._max_context = tokenizer, vocabulary, max_context
        self._config, self._senses = generation_config, senses or Senses()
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
            rules_for(generation_config, 1, (), own_start=True)
        except (InvalidRequest, TypeError, ValueError, AttributeError, LookupError) as error:
            raise BadData(f"generation_config.json has a value that cannot be used: {error}") from None

    def begin(self, request: GenerateRequest) -> Generation:
        (tokens, inputs), asked, own_start = self._read(request), request.sampling, False
        if self._senses.encoder_input:
            tokens, inputs, own_start = self._for_encoder(tokens, inputs)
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
        transcript = Transcript(
            self._decode, [] if request.HasField("chat") or self._senses.encoder_input else tokens, sampling.stop
        )
        ends = frozenset() if asked.ignore_eos else self._end_tokens
        rules = rules_for(self._config, len(tokens), sorted(self._end_tokens), own_start=own_start)
        generation = Generation(
            tokens, len(tokens), sampling, transcript, ends, inputs=inputs, rules=rules, caller=request.caller
        )
        for token in answered:  # The transcript then holds back just what it did before.
            generation.tokens.append(token)
            if generation.piece(token, 0).finish_reason:
                raise InvalidRequest("the answer that is to be resumed has already ended")
        return generation

    def _read(self, request: GenerateRequest) -> tuple[list[int], Tensors]:
        senses = self._senses
        if (
            any(part.HasField("image") for message in request.chat.messages for part in message.parts)
            and not senses.processor
        ):
            raise InvalidRequest(f"this model takes no images{f': {senses.no_images}' * bool(senses.no_images)}")
        if request.inputs and not senses.inputs:
            raise InvalidRequest(f"this model generates from a prompt alone, and not from {min(request.inputs)[:80]}")
        if request.chat.messages and senses.processor:
            return self._look(request)
        inputs = senses.inputs.read(request.inputs) if senses.inputs else {}
        if any(
            len(each) != 1
            for name, each in inputs.items()
            if name.endswith("input_ids") or name == senses.encoder_input
        ):
            raise InvalidRequest("`generate` takes one input at a time; calls that are made together are batched")
        if senses.encoder_input or "input_ids" not in inputs:
            return self._tokens(request), inputs
        if not inputs.pop("attention_mask", torch.ones(1)).all():
            raise InvalidRequest("a prompt has no padding; leave out the masked tokens")
        return inputs.pop("input_ids")[0].tolist(), inputs

    def _look(self, request: GenerateRequest) -> tuple[list[int], Tensors]:
        processor, chat = self._senses.processor, request.chat.messages
        if not processor.chat_template:
            raise InvalidRequest(_NO_TEMPLATE)
        if (
            size := sum(len(m.content) + sum(len(p.text) for p in m.parts) for m in chat)
        ) > MAX_CHARACTERS_A_TOKEN * self._max_context:
            raise self._too_long(f"{size} characters")
        images = iter(
            decode_images([part.image for message in chat for part in message.parts if part.HasField("image")])
        )

        def content(part: Part) -> dict[str, Any]:
            return (
                {"type": "image", "image": next(images)}
                if part.HasField("image")
                else {"type": "text", "text": part.text}
            )

        messages = [{"role": m.role, "content": list(map(content, m.parts or [Part(text=m.content)]))} for m in chat]
        try:
            tokens, inputs = see(processor, messages)
        except Exception as error:
            raise InvalidRequest(f"the model's processor refuses these messages: {error}") from None
        return tokens, inputs if any(each.is_floating_point() for each in inputs.values()) else {}

    def _for_encoder(self, tokens: list[int], inputs: Tensors) -> tuple[list[int], Tensors, bool]:
        """The prompt is the encoder's if that reads text, and otherwise starts the answer. Also say if nothing does."""
        assert self._senses.inputs
        if self._senses.encoder_input == "input_ids" and "input_ids" not in inputs:
            if not 0 < len(tokens) <= self._max_context:
                raise self._too_long(f"{len(tokens)} tokens") if tokens else InvalidRequest("the prompt is empty")
            tokens, inputs = [], inputs | {"input_ids": torch.tensor([tokens])}
        self._senses.inputs.require(inputs, "decoder_input_ids")
        tokens = inputs.pop("decoder_input_ids")[0].tolist() if "decoder_input_ids" in inputs else tokens
        start = self._config.get("decoder_start_token_id", self._config.get("bos_token_id", 0))
        return [start] * (tokens[:1] != [start]) + tokens, inputs, not tokens

    def _tokens(self, request: GenerateRequest) -> list[int]:
        if not request.text and not request.chat.messages:
            return list(request.token_ids.ids)
        if self._tokenizer is None:
            raise InvalidRequest("this model has no tokenizer; give it token ids")
        text = request.text or self._render(request)
        if len(text) > MAX_CHARACTERS_A_TOKEN * self._max_context:
            raise self._too_long(f"{len(text)} characters")
        # A chat template writes its own special tokens, and the start of an answer has none.
        special = bool(request.text) and self._senses.encoder_input in ("", "input_ids")
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _render(self, request: GenerateRequest) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest(_NO_TEMPLATE)
        if not all(message.role for message in request.chat.messages):
            raise InvalidRequest("every message needs a role")
        messages = [
            {"role": message.role, "content": message.content + "".join(part.text for part in message.parts)}
            for message in request.chat.messages
        ]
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
