"""Decides, for one link, whether and how to compress each tensor."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tensorherd.errors import InvalidRequest
from tensorherd.wire.codecs import Bytes, compress, find_codec
from tensorherd.wire.dtypes import DTYPES

TRIAL_EVERY = 64
TRIAL_BYTES = 2**16


@dataclass(frozen=True)
class Trial:
    """How one codec did on a sample."""

    codec: str
    ratio: float
    seconds_per_byte: float

    def gain(self, rate: float) -> float:
        """Seconds saved for each byte at `rate` bytes a second. The receiver works about as long as the sender."""
        return (1 - self.ratio) / rate - 2 * self.seconds_per_byte


class Compression:
    """`auto` tries the fast codecs on a sample of each dtype now and then, and uses one only if it beats the wire."""

    def __init__(
        self,
        codec: str = "auto",
        level: int | None = None,
        min_size: int = 0,
        clock: Callable[[], float] = time.thread_time,
    ) -> None:
        for name in ("planes", "lz4") if codec == "auto" else (codec,):
            levels = find_codec(name).levels
            if level is not None and (codec == "none" or level not in levels):
                allowed = "no level" if codec == "none" else f"a level from {levels[0]} to {levels[-1]}"
                raise InvalidRequest(f"the codec {codec} takes {allowed}, not {level}")
        self._codec, self._level, self._min_size, self._clock = codec, level, min_size, clock
        self._trials: dict[str, tuple[int, list[Trial]]] = {}

    def apply(self, data: Bytes, dtype: str, rate: float) -> tuple[str, bytes]:
        """Return the codec and payload for a link that carries `rate` bytes a second."""
        codec = self._codec if len(data) >= max(self._min_size, 1) else "none"
        if codec == "auto":
            best = max(self._current_trials(data, dtype), key=lambda trial: trial.gain(rate))
            codec = best.codec if best.gain(rate) > 0 else "none"
        return compress(codec, data, DTYPES[dtype].width, self._level)

    def _current_trials(self, data: Bytes, dtype: str) -> list[Trial]:
        uses, trials = self._trials.get(dtype, (0, []))
        if uses % TRIAL_EVERY == 0:
            trials = [self._try(codec, memoryview(data)[:TRIAL_BYTES], dtype) for codec in ("planes", "lz4")]
        self._trials[dtype] = (uses + 1, trials)
        return trials

    def _try(self, codec: str, sample: Bytes, dtype: str) -> Trial:
        seconds = []
        for _ in range(2):  # The first run pays for cold caches.
            start = self._clock()
            _, payload = compress(codec, sample, DTYPES[dtype].width, self._level)
            seconds.append(self._clock() - start)
        return Trial(codec, len(payload) / len(sample), min(seconds) / len(sample))
