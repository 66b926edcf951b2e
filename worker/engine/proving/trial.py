"""Runs stages of a small model in one process, and compares them with transformers."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig

from tensorherd.collectives.group import Group
from tensorherd.collectives.meeting import Meeting
from tensorherd.errors import UnsupportedModel
from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.v1.link_pb2 import Envelope, Parcel
from tensorherd.v1.model_pb2 import Method, Share, Splitting
from tensorherd.v1.shard_pb2 import PaddedBatch, Step
from tensorherd.weights.checkpoint import Checkpoint, Layout
from tensorherd.weights.folder import Folder
from tensorherd.wire.compression import Compression
from tensorherd.worker.engine.backends.backend import Backend
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.model.architectures import class_of
from tensorherd.worker.engine.model.examples import PADDING, Case, Examples
from tensorherd.worker.engine.model.passes import HIDDEN, extended
from tensorherd.worker.engine.model.relay import Tensors
from tensorherd.worker.engine.model.rope import switch_of
from tensorherd.worker.engine.parcels import padded_inputs, sequence_inputs
from tensorherd.worker.engine.scheduling import scheduler
from tensorherd.worker.engine.stage import Stage

T = TypeVar("T")
TOLERANCE = 2e-4
"""Of the largest value."""
STEP_TOKENS = 13
Rank = tuple[Splitting, Share] | None


def _round(stages: Sequence[Stage], step: Step, tensors: Tensors, group: Group | None) -> Tensors:
    for stage in stages:
        tensors = {name: each.clone() for name, each in stage.run(step, tensors, group).items()}
    for passage in (step.padded.passage, *(segment.passage for segment in step.segments)):
        if passage.HasField("error"):
            raise UnsupportedModel(passage.error.message.removeprefix("the model refuses this input: "))
    return tensors


def generate(stages: Sequence[Stage], cases: Sequence[Case], group: Group | None = None) -> list[torch.Tensor]:
    """Each case's logits from its prompt's end on, with prompts in chunks beside the others' decoding."""
    steps = scheduler.Scheduler(stages[0].limits, 1)
    given = {scheduler.Sequence(c.tokens[: c.prompt], c.prompt, Sampling(), inputs=c.inputs): c for c in cases}
    logits: dict[scheduler.Sequence, list[torch.Tensor]] = {sequence: [] for sequence in given}
    for sequence in given:
        steps.add(sequence)
    while step := steps.next_step():
        rows = _round(stages, step, sequence_inputs(steps.starting(step)), group)["logits"]
        grown = list(steps.complete(Step(sampled=[0] * len(rows))))
        for (sequence, _), row in zip(grown, rows, strict=True):
            logits[sequence].append(row)
            sequence.tokens[-1] = given[sequence].tokens[len(sequence.tokens) - 1]
            if len(sequence.tokens) == len(given[sequence].tokens):
                steps.remove(sequence)
    return [torch.stack(rows) for rows in logits.values()]


def forward(stages: Sequence[Stage], inputs: Tensors, group: Group | None = None) -> Tensors:
    return _round(stages, Step(padded=PaddedBatch()), padded_inputs(inputs), group)


def in_step(ranks: Sequence[Callable[[Group], T]]) -> list[T]:
    """Run the ranks of a group on threads of this process."""

    def post(sender: int, receivers: Iterable[int], parcel: Parcel) -> None:
        for receiver in receivers:
            meetings[receiver].take(sender, Envelope.FromString(parcel.header), parcel)

    def run(rank: int) -> T:
        try:
            return ranks[rank](Group(meetings[rank], Compression("none")))
        except Exception as error:
            errors.append(error)
            for meeting in meetings:
                meeting.end()
            raise errors[0] from None

    size, errors = len(ranks), list[Exception]()
    meetings = [Meeting(1, rank, size, functools.partial(post, rank), math.inf) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    if not found.numel():
        return 0
    same_infinity = (found == expected) & expected.isinf()
    found, expected = (each.double().masked_fill(same_infinity, 0) for each in (found, expected))
    return float(((found - expected).abs().max() / expected.abs().max().clamp(min=1e-6)).nan_to_num(math.inf))


class Trial:
    """A model that has been saved, and what transformers makes of it. It raises if transformers cannot run it."""

    def __init__(self, config: PreTrainedConfig, method: Method, examples: Examples, folder: Path) -> None:
        self.config, self.examples, self._source = config, examples, Checkpoint(Layout(Folder(folder, "the miniature")))
        self._reference = class_of(config, method).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self._cases = [] if method.decoding == Method.NONE else examples.cases(self._reference, method)
        self._logits = list(map(self._expected_logits, self._cases))
        self._inputs = examples.inputs(self._reference)
        self._outputs = self._expected(self._inputs)
        if not all(each.isfinite().any() for each in (*self._logits, *self._outputs.values())):
            raise UnsupportedModel("transformers itself gives no finite output for it")

    def stages(self, method: Method, bounds: Sequence[int], backend: Backend, rank: Rank = None) -> list[Stage]:
        context = max((len(case.tokens) for case in self._cases), default=1) + 1
        limits = Limits(STEP_TOKENS, 4, context, 4 * (context + 32))
        spans = itertools.starmap(range, itertools.pairwise(bounds))
        stages = [Stage(self.config, method, self.examples, layers, backend, limits, rank) for layers in spans]
        for stage in stages:
            stage.load(self._source)
        return stages

    def check_generation(self, ranks: Sequence[Sequence[Stage]]) -> None:
        if self._cases:
            found = self._run(generate, ranks, self._cases)
            _require(max(map(difference, found, self._logits)))

    def check_forward(self, ranks: Sequence[Sequence[Stage]]) -> None:
        found = self._run(forward, ranks, self._inputs)
        _require(max(difference(self._seen(found[name]), self._seen(each)) for name, each in self._outputs.items()))

    def is_rowwise(self) -> bool:
        """Whether an input's outputs are the same without the rest of its batch."""
        alone = self._expected({name: each[:1] for name, each in self._inputs.items()})
        return all(
            each.ndim and len(each) == 2 and difference(alone[k], each[:1]) <= TOLERANCE
            for k, each in self._outputs.items()
        )

    def ignores_padding(self) -> bool:
        if self._inputs.keys() != {"input_ids", "attention_mask"} or HIDDEN not in self._outputs:
            return False
        short = self._expected({name: each[1:, :-PADDING] for name, each in self._inputs.items()})
        return difference(short[HIDDEN], self._outputs[HIDDEN][1:, :-PADDING]) <= TOLERANCE

    def _run(self, function: Callable[..., T], ranks: Sequence[Sequence[Stage]], given: Any) -> T:
        runs = [functools.partial(function, stages, given) for stages in ranks]
        return in_step(runs)[0] if len(runs) > 1 else runs[0]()

    def _seen(self, output: torch.Tensor) -> torch.Tensor:
        """What stands at the padding differs between transformers' own kinds of attention."""
        mask = self._inputs.get("attention_mask")
        return output[mask.bool()] if mask is not None and output.shape[:2] == mask.shape else output

    def _expected(self, inputs: Tensors) -> Tensors:
        found: dict[str, Any] = {}
        keep = self._reference.base_model.register_forward_hook(
            lambda _, __, out: found.update({HIDDEN: getattr(out, HIDDEN, None)})
        )
        with keep, torch.no_grad():
            options = {"use_cache": False} if self._cases else {}
            found |= self._reference(
                **{name: each.clone() for name, each in inputs.items()}, **options, return_dict=True
            )
        return {name: each for name, each in found.items() if torch.is_tensor(each)}

    def _expected_logits(self, case: Case) -> torch.Tensor:
        def logits(length: int) -> torch.Tensor:
            ids, encodes = torch.tensor([case.tokens[:length]]), self.config.is_encoder_decoder
            inputs = (
                case.inputs | {"decoder_input_ids": ids}
                if encodes
                else extended(case.inputs, length) | {"input_ids": ids}
            )
            return self._expected(inputs)["logits"][0]

        if switch_of(self.config):
            return torch.stack([logits(length)[-1] for length in range(case.prompt, len(case.tokens))])
        return logits(len(case.tokens))[case.prompt - 1 : -1]


def _require(error: float) -> None:
    if not error <= TOLERANCE:
        raise UnsupportedModel(f"a miniature of it differs from transformers by {error:.1e}")
