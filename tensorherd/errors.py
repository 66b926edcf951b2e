"""One error for each cause that a caller would handle differently."""

import difflib
from collections.abc import Collection, Mapping
from typing import ClassVar, TypeVar

T = TypeVar("T")


class TensorherdError(Exception):
    """Base of every error that tensorherd raises."""

    status: ClassVar[str] = "INTERNAL"
    """The gRPC status code that carries it."""

    retryable: ClassVar[bool] = False
    """Whether the same call may succeed a little later."""

    exit_status: ClassVar[int] = 1
    """Of a command that it ends."""


class InvalidRequest(TensorherdError):
    """A prompt, sampling value, name or spec cannot be used as given."""

    status = "INVALID_ARGUMENT"


class ConfigError(TensorherdError):
    """A daemon cannot start with its settings, port or directory."""

    status = "FAILED_PRECONDITION"


class Unauthenticated(TensorherdError):
    """The token is missing, malformed, unknown, expired or revoked."""

    status = "UNAUTHENTICATED"


class PermissionDenied(TensorherdError):
    """The token is good, but its scope does not allow the call."""

    status = "PERMISSION_DENIED"


class NotFound(TensorherdError):
    """There is no model, deployment, node or token of that name."""

    status = "NOT_FOUND"


class AlreadyExists(TensorherdError):
    """The name is taken."""

    status = "ALREADY_EXISTS"


class InUse(TensorherdError):
    """A version is deployed or being read, or a deployment is in the middle of another update."""

    status = "FAILED_PRECONDITION"


class DoesNotFit(TensorherdError):
    """The cluster lacks the memory, the disk or the devices."""

    status = "FAILED_PRECONDITION"


class UnsupportedModel(TensorherdError):
    """The model cannot be proved to run correctly."""

    status = "FAILED_PRECONDITION"


class Incompatible(TensorherdError):
    """The caller and the daemon are of releases that cannot work together."""

    status = "FAILED_PRECONDITION"


class BadData(TensorherdError):
    """A checkpoint or a tensor frame is damaged or incomplete."""

    status = "DATA_LOSS"


class Overloaded(TensorherdError):
    """The deployment's queue is full."""

    status = "RESOURCE_EXHAUSTED"
    retryable = True


class Unavailable(TensorherdError):
    """The coordinator, a worker, a link or the Hub does not answer."""

    status = "UNAVAILABLE"
    retryable = True


class RolledBack(TensorherdError):
    """A parameter server has lost a shard, and all have gone back to `version`."""

    status = "ABORTED"

    def __init__(self, message: str, version: int = 0) -> None:
        super().__init__(message)
        self.version = version


class StaysRemoved(ConfigError):
    """A worker will not join again by itself, so its supervisor need not start it again."""

    exit_status = 78


class NeedsUpload(Unavailable):
    """No worker can read the model where it is. A client that can read it publishes it instead."""


class Disconnected(Unavailable):
    """The connection itself failed, so no daemon has refused anything. Passed on, it is a plain `Unavailable`."""


class HangingUp(Unavailable):
    """The daemon is closing its port. Its caller sees a connection that failed, and tries whoever listens next."""


def named(kind: str, message: str) -> TensorherdError:
    """Rebuild an error that crossed the wire as the name of its class."""
    kinds: dict[str, type[TensorherdError]] = {
        cls.__name__: cls for cls in (*TensorherdError.__subclasses__(), NeedsUpload)
    }
    return kinds.get(kind, TensorherdError)(message)


def suggest(word: str, choices: Collection[str]) -> str:
    """The end of a sentence that refuses `word`."""
    if nearest := difflib.get_close_matches(word[:100].lower(), choices, n=1, cutoff=0.5):
        return f"did you mean {nearest[0]!r}?"
    return f"the choices are {', '.join(sorted(choices)[:40])}." if choices else "there is none."


def look_up(kind: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise NotFound(f"no {kind} is named {name[:80]!r}; {suggest(name, known)}")
    return known[name]
