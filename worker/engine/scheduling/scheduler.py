"""Decides what each step holds, and allots KV pages for every stage at once. It has no tensors, clock or I/O."""

import hashlib
import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorherd.sampling import sampler_setup
from tensorherd.v1.inference_pb2 import Sampling, Score
from tensorherd.v1.node_pb2 import Usage
from tensorherd.v1.shard_pb2 import Rule, Step
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.scheduling.guessing import Odds, Pace, Trail
from tensorherd.worker.engine.scheduling.seats import Seat, Seats

SMALLEST_CHUNK = 32
"""Prompts are spread over the steps in flight, but a smaller chunk would not pay for its sweep over the weights."""
FULL_SWEEPS = 3
"""A step whose arithmetic takes this many times as long as its sweep gains little by being larger."""


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then the answer so far."""
    prompt_length: int
    sampling: Sampling
    inputs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Tensors that it brings besides its tokens."""
    rules: list[Rule] = field(default_factory=list, kw_only=True)
    caller: str = field(default="", kw_only=True)
    """Callers share no pages, or the time of an answer would tell one what another has asked."""
    cached: int = field(default=0, kw_only=True)
    """Tokens of the prompt that were found in the cache."""
    scores: list[Score] | None = field(default=None, kw_only=True)
    """Of the prompt from its second token on, if they are wanted."""
    request_id: str = field(default="", kw_only=True)

    @property
    def allowed(self) -> bytes | None:
        """A bit for each token that may come next, or nothing if any may. None says that this is always so."""
        return None

    @property
    def is_scoring(self) -> bool:
        return self.scores is not None and len(self.tokens) == self.prompt_length


@dataclass(eq=False)
class _Turn:
    """Of a sequence that runs."""

    slot: int
    seat: Seat
    decoding: bool = False
    number: int = 0
    """Of its latest segment, among those of all sequences."""
    trail: Trail = field(default_factory=Trail)


@dataclass
class _Flight:
    """What the result of a step is for."""

    tokens: int = 0
    sampled: list[tuple[Sequence, _Turn, list[int]]] = field(default_factory=list)
    """Each with its guesses."""
    scored: list[tuple[list[Score], slice]] = field(default_factory=list)


class Scheduler:
    def __init__(self, limits: Limits, stages: int, *, prefix_cache: bool = False, speculation: bool = False) -> None:
        self._prefix_cache, self._speculation = prefix_cache, speculation
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, _Turn] = {}
        """Oldest first."""
        self._dropped: set[int] = set()
        self._free_slots = list(reversed(range(limits.max_batch)))
        self._in_flight: deque[_Flight] = deque()
        self._turns, self._odds, self._counts = itertools.count(1), Odds(), Usage()
        self.rearrange(limits, stages)

    @property
    def usage(self) -> Usage:
        pages = self._limits.pages
        usage = Usage(running=len(self._running), waiting=len(self._waiting), kv_pages=pages)
        usage.kv_pages_used = pages - self._seats.free
        usage.MergeFrom(self._counts)
        return usage

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._unseat(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def reset(self) -> None:
        """The stages have lost their caches, so every sequence starts again from its tokens."""
        self._in_flight.clear()
        for sequence in reversed(list(self._running)):
            self._requeue(sequence)
        self._seats = Seats(self._limits)

    def rearrange(self, limits: Limits, stages: int) -> None:
        """The ring has other stages now, which may have fewer pages."""
        self._limits, self._stages, self._pace = limits, stages, Pace()
        self.reset()

    def starting(self, step: Step) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """The slots and the inputs of the sequences that begin in the latest step."""
        slots = {segment.slot for segment in step.segments if segment.apart and not segment.start}
        return ((turn.slot, sequence.inputs) for sequence, turn in self._running.items() if turn.slot in slots)

    def next_step(self) -> Step | None:
        if len(self._in_flight) > self._stages:
            return None
        self._grow()
        self._admit()
        step, flight = Step(), _Flight()
        for sequence, count, guesses in self._choose():
            self._add_segment(step, flight, sequence, count, guesses)
        if not step.segments:
            return None
        step.dropped.extend(self._dropped)
        self._dropped.clear()
        flight.tokens = len(step.token_ids)
        self._in_flight.append(flight)
        return step

    def complete(self, result: Step) -> Iterator[tuple[Sequence, int]]:
        """Take the result of the oldest step in flight. Yield each sequence as it grows, and its token's place."""
        flight, tokens = self._in_flight.popleft(), enumerate(result.sampled)
        self._pace.note(flight.tokens, result.seconds)
        found = iter(result.target_scores)
        for scores, own in flight.scored:
            scores[own] = itertools.islice(found, own.stop - own.start)
        for sequence, turn, guesses in flight.sampled:
            self._counts.guessed_tokens += len(guesses)
            turn.seat.sent -= len(guesses)
            for guess in (*guesses, None):
                at, token = next(tokens)
                if self._running.get(sequence) is turn:
                    sequence.tokens.append(token)
                    if token == guess:
                        turn.seat.sent += 1
                        self._seats.publish(turn.seat, sequence.tokens)  # Before it ends, or its window moves on.
                    if guesses:
                        self._follow(sequence)
                    yield sequence, at
                if token != guess:
                    break
                self._counts.accepted_tokens += 1

    def _add_segment(self, step: Step, flight: _Flight, sequence: Sequence, count: int, guesses: list[int]) -> None:
        turn = self._running[sequence]
        start, end = turn.seat.sent, turn.seat.sent + count
        pages, window = self._seats.send(turn.seat, count + len(guesses))
        self._seats.publish(turn.seat, sequence.tokens)
        segment = step.segments.add(slot=turn.slot, start=start, pages=pages, window_pages=window)
        segment.count, segment.guesses = count + len(guesses), len(guesses)
        segment.length, segment.apart = len(sequence.tokens), bool(sequence.inputs)
        step.token_ids.extend(sequence.tokens[start:end] + guesses)
        if not turn.number:
            segment.request_id = sequence.request_id
        turn.number = next(self._turns)
        if sequence.is_scoring and sequence.scores is not None:
            segment.targets.extend(sequence.tokens[start + 1 : end + 1])
            segment.alternatives = sequence.sampling.top_logprobs
            flight.scored.append((sequence.scores, slice(start, start + len(segment.targets))))
        if end == len(sequence.tokens):
            if allowed := sequence.allowed:
                segment.allowed = zlib.compress(allowed, 1)
            if not turn.decoding:
                segment.setup.CopyFrom(
                    sampler_setup(sequence.sampling, sequence.rules, sequence.tokens, sequence.prompt_length)
                )
            segment.sample = turn.decoding = True
            flight.sampled.append((sequence, turn, guesses))

    def _grow(self) -> None:
        """Find a page for each new token. The youngest sequence gives way, so the oldest always goes on."""
        for sequence, turn in list(self._running.items()):
            crosses = turn.decoding and turn.seat.sent == self._limits.rope_switch < len(sequence.tokens)
            if crosses and sequence in self._running:
                self._requeue(sequence)  # Its cache was made with the angles of a short sequence.
            while sequence in self._running and not self._seats.grow(turn.seat, len(sequence.tokens)):
                self._requeue(next(reversed(self._running)))
                self._counts.preemptions += 1

    def _admit(self) -> None:
        # A page to spare for each that runs, or the newcomer would be preempted at once.
        while self._waiting and self._free_slots:
            sequence = self._waiting[0]
            is_long = 0 < self._limits.rope_switch < len(sequence.tokens)
            shares = self._prefix_cache and self._limits.rewinds and not sequence.inputs and not sequence.is_scoring
            seat = Seat(hashlib.sha256(f"{is_long} {sequence.caller}".encode()).digest() if shares else None)
            if not self._seats.admit(seat, sequence.tokens, len(self._running)):
                return
            self._running[self._waiting.popleft()] = _Turn(self._free_slots.pop(), seat)
            self._note_cached(sequence, seat.sent)

    def _choose(self) -> Iterator[tuple[Sequence, int, list[int]]]:
        """A step takes an even share of the work, so that all the steps in flight keep their stages equally busy."""
        running, most, full = self._running, self._limits.step_tokens, FULL_SWEEPS * self._pace.balance
        decoding = [sequence for sequence, turn in running.items() if turn.decoding]
        prompts = [sequence for sequence, turn in running.items() if not turn.decoding]
        unsent = sum(len(sequence.tokens) - running[sequence].seat.sent for sequence in prompts)
        # One more than the stages can be on its way while they all compute.
        crowded = (len(decoding) or unsent) >= full * (self._stages + 1)
        steps = self._stages + 1 if crowded else self._stages
        if len(self._in_flight) >= steps:
            return
        due = [sequence for sequence in decoding if running[sequence].seat.sent < len(sequence.tokens)]
        due = sorted(due, key=lambda sequence: running[sequence].number)[: min(-(-len(decoding) // steps), most)]
        guesses = self._guess(due) if not prompts and len(due) < full else {}
        yield from ((sequence, 1, guesses.get(sequence, [])) for sequence in due)
        room = min(max(-(-unsent // steps), SMALLEST_CHUNK), most - len(due))
        if decoding and prompts:  # Their tokens wait for each chunk.
            room = int(min(room, len(prompts) * max(full, SMALLEST_CHUNK)))
        rows = self._limits.samples - len(due)
        for sequence in prompts:
            seat, scoring = running[sequence].seat, sequence.is_scoring
            if room and rows:
                self._note_cached(sequence, self._seats.catch_up(seat, sequence.tokens))
                count = min(len(sequence.tokens) - seat.sent, room, rows if scoring else room)
                room, rows = room - count, rows - (count if scoring else 1)
                yield sequence, count, []

    def _guess(self, due: list[Sequence]) -> dict[Sequence, list[int]]:
        limits, found = self._limits, {}
        if not (self._speculation and limits.rewinds):
            return {}
        trails = [(self._follow(sequence), self._guessable(sequence)) for sequence in due]
        counts = self._odds.deal(trails, limits.samples - len(due), self._pace)
        for sequence, (trail, _), count in zip(due, trails, counts, strict=True):
            if count and self._seats.grow(self._running[sequence].seat, len(sequence.tokens) + count):
                found[sequence] = trail.ahead(sequence.tokens, count)
        return found

    def _follow(self, sequence: Sequence) -> Trail:
        if outcome := (trail := self._running[sequence].trail).follow(sequence.tokens):
            self._odds.learn(*outcome)
        return trail

    def _guessable(self, sequence: Sequence) -> int:
        limits, length = self._limits, len(sequence.tokens)
        if sequence.inputs or sequence.allowed is not None:
            return 0
        answer = sequence.sampling.max_tokens or limits.max_context
        last = min(sequence.prompt_length + answer, limits.max_context) - 1
        return (min(last, limits.rope_switch) if length <= limits.rope_switch else last) - length

    def _note_cached(self, sequence: Sequence, tokens: int) -> None:
        if len(sequence.tokens) == sequence.prompt_length:
            found = min(tokens, sequence.prompt_length - 1 - sequence.cached)
            sequence.cached += found
            self._counts.cached_tokens += found

    def _requeue(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self._waiting.appendleft(sequence)
        if len(sequence.tokens) == sequence.prompt_length:  # Its caller has not been told yet, so it counts afresh.
            sequence.cached = 0

    def _unseat(self, sequence: Sequence) -> None:
        turn = self._running.pop(sequence)
        self._free_slots.append(turn.slot)
        self._seats.vacate(turn.seat)
        self._dropped.add(turn.slot)
