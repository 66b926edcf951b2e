"""A real systemd, as process 1 of namespaces that the test makes. All that it writes is gone afterwards."""

import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

import tensorherd
from tests.support.waiting import wait_for

PYTHON = Path("/usr/bin/python{}.{}".format(*sys.version_info))
"""The services' users can read the system's own, which must suit this environment's packages."""
_BOOT = """
set -e
mount -t tmpfs tmpfs "$SCRATCH"
for each in etc var opt home; do
    mkdir -p "$SCRATCH/$each/up" "$SCRATCH/$each/work"
    mount -t overlay overlay -o "lowerdir=/$each,upperdir=$SCRATCH/$each/up,workdir=$SCRATCH/$each/work" /$each
done
rm -rf /opt/tensorherd /etc/tensorherd /etc/systemd/system/* /var/lib/tensorherd-* /var/lib/private/tensorherd-*
mkdir -p /opt/dependencies /opt/models "$SCRATCH/dev"
mount --bind -o ro "$DEPENDENCIES" /opt/dependencies
cp -r "$MODELS"/. /opt/models && chmod -R a+rX /opt/models
"$PYTHON" -m venv --without-pip /opt/tensorherd
site=$(echo /opt/tensorherd/lib/*/site-packages)
echo /opt/dependencies > "$site/dependencies.pth"
cp -rL "$PACKAGE" "$site"

for each in null zero full random urandom tty ptmx; do cp -a /dev/$each "$SCRATCH/dev"; done
mkdir "$SCRATCH/dev/pts" "$SCRATCH/dev/shm"
mount --bind "$SCRATCH/dev" /dev
mount -t devpts devpts /dev/pts
for each in /run /lib/systemd/system-generators /lib/systemd/system/*.wants; do
    mount -t tmpfs -o mode=755 tmpfs $each
done
for each in /tmp /dev/shm; do mount -t tmpfs tmpfs $each; done
mount --bind -o ro /proc/sys /proc/sys
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --make-rshared /
ip link set lo up
for each in sysinit basic; do printf '[Unit]\\nDefaultDependencies=no\\n' > /etc/systemd/system/$each.target; done
printf '[Unit]\\nWants=systemd-journald.service\\n' > /etc/systemd/system/bare.target
exec env -i container=test /lib/systemd/systemd --system --unit=bare.target --log-target=journal
"""


def _own_cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    return next((Path(each[1], own) for each in mounts if each[2] == "cgroup2"), None)


def systemd_can_boot():
    return bool(PYTHON.exists() and shutil.which("systemctl") and _own_cgroup() and os.access(_own_cgroup(), os.W_OK))


class Machine:
    """tensorherd is installed in /opt/tensorherd, and `models` are in /opt/models."""

    def __init__(self, scratch, models):
        self._cgroup = _own_cgroup() / f"tensorherd-{secrets.token_hex(4)}"
        self._given = {
            "SCRATCH": scratch,
            "MODELS": models,
            "PYTHON": PYTHON,
            "DEPENDENCIES": sysconfig.get_path("purelib"),
            "PACKAGE": Path(tensorherd.__file__).parent,
            "PATH": os.environ["PATH"],
        }

    def __enter__(self):
        self._cgroup.mkdir()
        spaces = ["--mount", "--net", "--uts", "--ipc", "--cgroup", "--pid", "--fork", "--kill-child", "--mount-proc"]
        joining = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self._cgroup]
        self._process = subprocess.Popen(
            [*joining, "unshare", *spaces, "sh", "-c", _BOOT], env={key: str(each) for key, each in self._given.items()}
        )
        try:
            [self._first] = wait_for(lambda: psutil.Process(self._process.pid).children())
            wait_for(lambda: self._first.name() == "systemd", 60)
            wait_for(lambda: self.run("systemctl is-active systemd-journald").returncode == 0)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        wait_for(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            Path(folder).rmdir()

    def run(self, script):
        """As root, in a shell where `tensorherd` is the installed one."""
        command = f'tensorherd() {{ /opt/tensorherd/bin/python -m tensorherd "$@"; }}\nset -e\n{script}'
        entering = ["nsenter", "--all", "--target", str(self._first.pid), "bash", "-c", command]
        environment = {"PATH": "/usr/bin:/usr/sbin:/bin", "HOME": "/home/admin"}
        return subprocess.run(entering, env=environment, capture_output=True, text=True, timeout=280, check=False)

    def succeeds(self, script):
        done = self.run(script)
        assert done.returncode == 0, done.stdout + done.stderr + self.run("journalctl -n 60").stdout
        return done.stdout
