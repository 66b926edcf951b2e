"""The addresses by which other hosts may reach this one."""

import contextlib
import ipaddress
import socket

import psutil

from tensorherd.units import Address

OWN_ADDRESSES = 4


def own_addresses(listen: Address) -> list[Address]:
    """This host's addresses, that of its default route first. Its name may not resolve for others."""
    if not listen.is_wildcard:
        return [Address(listen.host)]
    hosts = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(("192.0.2.1", 9))  # Asks the routing table, and sends nothing.
        hosts.append(probe.getsockname()[0])
    states = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        if name in states and states[name].isup:
            hosts += [each.address for each in addresses if each.family == socket.AF_INET]
    outward = [host for host in dict.fromkeys(hosts) if not ipaddress.ip_address(host).is_loopback]
    return [Address(host) for host in outward[:OWN_ADDRESSES] or ["127.0.0.1"]]
