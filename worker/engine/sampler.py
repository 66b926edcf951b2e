"""Picks tokens from logits. Randomness is a function of the seed, the position and the token, so it has no state."""

import math
from collections import Counter
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from tensorherd.sampling import has_penalty
from tensorherd.v1.inference_pb2 import Score
from tensorherd.v1.shard_pb2 import Rule, SamplerSetup

Floats = NDArray[np.float32]
NOT_FINITE, FAILED = -1, -2
STRIDE, FIRST_FACTOR, SECOND_FACTOR = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
COLDEST = 1e-20


@numba.njit("uint64(uint64, int64)", cache=True)  # type: ignore[untyped-decorator]
def _mix(state: Any, counter: Any) -> Any:
    """SplitMix64."""
    z = state + np.uint64(counter + 1) * STRIDE
    z = (z ^ (z >> np.uint64(30))) * FIRST_FACTOR
    z = (z ^ (z >> np.uint64(27))) * SECOND_FACTOR
    return z ^ (z >> np.uint64(31))


@numba.njit("int64(int64, int64)", cache=True)  # type: ignore[untyped-decorator]
def race_state(seed: Any, position: Any) -> Any:
    return np.int64(_mix(_mix(np.uint64(seed), 0), position))


@numba.njit("int64(float32[::1], float32, int64, int64)", cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _race(weights: Any, floor: Any, seed: Any, position: Any) -> int:
    """Each token draws an exponential waiting time at the rate of its weight, and the first to arrive wins.

    Unlike a walk along the cumulative sum, a rounding error in one logit rarely changes the winner.
    """
    state = np.uint64(race_state(seed, position))
    winner, best = 0, 0.0
    for token in range(len(weights)):
        uniform = (np.float64(np.int64(_mix(state, token) >> np.uint64(12))) + 0.5) * 2.0**-52
        # The time is at least `uniform`, which spares nearly every logarithm.
        if weights[token] > best * uniform and weights[token] >= floor:
            speed = weights[token] / -math.log1p(-uniform)
            if speed > best:
                winner, best = token, speed
    return winner


@numba.njit("float32[::1](float32[::1], float64, float64[::1])", cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _borderline(weights: Any, share: float, missing: Any) -> Any:
    """Of weights from 0 to 1, the few among which the heaviest come to `share` of all; and what those must add."""
    bins, masses = weights.view(np.int32), np.zeros(2**11)
    for token in range(len(weights)):
        masses[bins[token] >> 19 & 2047] += weights[token]
    missing[0], border, lowest = share * masses.sum(), len(masses) - 1, np.flatnonzero(masses)[0]
    while border > lowest and masses[border] < missing[0]:
        missing[0], border = missing[0] - masses[border], border - 1
    found, count = np.empty_like(weights), 0
    for token in range(len(weights)):
        found[count] = weights[token]
        count += bins[token] >> 19 == border
    return found[:count]


def score(logits: Floats, token: int, alternatives: int) -> Score:
    """By the model's own odds, with the likeliest tokens first."""
    top = logits.max()
    total = math.log(np.exp(logits - top).sum())
    count = min(alternatives, len(logits))
    best = sorted(np.argpartition(logits, -count)[-count:].tolist(), key=lambda at: (-logits[at], at)) if count else []
    made = [Score(token_id=each, logprob=float(logits[each] - top) - total) for each in (token, *best)]
    made[0].top.extend(made[1:])
    return made[0]


class Sampler:
    """For one sequence. Penalties, temperature, top-k, top-p and min-p apply in that order, as in transformers."""

    def __init__(self, setup: SamplerSetup) -> None:
        self.sampling = setup.sampling
        self._penalises = has_penalty(setup.sampling)
        self._rules, bias = list(setup.rules), dict(setup.sampling.logit_bias)
        self._biased, self._biases = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
        self.scores = setup.sampling.logprobs or setup.sampling.HasField("top_logprobs")
        self.alternatives = setup.sampling.top_logprobs
        self._tokens = [*setup.prompt, *setup.answer]
        self._seen, self._answered = {*setup.prompt, *setup.answer}, Counter(setup.answer)

    @property
    def is_plain(self) -> bool:
        """A token depends on nothing but its logits and its position, and is all that is wanted of them."""
        return not (self.scores or self._penalises or self._rules or len(self._biases))

    def sample(self, logits: Floats, position: int, allowed: bytes = b"") -> int:
        """The token for `position`. `allowed` has a bit for each that it may be."""
        if not np.isfinite(logits.max()):
            return NOT_FINITE
        scores = self._penalised(logits) if self._penalises else logits
        for rule in self._rules:
            if tokens := self._ruled(rule, position):
                listed = np.isin(np.arange(len(scores)), tokens, kind="table")
                scores = np.where(listed == rule.only, np.maximum(scores, -1e30), -np.inf)
        if len(self._biases):
            scores = scores.copy()
            scores[self._biased] += self._biases
        if allowed:
            bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(scores), bitorder="little")
            scores = np.where(bits, np.maximum(scores, -1e30), -np.inf)
        token = self._draw(scores, position) if self.sampling.temperature else int(scores.argmax())
        self._tokens.append(token)
        if self._penalises:
            self._seen.add(token)
            self._answered[token] += 1
        return token

    def _ruled(self, rule: Rule, position: int) -> list[int]:
        tokens, size = self._tokens, rule.repeating - 1
        if rule.repeating:
            end = tokens[len(tokens) - size :]
            return [tokens[at + size] for at in range(len(tokens) - size) if tokens[at : at + size] == end]
        holds = rule.position in (0, position) and not 0 < rule.before <= position
        return list(rule.token_ids) if holds and tokens[len(tokens) - len(rule.after) :] == list(rule.after) else []

    def _penalised(self, logits: Floats) -> Floats:
        sampling, scores = self.sampling, logits.copy()
        if penalty := sampling.repetition_penalty:
            seen = np.fromiter(self._seen, np.int64)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        counts = np.fromiter(self._answered.values(), np.float32)
        scores[np.fromiter(self._answered, np.int64)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        return scores

    def _draw(self, scores: Floats, position: int) -> int:
        sampling = self.sampling
        weights = np.exp((scores - scores.max()) / np.float32(max(sampling.temperature, COLDEST)))
        kept, floor = weights, np.float32(0)
        if 0 < sampling.top_k < len(weights):
            kept = np.partition(weights, -sampling.top_k)[-sampling.top_k :]
            floor = kept[0]
        if 0 < sampling.top_p < 1:
            ranked = np.sort(_borderline(kept, sampling.top_p, missing := np.zeros(1)))[::-1]
            reached = np.searchsorted(ranked.cumsum(dtype=np.float64), missing[0])
            floor = ranked[min(int(reached), len(ranked) - 1)]
        return int(_race(weights, max(floor, np.float32(sampling.min_p)), sampling.seed, position))
