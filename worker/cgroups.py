"""The limits that control groups, of either version, put on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path


class Cgroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._mount, listing = root / "sys/fs/cgroup", root / "proc/self/cgroup"
        self._lines = [line.split(":", 2) for line in listing.read_text().splitlines()] if listing.exists() else []

    def cores(self) -> float:
        """Infinite if there is no quota."""
        return self.quota()[0]

    def quota(self) -> tuple[float, float]:
        """The tightest one, in cores, and its period in seconds."""
        found = [(math.inf, 0.0)]
        for group in self._groups("cpu"):
            older = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
            if (quota := _words(group / "cpu.max") or older) and quota[0].isdigit():
                found.append((int(quota[0]) / int(quota[1]), int(quota[1]) / 1e6))
        return min(found)

    def memory(self) -> Iterator[tuple[int, int]]:
        """Each limit in bytes, with what is left of it. Cached files count as free."""
        for group in self._groups("memory"):
            limits = [_words(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
            if limit := min((int(words[0]) for words in limits if words and words[0].isdigit()), default=0):
                used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes") or ["0"]
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                cached = sum(
                    int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file")
                )
                yield limit, max(limit - int(used[0]) + cached, 0)

    def _groups(self, controller: str) -> Iterator[Path]:
        """Ours and those above it. In a container, only the top one may be visible."""
        for _, controllers, path in self._lines:
            if not controllers or controller in controllers.split(","):
                relative = Path(path.lstrip("/"))
                yield from (self._mount / controllers / each for each in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []
