"""The last stage's own work: a sampler for each slot, and the checking of guesses."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from tensorherd.v1.inference_pb2 import Score
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.copies import HostCopies
from tensorherd.worker.engine.sampler import FAILED, NOT_FINITE, Sampler, score


class Picker:
    def __init__(self) -> None:
        self._samplers: dict[int, Sampler] = {}

    def begin(self, step: Step, logits: torch.Tensor) -> Callable[[], Step]:
        """Return what makes the step's result, on any thread. logits [samples, vocabulary] may be reused at once."""
        for slot in step.dropped:
            self._samplers.pop(slot, None)
        self._samplers |= {each.slot: Sampler(each.setup) for each in step.segments if each.HasField("setup")}
        samplers = {each.slot: self._samplers[each.slot] for each in step.segments if each.sample}
        needs_logits = any(each.allowed or each.targets for each in step.segments)
        plain = not needs_logits and all(each.is_plain for each in samplers.values())
        if logits.is_cpu or not samplers or not plain:
            fetched = HostCopies({"logits": logits})
        else:  # The logits of a large batch would take as long to leave a GPU as to compute.
            top, best = logits.max(dim=-1)
            fetched = HostCopies({"best": best.where(top.isfinite(), NOT_FINITE)})
        return lambda: _result(step, samplers, fetched.result())


def _result(step: Step, samplers: dict[int, Sampler], found: dict[str, torch.Tensor]) -> Step:
    result, row, end = Step(incarnation=step.incarnation, number=step.number), 0, 0
    rows = found["best"].numpy() if "best" in found else found["logits"].float().numpy()
    for segment in step.segments:
        end += segment.count
        for target in segment.targets:
            result.target_scores.append(score(rows[row], target, segment.alternatives))
            row += 1
        if segment.sample:
            _pick(result, segment, samplers[segment.slot], rows[row:], step.token_ids[end - segment.guesses : end])
            row += 1 + segment.guesses
    return result


def _pick(result: Step, segment: Segment, sampler: Sampler, rows: NDArray[Any], guesses: Sequence[int]) -> None:
    """Add a token, and one more for each guess that was right. `rows` are logits, or the tokens that a GPU picked."""
    position = segment.start + segment.count - segment.guesses
    allowed = zlib.decompress(segment.allowed) if segment.allowed else b""
    for at, guess in enumerate([*guesses, None]):
        if segment.passage.HasField("error"):
            result.errors.append(segment.passage.error)
            token = FAILED
        elif rows.ndim == 1:
            token = int(rows[at])
        else:
            token = sampler.sample(rows[at], position + at, allowed)
        result.sampled.append(token)
        result.scores.append(score(rows[at], token, sampler.alternatives) if sampler.scores and token >= 0 else Score())
        if token != guess:
            break
