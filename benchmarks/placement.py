"""Predicted against measured speed, and the throughput plan against an even cut with one worker held to a third."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.ours import PINNED, bench
from benchmarks.workload import MODEL

STREAMS = 32
EQUAL = [{"stages": 1}, {"stages": 2}, {"tensor_parallel": 2}, {"stages": 2, "quantize": "int8"}]
UNEQUAL = [
    {"shards": "0-15@worker-1,16-31@worker-2"},
    {"shards": "0-15@worker-2,16-31@worker-1"},
    {"goal": "throughput"},
    {"goal": "latency"},
]
PERIOD = 30_000


@contextlib.contextmanager
def a_third_of_a_core() -> Iterator[list[str]]:
    """A launcher into a control group of its own, of either version."""
    root = Path("/sys/fs/cgroup")
    unified = (root / "cgroup.controllers").exists()
    (group := (root if unified else root / "cpu") / f"tensorherd-{secrets.token_hex(4)}").mkdir()
    try:
        limits = (
            {"cpu.max": f"{PERIOD // 3} {PERIOD}"}
            if unified
            else {"cpu.cfs_period_us": PERIOD, "cpu.cfs_quota_us": PERIOD // 3}
        )
        for name, value in limits.items():
            (group / name).write_text(str(value))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


def rows(hosts: str, launcher: list[str], layouts: list[dict[str, object]]) -> list[float]:
    """Print a row for each, and return their speeds with all the streams."""
    speeds = []
    with bench([PINNED[0], PINNED[1] | {"launcher": launcher + PINNED[1]["launcher"]}]) as ours:
        for options in layouts:
            [plan] = ours.client.plan(MODEL, name="bench", max_batch=STREAMS, **options).replicas
            ours.deploy(MODEL, max_batch=STREAMS, **options)
            speeds.append(ours.decode(STREAMS))
            pairs = ((plan.tokens_per_second, ours.decode(1)), (plan.batch_tokens_per_second, speeds[-1]))
            cut = ", ".join(f"{each.layers[1] - each.layers[0]} on {each.node[-1]}" for each in plan.shards)
            cells = (f"{predicted:.1f} | {real:.1f} | {predicted / real - 1:+.0%}" for predicted, real in pairs)
            print(f"| {hosts} | {options} | {cut} | {' | '.join(cells)} |", flush=True)
            ours.model.undeploy()
    return speeds


def main() -> None:
    print(f"| Workers | Options | Layers | 1 stream: plan | real | error | {STREAMS}: plan | real | error |")
    print("|---" * 9 + "|")
    rows("equal", [], EQUAL)
    with a_third_of_a_core() as launcher:
        *even, planned, _ = rows("3 to 1", launcher, UNEQUAL)
    print(f"\nThe throughput plan gives {planned / max(even):.2f}x the better of the two even cuts.")


if __name__ == "__main__":
    main()
