"""A worker's processes, seen from outside."""

import contextlib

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
