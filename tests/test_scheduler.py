import functools
import itertools
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorherd.sizes import PAGE_TOKENS
from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.v1.shard_pb2 import Step
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.scheduling.scheduler import Scheduler, Sequence


def next_token(tokens, kinds):
    """With few kinds of token, runs repeat, and guesses are sometimes right."""
    return hash(tuple(tokens)) % kinds


class Ring:
    """Stages whose cache holds each token with its past, so a page that is wrongly shared or lost is noticed."""

    def __init__(self, limits, stages, *, says=lambda tokens: next_token(tokens, 1000), balance=None, **options):
        self.scheduler, self.limits, self.stages = Scheduler(limits, stages, **options), limits, stages
        self.cache, self.results, self.wanted, self.steps = {}, deque(), {}, []
        self.says, self.balance = says, balance

    def add(self, prompt, new, caller=""):
        sequence = Sequence(list(prompt), len(prompt), Sampling(max_tokens=new), caller=caller)
        self.wanted[sequence] = len(prompt) + new
        self.scheduler.add(sequence)
        return sequence

    def answer(self, *request):
        sequence = self.add(*request)
        while sequence in self.wanted:
            self.turn()
        return sequence

    def turn(self):
        while step := self.scheduler.next_step():
            Batch(self.limits).fill(step)
            self.steps.append(step)
            self.results.append(self._run(step))
        assert len(self.results) <= self.stages + bool(self.balance)
        for sequence, _ in self.scheduler.complete(self.results.popleft()) if self.results else ():
            if len(sequence.tokens) == self.wanted[sequence]:
                self.remove(sequence)

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.wanted[sequence]

    def reset(self):
        self.scheduler.reset()
        self.cache.clear()
        self.results.clear()

    def _run(self, step):
        tokens, window = iter(step.token_ids), self.limits.window
        result = Step(seconds=max(len(step.token_ids), self.balance) if self.balance else 0)
        assert len({segment.slot for segment in step.segments}) == len(step.segments)
        for segment in step.segments:
            end, said = segment.start + segment.count, None
            full = [(segment.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(end)]
            text = [self.cache[place][-1] for place in full[: segment.start]] + [
                next(tokens) for _ in range(segment.count)
            ]
            seen = range(max(segment.start + 1 - window, 0), end) if window else ()
            pages = {at: segment.window_pages[at // PAGE_TOKENS - len(segment.pages)] for at in seen}
            for at, place in [*enumerate(full), *((at, ("window", pages[at], at % PAGE_TOKENS)) for at in seen)]:
                if at >= segment.start:
                    self.cache[place] = text[: at + 1]
                assert self.cache[place] == text[: at + 1]
            for length in range(end - segment.guesses, end + 1) if segment.sample else ():
                if said is not None and said != text[length - 1]:
                    break
                result.sampled.append(said := self.says(text[:length]))
        return result


stems = st.sampled_from([[], [0] * 33, [0, 1] * 9, [0] * 16 + [1] * 20])
prompts = st.builds(list.__add__, stems, st.lists(st.integers(0, 2), min_size=1, max_size=4))
requests = st.tuples(prompts, st.integers(1, 40))
limits = st.builds(
    Limits,
    st.sampled_from([1, 7, 64]),
    st.integers(1, 8),
    st.just(80),
    st.sampled_from([80, 130, 512]),
    window=st.sampled_from([0, 0, 5, 18]),
    rewinds=st.booleans() | st.just(True),
)


@settings(max_examples=200)
@given(
    limits,
    st.integers(1, 4),
    st.lists(requests | st.sampled_from(["turn", "turn", "cancel", "reset"]), min_size=5, max_size=40),
    st.sampled_from([1, 2, 1000]),
    st.sampled_from([None, 1, 4]),
)
def test_every_request_gets_its_own_answer_whatever_else_happens(limits, stages, events, kinds, balance):
    says = functools.partial(next_token, kinds=kinds)
    ring, kept = Ring(limits, stages, says=says, balance=balance, prefix_cache=True, speculation=True), {}
    for event in events:
        if event == "turn":
            for _ in range(5):
                ring.turn()
        elif event == "reset":
            ring.reset()
        elif event == "cancel":
            for sequence in list(ring.wanted)[:1]:
                ring.remove(sequence)
                del kept[sequence]
        else:
            kept[ring.add(*event)] = event
    for _ in range(20_000):
        if ring.wanted:
            ring.turn()
    for sequence, (prompt, new) in kept.items():
        expected = list(prompt)
        for _ in range(new):
            expected.append(says(expected))
        assert sequence.tokens == expected
    assert ring.scheduler.usage.kv_pages_used == ring.scheduler.usage.running == 0


def test_streams_are_shared_evenly_between_the_steps_in_flight():
    ring = Ring(Limits(256, 64, 512, 16384), stages=2)
    for length in range(1, 33):
        ring.add(range(length), 200)
    for _ in range(40):
        ring.turn()
    assert [len(step.token_ids) for step in ring.steps[-10:]] == [16] * 10


def test_a_long_prompt_is_chunked_and_does_not_stall_a_stream():
    ring = Ring(Limits(64, 4, 2048, 4096), stages=1)
    talking = ring.add([1], 100)
    ring.turn()
    ring.add(range(1000), 1)
    for _ in range(10):
        ring.turn()
    assert len(talking.tokens) == 12
    assert [len(step.token_ids) for step in ring.steps[1:]] == [64] * 10


def test_the_youngest_is_preempted_when_pages_run_out():
    ring = Ring(Limits(64, 4, 64, 64), stages=1)
    older, younger = ring.add(range(10), 50), ring.add(range(10), 50)
    while older in ring.wanted:
        ring.turn()
    assert ring.scheduler.usage.preemptions == 1
    assert len(younger.tokens) < len(older.tokens)


CACHED = {"step_tokens": 64, "max_batch": 16, "max_context": 512, "kv_tokens": 1024, "rewinds": True}


@pytest.mark.parametrize("window", [0, 40])
def test_a_second_turn_computes_only_what_is_new_unless_another_caller_asks(window):
    ring = Ring(Limits(**CACHED, window=window), stages=2, prefix_cache=True)
    history = ring.answer(range(200), 30).tokens
    assert ring.answer([*history, 7, 8], 1).cached == 224
    assert len(ring.steps[-1].token_ids) == 8
    assert ring.answer([*history, 7, 8], 1, "another").cached == 0
    ring.reset()
    assert ring.answer(history, 1).cached == 0


@pytest.mark.parametrize("window", [0, 2, 9])
def test_pages_that_accepted_guesses_fill_are_cached_too(window):
    options = {"says": lambda tokens: len(tokens) % 5, "balance": 16, "prefix_cache": True, "speculation": True}
    for prompt, new in itertools.product(range(20, 28), range(60, 76)):
        ring = Ring(Limits(**CACHED, window=window), stages=1, **options)
        history = ring.answer(range(prompt), new).tokens
        assert ring.scheduler.usage.accepted_tokens > 30
        assert ring.answer([*history, 7], 1).cached == (len(history) - 1) // PAGE_TOKENS * PAGE_TOKENS


def test_requests_that_come_together_share_their_prefix_and_the_oldest_prefix_goes_first():
    ring = Ring(Limits(**CACHED), stages=2, prefix_cache=True)
    ring.add([*range(160), 1], 1)
    assert ring.answer([*range(160), 2], 1).cached == 160
    for start in (1, 2):
        ring.answer(range(start, start + 480), 1)
    assert [ring.answer(range(start, start + 161), 1).cached for start in (0, 2)] == [64, 160]


def test_guesses_are_sent_while_they_pay():
    def steps_and_tokens(says, streams):
        ring = Ring(Limits(**CACHED | {"kv_tokens": 4096}), stages=1, says=says, balance=4, speculation=True)
        ring.answer([0], 1)
        for _ in range(streams - 1):
            ring.add([*range(60), 0], 100)
        ring.answer([*range(60), 0], 100)
        return len(ring.steps), ring.scheduler.usage.guessed_tokens

    assert steps_and_tokens(lambda tokens: len(tokens) % 60, 1)[0] < 30
    assert steps_and_tokens(lambda tokens: len(tokens) % 60, 12)[1] < 20
    assert steps_and_tokens(lambda tokens: next_token(tokens, 10**6), 1)[1] <= 2


def test_on_a_cpu_a_stream_waits_for_only_small_chunks_of_a_long_prompt():
    ring = Ring(Limits(256, 4, 2048, 4096), stages=2, balance=4)
    ring.answer(range(64), 2)
    talking = ring.add([1], 100)
    ring.turn()
    ring.add(range(1000), 1)
    for _ in range(20):
        ring.turn()
    assert len(talking.tokens) == 12 and max(len(step.token_ids) for step in ring.steps[-20:]) == 33


@pytest.mark.parametrize("window", [0, 20])
def test_a_device_gets_all_that_its_kernels_read_of_a_step(window):
    ring = Ring(limits := Limits(32, 4, 128, 512, window=window), 1)
    for length in (70, 3, 41):
        ring.add(range(length), 5)
    while ring.wanted:
        ring.turn()
    batch = Batch(limits, "cpu:0")  # By this name it has buffers of its own, as a GPU does.
    assert batch.placed is not batch.host
    for step in ring.steps:
        batch.fill(step)
        host, placed = (
            [
                each.tolist()
                for each in (*own.rows, own.table[: len(step.segments)], own.window_table[: len(step.segments)])
            ]
            for own in (batch.host, batch.placed)
        )
        assert host == placed
