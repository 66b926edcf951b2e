"""Small random jobs on which a GPU's kernels must agree with torch's operations before they serve."""

from collections.abc import Iterator

import torch

from tensorherd.sizes import PAGE_TOKENS
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.backend import AttentionShape, Backend, Matrix, Pages
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.formats.quantising import Form, Quantised, scale_words
from tensorherd.worker.engine.limits import Limits

TOKENS = (1, 9, 80, 200)
"""Each has its own tiles."""
PAGES, OUTPUTS, EXPERTS = 5, 80, 3


def _random(backend: Backend, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(backend.device, backend.dtype)


def attention(backend: Backend, pages: Pages, shape: AttentionShape) -> Iterator[torch.Tensor]:
    sizes = ((shape.group, shape.key_size), (1, shape.key_size), (1, shape.value_size))
    for tokens in TOKENS[1:3]:
        batch = Batch(Limits(tokens, 1, PAGES * PAGE_TOKENS, PAGES * PAGE_TOKENS), backend.device)
        batch.fill(Step(token_ids=[0] * tokens, segments=[Segment(count=tokens, pages=[3, 0, 4, 1, 2])]))
        query, key, value = (
            _random(backend, 1, group * shape.kv_heads, tokens + at, size)[:, :, :tokens]
            for at, (group, size) in enumerate(sizes)
        )
        yield pages.attend(batch, query, key, value, shape.key_size**-0.5, 0.0, None)


def fill(matrix: Matrix, inputs: int, form: Form, seed: int) -> None:
    """One of OUTPUTS rows."""
    chance = torch.Generator().manual_seed(seed)
    if not form.group:
        matrix.fill(0, torch.randn(OUTPUTS, inputs, generator=chance) / inputs**0.5)
        return
    top, groups = 16 if form.name == "int4" else 256, (OUTPUTS, -(-inputs // form.group))
    levels, zeros = (torch.randint(top, each, generator=chance) for each in ((OUTPUTS, inputs), groups))
    if form.name == "float8":  # It has no zero, and two of its levels are NaN.
        levels, zeros = levels & 254, 0 * zeros
    scales = scale_words(torch.rand(groups, generator=chance) / top / inputs**0.5, zeros, form.name)
    matrix.fill(0, Quantised(form, levels.byte(), scales))


def products(backend: Backend, matrix: Matrix, inputs: int) -> Iterator[torch.Tensor]:
    return (matrix.multiply(_random(backend, tokens, inputs), None) for tokens in TOKENS)


def routings(backend: Backend, inputs: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Rows, and two experts for each."""
    for tokens in TOKENS:
        yield _random(backend, tokens, inputs), _random(backend, tokens, EXPERTS).topk(2).indices
