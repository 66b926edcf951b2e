"""Hosts in network namespaces, on a bridge that exists only for them and for this process."""

import contextlib
import fcntl
import os
import secrets
import select
import shutil
import struct
import subprocess
import threading
import time
from collections import deque

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def _run(command, stdin=None):
    subprocess.run(command.split(), check=True, capture_output=True, text=True, input=stdin)


def _bucket(megabits):
    return f"root tbf rate {megabits}mbit burst 256kb latency 50ms"


def namespaces_work():
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        return False
    return subprocess.run(["unshare", "--net", "true"], check=False).returncode == 0


class Network:
    """Host 0 is this process's side of the bridge. The addresses are from the range set aside for benchmarks."""

    def __init__(self, hosts, block=18):
        self._tag, self._subnet, self._hosts = (
            f"th{secrets.token_hex(3)}",
            f"198.{block}.{secrets.randbelow(250)}",
            hosts,
        )

    def __enter__(self):
        try:
            _run(f"ip link add {self._tag} type bridge")
            _run(f"ip address add {self.address(0)}/24 dev {self._tag}")
            _run(f"ip link set {self._tag} up")
            for host in range(1, self._hosts + 1):
                name = self._name(host)
                _run(f"ip netns add {name}")
                _run(f"ip link add {name} type veth peer name eth0 netns {name}")
                _run(f"ip link set {name} master {self._tag} up")
                _run(f"ip -n {name} address add {self.address(host)}/24 dev eth0")
                _run(f"ip -n {name} link set eth0 up")
                _run(f"ip -n {name} link set lo up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in range(1, self._hosts + 1):
            subprocess.run(["ip", "link", "delete", self._name(host)], capture_output=True, check=False)
            subprocess.run(["ip", "netns", "delete", self._name(host)], capture_output=True, check=False)
        for link in (f"{self._tag}-up", f"{self._tag}-far", self._tag):
            subprocess.run(["ip", "link", "delete", link], capture_output=True, check=False)

    def address(self, host):
        return f"{self._subnet}.{host + 1}"

    def launcher(self, host):
        return ["ip", "netns", "exec", self._name(host)]

    def attach(self, host, other):
        """Give the host a second interface, on the `other` network's bridge, with that network's address for it."""
        name, outside = self._name(host), other._name(host)
        _run(f"ip link add {outside} type veth peer name eth1 netns {name}")
        _run(f"ip link set {outside} master {other._tag} up")
        _run(f"ip -n {name} address add {other.address(host)}/24 dev eth1")
        _run(f"ip -n {name} link set eth1 up")

    def partition(self, host, *others):
        """Silently drop what passes between `host` and the others."""
        addresses = ", ".join(map(self.address, others))
        rules = f"""table ip cut {{
            chain in {{ type filter hook input priority 0; ip saddr {{ {addresses} }} drop; }}
            chain out {{ type filter hook postrouting priority 0; ip daddr {{ {addresses} }} drop; }}
        }}"""
        _run(f"ip netns exec {self._name(host)} nft -f -", rules)

    def heal(self, host):
        _run(f"ip netns exec {self._name(host)} nft flush ruleset")

    def shape(self, host, megabits):
        """Limit the host's link in both directions. The burst lets offloaded segments through whole, as a NIC does."""
        _run(f"tc qdisc replace dev {self._name(host)} {_bucket(megabits)}")
        _run(f"tc -n {self._name(host)} qdisc replace dev eth0 {_bucket(megabits)}")

    def behind_uplink(self, hosts, megabits):
        """Move the hosts to a second bridge, which one link of that speed joins to the first."""
        far, up, down = (f"{self._tag}-{each}" for each in ("far", "up", "down"))
        _run(f"ip link add {far} up type bridge")
        _run(f"ip link add {up} type veth peer name {down}")
        for end, bridge in ((up, far), (down, self._tag)):
            _run(f"ip link set {end} master {bridge} up")
            _run(f"tc qdisc replace dev {end} {_bucket(megabits)}")
        for host in hosts:
            _run(f"ip link set {self._name(host)} master {far}")

    @contextlib.contextmanager
    def delayed(self, host, seconds):
        """Hold each of the host's frames for so long, in both directions. It needs no netem; shape it afterwards."""
        name, taps, stopping = self._name(host), [], threading.Event()
        _run(f"ip link delete {name}")
        for each in (name, f"{name}t"):
            taps.append(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(taps[-1], _TUNSETIFF, struct.pack("16sH", each.encode(), _TAP_WITHOUT_HEADER))
        _run(f"ip link set {name} master {self._tag} up")
        _run(f"ip link set {name}t netns {name} name eth0")
        _run(f"ip -n {name} address add {self.address(host)}/24 dev eth0")
        _run(f"ip -n {name} link set eth0 up")

        def relay():
            held = deque()
            while not stopping.is_set():
                for tap in select.select(taps, [], [], max(held[0][0] - time.monotonic(), 0) if held else 0.1)[0]:
                    held.append((time.monotonic() + seconds, taps[tap == taps[0]], os.read(tap, 2**16)))
                while held and held[0][0] <= time.monotonic():
                    os.write(*held.popleft()[1:])

        (thread := threading.Thread(target=relay, daemon=True)).start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()
            for tap in taps:
                os.close(tap)

    def _name(self, host):
        return f"{self._tag}-{host}"
