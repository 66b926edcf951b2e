"""The client for ordinary code. One may be shared between threads."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from google.protobuf.empty_pb2 import Empty

from tensorherd.backups import write_backup
from tensorherd.client import requests
from tensorherd.client.connection import Connection
from tensorherd.client.deploying import Deploying, Shown, spec_of
from tensorherd.client.planning import Described, request_plan
from tensorherd.client.requests import Messages, ModelName, Prompt, SamplingOptions
from tensorherd.client.results import Output, Plan, Status
from tensorherd.errors import Unavailable
from tensorherd.specs import ClientSettings, PublicationSpec
from tensorherd.tokens import Token
from tensorherd.training import ServerSpec
from tensorherd.v1.cluster_pb2 import Event, EventsRequest, TokenInfo
from tensorherd.v1.diagnosis_pb2 import Failures, Finding
from tensorherd.v1.parameters_pb2 import FindRequest

if TYPE_CHECKING:
    import torch

    from tensorherd.client.training.checkpoints import Checkpoints
    from tensorherd.client.training.group import Group
    from tensorherd.client.training.jobs import Jobs
    from tensorherd.client.training.parameters import ParameterServer
    from tensorherd.client.weights import Weights

MIXED_TRIES = 20


class Client:
    """`token` is the text or a file with it; by default `TENSORHERD_TOKEN`, then the one from `tensorherd login`.

    `timeout` bounds connecting and each short call. Deploying and generating take as long as they need, and wait up
    to `resume_timeout` for a coordinator to come back. `disk` bounds this user's cache of weights: by default a tenth
    of the free space, and 0 for none.
    """

    def __init__(
        self,
        token: str | os.PathLike[str] | None = None,
        *,
        timeout: float | str = 10,
        resume_timeout: float | str = 60,
        disk: int | str | None = None,
    ) -> None:
        self._settings = ClientSettings.parse({"timeout": timeout, "resume_timeout": resume_timeout, "disk": disk})
        self.connection = Connection(Token.find(token), self._settings)
        self._call, self._closing = self.connection.call, contextlib.ExitStack()
        self._closing.callback(self.connection.close)

    @functools.cached_property
    def weights(self) -> "Weights":
        from tensorherd.client.weights import Weights

        return Weights(self.connection, self._settings.disk)

    @functools.cached_property
    def jobs(self) -> "Jobs":
        from tensorherd.client.training.jobs import Jobs

        return Jobs(self)

    def group(self, name: str, size: int, rank: int | None = None, *, zone: str = "", timeout: float = 600) -> "Group":
        """Return when `size` members have come. `timeout` bounds that, and each wait for a member after it."""
        made: Group = requests.with_torch("client.training.group").Group(
            self.connection, name, size, rank, zone, timeout
        )
        return made

    def checkpoints(
        self,
        name: str,
        *,
        copies: int | None = None,
        keep: int | None = None,
        every_steps: int | None = None,
        every_seconds: float | str | None = None,
        timeout: float = 600,
    ) -> "Checkpoints":
        """They are the versions of `name` in the store."""
        spec, kind = (
            PublicationSpec.parse({"name": name, "copies": copies, "keep": keep}),
            requests.with_torch("client.training.checkpoints").Checkpoints,
        )
        made: Checkpoints = kind(self, spec, (every_steps, every_seconds), timeout)
        self._closing.callback(made.wait)  # A save that is under way needs the connection.
        return made

    def parameters(self, name: str, *, rank: int | None = None, timeout: float = 600, **spec: Any) -> "ParameterServer":
        """Make a parameter server, or reach the one that has this name and spec. `rank` tells trainers apart."""
        kind = requests.with_torch("client.training.parameters").ParameterServer
        made: ParameterServer = kind(self, ServerSpec.parse({"name": name, **spec}), rank, timeout)
        return made

    def remove_parameters(self, name: str) -> None:
        self._call("Dismiss", FindRequest(name=requests.named(name).name))

    def status(self) -> Status:
        return Status(self._call("Status", Empty()))

    def deploy(
        self,
        /,
        model: ModelName,
        *,
        progress: Shown = None,
        upload_progress: Callable[[int, int], object] | None = None,
        **spec: Any,
    ) -> "Model":
        """Return when the model is ready. The other keywords are the keys of a deployment spec."""
        return Model(self, self._deploying(progress, upload_progress).deploy(model, spec))

    def update(
        self,
        deployment: str,
        /,
        *,
        progress: Shown = None,
        upload_progress: Callable[[int, int], object] | None = None,
        **changes: Any,
    ) -> None:
        """Change keys of a deployment's spec, `model` among them, with no failed request. None restores a default."""
        self._deploying(progress, upload_progress).update(deployment, changes)

    def plan(self, /, model: ModelName, *, cluster: Described | None = None, **spec: Any) -> Plan:
        """What `deploy` would do with these keywords. `cluster` describes other hosts, as a YAML file or a dict."""
        return Plan(request_plan(self.connection, spec_of(model, spec), cluster))

    def apply(
        self,
        file: str | os.PathLike[str],
        *,
        progress: Shown = None,
        upload_progress: Callable[[int, int], object] | None = None,
    ) -> dict[str, str]:
        """Deploy or update what a YAML file declares. Return `created`, `updated` or `unchanged` for each name."""
        from tensorherd.client.applying import apply

        return apply(self._deploying(progress, upload_progress), self.jobs, Path(file))

    def events(self, *, follow: bool = False) -> Generator[Event, None, None]:
        """The latest events, oldest first; with `follow`, also those to come."""
        return self.connection.resumed("Events", EventsRequest(follow=follow), requests.note_event)

    def doctor(self) -> list[Finding]:
        """Check the hosts and the ways between them. Each finding that is not `ok` has a remedy."""
        from tensorherd.client.doctor import diagnose

        return diagnose(self.connection)

    def failures(self) -> Failures:
        """The model processes that have lately failed, oldest first, each with the last lines that it wrote."""
        found: Failures = self._call("ListFailures", Empty(), long=True)
        return found

    def model(self, name: str) -> "Model":
        """One that is already deployed."""
        self.status().deployment(name)
        return Model(self, name)

    def undeploy(self, name: str) -> None:
        self._call("Undeploy", requests.named(name))

    def identify(self) -> TokenInfo:
        """The name, scope and expiry of this client's token."""
        info: TokenInfo = self._call("Identify", Empty())
        return info

    def create_token(
        self,
        name: str,
        scope: str,
        ttl: float | str | None = None,
        *,
        models: Sequence[str] = (),
        max_requests: int | None = None,
    ) -> str:
        """One of scope `infer` can be limited to some deployments, and to so many requests under way."""
        request = requests.token_request(name=name, scope=scope, ttl=ttl, models=models, max_requests=max_requests)
        return str(self._call("CreateToken", request).token)

    def authority(self) -> str:
        """The cluster's CA in PEM, for programs that call its HTTPS port."""
        return self.connection.line.contact.authority.decode()

    def tokens(self) -> list[TokenInfo]:
        return list(self._call("ListTokens", Empty()).tokens)

    def revoke_token(self, name: str) -> None:
        self._call("RevokeToken", requests.named(name))

    def remove_node(self, name: str) -> None:
        self._call("RemoveNode", requests.named(name))

    def drain_node(self, name: str) -> None:
        """Give a worker no new work, and return when its shards, and any only copy of a chunk, have moved."""
        self._call("DrainNode", requests.named(name), long=True)

    def resume_node(self, name: str) -> None:
        self._call("ResumeNode", requests.named(name))

    def backup(self, file: str | os.PathLike[str]) -> None:
        """Write the coordinator's whole state, with the CA's key, to a new file that only this user can read."""
        write_backup(Path(file), {each.key: each.value for each in self.connection.stream("Backup", Empty())})

    def allow_collection(self) -> None:
        """After a restore, let workers free the chunks that the restored catalog does not name."""
        self._call("Collect", Empty())

    def close(self) -> None:
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deploying(self, progress: Shown, upload_progress: Callable[[int, int], object] | None) -> Deploying:
        return Deploying(self.connection, lambda: self.weights, progress, upload_progress)


@dataclass(frozen=True)
class Model:
    """A deployment."""

    client: Client
    name: str

    def generate(self, prompt: Prompt = None, **options: Unpack[SamplingOptions]) -> Output:
        """Continue text or a list of token ids. A model that hears or sees takes named tensors, also as keywords."""
        return Output.of(self._pieces(prompt, options))

    def chat(self, messages: Messages, **options: Unpack[SamplingOptions]) -> Output:
        return Output.of(self._pieces(requests.as_messages(messages), options))

    def stream(
        self, prompt: Prompt | Messages = None, **options: Unpack[SamplingOptions]
    ) -> Generator[Output, None, None]:
        """The pieces of an answer as they come. Closing or dropping the iterator cancels the rest."""
        return (Output.of([piece]) for piece in self._pieces(prompt, options))

    def forward(self, /, **inputs: Any) -> dict[str, "torch.Tensor"]:
        """Named tensors in and out, as the model's own `forward` has them."""
        return self._outputs(requests.forward_request(self.name, inputs))

    def embed(self, texts: str | Iterable[str | Sequence[int]]) -> "torch.Tensor":
        """[texts, size], or [size] for one string."""
        vectors = self._outputs(requests.embed_request(self.name, texts))["embeddings"]
        return vectors[0] if isinstance(texts, str) else vectors

    def _outputs(self, request: Any) -> dict[str, "torch.Tensor"]:
        for _ in range(MIXED_TRIES):
            pieces = list(self.client.connection.resumed("Generate", request, requests.note_piece))
            if requests.is_of_one_version(pieces):
                return dict(requests.with_torch("client.tensors").joined(pieces))
        raise Unavailable(f"{self.name} was updated in the middle of this batch {MIXED_TRIES} times")

    def update(self, **changes: Any) -> None:
        self.client.update(self.name, **changes)

    def undeploy(self) -> None:
        self.client.undeploy(self.name)

    def _pieces(self, prompt: Prompt | Messages, options: SamplingOptions) -> Iterator[Any]:
        request = requests.generate_request(self.name, prompt, options)
        return self.client.connection.resumed("Generate", request, requests.note_piece)
