"""A job's output on one worker: numbered files of lines, each "RESTARTS RANK TEXT". Only the last few are kept."""

import contextlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path

LONGEST_LINE, FILE_BYTES, KEPT_FILES, BATCH_BYTES = 2**14, 2**24, 4, 2**19
_STRIDE = 2**32
"""A cursor is the file's number times this, and the place in it."""
Line = tuple[int, int, str]


def _numbers(folder: Path) -> list[int]:
    return sorted(int(file.stem) for file in folder.glob("*.log"))


class LogWriter:
    """A file is finished once it is larger than `FILE_BYTES`, so a reader can tell whether it has had all of one."""

    def __init__(self, folder: Path, restarts: int) -> None:
        self._folder, self._restarts, self._lock = folder, restarts, threading.Lock()
        self._number = max(_numbers(folder), default=0)
        self._size = sum(file.stat().st_size for file in folder.glob(f"{self._number}.log"))

    def write(self, rank: int, line: bytes) -> None:
        """A full disk costs the log, and not the job."""
        with self._lock, contextlib.suppress(OSError):
            if self._size > FILE_BYTES:
                self._number, self._size = self._number + 1, 0
                (self._folder / f"{self._number - KEPT_FILES}.log").unlink(missing_ok=True)
            with (self._folder / f"{self._number}.log").open("ab") as file:
                file.write(b"%d %d %s\n" % (self._restarts, rank, line.rstrip(b"\r\n")))
                self._size = file.tell()


def read(folder: Path, cursor: int) -> Iterator[tuple[list[Line], int]]:
    """Batches of whole lines, each with the cursor after it."""
    for number in _numbers(folder):
        if number < cursor // _STRIDE:
            continue
        with contextlib.suppress(FileNotFoundError), (folder / f"{number}.log").open("rb") as file:
            if number > cursor // _STRIDE + (cursor % _STRIDE > FILE_BYTES):
                yield [(0, -1, "older lines have been dropped")], (cursor := number * _STRIDE)
            file.seek(place := max(cursor - number * _STRIDE, 0))
            while whole := [line for line in file.readlines(BATCH_BYTES) if line.endswith(b"\n")]:
                cursor = number * _STRIDE + (place := place + sum(map(len, whole)))
                yield list(_parsed(whole)), cursor
                file.seek(place)


def _parsed(lines: list[bytes]) -> Iterator[Line]:
    """Without those that a full disk has torn."""
    for line in lines:
        if found := re.fullmatch(rb"(\d{1,9}) (\d{1,9}) (.*)\n", line):
            yield int(found[1]), int(found[2]), found[3].decode(errors="replace")
