"""The ranges of sampling values, and what a sampler must be told to start."""

import math
from collections.abc import Callable, Sequence

from tensorherd.errors import InvalidRequest
from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.v1.shard_pb2 import Rule, SamplerSetup

MAX_STOPS, MAX_STOP_LENGTH, MAX_BIASES = 16, 256, 1024

_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "max_tokens": (lambda n: n >= 1, "at least 1"),
    "temperature": (lambda x: 0 <= x <= 100, "from 0 to 100"),
    "top_logprobs": (lambda n: 0 <= n <= 20, "from 0 to 20"),
    "top_k": (lambda n: n >= 0, "at least 0"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda x: 0.01 <= x <= 100, "from 0.01 to 100"),
    "presence_penalty": (lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (lambda x: -2 <= x <= 2, "from -2 to 2"),
}


def check_sampling(sampling: Sampling) -> None:
    for field, value in sampling.ListFields():
        if field.name in _RANGES:
            allows, wording = _RANGES[field.name]
            if not math.isfinite(value) or not allows(value):
                raise InvalidRequest(f"{field.name} must be {wording}, not {value}")
    if len(sampling.logit_bias) > MAX_BIASES or not all(-100 <= each <= 100 for each in sampling.logit_bias.values()):
        raise InvalidRequest(f"logit_bias takes up to {MAX_BIASES} values from -100 to 100")
    if len(sampling.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in sampling.stop):
        raise InvalidRequest(f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters")


def has_penalty(sampling: Sampling) -> bool:
    repeats = sampling.HasField("repetition_penalty") and sampling.repetition_penalty != 1
    return repeats or bool(sampling.presence_penalty or sampling.frequency_penalty)


def sampler_setup(sampling: Sampling, rules: Sequence[Rule], tokens: Sequence[int], prompt_length: int) -> SamplerSetup:
    """The tokens so far go along only if a penalty or a rule reads them."""
    setup = SamplerSetup(sampling=sampling, rules=rules)
    if has_penalty(sampling) or any(rule.after or rule.repeating for rule in rules):
        setup.prompt.extend(tokens[:prompt_length])
        setup.answer.extend(tokens[prompt_length:])
    return setup
