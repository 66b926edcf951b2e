"""What both daemons do as processes: own a directory, log, answer to systemd, and stop when told."""

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from tensorherd.errors import ConfigError
from tensorherd.files import make_directory
from tensorherd.settings import DaemonSettings
from tensorherd.tasks import run_together

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
"""As syslog numbers them."""


def run_daemon(
    settings: DaemonSettings,
    directory: Path,
    serve: Callable[[], Coroutine[Any, Any, None]],
    drain: Callable[[], bool] = bool,
) -> None:
    """Run `serve` until it ends or the process is told to stop, which cancels it.

    SIGTERM calls `drain` first. If that says true, `serve` will end by itself.
    """

    async def main() -> None:
        loop, serving = asyncio.get_running_loop(), asyncio.create_task(run_together(serve(), _feed_watchdog()))

        def stop() -> None:
            if not serving.cancelling():
                notify("STOPPING=1")
                serving.cancel()

        def stop_with_stdin() -> None:
            while os.read(0, 4096):
                pass
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(stop)

        loop.add_signal_handler(signal.SIGINT, stop)
        loop.add_signal_handler(signal.SIGTERM, lambda: notify("STOPPING=1") if drain() else stop())
        if settings.exit_with_stdin:
            threading.Thread(target=stop_with_stdin, daemon=True).start()
        with contextlib.suppress(asyncio.CancelledError):
            await serving

    start_logging(settings.log_level)
    # Each peer takes a descriptor, and systemd's soft limit is 1,024.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1], hard))
    with own_directory(directory):
        asyncio.run(main())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It has stopped, and another Ctrl-C could only spoil the exit.


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        record.priority = _PRIORITIES.get(record.levelno, 2)
        # Messages quote users' text, which must not forge a line or drive the terminal.
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in super().formatMessage(record))


def _is_journal() -> bool:
    """The variable is inherited, so it counts only if it names our own standard error."""
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def start_logging(level: str, *, captured: bool = False) -> None:
    """Whoever captures the lines adds the time, as the journal does."""
    handler, marked = logging.StreamHandler(sys.stderr), captured or _is_journal()
    handler.setFormatter(_Formatter("<%(priority)d>%(message)s" if marked else "%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("tensorherd").setLevel(level.upper())


def read_log_line(line: str) -> tuple[int, str]:
    """The level and text of a captured line. What does not come from a logger, such as a traceback, is a warning."""
    for level, priority in _PRIORITIES.items():
        if line.startswith(mark := f"<{priority}>"):
            return level, line.removeprefix(mark)
    return logging.WARNING, line


def notify(message: str) -> None:
    """sd_notify(3). Does nothing outside systemd."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
            sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def _feed_watchdog() -> None:
    seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
    while seconds:
        notify("WATCHDOG=1")
        await asyncio.sleep(seconds / 3)
    await asyncio.Event().wait()


@contextlib.contextmanager
def own_directory(directory: Path) -> Iterator[None]:
    make_directory(directory)
    try:
        lock = (directory / "lock").open("a+")
    except OSError as error:
        raise ConfigError(f"cannot use the directory {directory}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise ConfigError(
                f"the directory {directory} is in use by another daemon (process {lock.read().strip()}); "
                "give this one its own --dir"
            ) from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        yield
