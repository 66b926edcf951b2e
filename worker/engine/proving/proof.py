"""Finds the fastest way to run a model on which a miniature of it computes what transformers does.

On a path that does not suit them most models give wrong logits and no error, so nothing is guessed from a name.
It tries flat batches, then one sequence at a time with chunked or whole prompts, then no cut, then no cache. The first
`Method` that matches is kept in the profile. transformers' inner names move between releases, so pyproject.toml bounds
its version, and a worker with another version proves again.
"""

import contextlib
import copy
import itertools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.model_pb2 import Method, Share, Splitting
from tensorherd.weights.source import Source
from tensorherd.worker.engine.backends.cpu import CpuBackend
from tensorherd.worker.engine.backends.portable import TorchBackend
from tensorherd.worker.engine.model.architectures import generates
from tensorherd.worker.engine.model.examples import Examples
from tensorherd.worker.engine.model.survey import Survey
from tensorherd.worker.engine.proving.miniature import (
    MAX_PARAMETERS,
    layer_kinds,
    miniatures,
    random_model,
    renumbering,
)
from tensorherd.worker.engine.proving.trial import Trial
from tensorherd.worker.engine.splitting import measure
from tensorherd.worker.engine.stage import Stage

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
MOST_CUTS = 8


def cause(error: Exception) -> str:
    log.debug("a step of a proof failed", exc_info=error)
    return (str(error) if isinstance(error, UnsupportedModel) else f"{type(error).__name__}: {error}")[:400]


def prove(config: PreTrainedConfig, architecture: Any, source: Source, *, images: bool) -> tuple[Survey, Splitting]:
    """Return the survey of the real model under the best method, and the best way to split it between tensor ranks."""
    base = Method(architecture=architecture.__name__, images=images, attention="eager")
    base.decoding = Method.FLAT if generates(architecture) else Method.NONE
    reasons = []
    with tempfile.TemporaryDirectory(prefix="tensorherd-") as folder:
        trial = _first_trial(config, base, Examples(source, renumbering(config)), Path(folder))
        for method in _methods(base, encodes=config.is_encoder_decoder):
            try:
                _try(trial, method, architecture)
                survey = Survey(config, method, Examples(source), CPU, torch.float32)
            except Exception as error:
                reasons.append(cause(error))
                continue
            if method.decoding not in (Method.FLAT, Method.NONE) and not config.is_encoder_decoder:
                method.not_flat = reasons[0]
            return survey, _splitting(trial, survey)
    raise UnsupportedModel(f"it cannot be proved to run correctly ({reasons[0]})")


def _first_trial(config: PreTrainedConfig, method: Method, examples: Examples, folder: Path) -> Trial:
    reasons = []
    for number, small in enumerate(miniatures(config, method)):
        try:
            random_model(small, method).save_pretrained(folder / str(number))
            return Trial(small, method, examples, folder / str(number))
        except Exception as error:
            reasons.append(f"transformers cannot run a miniature of it ({cause(error)})")
    raise UnsupportedModel(next(iter(reasons), f"no miniature of it has under {MAX_PARAMETERS:,} parameters"))


def _methods(base: Method, *, encodes: bool) -> Iterator[Method]:
    def like(**changes: Any) -> Method:
        method = copy.copy(base)
        method.MergeFrom(Method(**changes))
        return method

    alone = base.decoding == Method.FLAT and not (base.images or encodes)
    cutting = Method.MAIN_STACK if alone else Method.EVERY_STACK
    if base.decoding == Method.NONE:
        yield from (like(cutting=each) for each in (cutting, Method.NOWHERE))
        return
    if not encodes:
        yield like(cutting=cutting)
    decodings = [Method.WHOLE] if encodes else [Method.CHUNKED, Method.WHOLE]
    ways = itertools.product((cutting, Method.NOWHERE), decodings, [False] if encodes else [False, True])
    yield from (like(cutting=where, decoding=decoding, explicit=explicit) for where, decoding, explicit in ways)
    yield from (like(cutting=each, decoding=Method.UNCACHED) for each in (cutting, Method.NOWHERE))


def _bounds(trial: Trial, method: Method) -> list[int]:
    """After every layer, or in a deep miniature around the first of each kind."""
    count = Survey(trial.config, method, trial.examples, CPU, torch.float32).model.count
    kinds = layer_kinds(trial.config, method) if count > MOST_CUTS else []
    firsts = {count - len(kinds) + kinds.index(kind) + after for kind in kinds for after in (0, 1)}
    return sorted({0, 1, count - 1, count, *(each for each in firsts if each > 0)} if kinds else range(count + 1))


def _try(trial: Trial, method: Method, architecture: Any) -> None:
    """Raise unless it matches, and fill in what else the model turns out to allow."""
    bounds = _bounds(trial, method)
    stages = trial.stages(method, bounds, CpuBackend())
    trial.check_generation([stages])
    if method.decoding == Method.FLAT:
        trial.check_generation([trial.stages(method, bounds, TorchBackend(CPU, torch.float32))])
    try:
        trial.check_forward([stages])
    except Exception as error:
        if method.decoding == Method.NONE:
            raise
        method.no_forward = cause(error)
    method.attention = "sdpa"
    if not (architecture._supports_sdpa and _matches_again(trial, method, stages)):
        method.attention = "eager"
    with contextlib.suppress(Exception):
        method.rowwise = trial.is_rowwise()
        method.pads = method.rowwise and trial.ignores_padding()


def _matches_again(trial: Trial, method: Method, stages: list[Stage]) -> bool:
    """The stages of a flat model read the method's attention at each pass."""
    try:
        if method.decoding != Method.FLAT:
            stages = trial.stages(method, _bounds(trial, method), CpuBackend())
        if method.decoding != Method.FLAT or method.images:
            trial.check_generation([stages])
        if not method.no_forward:
            trial.check_forward([stages])
    except Exception:
        log.debug("it does not match with torch's fused attention", exc_info=True)
        return False
    return True


def _splitting(trial: Trial, survey: Survey) -> Splitting:
    method, refusal = survey.model.method, "only a model that runs text in flat batches can be"
    for gathered in (False, True) if survey.model.is_flat and not method.images else ():
        try:
            if (splitting := measure(survey, gathered=gathered)).heads > 1:
                _try_split(trial, method, gathered=gathered)
            return splitting
        except Exception as error:
            refusal = cause(error)
    return Splitting(heads=1, refusal=refusal)


def _try_split(trial: Trial, method: Method, *, gathered: bool) -> None:
    """Between two uneven ranks."""
    survey = Survey(trial.config, method, trial.examples, CPU, torch.float32)
    if (splitting := measure(survey, gathered=gathered)).heads < 2:
        raise UnsupportedModel("its miniature cannot be split")
    heads, parts, ranks = (0, 1, splitting.heads), (0, max(splitting.parts // 3, 1), splitting.parts), []
    for at in range(2):
        share = Share(
            rank=at, ranks=2, first_head=heads[at], end_head=heads[at + 1], first_part=parts[at], end_part=parts[at + 1]
        )
        ranks.append(
            trial.stages(method, [0, survey.model.count], TorchBackend(CPU, torch.float32), (splitting, share))
        )
    trial.check_generation(ranks)
    if not method.no_forward:
        trial.check_forward(ranks)
