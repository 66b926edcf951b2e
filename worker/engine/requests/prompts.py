"""Turns a request into tokens and a complete set of sampling values, or refuses it."""

import copy
import dataclasses
import functools
import secrets
from dataclasses import dataclass
from typing import Any

import torch

from tensorherd.errors import BadData, InvalidRequest
from tensorherd.sampling import check_sampling
from tensorherd.v1.inference_pb2 import GenerateRequest, Sampling, Score
from tensorherd.worker.engine.chat.grammars import Vocabulary
from tensorherd.worker.engine.chat.reading import Chats, Read, constrain
from tensorherd.worker.engine.chat.replies import Reply
from tensorherd.worker.engine.chat.spelling import Spelling
from tensorherd.worker.engine.chat.transcript import Stops, Transcript
from tensorherd.worker.engine.model.relay import Tensors
from tensorherd.worker.engine.requests.generation import Generation
from tensorherd.worker.engine.requests.inputs import Inputs
from tensorherd.worker.engine.requests.rules import rules_for

MAX_CHARACTERS_A_TOKEN = 64
"""Text longer than this for each token of the context is refused without being tokenised."""
_ASKS_FOR_CHANCE = ("top_k", "top_p", "min_p", "seed")


@dataclass(frozen=True)
class Senses:
    inputs: Inputs | None = None
    encoder_input: str = ""
    """The main input of its encoder, if it has one."""
    processor: Any = None
    """For images in a chat."""
    no_images: str = ""


class Prompts:
    """`senses` is for a model that takes more than a prompt. `scores` says whether it can give a prompt's logprobs."""

    def __init__(
        self,
        tokenizer: Any,
        generation_config: dict[str, Any],
        vocabulary: int,
        max_context: int,
        senses: Senses | None = None,
        *,
        scores: bool = True,
    ) -> None:
        self._scores = scores
        self._tokenizer, self._vocabulary, self._max_context = tokenizer, vocabulary, max_context
        self._config, self._senses = generation_config, senses or Senses()
        self._samples = bool(generation_config.get("do_sample"))
        ends = generation_config.get("eos_token_id", [])
        # A chat model's turn may end with a token that only one of the two names.
        ends = [*(ends if isinstance(ends, list) else [ends]), getattr(tokenizer, "eos_token_id", None)]
        self._end_tokens = frozenset(token for token in ends if isinstance(token, int))
        self._spelling, self._words = Spelling(tokenizer), Vocabulary(tokenizer, vocabulary, self._end_tokens)
        self._chats = Chats(tokenizer, self._senses.processor, self._words, self._check_length) if tokenizer else None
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
        read, asked, own_start = self._read(request), request.sampling, False
        tokens, inputs = read.tokens, read.inputs
        if self._senses.encoder_input:
            tokens, inputs, own_start = self._for_encoder(tokens, inputs)
        if not tokens:
            raise InvalidRequest("the prompt is empty")
        if len(tokens) >= self._max_context and request.task != GenerateRequest.COUNT:
            raise self._too_long(f"{len(tokens)} tokens")
        answered = list(request.resume.token_ids)
        for token in (*tokens, *answered, *asked.logit_bias):
            if not 0 <= token < self._vocabulary:
                raise InvalidRequest(f"token id {token} is out of range: this model's are 0 to {self._vocabulary - 1}")
        if (asked.stop or request.json_schema) and self._tokenizer is None:
            raise InvalidRequest("stop strings and JSON schemas need a tokenizer, and this model has none")
        scored = asked.echo and asked.HasField("top_logprobs") and not request.HasField("resume")
        if (scored and (inputs or not self._scores)) or (asked.echo and self._senses.encoder_input):
            raise InvalidRequest("echo cannot be honoured: only text models that run in flat batches score a prompt")
        sampling = self._sampling(request, len(tokens))
        decode, reply = self._spelling.decode, Reply(read.form) if request.chat.sorted else None
        if reply and read.form.markers:
            decode = functools.partial(self._spelling.decode_with, self._spelling.hidden_but(read.form.markers))
        fresh = (request.HasField("chat") and not request.chat.continues) or self._senses.encoder_input
        transcript = Transcript(decode, [] if fresh else tokens)
        ends = frozenset() if asked.ignore_eos else self._end_tokens
        rules = rules_for(self._config, len(tokens), sorted(self._end_tokens), own_start=own_start)
        generation = Generation(
            tokens,
            len(tokens),
            sampling,
            self._spelling,
            transcript,
            Stops(sampling.stop),
            ends,
            reply,
            constrain(request, read.form, self._words),
            inputs=inputs,
            rules=rules,
            caller=request.caller,
            request_id=request.id,
            scores=[] if scored else None,
        )
        for token in answered:  # The transcript then holds back just what it did before.
            generation.tokens.append(token)
            if generation.piece(token, Score()).finish_reason:
                raise InvalidRequest("the answer that is to be resumed has already ended")
        return generation

    def _sampling(self, request: GenerateRequest, prompt_length: int) -> Sampling:
        sampling, asked = copy.copy(self._defaults), request.sampling
        if not self._samples and not any(asked.HasField(name) for name in _ASKS_FOR_CHANCE):  # type: ignore[arg-type]
            sampling.temperature = 0
        if not sampling.HasField("seed"):
            sampling.seed = secrets.randbits(63)
        sampling.MergeFrom(asked)
        if request.HasField("resume"):
            sampling.seed = request.resume.seed
        sampling.max_tokens = min(sampling.max_tokens, self._max_context - prompt_length)
        return sampling

    def _read(self, request: GenerateRequest) -> Read:
        senses = self._senses
        has_images = any(part.HasField("image") for message in request.chat.messages for part in message.parts)
        if has_images and not senses.processor:
            why = f": {senses.no_images}" if senses.no_images else ""
            raise InvalidRequest(f"this model takes no images{why}")
        if request.inputs and not senses.inputs:
            raise InvalidRequest(f"this model generates from a prompt alone, and not from {min(request.inputs)[:80]}")
        if (request.text or request.chat.messages) and self._tokenizer is None:
            raise InvalidRequest("this model has no tokenizer; give it token ids")
        inputs = senses.inputs.read(request.inputs) if senses.inputs else {}
        if any(
            len(each) != 1
            for name, each in inputs.items()
            if name.endswith("input_ids") or name == senses.encoder_input
        ):
            raise InvalidRequest("`generate` takes one input at a time; calls that are made together are batched")
        if request.chat.messages and self._chats:
            read = self._chats.read(request)
            return read if senses.processor else dataclasses.replace(read, inputs=inputs)
        if senses.encoder_input or "input_ids" not in inputs:
            return Read(self._tokens(request), inputs)
        if not inputs.pop("attention_mask", torch.ones(1)).all():
            raise InvalidRequest("a prompt has no padding; leave out the masked tokens")
        return Read(inputs.pop("input_ids")[0].tolist(), inputs)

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
        return (tokens if tokens[:1] == [start] else [start, *tokens]), inputs, not tokens

    def _tokens(self, request: GenerateRequest) -> list[int]:
        if not request.text:
            return list(request.token_ids.ids)
        self._check_length(len(request.text))
        special = self._senses.encoder_input in ("", "input_ids")  # The start of an answer has none.
        return list(self._tokenizer.encode(request.text, add_special_tokens=special, verbose=False))

    def _check_length(self, characters: int) -> None:
        if characters > MAX_CHARACTERS_A_TOKEN * self._max_context:
            raise self._too_long(f"{characters} characters")

    def _too_long(self, size: str) -> InvalidRequest:
        return InvalidRequest(
            f"the prompt is too long: {size}, where the context holds {self._max_context} tokens with the answer. "
            "Shorten it, or deploy with a larger --max-context."
        )
