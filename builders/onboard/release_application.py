"""Stopping, restarting and health-checking the user's application, and load-checking for it."""

import os
import re
import time
from contextlib import suppress
from typing import Optional

from builders.onboard import command, load_check
from builders.onboard.disk import Json
from builders.onboard.layout import announce
from builders.onboard.release_layout import DeploymentFolder

SECONDS_BETWEEN_HEALTH_CHECKS = 1


class Refusal(Exception):
    """Ends a step early. `status` is the step's outcome."""

    def __init__(self, status: str, reason: str, remedy: Optional[str] = None) -> None:
        super().__init__(reason)
        self.status, self.reason, self.remedy = status, reason, remedy


class Application:
    """Methods that return text return what went wrong, or None."""

    def __init__(self, deployment: DeploymentFolder, spec: Json) -> None:
        self._deployment = deployment
        self._spec = spec

    def stop(self) -> None:
        # Record it first, so that the next step starts it again if the power fails now.
        self._deployment.save(stopped=True)
        announce("stopping the application")
        failure = self._shell("stop")
        if failure:
            raise Refusal("failed", failure, "Correct `stop`.")

    def restart(self) -> Optional[str]:
        announce("restarting")
        failure = self._shell("restart")
        if self._deployment.state()["stopped"]:
            with suppress(OSError):
                self._deployment.save(stopped=False)
        return failure

    def check_health(self) -> Optional[str]:
        """Retry until `health_wait` is over, since an application needs time to start."""
        announce("checking health")
        give_up = time.monotonic() + self._spec["health_wait"]
        while True:
            failure = self._shell("health")
            if not failure or time.monotonic() >= give_up:
                return failure
            time.sleep(SECONDS_BETWEEN_HEALTH_CHECKS)

    def load(self, folder: str) -> None:
        """Load each engine as the application would. If memory is short, stop it first."""
        checks = self._spec["change"]["load_checks"]
        needed = checks["memory_mib"]
        if _free_memory_mib() < needed and self._spec["stop"]:
            self.stop()
        if _free_memory_mib() < needed:
            raise Refusal(
                "blocked",
                "the load test needs {} MiB of free memory, and there is {} MiB".format(
                    needed, _free_memory_mib()
                ),
                "Give its [[deploy]] table a `stop` command that frees it, or set `min_free_mib`.",
            )
        announce("loading")
        for number, (file, spec) in enumerate(sorted(checks["specs"].items())):
            job = os.path.abspath("load-{}".format(number))
            failure = load_check.run(job, folder, spec, checks["container"])
            if failure and failure.is_engine_fault:
                raise Refusal("rejected", "{} does not load: {}".format(file, failure.message))
            if failure:
                raise Refusal(
                    "failed",
                    "{} could not be checked: {}".format(file, failure.message),
                    "The fault is the device's, not the release's. Run `orchestrate doctor` on it.",
                )

    def _shell(self, name: str) -> Optional[str]:
        line = self._spec[name]
        folder, seconds = self._deployment.root, self._spec["timeout"]
        failure = line and command.run(["sh", "-c", line], folder, seconds).failure
        return "the {} command {}".format(name, failure) if failure else None


def _free_memory_mib() -> int:
    """Swap does not count: a Jetson's GPU cannot use it."""
    with open("/proc/meminfo") as stream:
        return int(re.findall(r"MemAvailable:\s+(\d+)", stream.read())[0]) >> 10
