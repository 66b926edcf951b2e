"""`client.jobs`: programs that run on the workers."""

import builtins
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tensorherd.client.requests import named
from tensorherd.client.training.workdir import pack
from tensorherd.errors import InvalidRequest, NeedsUpload, Unavailable, look_up
from tensorherd.specs import PublicationSpec
from tensorherd.states import ENDED_JOBS
from tensorherd.training import ARCHIVE, JOB_FILES, JobSpec
from tensorherd.v1.job_pb2 import JobRecord, JobStatus, LogLine, LogLines, LogRequest
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.weights.source import TensorInfo

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client

POLL_SECONDS, SUBMIT_TRIES = 0.2, 10


class _Archive:
    def __init__(self, data: bytes) -> None:
        self._data, self.tensors, self.files = data, {ARCHIVE: TensorInfo("uint8", (len(data),))}, list[str]()

    def read(self, tensor: str, start: int, stop: int) -> bytes:
        return self._data[start:stop]

    def read_file(self, name: str) -> bytes:
        raise KeyError(name)


class Jobs:
    def __init__(self, client: "Client") -> None:
        self._client = client

    def submit(self, /, command: Sequence[str], **spec: Any) -> str:
        """Return its name once it is queued. The other keywords are the keys of a job's spec."""
        if isinstance(command, str):
            raise InvalidRequest('a command is a list, such as ["python", "train.py"]')
        given = {key: str(value) if key == "workdir" else value for key, value in spec.items() if value is not None}
        return self.submit_spec(JobSpec.parse({"command": list(map(str, command)), **given}))

    def submit_spec(self, spec: JobSpec) -> str:
        record, files = JobRecord(id=secrets.token_hex(8), spec=spec.to_struct()), _Archive(pack(spec.workdir))
        for tries_left in reversed(range(SUBMIT_TRIES)):
            number, _ = self._client.weights.write_source(
                PublicationSpec(name=JOB_FILES, keep=1), files, {}, reuse=True
            )
            record.files.CopyFrom(PinnedModel(revision=str(number)))
            try:
                self._client.connection.call("Submit", record)
                break
            except NeedsUpload:  # Another submission has pushed the files out.
                if not tries_left:
                    raise
        return spec.name

    def list(self) -> builtins.list[JobStatus]:
        return self._client.status().jobs

    def status(self, name: str) -> JobStatus:
        return look_up("job", name, {each.name: each for each in self.list()})

    def wait(self, name: str, timeout: float | None = None) -> JobStatus:
        """Until it has succeeded, failed or been cancelled."""
        deadline = time.monotonic() + (timeout or 0)
        while (status := self.status(name)).state not in ENDED_JOBS:
            if timeout is not None and time.monotonic() > deadline:
                raise Unavailable(f"the job {name} is still {status.state} after {timeout:g} s")
            time.sleep(POLL_SECONDS)
        return status

    def logs(self, name: str, *, rank: int | None = None, follow: bool = False) -> Iterator[LogLine]:
        """Each rank's lines are in their order. With `follow`, it lasts until the job has ended."""

        def note(request: LogRequest, reply: LogLines) -> bool:
            request.cursors[reply.node] = reply.cursor
            return True

        asked = LogRequest(job=named(name).name, follow=follow, rank=rank)
        replies = self._client.connection.resumed("Logs", asked, note)
        return (line for reply in replies for line in reply.lines if rank is None or line.rank in (rank, -1))

    def cancel(self, name: str) -> None:
        """Return when its processes have gone."""
        self._client.connection.call("Cancel", LogRequest(job=named(name).name), long=True)
