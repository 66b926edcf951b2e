"""What a coordinator has while it leads, and both its ports serve from."""

from dataclasses import dataclass

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.events import Events
from tensorherd.coordinator.gate import Gate
from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.metrics import Metrics


@dataclass(frozen=True)
class Leader:
    ledger: Ledger
    access: Access
    gate: Gate
    metrics: Metrics
    events: Events
