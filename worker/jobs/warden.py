"""The parent of one job's processes on one worker. It keeps their log, and leaves none of them behind.

It reads its orders as one line of JSON, and stops everything when its standard input ends, as it does when the agent
dies. It writes a line of JSON for each rank that exits. It is two processes, one the parent of the other, so that when
either is killed the other is left to stop the rest.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

import psutil

from tensorherd.worker.jobs.logs import LONGEST_LINE, LogWriter

GRACE_SECONDS = 3
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36
_STOPS = (signal.SIGTERM, signal.SIGINT)
_LIBC = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, value, 0, 0, 0)


def _tell(news: object) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(news).encode() + b"\n")


def _copy(output: IO[bytes], rank: int, log: LogWriter) -> None:
    while line := output.readline(LONGEST_LINE):
        log.write(rank, line)


def _reap(ranks: dict[int, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            process, status = os.wait()
            if (rank := ranks.pop(process, None)) is not None:
                _tell([rank, os.waitstatus_to_exitcode(status), time.time()])


def _stop_all() -> None:
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_reap, args=({},), daemon=True).start()
    deadline, told = time.monotonic() + GRACE_SECONDS, set[psutil.Process]()
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with contextlib.suppress(psutil.Error):
                if (late := time.monotonic() > deadline) or process not in told:
                    process.send_signal(signal.SIGKILL if late else signal.SIGTERM)
        told.update(left)
        time.sleep(0.02)


def _start(orders: dict[str, Any], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """It dies with this process, even if both halves are killed at once. No thread may have been started yet."""
    return subprocess.Popen(
        orders["command"],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: _prctl(_SET_PDEATHSIG, signal.SIGKILL),
        **orders["options"],
    )


def _run(orders: dict[str, Any]) -> None:
    log, started = LogWriter(Path(orders["logs"]), orders["restarts"]), {}
    try:
        for rank, variables in orders["ranks"]:
            started[rank] = _start(orders, variables)
    except OSError as error:
        _tell(f"{orders['command'][0][:200]}: {error.strerror}")
    ranks = {each.pid: rank for rank, each in started.items()}
    copiers = [threading.Thread(target=_copy, args=(started[rank].stdout, rank, log), daemon=True) for rank in started]
    for thread in (*copiers, threading.Thread(target=_reap, args=(ranks,), daemon=True)):
        thread.start()
    try:
        sys.stdin.read()
    finally:
        ranks.clear()  # A rank that is stopped from here has not failed.
        _stop_all()
        for copier in copiers:
            copier.join(1)


def main(orders: dict[str, Any]) -> None:
    for number in _STOPS:
        signal.signal(number, lambda *_: sys.exit())
    outer, inner = os.getpid(), os.fork()
    _prctl(_SET_CHILD_SUBREAPER, 1)  # Whatever a rank leaves behind, even in a session of its own, becomes our child.
    if inner:
        try:
            os.waitpid(inner, 0)
        finally:
            _stop_all()
    else:
        _prctl(_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() == outer:
            _run(orders)


if __name__ == "__main__":
    main(json.loads(sys.stdin.readline()))
