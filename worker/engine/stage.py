"""Consecutive layers of a model on one device.

A stage is transformers' own model, built on the meta device, with only its own layers loaded. Its linears, embeddings
and experts are taken over by a backend. In a flat batch so is attention, and a recurrent mixer runs for each sequence
on its own state. Other passes use transformers' attention and caches, and go round the same ring.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping

import torch
from transformers import PreTrainedConfig

from tensorherd.collectives.group import Group
from tensorherd.errors import InvalidRequest, Overloaded, TensorherdError, Unavailable
from tensorherd.specs import MAX_OUTPUT_BYTES
from tensorherd.units import format_size
from tensorherd.v1.model_pb2 import Method, Share, Splitting
from tensorherd.v1.shard_pb2 import PaddedBatch, Passage, Segment, Step
from tensorherd.weights.source import Source
from tensorherd.wire.status import to_message
from tensorherd.worker.engine.backends.backend import Backend
from tensorherd.worker.engine.flat import Flat
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.loading import Keeping, Loader
from tensorherd.worker.engine.model.examples import Examples
from tensorherd.worker.engine.model.passes import HIDDEN, Passes, Progress
from tensorherd.worker.engine.model.relay import Relay, Tensors
from tensorherd.worker.engine.model.survey import Survey
from tensorherd.worker.engine.parcels import PADDED, inputs_of, of_slot, padded_inputs, prefixed, under
from tensorherd.worker.engine.pooling import Pooling
from tensorherd.worker.engine.splitting import keep_share

log = logging.getLogger(__name__)


def _rows(segment: Segment) -> int:
    """Of logits."""
    return len(segment.targets) + (1 + segment.guesses if segment.sample else 0)


class Stage:
    """The whole model, hollow but for `layers`."""

    def __init__(
        self,
        config: PreTrainedConfig,
        method: Method,
        examples: Examples,
        layers: range,
        backend: Backend,
        limits: Limits,
        rank: tuple[Splitting, Share] | None = None,
    ) -> None:
        survey = Survey(config, method, examples, backend.device, backend.dtype)
        self.model, self._layers, self._backend = survey.model, layers, backend
        if rank:
            keep_share(survey, *rank)
        self.is_last, self.positions = layers.stop == self.model.count, survey.positions
        self.limits = limits
        self.flat = None
        if self.model.is_flat:
            self.limits = dataclasses.replace(
                limits,
                window=survey.window,
                rope_switch=self.model.rope_switch,
                rewinds=not any(self.model.recurrences.values()),
            )
            self.flat = Flat(survey, layers, backend, self.limits)
        self._passes, self._sequences = Passes(self.model), dict[int, Progress]()

    def load(
        self, source: Source, keeping: Keeping | None = None, show: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        ends = ["embedding"] if self._layers.start == 0 else []
        if self.is_last:
            ends.append("head")
        names = [name for unit in (*ends, "shared", *self._layers) for name in self.model.units[unit]]
        Loader(self.model, source, self._backend, keeping or Keeping()).load(names, show)
        self.pooling = Pooling(source, generates=self.model.method.decoding != Method.NONE)

    def run(self, step: Step, incoming: Mapping[str, torch.Tensor], group: Group | None = None) -> Tensors:
        """Return what the next stage needs, which lasts until the next step, and note the rest in `step`.

        The last stage returns "logits" [samples, vocabulary], or a padded batch's outputs. All the tensor ranks run
        the same step, and only the first gets those.
        """
        for slot in step.dropped:
            self._sequences.pop(slot, None)
        for segment in step.segments if log.isEnabledFor(logging.DEBUG) else ():
            if segment.request_id:
                log.debug("request=%s enters layers %d-%d", segment.request_id, self._layers[0], self._layers[-1])
        if step.HasField("padded"):
            return self._run_padded(step.padded, incoming, group)
        if self.flat and not any(segment.apart for segment in step.segments):
            return self.flat.run(step, incoming, group)
        return self._run_mixed(step, incoming, group)

    def _run_mixed(self, step: Step, incoming: Mapping[str, torch.Tensor], group: Group | None) -> Tensors:
        """Some sequences run by themselves, and any others as one flat batch."""
        together, tokens = Step(), iter(step.token_ids)
        outputs, rows = dict[str, torch.Tensor](), dict[int, torch.Tensor]()
        for segment in step.segments:
            own = [next(tokens) for _ in range(segment.count)]
            if self.flat and not segment.apart:
                together.segments.append(segment)
                together.token_ids.extend(own)
            elif (logits := self._run_apart(segment, own, incoming, outputs, group)) is not None:
                rows[segment.slot] = logits[None]
        if self.flat and together.segments:
            outputs |= self.flat.run(together, incoming, group)
            if self.is_last:
                parts = outputs["logits"].split([_rows(each) for each in together.segments])
                rows |= zip((each.slot for each in together.segments), parts, strict=True)
        if not self.is_last:
            return outputs
        width = next((each.shape[1] for each in rows.values()), 1)
        blank = torch.zeros(1, width, device=self._backend.device)  # For a sequence that has failed.
        return {"logits": torch.cat([rows.get(each.slot, blank)[: _rows(each)] for each in step.segments])}

    def _run_apart(
        self,
        segment: Segment,
        tokens: list[int],
        incoming: Mapping[str, torch.Tensor],
        outputs: Tensors,
        group: Group | None,
    ) -> torch.Tensor | None:
        owner = of_slot(segment.slot)
        if segment.start == 0:
            inputs = under(inputs_of(owner), incoming)
            self._sequences[segment.slot] = Progress([], inputs)
            outputs |= prefixed(inputs_of(owner), inputs)
        progress, passage, logits = self._sequences[segment.slot], segment.passage, None
        progress.tokens += tokens
        if progress.error:
            passage.error.CopyFrom(progress.error)
        chunks = self.model.method.decoding == Method.CHUNKED and not progress.inputs
        if (segment.sample or chunks) and not passage.HasField("error"):
            with self._relayed(passage, owner, incoming, outputs) as relay:
                logits = self._passes.advance(progress, relay, group)
        progress.error = passage.error if passage.HasField("error") else None
        return logits

    def _run_padded(self, batch: PaddedBatch, incoming: Mapping[str, torch.Tensor], group: Group | None) -> Tensors:
        inputs, found = under(inputs_of(PADDED), incoming), dict[str, torch.Tensor]()
        outputs = padded_inputs(inputs)
        if inputs and not batch.passage.HasField("error"):
            with self._relayed(batch.passage, PADDED, incoming, outputs) as relay:
                made = self._passes.forward(inputs, relay, group, hidden=batch.pooled)
                if batch.pooled and self.is_last:
                    made = {"embeddings": self.pooling(made[HIDDEN], inputs["attention_mask"])}
                if (size := sum(each.nbytes for each in made.values())) > MAX_OUTPUT_BYTES:
                    limit = format_size(MAX_OUTPUT_BYTES)
                    raise InvalidRequest(f"one input's outputs take {format_size(size)}, where the limit is {limit}")
                found = made
        return found if self.is_last else outputs

    @contextlib.contextmanager
    def _relayed(
        self, passage: Passage, prefix: str, incoming: Mapping[str, torch.Tensor], outputs: Tensors
    ) -> Iterator[Relay]:
        """What the model raises is taken for its opinion of the input, and fails that request alone."""
        relay = Relay(self._layers, self.model.count, self.model.last_use, self.model.device)
        relay.unpack(passage.outline, under(prefix, incoming))
        try:
            yield relay
        except (Unavailable, torch.AcceleratorError):
            raise
        except (torch.OutOfMemoryError, MemoryError):
            passage.error.CopyFrom(to_message(Overloaded("a stage has too little memory for this input")))
        except Exception as error:
            log.debug("the model refuses an input", exc_info=True)
            refusal = InvalidRequest(f"the model refuses this input: {type(error).__name__}: {error}")
            passage.error.CopyFrom(to_message(error if isinstance(error, TensorherdError) else refusal))
        else:
            passage.outline, tensors = relay.pack()
            outputs |= prefixed(prefix, tensors)
