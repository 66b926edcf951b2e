from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorherd.specs import PAGE_TOKENS
from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.v1.shard_pb2 import Step
from tensorherd.worker.engine.batch import Batch, Limits
from tensorherd.worker.engine.scheduler import Scheduler, Sequence


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


class Ring:
    """Stages whose cache holds token ids, so a page that is wrongly shared or lost changes the answer."""

    def __init__(self, limits, stages):
        self.scheduler, self.limits, self.stages = Scheduler(limits, stages), limits, stages
        self.cache, self.results, self.wanted, self.steps = {}, deque(), {}, []

    def add(self, prompt, new):
        sequence = Sequence(list(prompt), len(prompt), Sampling())
        self.wanted[sequence] = len(prompt) + new
        self.scheduler.add(sequence)
        return sequence

    def turn(self):
        while step := self.scheduler.next_step():
            Batch(self.limits).fill(step)
            self.steps.append(step)
            self.results.append(self._run(step))
        assert len(self.results) <= self.stages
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
        result, tokens = Step(), iter(step.token_ids)
        assert len({segment.slot for segment in step.segments}) == len(step.segments)
        for segment in step.segments:
            places = [
                (segment.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(segment.start + segment.count)
            ]
            self.cache.update((place, next(tokens)) for place in places[segment.start :])
            if segment.sample:
                result.sampled.append(next_token(self.cache[place] for place in places))
                result.logprobs.append(0)
        return result


requests = st.tuples(st.lists(st.integers(0, 999), min_size=1, max_size=40), st.integers(1, 24))
limits = st.builds(Limits, st.sampled_from([1, 7, 64]), st.integers(1, 8), st.just(64), st.sampled_from([64, 100, 512]))


@settings(max_examples=200)
@given(
    limits, st.integers(1, 4), st.lists(requests | st.sampled_from(["turn", "turn", "cancel", "reset"]), max_size=40)
)
def test_every_request_gets_its_own_answer_whatever_else_happens(limits, stages, events):
    ring, kept = Ring(limits, stages), {}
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
            expected.append(next_token(expected))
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
