"""Reads requests for `forward` and `embed`, and cuts them into rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tensorherd.errors import InvalidRequest
from tensorherd.sizes import PASS_TOKENS
from tensorherd.v1.inference_pb2 import GenerateRequest, Text
from tensorherd.v1.model_pb2 import Method
from tensorherd.worker.engine.model.relay import Tensors
from tensorherd.worker.engine.pooling import Pooling
from tensorherd.worker.engine.requests.inputs import Inputs
from tensorherd.worker.engine.requests.prompts import MAX_CHARACTERS_A_TOKEN


@dataclass(eq=False)
class Task:
    """One request."""

    works: list["Work"] = field(default_factory=list)
    rows_left: int = 0
    is_check: bool = False
    uncounted: int = 0
    """Tokens or patches that no piece has reported yet."""


@dataclass(frozen=True, eq=False)
class Work:
    """Some rows of a task. Without `rows`, its batch cannot be taken apart."""

    task: Task
    inputs: Tensors
    rows: Sequence[int]
    length: int
    """The tokens or patches of each row."""
    pooled: bool = False
    alone: bool = False

    def split(self, count: int) -> list["Work"]:
        runs = (slice(at, at + count) for at in range(0, len(self.rows), count))
        return [replace(self, inputs={k: v[run] for k, v in self.inputs.items()}, rows=self.rows[run]) for run in runs]


class Tasks:
    """Reads requests. `positions` are those of the example of a model that takes no text."""

    def __init__(
        self, method: Method, inputs: Inputs, tokenizer: Any, pooling: Pooling, positions: int, max_context: int
    ) -> None:
        self._method, self._inputs, self._tokenizer, self._pooling = method, inputs, tokenizer, pooling
        self._positions, self._max_context, self._checked = positions, max_context, False
        self.padding = getattr(tokenizer, "pad_token_id", None) or 0

    def begin(self, request: GenerateRequest) -> Task:
        task = Task(is_check=request.task == GenerateRequest.CHECK)
        if task.is_check:  # A real pass may take seconds, so only the first is one.
            example = {} if self._checked else {name: each[:1] for name, each in self._inputs.example.items()}
            task.works, self._checked = [Work(task, example, (), PASS_TOKENS)], True
        elif self._method.no_forward:
            raise InvalidRequest(
                f"this model can only generate, since its forward pass is not proved: {self._method.no_forward}"
            )
        elif request.task == GenerateRequest.EMBED:
            task.works = self._embed(task, request.texts)
        else:
            task.works = self._forward(task, request)
        task.rows_left = sum(len(work.rows) or 1 for work in task.works)
        task.uncounted = sum((len(work.rows) or 1) * work.length for work in task.works)
        return task

    def _forward(self, task: Task, request: GenerateRequest) -> list[Work]:
        inputs = self._inputs.read(request.inputs)
        self._inputs.require(inputs)
        main, like = next((inputs[name], each) for name, each in self._inputs.example.items() if name in inputs)
        frames = self._positions * main[0].numel() // like[0].numel() + 1  # Or patches, going by the example's.
        length = frames if main.is_floating_point() else main.shape[1]
        if length > max(self._positions, self._max_context) + 1:
            raise InvalidRequest(
                f"an input of the shape {list(main.shape)} has about {length} frames or patches, where the context "
                f"holds {self._max_context}. Cut it up, or deploy with a larger --max-context."
            )
        row_counts = {len(inputs[name]) for name in inputs.keys() & self._inputs.example.keys()}
        if len(row_counts) > 1 and self._method.rowwise:
            sizes = ", ".join(f"{name} has {len(each)}" for name, each in sorted(inputs.items()))
            raise InvalidRequest(f"the inputs must have as many rows each: {sizes}")
        if not self._method.rowwise or any(len(each) != len(main) for each in inputs.values()):
            return [Work(task, inputs, (), length)]
        return Work(task, inputs, range(len(main)), length).split(max(PASS_TOKENS // length, 1))

    def _embed(self, task: Task, texts: Sequence[Text]) -> list[Work]:
        if self._inputs.example.keys() - {"attention_mask"} != {"input_ids"}:
            raise InvalidRequest("this model does not embed text; give its own inputs to `forward`")
        rows = sorted(enumerate(self._tokens(texts)), key=lambda row: -len(row[1]))
        works = []
        for length, alike in itertools.groupby(rows, lambda row: len(row[1])):
            numbers, ids = zip(*alike, strict=True)
            inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.ones(len(ids), length, dtype=torch.int64)}
            at_once = max(PASS_TOKENS // length, 1) if self._method.rowwise else 1
            works += Work(task, inputs, numbers, length, pooled=True).split(at_once)
        return works

    def _tokens(self, texts: Sequence[Text]) -> list[list[int]]:
        """Only a model made for embedding says where its texts are cut off."""
        pooling, plain = self._pooling, [each.text for each in texts if not each.HasField("token_ids")]
        if not texts:
            raise InvalidRequest("there is no text to embed")
        if plain and self._tokenizer is None:
            raise InvalidRequest("this model has no tokenizer; give it token ids")
        most = min(
            pooling.max_tokens or getattr(self._tokenizer, "model_max_length", self._max_context), self._max_context
        )
        plain = [text[: MAX_CHARACTERS_A_TOKEN * (most + 1)] for text in plain]
        made = iter(self._encode(plain, most if pooling.is_declared else self._max_context + 1) if plain else ())
        rows = [list(each.token_ids.ids) if each.HasField("token_ids") else next(made) for each in texts]
        if not 0 < min(map(len, rows)) <= max(map(len, rows)) <= self._max_context:
            raise InvalidRequest(f"each text needs 1 to {self._max_context} tokens")
        if not 0 <= min(map(min, rows)) <= max(map(max, rows)) < self._inputs.vocabulary:
            raise InvalidRequest(
                f"a token id is out of range: this model's are 0 to {self._inputs.vocabulary - 1}. "
                "LangChain sends those of another tokenizer, unless check_embedding_ctx_length is False."
            )
        return rows

    def _encode(self, texts: list[str], most: int) -> list[list[int]]:
        """A text that is cut off keeps the end of the chat template, whose last token may be the one that is pooled."""
        prompt = self._pooling.prompt
        if not self._pooling.is_chat:
            texts = [(prompt + text).lower() if self._pooling.lowers else prompt + text for text in texts]
            return list(self._tokenizer(texts, truncation=True, max_length=most)["input_ids"])
        system = [{"role": "system", "content": prompt}] if prompt else []
        chats = [[*system, {"role": "user", "content": text}] for text in ("a", "b", *texts)]
        first, second, *rows = self._tokenizer.apply_chat_template(chats, return_dict=False)
        endings = (first[at:] for at in range(len(first)))
        end: list[int] = next((each for each in endings if second[-len(each) :] == each), [])
        return [row if len(row) <= most else row[: most - len(end)] + end for row in rows]
