"""Who may call what, and the tokens that say so."""

import dataclasses
import datetime
import hmac
import time
from collections.abc import Callable, Sequence
from typing import Any

from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.workloads import Job
from tensorherd.errors import (
    AlreadyExists,
    InvalidRequest,
    PermissionDenied,
    Unauthenticated,
    look_up,
)
from tensorherd.specs import TokenSpec
from tensorherd.states import JobState
from tensorherd.tokens import Token
from tensorherd.training import JOB_FILES
from tensorherd.units import Address
from tensorherd.v1.cluster_pb2 import TokenInfo
from tensorherd.v1.job_pb2 import JobRecord
from tensorherd.v1.state_pb2 import TokenRecord
from tensorherd.wire.server import REFLECTION, Call

ID_LENGTH = 32
NODE = "node"
"""The scope of a worker's own token, whose name is the node's id."""
JOB = "job"
"""The scope of the token of one generation of a job."""
LOOK, TRAIN = "infer or monitor", "operator, or a job's"
GRANTS = {
    "infer": {LOOK, "infer"},
    "monitor": {LOOK, "monitor"},
    "operator": {LOOK, "infer", "monitor", "operator", TRAIN},
    "admin": {LOOK, "infer", "monitor", "operator", TRAIN, "admin", "join"},
    "join": {"join"},
    NODE: {NODE},
    JOB: {LOOK, TRAIN},
}
NEEDS = {
    REFLECTION: LOOK,
    "tensorherd.v1.Inference": "infer",
    "tensorherd.v1.Cluster/Identify": LOOK,
    "tensorherd.v1.Cluster/Status": LOOK,
    "tensorherd.v1.Cluster/Plan": "operator",
    "tensorherd.v1.Cluster/Deploy": "operator",
    "tensorherd.v1.Cluster/Update": "operator",
    "tensorherd.v1.Cluster/Events": "monitor",
    "tensorherd.v1.Cluster/Undeploy": "operator",
    "tensorherd.v1.Cluster/Diagnose": "operator",
    "tensorherd.v1.Cluster/ListFailures": "operator",
    "tensorherd.v1.Catalog": "operator",
    **{f"tensorherd.v1.Catalog/{method}": TRAIN for method in ("Lease", "Commit", "List")},
    "tensorherd.v1.Groups": TRAIN,
    "tensorherd.v1.Jobs": "operator",
    "tensorherd.v1.Servers": "operator",
    "tensorherd.v1.Servers/Find": TRAIN,
    "tensorherd.v1.Membership/Join": "join",
    "tensorherd.v1.Membership": NODE,
}
"""By method or by service. Whatever is not here needs `admin`."""


def is_valid(info: TokenInfo, now: float) -> bool:
    return not info.revoked and not 0 < info.expires_at <= now


def may_call(info: TokenInfo, deployment: str) -> bool:
    return not info.models or deployment in info.models


class Access:
    def __init__(self, ledger: Ledger, join_ttl: float) -> None:
        self._ledger, self._join_ttl = ledger, join_ttl
        self.addresses: Sequence[Address] = ()
        """What new tokens carry."""
        self.user_agents: dict[str, str] = {}
        """By a worker's id: the release that it last called as, which says why one is refused."""

    def guard(self, call: Call) -> Callable[[], None]:
        digest = _presented(call.metadata).digest
        needed = NEEDS.get(f"{call.service}/{call.method}") or NEEDS.get(call.service, "admin")
        if node_id := self._ledger.state.node_secrets.get(digest):
            self.user_agents[node_id] = call.user_agent

        def check() -> None:
            if needed not in GRANTS[(info := self.identify(digest)).scope]:
                raise PermissionDenied(f"this needs a token of scope {needed}; {info.name} has {info.scope}")

        return check

    def caller(self, call: Call) -> TokenInfo:
        return self.identify(_presented(call.metadata).digest)

    def digest(self, call: Call) -> str:
        return _presented(call.metadata).digest

    def operator_id(self, call: Call) -> str:
        """Names the caller's token in a certificate."""
        return self.digest(call)[:ID_LENGTH]

    def operators(self) -> list[str]:
        """The ids of the tokens that may reach workers now."""
        valid = {key: each.info for key, each in self._ledger.state.tokens.items() if is_valid(each.info, time.time())}
        digests = (*(key for key, info in valid.items() if "operator" in GRANTS[info.scope]), *self._running())
        return [key[:ID_LENGTH] for key in digests]

    def job_token(self, record: JobRecord) -> Token:
        """It follows from the CA's key, so it is stored nowhere, and ends with the job's generation."""
        secret = hmac.digest(self._ledger.authority.key, f"job {record.id} {record.generation}".encode(), "sha256")
        return dataclasses.replace(fresh := self.mint(), secret=secret[: len(fresh.secret)])

    def job_of(self, digest: str) -> Job | None:
        return None if digest in self._ledger.state.tokens else self._running().get(digest)

    def check_write(self, digest: str, name: str) -> None:
        """Of a set in the store."""
        self.identify(digest)
        known, job = self._ledger.state.sets.get(name), self.job_of(digest)
        if job and (name == JOB_FILES or (known and known.job != job.spec.name and name not in job.spec.writes)):
            raise PermissionDenied(
                f"{name} was not made by a job named {job.spec.name}; to add to it, submit with --writes {name}"
            )

    def _running(self) -> dict[str, Job]:
        jobs = self._ledger.state.jobs.values()
        return {self.job_token(job.record).digest: job for job in jobs if job.record.state == JobState.RUNNING}

    def identify(self, digest: str) -> TokenInfo:
        state = self._ledger.state
        if digest in state.node_secrets:
            return TokenInfo(name=state.node_secrets[digest], scope=NODE)
        if job := self.job_of(digest):
            return TokenInfo(name=job.spec.name, scope=JOB)
        if digest not in state.tokens:
            raise Unauthenticated(
                "this cluster does not know the token, or its job has moved on; ask an admin for a new one"
            )
        info = state.tokens[digest].info
        if info.revoked:
            raise Unauthenticated(f"the token {info.name} was revoked; ask an admin for a new one")
        if not is_valid(info, time.time()):
            when = datetime.datetime.fromtimestamp(info.expires_at, datetime.UTC)
            raise Unauthenticated(f"the token {info.name} expired at {when:%F %T} UTC; ask an admin for a new one")
        return info

    def mint(self) -> Token:
        return Token(tuple(self.addresses), self._ledger.authority.pin)

    async def create(self, spec: TokenSpec) -> Token:
        """The name of a token that has expired or been revoked can be used again."""
        token, now = self.mint(), time.time()
        ttl = spec.ttl or (self._join_ttl if spec.scope == "join" else None)
        info = TokenInfo(name=spec.name, scope=spec.scope, created_at=now, expires_at=now + ttl if ttl else 0)
        info.MergeFrom(TokenInfo(models=spec.models, max_requests=spec.max_requests or 0))

        def decide() -> Changes:
            namesakes = [each for each in self._ledger.state.tokens.values() if each.info.name == spec.name]
            if any(is_valid(each.info, now) for each in namesakes):
                raise AlreadyExists(f"a token is already named {spec.name}; revoke it, or choose another name")
            created = {f"token/{token.digest}": TokenRecord(digest=token.digest, info=info)}
            return {f"token/{each.digest}": None for each in namesakes} | created

        await self._ledger.change(decide)
        return token

    async def revoke(self, name: str) -> None:
        def decide() -> Changes:
            tokens = {each.info.name: each for each in self._ledger.state.tokens.values()}
            doomed = look_up("token", name, tokens)
            admins = [
                key for key, each in tokens.items() if each.info.scope == "admin" and is_valid(each.info, time.time())
            ]
            if admins == [name]:
                raise InvalidRequest(f"{name} is the only admin token; create another before revoking it")
            record = TokenRecord(digest=doomed.digest, info=doomed.info)
            record.info.revoked = True
            return {f"token/{record.digest}": record}

        await self._ledger.change(decide)


def _presented(metadata: dict[str, Any]) -> Token:
    scheme, _, text = str(metadata.get("authorization", "")).partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("this call needs a token, sent as `authorization: Bearer TOKEN`")
    return Token.parse(text)
