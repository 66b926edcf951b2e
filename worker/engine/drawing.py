"""What a plain `Sampler` does, for many rows at once on a GPU. Its host would take ten times the step for them."""

from collections.abc import Sequence

import numpy as np
import torch

from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.worker.engine import sampler
from tensorherd.worker.engine.backends.copies import staged

DRAWN_VALUES = 2**22
"""Logits that are raced at once."""


def draw(logits: torch.Tensor, asked: Sequence[tuple[Sampling, int]]) -> torch.Tensor:
    """A token for each row of logits [rows, vocabulary], given its options and position. The host does not wait."""
    top, tokens = logits.max(dim=-1)
    step = max(DRAWN_VALUES // logits.shape[1], 1)
    for rows in (slice(at, at + step) for at in range(0, len(logits), step)):
        if any(each.temperature for each, _ in asked[rows]):
            tokens[rows] = _race(logits[rows], top[rows, None].float(), tokens[rows], asked[rows])
    return tokens.where(top.isfinite(), sampler.NOT_FINITE)


def _race(
    logits: torch.Tensor, top: torch.Tensor, likeliest: torch.Tensor, asked: Sequence[tuple[Sampling, int]]
) -> torch.Tensor:
    def columns(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> torch.Tensor:
        return staged(torch.tensor(rows, dtype=dtype), logits.device).to(logits.device, non_blocking=True).T[..., None]

    size = logits.shape[1]
    kept = [min(each.top_k or size, size) if each.temperature else 1 for each, _ in asked]
    whole = [(sampler.race_state(e.seed, at), n, not e.temperature) for (e, at), n in zip(asked, kept, strict=True)]
    real = [(max(e.temperature, sampler.COLDEST), e.top_p if 0 < e.top_p < 1 else 2, e.min_p) for e, _ in asked]
    (state, top_k, greedy), (temperature, top_p, floor) = columns(whole, torch.int64), columns(real, torch.float32)

    def weighed(scores: torch.Tensor) -> torch.Tensor:
        return (scores - top).div_(temperature).exp_()

    if any(each.temperature and (0 < each.top_k < size or 0 < each.top_p < 1) for each, _ in asked):
        most = max(kept)
        ranked = weighed(logits.topk(most).values if most < size else logits.sort(descending=True).values)
        sums = ranked.cumsum(dim=-1, dtype=torch.float64)
        reached = torch.searchsorted(sums, top_p * sums.gather(1, top_k - 1))
        floor = floor.maximum(ranked.gather(1, reached.minimum(top_k - 1)))
    weights = weighed(logits)
    speeds = weights.div(_waiting_times(state, size)).masked_fill_(weights < floor, -1)
    return likeliest.where(greedy[:, 0] > 0, speeds.argmax(dim=-1))


def _waiting_times(state: torch.Tensor, size: int) -> torch.Tensor:
    """Those of the sampler's own race. torch's integers are signed, and wrap as unsigned ones do."""
    z = state + torch.arange(1, size + 1, device=state.device) * _signed(sampler.STRIDE)
    for bits, factor in ((30, sampler.FIRST_FACTOR), (27, sampler.SECOND_FACTOR)):
        z.bitwise_xor_(_shifted(z, bits)).mul_(_signed(factor))
    uniform = _shifted(z.bitwise_xor_(_shifted(z, 31)), 12).float().add_(0.5).mul_(2.0**-52)
    return uniform.clamp_(max=1 - 2.0**-24).neg_().log1p_().neg_()


def _signed(number: np.uint64) -> int:
    return int(number.astype(np.int64))


def _shifted(z: torch.Tensor, bits: int) -> torch.Tensor:
    return (z >> bits).bitwise_and_((1 << 64 - bits) - 1)
