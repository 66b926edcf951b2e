"""Makes a few unequal hosts on ordinary Ethernet act as one machine for PyTorch models."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tensorherd.errors import (
    AlreadyExists,
    BadData,
    ConfigError,
    DoesNotFit,
    Incompatible,
    InUse,
    InvalidRequest,
    NotFound,
    Overloaded,
    PermissionDenied,
    RolledBack,
    TensorherdError,
    Unauthenticated,
    Unavailable,
    UnsupportedModel,
)

if TYPE_CHECKING:
    from tensorherd.client.asynchronous import AsyncClient
    from tensorherd.client.blocking import Client
    from tensorherd.client.training.backend import init_process_group
    from tensorherd.local import LocalCluster

# gRPC's core otherwise prints a line for every refused handshake and every subprocess.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

_LAZY = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.blocking",
    "LocalCluster": "local",
    "init_process_group": "client.training.backend",
}

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "BadData",
    "Client",
    "ConfigError",
    "DoesNotFit",
    "InUse",
    "Incompatible",
    "InvalidRequest",
    "LocalCluster",
    "NotFound",
    "Overloaded",
    "PermissionDenied",
    "RolledBack",
    "TensorherdError",
    "Unauthenticated",
    "Unavailable",
    "UnsupportedModel",
    "init_process_group",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
