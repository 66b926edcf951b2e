"""Profiles a model that this machine can read, with no cluster. That needs torch, so it runs in another process."""

import subprocess
import sys

from tensorherd.errors import TensorherdError
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.shard_pb2 import TaskReport
from tensorherd.wire.status import from_message


def profile_here(model: str) -> ModelProfile:
    """Of a path, or of a name on the Hub. No weights are read."""
    command = [sys.executable, "-P", "-m", "tensorherd.profiler", model]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TensorherdError(f"cannot profile {model}: {last or f'the process ended with status {done.returncode}'}")
    report = TaskReport.FromString(done.stdout)
    if report.HasField("error"):
        raise from_message(report.error)
    return report.profile
