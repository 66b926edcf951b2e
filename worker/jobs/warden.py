"""The parent of one job's processes on one worker. It keeps their log, and leaves none of them behind.

It reads its orders as one line of JSON, and stops everything when its standard input ends, as it does when the agent
dies. It writes a line of JSON for each rank that exits.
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
_SET_CHILD_SUBREAPER = 36


def _copy(output: IO[bytes], rank: int, log: LogWriter) -> None:
    while line := output.readline(LONGEST_LINE):
        log.write(rank, line)


def _reap(ranks: dict[int, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            process, status = os.wait()
            if process in ranks:
                with contextlib.suppress(OSError):
                    os.write(
                        1, json.dumps([ranks[process], os.waitstatus_to_exitcode(status), time.time()]).encode() + b"\n"
                    )


def _stop_all() -> None:
    deadline, told = time.monotonic() + GRACE_SECONDS, set[psutil.Process]()
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with contextlib.suppress(psutil.Error):
                if (late := time.monotonic() > deadline) or process not in told:
                    process.send_signal(signal.SIGKILL if late else signal.SIGTERM)
        told.update(left)
        time.sleep(0.02)


def main(orders: dict[str, Any]) -> None:
    if sys.platform == "linux":  # Whatever a rank leaves behind, even in a session of its own, becomes our child.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())
    log, started, copiers = LogWriter(Path(orders["logs"]), orders["restarts"]), {}, []
    try:
        for rank, variables in orders["ranks"]:
            pipes: dict[str, Any] = {
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.STDOUT,
            }
            started[rank] = subprocess.Popen(
                orders["command"], env=variables, start_new_session=True, **pipes, **orders["options"]
            )
            copiers.append(threading.Thread(target=_copy, args=(started[rank].stdout, rank, log), daemon=True))
            copiers[-1].start()
    except OSError as error:
        print(json.dumps(f"{orders['command'][0][:200]}: {error.strerror}"), flush=True)
    threading.Thread(target=_reap, args=({each.pid: rank for rank, each in started.items()},), daemon=True).start()
    try:
        sys.stdin.read()
    finally:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        _stop_all()
        for copier in copiers:
            copier.join(1)


if __name__ == "__main__":
    main(json.loads(sys.stdin.readline()))
