"""A job's output on one worker: numbered files of lines, each "RESTARTS RANK TEXT". Only the last few are kept."""

import contextlib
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
    def __init__(self, folder: Path, restarts: int) -> None:
        self._folder, self._restarts, self._lock = folder, restarts, threading.Lock()
        self._number = max(_numbers(folder), default=0)

    def write(self, rank: int, line: bytes) -> None:
        """A full disk costs the log, and not the job."""
        with self._lock, contextlib.suppress(OSError), (self._folder / f"{self._number}.log").open("ab") as file:
            file.write(b"%d %d %s\n" % (self._restarts, rank, line.rstrip(b"\r\n")))
            if file.tell() > FILE_BYTES:
                self._number += 1
                (self._folder / f"{self._number - KEPT_FILES}.log").unlink(missing_ok=True)


def read(folder: Path, cursor: int) -> Iterator[tuple[list[Line], int]]:
    """Batches of whole lines, each with the cursor after it."""
    for number in (number for number in _numbers(folder) if number >= cursor // _STRIDE):
        if number > cursor // _STRIDE + bool(cursor):
            yield [(0, -1, "older lines have been dropped")], number * _STRIDE
        with contextlib.suppress(FileNotFoundError), (folder / f"{number}.log").open("rb") as file:
            file.seek(place := max(cursor - number * _STRIDE, 0))
            while whole := [line for line in file.readlines(BATCH_BYTES) if line.endswith(b"\n")]:
                fields = (line[:-1].decode(errors="replace").split(" ", 2) for line in whole)
                cursor = number * _STRIDE + (place := place + sum(map(len, whole)))
                yield (
                    [
                        (int(each[0]), int(each[1]), each[2])
                        for each in fields
                        if each[2:] and (each[0] + each[1]).isdecimal()
                    ],
                    cursor,
                )
                file.seek(place)
