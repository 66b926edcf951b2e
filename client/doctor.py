"""Adds what only the caller's machine can check to the coordinator's diagnosis."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.empty_pb2 import Empty

from tensorherd.client.connection import Connection
from tensorherd.examination import why_closed
from tensorherd.findings import completed, judge_clock, least_skew, warning
from tensorherd.release import VERSION
from tensorherd.states import NodeState
from tensorherd.units import Address
from tensorherd.v1.cluster_pb2 import ClusterStatus
from tensorherd.v1.diagnosis_pb2 import Diagnosis, Finding

AT_ONCE = 64


def diagnose(connection: Connection) -> list[Finding]:
    asked = time.time()
    diagnosis: Diagnosis = connection.call("Diagnose", Empty(), long=True)
    ahead = -least_skew(diagnosis.clock, (asked, time.time() - diagnosis.seconds))
    status: ClusterStatus = connection.call("Status", Empty())
    found = [*diagnosis.findings, *judge_clock("this machine", ahead), *_unreached(status)]
    if diagnosis.version != VERSION:
        message = f"this machine has tensorherd {VERSION}, and the coordinator {diagnosis.version}"
        found.append(warning("versions", message, "Install one version on both."))
    return completed(found, {each.check: each.message for each in diagnosis.findings if each.level == "ok"})


def _unreached(status: ClusterStatus) -> Iterator[Finding]:
    nodes = [node for node in status.nodes if node.state not in (NodeState.OFFLINE, NodeState.FAILED)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        causes = pool.map(lambda node: why_closed(Address.parse(node.address)), nodes)
    for node, cause in zip(nodes, causes, strict=True):
        if cause:
            yield warning(
                "reachability",
                f"this machine cannot reach {node.name} at {node.address} ({cause})",
                "Open that port to this machine, if it is to publish or load weights, or submit jobs.",
            )
