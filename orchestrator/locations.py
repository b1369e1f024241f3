"""Where the program's own data and the user's store are."""

import os
from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parent


def bundled(folder: Literal["builders", "images", "plugins", "targets"]) -> Path:
    """A data folder: inside the package in a wheel, beside it in a checkout."""
    in_wheel = PACKAGE / "bundled"
    return (in_wheel if in_wheel.is_dir() else PACKAGE.parent) / folder


def package_sources(name: Literal["orchestrate_runtime", "orchestrate_oci"]) -> dict[str, Path]:
    """The files of a package that travels, by their paths from the folder that holds it."""
    package = PACKAGE.parent / name
    return {f"{package.name}/{path.name}": path for path in sorted(package.glob("*.py"))}


def home() -> Path:
    """The folder of the store and of local jobs."""
    if chosen := os.environ.get("ORCHESTRATE_HOME"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_data_path

    return user_data_path("trt-orchestrator")
