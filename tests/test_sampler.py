import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.v1.shard_pb2 import SamplerSetup
from tensorherd.worker.engine.sampler import NOT_FINITE, Sampler, score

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
