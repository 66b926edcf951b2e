"""The process that `profiling` runs. It writes a TaskReport to standard output."""

import contextlib
import sys

from tensorherd.client.requests import as_path
from tensorherd.client.sources import open_hub, open_layout, open_path
from tensorherd.errors import TensorherdError
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.shard_pb2 import TaskReport
from tensorherd.weights.checkpoint import Layout
from tensorherd.wire.status import to_message
from tensorherd.worker.engine.proving.profile import profile


def report(model: str) -> TaskReport:
    try:
        source = open_path(path) if (path := as_path(model)) else open_layout(Layout(open_hub(model)))
        return TaskReport(profile=profile(PinnedModel(origin=model), source))
    except TensorherdError as error:
        return TaskReport(error=to_message(error))


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        made = report(sys.argv[1])
    sys.stdout.buffer.write(made.SerializeToString())
