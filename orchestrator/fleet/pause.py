"""Stopping an application for the length of a build. It is the device that starts it again."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.building.context import Context
from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.fleet.steps import StepJob
from orchestrator.fleet.survey import Device
from orchestrator.remote.jobs.scripts import call_script
from orchestrator.remote.transports.base import reconnecting

HEARTBEAT_SECONDS = 2


@contextmanager
def application_stopped(device: Device, context: Context) -> Iterator[None]:
    """If this process dies in the block, the device restarts it once no build is running."""
    step, over = StepJob(device, "pause", context), threading.Event()
    request = {"folder": step.start().folder}

    def heartbeats() -> Iterator[bytes]:
        while not over.wait(HEARTBEAT_SECONDS):
            yield b"\n"

    def keep_lease() -> None:
        with suppress(OrchestrateError):  # The build meets the same trouble, and reports it.
            reconnecting(
                lambda: call_script(
                    step.transport, "release_lease.keep_alive", request, payload=heartbeats()
                )
            )

    threading.Thread(target=keep_lease, daemon=True).start()
    try:
        reply = reconnecting(
            lambda: call_script(step.transport, "release_lease.await_stop", request)
        )
        if not reply.get("stopped"):
            over.set()
            outcome = step.finish()
            cause = f"The application on {device.host.name} was not stopped: {outcome.reason}"
            raise Blocked(cause, outcome.remedy)
        yield
    finally:
        over.set()
    step.finish()
