"""What the user declares about which models go where, and how they are rolled out."""

import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from orchestrator.config.hosts import NAME_PATTERN
from orchestrator.options import Options
from orchestrator.values import Setting

MAX_SECONDS = 24 * 3600
MIN_BYTES_PER_SECOND = 10_000
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _parse_rate(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,9})?) ?((?i:[kmg]i?)?)(B|bit)?(?:/s)?", value.strip())
    if not match:
        raise ValueError("write it as a rate, such as 5MB/s or 20Mbit/s")
    return int(float(match[1]) * _PREFIXES[match[2].lower()] / (8 if match[3] == "bit" else 1))


def _check_folder(path: str) -> str:
    normal = re.sub("^/+", "/", posixpath.normpath(path))
    if not re.match("~?/.", normal) or not path.isprintable():
        raise ValueError("name a folder of its own on the device, starting with / or ~/")
    return normal


Command = Annotated[str, Field(pattern=r"^[^\x00]+$")]
ExportKind = Literal["deepstream", "python", "triton"]


class DeploySettings(Setting):
    """How the application is restarted and checked on a device, and how many releases are kept."""

    restart: Command | None = Field(None, description="Starts or restarts the application.")
    health: Command | None = Field(None, description="Exits 0 if the application is healthy.")
    stop: Command | None = Field(None, description="Frees memory for a build or a load test.")
    timeout: float = Field(120, gt=0, le=MAX_SECONDS, description="Seconds for each command.")
    health_wait: float = Field(
        30, ge=0, le=MAX_SECONDS, description="Seconds for which a failing `health` is retried."
    )
    soak: float = Field(
        10, ge=0, le=MAX_SECONDS, description="Seconds for which `health` must then keep passing."
    )
    canary_soak: float | None = Field(
        None, ge=0, le=MAX_SECONDS, description="The same on a canary, if that is to be longer."
    )
    keep: int = Field(3, ge=2, le=100, description="Releases to keep, the live one included.")
    min_free_mib: int | None = Field(
        None, ge=0, description="The free memory that a build or a load test needs."
    )


class Deploy(Options, DeploySettings):
    """One `[[deploy]]` table. The build options that it sets override the models' own."""

    to: str = Field(description="A host, a group or `all`.")
    models: tuple[str, ...] = Field(description="Names of `[models]` tables.")
    path: Annotated[str, AfterValidator(_check_folder)] = Field(
        description="The folder on the device. The application reads `current/` in it."
    )
    export: ExportKind | None = Field(None, description="Adds the runtime, or a server's configs.")


class FleetSettings(Setting):
    """The `[fleet]` table."""

    project: str | None = Field(
        None, pattern=NAME_PATTERN, description="The name by which devices know this project."
    )
    inventory: Path | None = Field(None, description="An Ansible inventory: a file or a folder.")
    parallel: int = Field(32, ge=1, le=256, description="How many hosts are contacted at once.")
    wave: int = Field(10, ge=1, description="How many devices a wave has.")
    max_failures: int = Field(1, ge=1, description="The number of failures that halts a rollout.")
    bandwidth: (
        Annotated[int, Field(ge=MIN_BYTES_PER_SECOND), BeforeValidator(_parse_rate)] | None
    ) = Field(None, description="A cap on all transfers together, such as `5MB/s`.")
    build_on_devices: bool = Field(True, description="Whether devices build if no builder can.")
    take_from_devices: bool = Field(
        True, description="Whether an engine that the store lacks is taken from a device."
    )
