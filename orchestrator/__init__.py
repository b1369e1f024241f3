"""Build, verify and roll out TensorRT engines. The names here are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator.errors import Blocked, BuildFailed, InputError, OrchestrateError, Unreachable
from orchestrator.events import Event
from orchestrator.version import __version__

if TYPE_CHECKING:
    from orchestrator.api import (
        build,
        check,
        compare,
        convert,
        engines,
        export_engines,
        fetch,
        profile,
        pull_engines,
        push_engines,
        run,
        verify,
    )
    from orchestrator.building.results import BuildResult
    from orchestrator.export.formats import ExportResult
    from orchestrator.inference.results import RunResult
    from orchestrator.options import Options
    from orchestrator.store.manifest import Manifest, read_manifest
    from orchestrator.store.transfers import TransferResult
    from orchestrator.tuning.results import CompareResult, ProfileResult
    from orchestrator.values import Check

__all__ = [
    "Blocked",
    "BuildFailed",
    "BuildResult",
    "Check",
    "CompareResult",
    "Event",
    "ExportResult",
    "InputError",
    "Manifest",
    "Options",
    "OrchestrateError",
    "ProfileResult",
    "RunResult",
    "TransferResult",
    "Unreachable",
    "__version__",
    "build",
    "check",
    "compare",
    "convert",
    "engines",
    "export_engines",
    "fetch",
    "profile",
    "pull_engines",
    "push_engines",
    "read_manifest",
    "run",
    "verify",
]

_HOMES = (
    "api",
    "building.results",
    "store.manifest",
    "export.formats",
    "inference.results",
    "tuning.results",
    "store.transfers",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `orchestrate --help` loads nothing heavy."""
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"{__name__}.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
