"""A sequence that knows how its answer reads and ends."""

from dataclasses import dataclass

from tensorherd.v1.inference_pb2 import Opening, Piece, Score
from tensorherd.worker.engine.chat.grammars import Constraint
from tensorherd.worker.engine.chat.replies import Reply
from tensorherd.worker.engine.chat.spelling import Spelling
from tensorherd.worker.engine.chat.transcript import Stops, Transcript
from tensorherd.worker.engine.scheduling.scheduler import Sequence


@dataclass(eq=False)
class Generation(Sequence):
    spelling: Spelling
    transcript: Transcript
    stops: Stops
    """They are looked for in the content, and not in reasoning or calls."""
    end_tokens: frozenset[int]
    reply: Reply | None = None
    constraint: Constraint | None = None

    @property
    def allowed(self) -> bytes | None:
        return self.constraint.allowed if self.constraint else None

    def opening(self) -> Opening:
        opening = Opening(prompt_tokens=self.prompt_length, cached_tokens=self.cached)
        if self.sampling.echo:
            opening.text = self.spelling.decode(self.tokens[: self.prompt_length])
        if self.scores is not None:
            opening.scores.extend(map(self.spelling.name, [Score(token_id=self.tokens[0]), *self.scores]))
        return opening

    def piece(self, token: int, score: Score) -> Piece:
        """For the token that was just appended. It raises if a grammar cannot go on."""
        ended = token in self.end_tokens
        full = len(self.tokens) - self.prompt_length >= self.sampling.max_tokens
        piece = Piece(text=self.transcript.add(None if ended else token, last=ended or full), token_ids=[token])
        if self.sampling.logprobs:
            piece.logprobs.append(score.logprob)
        if self.sampling.HasField("top_logprobs"):
            piece.scores.append(self.spelling.name(score))
        if self.reply:
            self.reply.sort(piece, last=ended or full)
            ended |= self.reply.done
        piece.text = self.stops.add(piece.text, last=ended or full or bool(piece.tool_calls))
        ended, piece.stop_string = ended or bool(self.stops.stopped), self.stops.stopped
        if ended or full:
            piece.finish_reason = "stop" if ended else "length"
            piece.prompt_tokens, piece.cached_tokens = self.prompt_length, self.cached
        elif self.constraint:
            self.constraint.take(token)
        return piece
