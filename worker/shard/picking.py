"""The last stage's own work: a sampler for each slot, and the checking of guesses."""

import zlib
from collections.abc import Callable

import torch

from tensorherd.v1.inference_pb2 import Score
from tensorherd.v1.shard_pb2 import Step
from tensorherd.worker.engine.backends.copies import Fetched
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
        plain = all(each.is_plain for each in samplers.values()) and not any(
            s.allowed or s.targets for s in step.segments
        )
        if logits.is_cpu or not samplers or not plain:
            fetched = Fetched({"logits": logits})
        else:  # The logits of a large batch would take as long to leave a GPU as to compute.
            top, best = logits.max(dim=-1)
            fetched = Fetched({"best": best.where(top.isfinite(), NOT_FINITE)})
        return lambda: _result(step, samplers, fetched.result())


def _result(step: Step, samplers: dict[int, Sampler], found: dict[str, torch.Tensor]) -> Step:
    result, row, end = Step(incarnation=step.incarnation, number=step.number), 0, 0
    rows = found["best"].numpy() if "best" in found else found["logits"].float().numpy()
    for segment in step.segments:
        end += segment.count
        result.target_scores.extend(
            score(rows[row + at], each, segment.alternatives) for at, each in enumerate(segment.targets)
        )
        row += len(segment.targets)
        if not segment.sample:
            continue
        sampler, position = samplers[segment.slot], segment.start + segment.count - segment.guesses
        for at, guess in enumerate([*step.token_ids[end - segment.guesses : end], None]):
            if segment.passage.HasField("error"):
                result.errors.append(segment.passage.error)
                token = FAILED
            elif rows.ndim == 1:
                token = int(rows[row + at])
            else:
                token = sampler.sample(
                    rows[row + at], position + at, segment.allowed and zlib.decompress(segment.allowed)
                )
            result.sampled.append(token)
            result.scores.append(
                score(rows[row + at], token, sampler.alternatives) if sampler.scores and token >= 0 else Score()
            )
            if token != guess:
                break
        row += 1 + segment.guesses
    return result
