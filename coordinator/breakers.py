"""When a replica is kept from requests: by its circuit breaker, and by its health checks."""

from dataclasses import dataclass

from tensorherd.specs import DeploymentSpec


@dataclass
class Breaker:
    failures: int = 0
    opened_at: float | None = None
    passed: int = 0
    """Trial calls that have succeeded."""

    def state(self, spec: DeploymentSpec, now: float) -> str:
        if self.opened_at is None:
            return "closed"
        return "open" if now - self.opened_at < spec.breaker_timeout else "half-open"

    def admits(self, spec: DeploymentSpec, now: float, under_way: int) -> bool:
        state = self.state(spec, now)
        return state == "closed" or (state == "half-open" and self.passed + under_way < spec.breaker_trials)

    def record(self, spec: DeploymentSpec, now: float, *, succeeded: bool) -> None:
        state = self.state(spec, now)
        self.failures = 0 if succeeded else self.failures + 1
        if state == "half-open" and succeeded:
            self.passed += 1
            if self.passed >= spec.breaker_trials:
                self.opened_at = None
        elif state == "half-open" or (state == "closed" and self.failures >= spec.breaker_failures):
            self.opened_at, self.passed = now, 0


@dataclass
class Health:
    healthy: bool = True
    streak: int = 0
    """Checks in a row that say otherwise."""

    def record(self, spec: DeploymentSpec, *, passed: bool) -> None:
        self.streak = 0 if passed == self.healthy else self.streak + 1
        if self.streak >= (spec.health_failures if self.healthy else spec.health_successes):
            self.healthy, self.streak = passed, 0
