"""A worker's processes, seen from outside."""

import contextlib
import os
import re
from pathlib import Path

import psutil


def shard_processes(daemon):
    """The children of its warm process."""
    found = []
    for child in psutil.Process(daemon.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each for each in child.children() if not is_gone(each)]
    return found


def shard_ports(daemon):
    connections = (each for process in shard_processes(daemon) for each in process.net_connections())
    return [each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shard_peak(daemon):
    """The most that its one shard has had resident, less the pages that it shares with the warm process."""
    [process] = shard_processes(daemon)
    peak, now = (
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()),
        process.memory_full_info(),
    )
    return int(peak[1]) * 1024 - (now.rss - now.uss)


def patched(folder, code):
    """A launcher under which `code` runs before the daemon does, with `tensorherd.release` as `release`."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"from tensorherd import release\n{code}\n")
    return ["env", f"PYTHONPATH={os.pathsep.join(filter(None, (str(folder), os.environ.get('PYTHONPATH'))))}"]
