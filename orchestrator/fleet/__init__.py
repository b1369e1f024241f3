"""Keep a fleet's engines up to date. The names here are public; see docs/fleets.md.

`limit` names hosts or groups. Bad input raises `InputError`; a device's error is in its result.
"""

from orchestrator.fleet.refresh import refresh
from orchestrator.fleet.releases import releases
from orchestrator.fleet.report import report
from orchestrator.fleet.results import (
    DeviceResult,
    DeviceStatus,
    EngineResult,
    FleetReleases,
    FleetResult,
    FleetStatus,
    ModelStatus,
    ReleaseSummary,
)
from orchestrator.fleet.rollback import rollback
from orchestrator.fleet.status import status

__all__ = [
    "DeviceResult",
    "DeviceStatus",
    "EngineResult",
    "FleetReleases",
    "FleetResult",
    "FleetStatus",
    "ModelStatus",
    "ReleaseSummary",
    "refresh",
    "releases",
    "report",
    "rollback",
    "status",
]
