"""A worker's processes, seen from outside."""

import contextlib

import psutil


def _listening(daemon):
    found = {}
    for child in psutil.Process(daemon.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {each.laddr.port: child for each in child.net_connections() if each.status == psutil.CONN_LISTEN}
    return found


def shard_processes(daemon):
    return list(_listening(daemon).values())


def shard_ports(daemon):
    return list(_listening(daemon))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
