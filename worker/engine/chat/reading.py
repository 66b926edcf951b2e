"""A chat's tokens and inputs, with what reads and constrains its answer."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorherd.errors import InvalidRequest
from tensorherd.jsontext import check_values, parse_object
from tensorherd.v1.inference_pb2 import Chat, GenerateRequest, Part
from tensorherd.worker.engine.chat.dialects import HARMONY, HERMES, PLAIN
from tensorherd.worker.engine.chat.grammars import Constraint, Vocabulary
from tensorherd.worker.engine.chat.replies import Form, Mode
from tensorherd.worker.engine.chat.templates import PICTURED, Conversation, Template
from tensorherd.worker.engine.model.media import decode_images, see
from tensorherd.worker.engine.model.relay import Tensors

_TAIL_TOKENS = 8
_HARMONY_FINAL = "<|channel|>final<|message|>"


@dataclass(frozen=True)
class Read:
    tokens: list[int]
    inputs: Tensors
    form: Form = dataclasses.field(default_factory=Form)


class Chats:
    """`check` refuses text of a length that cannot fit."""

    def __init__(self, tokenizer: Any, processor: Any, vocabulary: Vocabulary, check: Callable[[int], None]) -> None:
        self._tokenizer, self._processor, self._vocabulary, self._check = tokenizer, processor, vocabulary, check
        self._template = Template(processor or tokenizer, tokenizer)

    def read(self, request: GenerateRequest) -> Read:
        chat, inputs = request.chat, dict[str, Any]()
        texts = (text for each in chat.messages for text in (each.content, *(part.text for part in each.parts)))
        calls = (call.arguments for each in chat.messages for call in each.tool_calls)
        structured = "".join((*chat.tools, *calls, chat.template_options))
        self._check(sum(map(len, texts)) + len(structured))
        check_values(structured.encode(), "the JSON of the tools, calls and options", InvalidRequest)
        conversation = self._template.conversation(chat)
        if self._processor:
            tokens, inputs = self._look(chat, conversation)
        else:
            self._check(len(text := self._template.render(conversation)))
            tokens = self._encode(text)
        form = self._template.form(chat, conversation, self._tokenizer.decode(tokens[-_TAIL_TOKENS:]))
        if chat.must_call or request.json_schema:
            if chat.continues:
                raise InvalidRequest("continue_final_message cannot be honoured with a schema or a forced call")
            end, form = self._for_grammar(form, wants_thought=self._template.is_asked_to_think(conversation))
            tokens += self._encode(end)
        return Read(tokens, inputs, form)

    def _for_grammar(self, form: Form, *, wants_thought: bool) -> tuple[str, Form]:
        """A grammar starts where the prompt ends, or after one known token. Also return what the prompt needs."""
        opener, closer = form.thinking or ("", "")
        opened = form.first is Mode.THOUGHT
        thinks = (opened or wants_thought) and bool(closer) and self._vocabulary.token(closer) is not None
        end = _HARMONY_FINAL if form.first is Mode.HEADER else opener * (not opened) if thinks else closer * opened
        marked = dataclasses.replace(PLAIN, opener=(form.dialect and form.dialect.opener) or HERMES.opener, bare="")
        return end, dataclasses.replace(form, dialect=marked, first=Mode.THOUGHT if thinks else Mode.TEXT)

    def _encode(self, text: str) -> list[int]:
        """A template writes its own special tokens."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _look(self, chat: Chat, conversation: Conversation) -> tuple[list[int], Tensors]:
        images = iter(
            decode_images([part.image for each in chat.messages for part in each.parts if part.HasField("image")])
        )
        pictured = iter([each.parts for each in chat.messages if any(part.HasField("image") for part in each.parts)])
        for message in conversation.messages:
            parts, text = next(pictured) if message.pop(PICTURED, False) else [], message["content"]
            added = text[sum(len(part.text) for part in parts) :]
            message["content"] = [
                {"type": "image", "image": next(images)}
                if part.HasField("image")
                else {"type": "text", "text": part.text}
                for part in (*parts, *[Part(text=added)] * (bool(added) or not parts))
            ]
        try:
            tokens, inputs = see(self._processor, conversation.messages, **conversation.options)
        except Exception as error:
            raise InvalidRequest(f"the model's processor refuses these messages: {error}") from None
        return tokens, inputs if any(each.is_floating_point() for each in inputs.values()) else {}


def constrain(request: GenerateRequest, form: Form, vocabulary: Vocabulary) -> Constraint | None:
    chat, schema = request.chat, None
    budget = chat.reasoning_budget if 0 < chat.reasoning_budget < request.sampling.max_tokens else 0
    if budget and (form.dialect is HARMONY or (form.thinking and None in map(vocabulary.token, form.thinking))):
        raise InvalidRequest("budget_tokens cannot be honoured: this model's reasoning does not end with one token")
    if not (request.json_schema or chat.must_call or chat.strict or (budget and form.thinking)):
        return None
    if request.sampling.ignore_eos or ((chat.must_call or chat.strict) and not chat.tools):
        raise InvalidRequest("an answer that is constrained must be able to end, and a call needs a tool")
    if request.json_schema:
        schema = parse_object(request.json_schema.encode(), "the JSON schema", InvalidRequest)
    return Constraint(vocabulary, form, schema, chat, budget)
