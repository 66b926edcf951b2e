"""What `doctor` learns of one host, without importing torch."""

import contextlib
import importlib.util
import os
import runpy
import shutil
import socket
import sysconfig
import tempfile
import time
from importlib import metadata
from pathlib import Path

import pynvml

from tensorherd.release import VERSION
from tensorherd.units import Address
from tensorherd.v1.diagnosis_pb2 import Graphics, HostReport

KNOCK_SECONDS = 3
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def examine(directory: Path, *, computes: bool) -> HostReport:
    report = HostReport(directory=str(directory), versions={"tensorherd": VERSION})
    try:
        report.disk_free = shutil.disk_usage(directory).free
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        report.disk_error = error.strerror or "it failed"
    if computes:
        report.versions.update({name: metadata.version(name) for name in ("torch", "transformers")})
        report.graphics.CopyFrom(graphics())
    report.clock = time.time()
    return report


def graphics(bus: Path = Path("/sys/bus/pci/devices")) -> Graphics:
    cards = [each for each in bus.glob("*") if (each / "vendor").read_text().strip() == _NVIDIA]
    found = Graphics(
        cards=sum((each / "class").read_text().startswith(_DISPLAY_CLASS) for each in cards), torch_cuda=_torch_cuda()
    )
    compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    found.lacks_compiler = not (compiler and Path(sysconfig.get_path("include"), "Python.h").exists())
    try:
        pynvml.nvmlInit()
        with contextlib.ExitStack() as stack:
            stack.callback(pynvml.nvmlShutdown)
            found.driver, found.gpus = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
            major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
            found.driver_cuda = f"{major}.{rest // 10}"
    except pynvml.NVMLError as error:
        found.driver_error = str(error)
    return found


def _torch_cuda() -> str:
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    return runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"] or ""


def why_closed(address: Address) -> str:
    """Empty if a connection is accepted there."""
    try:
        socket.create_connection(address, KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error)
    return ""
