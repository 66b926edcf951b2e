import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.v1.shard_pb2 import SamplerSetup, Segment, Step
from tensorherd.worker.engine.sampler import NOT_FINITE, Sampler, score
from tensorherd.worker.shard.picking import Picker
from tests.support.gpu import PLACE

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
PROMPT, DRAWS = [int(LOGITS.argmax()), int(LOGITS.argmin()), 7], 10_000


def sampler(answer=(), **values):
    return Sampler(SamplerSetup(sampling=Sampling(**values), prompt=PROMPT, answer=answer))


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 1},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 1, "min_p": 0.2},
        {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.8},
        {"temperature": 1, "top_p": 1e-9},
    ],
)
def test_tokens_are_drawn_as_transformers_would_draw_them(values):
    ids, scores = torch.tensor([PROMPT]), torch.tensor(LOGITS)[None]
    scores = (
        RepetitionPenaltyLogitsProcessor(values.get("repetition_penalty", 1.0))(ids, scores) / values["temperature"]
    )
    for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
        scores = warper(values[name])(ids, scores) if name in values else scores
    expected = scores[0].softmax(-1).numpy()
    drawn = [sampler(seed=draw // 100, **values).sample(LOGITS, draw % 100) for draw in range(DRAWS)]
    shares = np.bincount(drawn, minlength=len(LOGITS)) / DRAWS
    assert (np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_a_draw_depends_only_on_the_seed_and_the_position():
    def draws(seed, positions):
        own = sampler(temperature=1, seed=seed)
        return [own.sample(LOGITS, position) for position in positions]

    assert draws(-3, range(30))[20:] == draws(-3, range(20, 30)) != draws(4, range(20, 30))


def test_presence_and_frequency_count_the_answer_alone():
    logits = np.array([0, 0, 0, 0, 0, 0, 2.0, 3.1], np.float32)
    assert sampler(presence_penalty=2).sample(logits, 0) == 7
    assert sampler([7], presence_penalty=2).sample(logits, 0) == 6
    counting = sampler(frequency_penalty=0.5)
    assert [counting.sample(logits, at) for at in range(5)] == [7, 7, 7, 6, 7]


def test_logprobs_are_the_models_own():
    found, expected = score(LOGITS, 3, 4), torch.tensor(LOGITS).log_softmax(-1)
    assert found.logprob == pytest.approx(float(expected[3]), abs=1e-5)
    assert [each.token_id for each in found.top] == expected.topk(4).indices.tolist()


def test_logits_that_are_not_finite_give_no_token():
    assert sampler().sample(np.array([1, np.nan], np.float32), 0) == NOT_FINITE


OPTIONS = {
    "temperature": st.sampled_from([0, 1e-30, 0.6, 1, 40]),
    "top_k": st.sampled_from([0, 1, 20, 10**9]),
    "top_p": st.sampled_from([1e-9, 0.5, 0.95, 1]),
    "min_p": st.sampled_from([0, 0.1, 1]),
    "seed": st.integers(-(2**63), 2**63 - 1),
    "logprobs": st.sampled_from([False, False, False, True]),
    "repetition_penalty": st.sampled_from([1, 1, 1, 1.3]),
}


@given(st.lists(st.tuples(st.fixed_dictionaries(OPTIONS), st.integers(0, 2)), min_size=1, max_size=6), st.booleans())
def test_a_device_picks_the_tokens_that_its_host_would(requests, broken):
    rows = sum(1 + guesses for _, guesses in requests)
    logits = (2 * torch.randn(1 + rows, 500, generator=torch.Generator().manual_seed(rows))).bfloat16()
    logits[:, ::7], logits[-1, 3] = -torch.inf, torch.nan if broken else 0
    step, likeliest = Step(token_ids=[1], segments=[Segment(slot=9, count=1, targets=[2])]), iter(logits[1:].argmax(-1))
    for slot, (options, guesses) in enumerate(requests):
        setup = SamplerSetup(sampling=Sampling(**options), prompt=PROMPT)
        step.segments.add(slot=slot, start=3 * slot, count=1 + guesses, guesses=guesses, sample=True, setup=setup)
        step.token_ids.extend([1, *[int(next(likeliest)) for _ in range(1 + guesses)][:-1]])
    on_host, on_device = (Picker(on_device=each).begin(step, logits.to(PLACE))() for each in (False, True))
    assert on_device == on_host
