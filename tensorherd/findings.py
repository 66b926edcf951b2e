"""Judges what one host has said of itself. Each finding that is not ok says how to mend it."""

from collections.abc import Iterable, Iterator, Mapping

from tensorherd.units import format_size
from tensorherd.v1.diagnosis_pb2 import Finding, Graphics, HostReport

CHECKS = ("reachability", "clocks", "versions", "disks", "drivers", "certificates", "deployments")
SKEW_SECONDS, FATAL_SKEW_SECONDS = 2, 3600
LOW_DISK_BYTES = 2**30


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding(check=check, level="warning", message=message, remedy=remedy)


def failure(check: str, message: str, remedy: str) -> Finding:
    return Finding(check=check, level="failure", message=message, remedy=remedy)


def completed(findings: Iterable[Finding], well: Mapping[str, str]) -> list[Finding]:
    """In the order of the checks. One that has found nothing wrong says what `well` has for it."""
    wrong = [each for each in findings if each.level != "ok"]
    passed = (check for check in well if all(each.check != check for each in wrong))
    every = [*wrong, *(Finding(check=check, level="ok", message=well[check]) for check in passed)]
    return sorted(every, key=lambda each: CHECKS.index(each.check) if each.check in CHECKS else len(CHECKS))


def judge_clock(host: str, ahead: float) -> Iterator[Finding]:
    """`ahead` of the coordinator's, by at least so many seconds."""
    if abs(ahead) > SKEW_SECONDS:
        yield (failure if abs(ahead) > FATAL_SKEW_SECONDS else warning)(
            "clocks",
            f"the clock of {host} is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the coordinator's",
            "Run `timedatectl set-ntp true` on both. At a day apart, certificates are refused.",
        )


def least_skew(clock: float, asked_between: tuple[float, float]) -> float:
    """How far ahead a clock must be that was read at some moment of a call."""
    return clock - min(max(clock, asked_between[0]), asked_between[1])


def judge_disk(host: str, report: HostReport) -> Iterator[Finding]:
    if report.disk_error:
        message = f"{host} cannot write in {report.directory}: {report.disk_error}"
        yield failure("disks", message, "Free space there, or mend its mount or its owner.")
    elif report.disk_free < LOW_DISK_BYTES:
        message = f"{host} has only {format_size(report.disk_free)} free in {report.directory}"
        yield warning("disks", message, "Free space there, or move its --dir to a larger disk.")


def judge_driver(host: str, graphics: Graphics) -> Iterator[Finding]:
    if graphics.cards and graphics.driver_error:
        message = f"{host} has an NVIDIA card, but no driver that works ({graphics.driver_error})"
        yield warning("drivers", message, "Install NVIDIA's driver, or reboot if it was just upgraded.")
    elif graphics.gpus and not graphics.torch_cuda:
        message = f"{host} has a GPU, but its torch was built without CUDA"
        yield warning("drivers", message, "Install a CUDA build of torch there, and restart the worker.")
    elif graphics.gpus and _major(graphics.driver_cuda) < _major(graphics.torch_cuda):
        yield failure(
            "drivers",
            f"the driver {graphics.driver} of {host} runs CUDA {graphics.driver_cuda}, "
            f"but its torch needs {graphics.torch_cuda}",
            f"Upgrade the driver, or install a torch built for CUDA {_major(graphics.driver_cuda)}.",
        )
    elif graphics.gpus and graphics.lacks_compiler:
        message = f"the GPU of {host} runs models slowly, since Triton cannot build its kernels there"
        yield warning("drivers", message, "Install gcc and Python's headers (python3-dev), and restart the worker.")


def _major(version: str) -> int:
    """A driver runs any minor version of its own major one."""
    return int(version.partition(".")[0] or 0)
