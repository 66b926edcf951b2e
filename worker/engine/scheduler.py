"""Decides what each step holds, and allots KV pages for every stage at once. It has no tensors, clock or I/O."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorherd.sampling import has_penalty
from tensorherd.specs import PAGE_TOKENS
from tensorherd.v1.inference_pb2 import Sampling
from tensorherd.v1.node_pb2 import Usage
from tensorherd.v1.shard_pb2 import Rule, Step
from tensorherd.worker.engine.batch import Limits

SMALLEST_CHUNK = 32
"""Prompts are spread over the steps in flight, but a smaller chunk would not pay for its sweep over the weights."""


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then the answer so far."""
    prompt_length: int
    sampling: Sampling
    inputs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Tensors that it brings besides its tokens."""
    rules: list[Rule] = field(default_factory=list, kw_only=True)


@dataclass(eq=False)
class _Seat:
    """What a sequence holds while it runs."""

    slot: int
    pages: list[int] = field(default_factory=list)
    ring: list[int] = field(default_factory=list)
    """The pages of the layers with a sliding window."""
    sent: int = 0
    """Tokens that steps have carried."""
    decoding: bool = False
    turn: int = 0


class Scheduler:
    """Stages take steps in order, so a freed page may be reused at once, even while a step has it in flight."""

    def __init__(self, limits: Limits, stages: int) -> None:
        self._limits, self._stages = limits, stages
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, _Seat] = {}
        """Oldest first."""
        # Popped from the end, so that the same few pages are touched again and the rest never become resident.
        self._free_pages = list(reversed(range(limits.pages)))
        self._free_ring = list(reversed(range(limits.pool(windowed=True))))
        self._dropped: set[int] = set()
        self._free_slots = list(reversed(range(limits.max_batch)))
        self._in_flight: deque[list[tuple[Sequence, _Seat]]] = deque()
        self._turns = itertools.count(1)
        self._preemptions = 0

    @property
    def usage(self) -> Usage:
        return Usage(
            running=len(self._running),
            waiting=len(self._waiting),
            kv_pages=self._limits.pages,
            kv_pages_used=self._limits.pages - len(self._free_pages),
            preemptions=self._preemptions,
        )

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

    def rearrange(self, limits: Limits, stages: int) -> None:
        """The ring has other stages now, which may have fewer pages."""
        self.reset()
        self._limits, self._stages, self._free_pages = limits, stages, list(reversed(range(limits.pages)))
        self._free_ring = list(reversed(range(limits.pool(windowed=True))))

    def starting(self, step: Step) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """The slots and the inputs of the sequences that begin in the latest step."""
        slots = {segment.slot for segment in step.segments if segment.apart and not segment.start}
        return ((seat.slot, sequence.inputs) for sequence, seat in self._running.items() if seat.slot in slots)

    def next_step(self) -> Step | None:
        if len(self._in_flight) >= self._stages:
            return None
        self._grow()
        self._admit()
        step, sampled = Step(), []
        for sequence, count in list(self._choose()):
            seat = self._running[sequence]
            start, seat.sent, seat.turn = seat.sent, seat.sent + count, next(self._turns)
            segment = step.segments.add(slot=seat.slot, start=start, count=count, pages=seat.pages[: _pages(seat.sent)])
            segment.window_pages.extend(seat.ring)
            segment.length, segment.apart = len(sequence.tokens), bool(sequence.inputs)
            step.token_ids.extend(sequence.tokens[start : seat.sent])
            if seat.sent == len(sequence.tokens):
                if not seat.decoding:
                    segment.setup.sampling.CopyFrom(sequence.sampling)
                    segment.setup.rules.extend(sequence.rules)
                    if has_penalty(sequence.sampling) or any(rule.after or rule.repeating for rule in sequence.rules):
                        segment.setup.prompt.extend(sequence.tokens[: sequence.prompt_length])
                        segment.setup.answer.extend(sequence.tokens[sequence.prompt_length :])
                segment.sample = seat.decoding = True
                sampled.append((sequence, seat))
        if not step.segments:
            return None
        step.dropped.extend(self._dropped)
        self._dropped.clear()
        self._in_flight.append(sampled)
        return step

    def complete(self, result: Step) -> list[tuple[Sequence, int]]:
        """Take the result of the oldest step in flight. Return each sequence that grew, with its place in that."""
        grown = []
        for at, ((sequence, seat), token) in enumerate(zip(self._in_flight.popleft(), result.sampled, strict=True)):
            if self._running.get(sequence) is seat:
                sequence.tokens.append(token)
                grown.append((sequence, at))
        return grown

    def _grow(self) -> None:
        """Find a page for each new token. The youngest sequence gives way, so the oldest always goes on."""
        for sequence, seat in list(self._running.items()):
            if (
                seat.decoding
                and seat.sent == self._limits.rope_switch < len(sequence.tokens)
                and sequence in self._running
            ):
                self._requeue(sequence)  # Its cache was made with the angles of a short sequence.
            while sequence in self._running and not self._take_pages(sequence, seat, 0):
                self._requeue(next(reversed(self._running)))
                self._preemptions += 1

    def _admit(self) -> None:
        # A page to spare for each that runs, or the newcomer would be preempted at once.
        while self._waiting and self._free_slots:
            if not self._take_pages(self._waiting[0], seat := _Seat(self._free_slots[-1]), len(self._running)):
                return
            self._running[self._waiting.popleft()] = seat
            self._free_slots.pop()

    def _take_pages(self, sequence: Sequence, seat: _Seat, spare: int) -> bool:
        needed = _pages(len(sequence.tokens))
        if needed == len(seat.pages):
            return True
        pools = [
            (seat.pages, self._free_pages, needed),
            (seat.ring, self._free_ring, min(needed, self._limits.windowed[0])),
        ]
        if any(size > len(own) and size - len(own) + spare > len(free) for own, free, size in pools):
            return False
        for own, free, size in pools:
            own.extend(free.pop() for _ in range(size - len(own)))
        return True

    def _choose(self) -> Iterator[tuple[Sequence, int]]:
        """A step takes an even share of the work, so that all the steps in flight keep their stages equally busy."""
        unsent = {sequence: len(sequence.tokens) - seat.sent for sequence, seat in self._running.items()}
        decoding = [sequence for sequence, seat in self._running.items() if seat.decoding]
        prompts = [sequence for sequence, seat in self._running.items() if not seat.decoding]
        due = sorted(filter(unsent.__getitem__, decoding), key=lambda sequence: self._running[sequence].turn)
        due = due[: min(-(-len(decoding) // self._stages), self._limits.step_tokens)]
        yield from ((sequence, 1) for sequence in due)
        share = max(-(-sum(unsent[sequence] for sequence in prompts) // self._stages), SMALLEST_CHUNK)
        room = min(share, self._limits.step_tokens - len(due))
        for sequence in prompts:
            if count := min(unsent[sequence], room):
                room -= count
                yield sequence, count

    def _requeue(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self._waiting.appendleft(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        seat = self._running.pop(sequence)
        self._free_slots.append(seat.slot)
        self._free_pages.extend(reversed(seat.pages))
        self._free_ring.extend(reversed(seat.ring))
        self._dropped.add(seat.slot)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
