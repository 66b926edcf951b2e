"""A job's environment: torchrun's variables, its own token, and of the worker's only what is known to be no secret."""

import os
import re
import sys
from pathlib import Path

import psutil

from tensorherd.training import JobSpec
from tensorherd.v1.job_pb2 import JobAssignment

_PASSED = re.compile(
    r"HOME|USER|LANG|LC_\w+|TZ|TMPDIR|LD_LIBRARY_PATH|PYTHONPATH|XDG_CACHE_HOME|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
    r"|CUDA_(HOME|DEVICE_ORDER)|(NCCL|GLOO)_(SOCKET_IFNAME|IB_\w+|DEBUG)|HF_(HOME|ENDPOINT|HUB_(CACHE|OFFLINE|DISABLE_XET))"
)


def inherited() -> dict[str, str]:
    """`python` is the worker's own."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    passed = {
        name: value
        for name, value in os.environ.items()
        if _PASSED.fullmatch(name) and not re.search("://[^/]*@", value)
    }
    return passed | {"PATH": path}


def for_rank(assignment: JobAssignment, spec: JobSpec, local_rank: int, own: dict[str, str]) -> dict[str, str]:
    """`own` is what `inherited` gave, with the changes for the job's user."""
    count, seen = spec.procs_per_node, os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [int(name.partition(":")[2]) for name in assignment.place.gpus]
    # Left to themselves, Gloo and NCCL go by what the host's name resolves to.
    cards = (
        name for name, found in psutil.net_if_addrs().items() if any(each.address == assignment.host for each in found)
    )
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), next(cards, ""))
    defaults |= {"OMP_NUM_THREADS": str(max(assignment.place.cpus // count, 1)), "PYTHONUNBUFFERED": "1"}
    fixed = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), assignment.node_rank * count + local_rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), assignment.nodes * count),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": count,
        "GROUP_RANK": assignment.node_rank,
        "GROUP_WORLD_SIZE": assignment.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": assignment.master_host,
        "MASTER_PORT": assignment.master_port,
        "TORCHELASTIC_RUN_ID": spec.name,
        "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts or 0,
        "CUDA_VISIBLE_DEVICES": ",".join(seen.split(",")[at] if seen else str(at) for at in gpus),
        "TENSORHERD_TOKEN": assignment.token,
        "TENSORHERD_MEMBER_HOST": assignment.host,
    }
    return (
        {name: value for name, value in defaults.items() if value}
        | own
        | spec.env
        | {k: str(v) for k, v in fixed.items()}
    )
