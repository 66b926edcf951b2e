"""Progress bars, on standard error."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn

from tensorherd.states import ShardState
from tensorherd.v1.cluster_pb2 import DeploymentStatus


class Bars:
    """Bars of bytes, each made when its key is first seen."""

    def __init__(self) -> None:
        label, state = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[state]}", markup=False)
        self._progress = Progress(
            label, BarColumn(), DownloadColumn(binary_units=True), state, console=Console(stderr=True)
        )
        self._tasks: dict[object, TaskID] = {}

    def set(self, key: object, label: str, done: int, total: int, state: str = "") -> None:
        if key not in self._tasks:
            self._tasks[key] = self._progress.add_task(label, total=None, state=state)
        self._progress.update(self._tasks[key], description=label, completed=done, total=total or None, state=state)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks:
            self._progress.stop()
        else:
            self._progress.live.stop()


class DeployProgress(Bars):
    accepted = False
    """The coordinator has taken the work on."""

    def __init__(self) -> None:
        super().__init__()
        self._ready_before: dict[str, set[str]] = {}
        """Each deployment's replicas that had nothing to load when the work began. They get no bar."""

    def show(self, status: DeploymentStatus) -> None:
        if not status.replicas and not self.accepted:
            self._progress.console.print("Checking the model and planning...", highlight=False)
        self.accepted = True
        loaded = (ShardState.READY, ShardState.MIGRATING)
        ready = {each.id for each in status.replicas if all(shard.state in loaded for shard in each.shards)}
        before = self._ready_before.setdefault(status.name, ready)
        for replica in (each for each in status.replicas if each.id not in before):
            for stage, shard in enumerate(replica.shards):
                label = f"{shard.node} {shard.device}, layers {shard.layers[0]}-{shard.layers[1] - 1}"
                self.set(
                    (replica.id, stage), label, shard.progress.loaded_bytes, shard.progress.total_bytes, shard.state
                )

    def show_upload(self, done: int, total: int) -> None:
        self.set("upload", "publishing", done, total)
