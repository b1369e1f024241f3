"""The `orchestrate` command."""

import gc
import os
import sys

from orchestrator.cli.streams import run_with_safe_streams


def main() -> None:
    # Imports make many objects and little garbage, and are most of a short command's time.
    gc.set_threshold(100_000)
    # Or pydantic reads every installed package's metadata, in search of plugins that we never use.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    sys.exit(run_with_safe_streams(_run))


def _run() -> int:
    from orchestrator.cli.app import app
    from orchestrator.cli.common import run_app

    return run_app(app, sys.argv[1:])
