"""Keep a fleet's engines up to date. The names here are public; see docs/fleets.md.

`limit` names hosts or groups. Bad input raises `InputError`; a device's error is in its result.
"""

from orchestrator.fleet.drift import status
from orchestrator.fleet.refresh import refresh
from orchestrator.fleet.report import report
from orchestrator.fleet.results import (
    DeviceResult,
    DeviceStatus,
    EngineResult,
    FleetResult,
    FleetStatus,
    ModelStatus,
)
from orchestrator.fleet.rollback import rollback

__all__ = [
    "DeviceResult",
    "DeviceStatus",
    "EngineResult",
    "FleetResult",
    "FleetStatus",
    "ModelStatus",
    "refresh",
    "report",
    "rollback",
    "status",
]
