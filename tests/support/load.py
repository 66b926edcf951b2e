"""Callers that ask again and again, and check each answer against an undisturbed one."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import random_prompts
from tests.support.waiting import wait_for

OPTIONS = [{"temperature": 0}, {"temperature": 1, "seed": 5, "repetition_penalty": 1.2}]


def requests(tokens=150, count=4):
    prompts = random_prompts([40 + 7 * at for at in range(count)])
    return [
        (prompt, {"max_tokens": tokens, "ignore_eos": True, **options})
        for prompt, options in zip(prompts, itertools.cycle(OPTIONS))
    ]


def answers_to(model, asked):
    """By version."""
    outs = [model.generate(prompt, **options) for prompt, options in asked]
    return {outs[0].version: [(out.token_ids, out.text) for out in outs]}


class Load:
    """Leaving the block waits for the answers under way, and raises if any failed or differed."""

    def __init__(self, model, asked, expected):
        self._model, self._asked, self._expected = model, asked, expected
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor(len(asked))
        self.spans, self.tokens, self.versions, self.longest_pause = [], 0, set(), 0.0
        """Each answer's first token and last, in time."""

    def __enter__(self):
        self._callers = [self._pool.submit(self._call, at) for at in range(len(self._asked))]
        self.wait_for_tokens()
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        self._pool.shutdown(wait=not failure)
        for caller in () if failure else self._callers:
            caller.result()

    def wait_for_tokens(self, count=20, seconds=60):
        start = self.tokens
        wait_for(lambda: self.check() or self.tokens >= start + count, seconds)

    def check(self):
        for caller in self._callers:
            if caller.done():
                caller.result()

    def spanned(self, moment):
        return any(first < moment < last for first, last in self.spans)

    def _call(self, at):
        prompt, options = self._asked[at]
        while not self._stop.is_set():
            pieces, times = [], [time.monotonic()]
            for piece in self._model.stream(prompt, **options):
                pieces.append(piece)
                times.append(time.monotonic())
                self.tokens += 1
            [version] = {piece.version for piece in pieces}
            answer = ([token for piece in pieces for token in piece.token_ids], "".join(each.text for each in pieces))
            assert answer == self._expected[version][at]
            self.spans.append((times[1], times[-1]))
            self.versions.add(version)
            self.longest_pause = max(self.longest_pause, *(b - a for a, b in itertools.pairwise(times)))
