"""The last stage's own work: a sampler for each slot, and the checking of guesses."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tensorherd.v1.inference_pb2 import Sampling, Score
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.copies import HostCopies
from tensorherd.worker.engine.drawing import draw
from tensorherd.worker.engine.sampler import FAILED, Sampler, score

_UNUSED = (Sampling(), 0)


class Picker:
    def __init__(self, *, on_device: bool) -> None:
        self._samplers, self._on_device = dict[int, Sampler](), on_device

    def begin(self, step: Step, logits: torch.Tensor) -> Callable[[], Step]:
        """Return what makes the step's result, on any thread. logits [samples, vocabulary] may be reused at once."""
        for slot in step.dropped:
            self._samplers.pop(slot, None)
        self._samplers |= {each.slot: Sampler(each.setup) for each in step.segments if each.HasField("setup")}
        samplers = {each.slot: self._samplers[each.slot] for each in step.segments if each.sample}
        asked = list(_plain_draws(step, samplers)) if self._on_device else []
        if not any(asked):
            whole = HostCopies({"logits": logits})
            return lambda: _result(step, samplers, list(whole.result()["logits"].float().numpy()))
        others = torch.cat([logits[:0], *(logits[at : at + 1] for at, each in enumerate(asked) if not each)])
        fetched = HostCopies({"tokens": draw(logits, [each or _UNUSED for each in asked]), "logits": others})

        def finish() -> Step:
            found = fetched.result()
            rows, tokens = iter(found["logits"].float().numpy()), zip(found["tokens"].tolist(), asked, strict=True)
            return _result(step, samplers, [token if plain else next(rows) for token, plain in tokens])

        return finish


def _first_position(segment: Segment) -> int:
    return segment.start + segment.count - segment.guesses


def _plain_draws(step: Step, samplers: dict[int, Sampler]) -> Iterator[tuple[Sampling, int] | None]:
    """For each row of logits, how the device may draw its token, or None if the host needs the row."""
    for segment in step.segments:
        yield from (None for _ in segment.targets)
        if segment.sample:
            sampler, first = samplers[segment.slot], _first_position(segment)
            plain = sampler.is_plain and not segment.allowed
            yield from ((sampler.sampling, first + at) if plain else None for at in range(1 + segment.guesses))


def _result(step: Step, samplers: dict[int, Sampler], rows: Sequence[Any]) -> Step:
    """Each of `rows` is logits, or the token that the device has drawn from them."""
    result, row, end = Step(incarnation=step.incarnation, number=step.number), 0, 0
    for segment in step.segments:
        end += segment.count
        for target in segment.targets:
            result.target_scores.append(score(rows[row], target, segment.alternatives))
            row += 1
        if segment.sample:
            own, row = rows[row : row + 1 + segment.guesses], row + 1 + segment.guesses
            _pick(result, segment, samplers[segment.slot], own, step.token_ids[end - segment.guesses : end])
    return result


def _pick(result: Step, segment: Segment, sampler: Sampler, rows: Sequence[Any], guesses: Sequence[int]) -> None:
    """Add a token, and one more for each guess that was right."""
    allowed = zlib.decompress(segment.allowed) if segment.allowed else b""
    for position, (row, guess) in enumerate(zip(rows, [*guesses, None], strict=True), _first_position(segment)):
        if segment.passage.HasField("error"):
            result.errors.append(segment.passage.error)
            token = FAILED
        else:
            token = row if isinstance(row, int) else sampler.sample(row, position, allowed)
        result.sampled.append(token)
        result.scores.append(score(row, token, sampler.alternatives) if sampler.scores and token >= 0 else Score())
        if token != guess:
            break
