"""The user's application, as a step sees it: its commands, its memory and its TensorRT."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import IO, List, Optional

from builders.onboard import disk
from builders.onboard.release_layout import DeploymentFolder, Json

LOAD_SECONDS = 600
DOCKER_SECONDS = 60
SECONDS_BETWEEN_HEALTH_CHECKS = 1
SHOWN_CHARACTERS = 300
READ_BYTES = 16 << 10
# What a failed `curl` is apt to repeat. It would go into the history, and from there the report.
CREDENTIALS = re.compile(
    r"(?i)(://)[^/\s]+(?=@)|(\b(?:bearer|basic) |(?:token|password|secret|key)=)[^\s&'\")]+"
)


class Refusal(Exception):
    """Ends a step early. `status` is the step's outcome."""

    def __init__(self, status: str, reason: str, remedy: Optional[str] = None) -> None:
        super().__init__(reason)
        self.status, self.reason, self.remedy = status, reason, remedy


def announce(stage: str) -> None:
    with suppress(OSError), open("events.jsonl", "a") as events:
        events.write(json.dumps({"stage": stage}) + "\n")


class Application:
    """Methods that return text return what went wrong, or None."""

    def __init__(self, deployment: DeploymentFolder, order: Json) -> None:
        self._deployment = deployment
        self._order = order

    def stop(self) -> None:
        # On record first, so that the next step starts it again if the power fails now.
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
        """An application needs a while to come up, so it is asked until `health_wait` is over."""
        announce("checking health")
        give_up = time.monotonic() + self._order["health_wait"]
        while True:
            failure = self._shell("health")
            if not failure or time.monotonic() >= give_up:
                return failure
            time.sleep(SECONDS_BETWEEN_HEALTH_CHECKS)

    def load(self, folder: str, engines: Json) -> None:
        """Load each engine as the application would, stopping that first if memory is short."""
        needed = self._order["memory_mib"]
        if _free_memory_mib() < needed and self._order["stop"]:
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
        for number, (file, engine) in enumerate(sorted(engines.items())):
            failure = self._load_one(
                os.path.abspath("load-{}".format(number)), folder, file, engine
            )
            if failure:
                raise Refusal("rejected", "{} does not load: {}".format(file, failure))

    def _load_one(self, job: str, folder: str, file: str, engine: Json) -> Optional[str]:
        os.makedirs(os.path.join(job, "out"))
        os.symlink("../builders", os.path.join(job, "builders"))
        loader, core = self._order["loader"], engine["dla_core"]
        spec = {
            "task": "run",
            "generation": loader["generation"],
            "tensorrt": loader["tensorrt"],
            "engine": os.path.join(folder, file),
            "libraries": [os.path.join(folder, plugin) for plugin in engine["plugins"]],
            "dla": None if core is None else {"core": core, "strict": False},
        }
        disk.write_json(os.path.join(job, "job.json"), spec)
        if loader["image"]:
            failure = _run_builder_in_docker(loader, job, folder)
        else:
            failure = _run([sys.executable, "-m", "builders"], job, LOAD_SECONDS)
        result = disk.read_json(os.path.join(job, "out", "result.json")) or {}
        if result.get("error"):
            return str(result["error"]["message"])[: 2 * SHOWN_CHARACTERS]
        if failure or not result.get("loaded"):
            return "the load test {}".format(failure or "left no result")
        return None

    def _shell(self, name: str) -> Optional[str]:
        line = self._order[name]
        failure = line and _run(["sh", "-c", line], self._deployment.root, self._order["timeout"])
        return "the {} command {}".format(name, failure) if failure else None


def _run_builder_in_docker(loader: Json, job: str, folder: str) -> Optional[str]:
    name = "trt-orchestrator-load-" + os.urandom(6).hex()
    # Under a rootless daemon, the container's root is the calling user.
    rootless = "docker info --format '{{.SecurityOptions}}' | grep -q rootless"
    is_rootless = not _run(["sh", "-c", rootless], job, DOCKER_SECONDS)
    user = "0:0" if is_rootless else "{}:{}".format(os.getuid(), os.getgid())
    argv = ["docker", "run", "--name", name, "--user", user, "--workdir", job]
    argv += [_mount(os.getcwd()), _mount(folder) + ",readonly", *loader["docker_flags"]]
    argv += ["--entrypoint", "python3", loader["image"], "-m", "builders"]
    try:
        return _run(argv, job, LOAD_SECONDS)
    finally:
        _run(["docker", "rm", "--force", "--volumes", name], job, DOCKER_SECONDS)


def _mount(path: str) -> str:
    """Docker reads the flag as a line of CSV."""
    return '--mount=type=bind,"source={0}","target={0}"'.format(path.replace('"', '""'))


def _run(argv: List[str], folder: str, seconds: float) -> Optional[str]:
    with _output_file() as output:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            failure = process.wait(seconds) and "gave status {}".format(process.returncode)
        except subprocess.TimeoutExpired:
            failure = "did not end in {:g} s".format(seconds)
        finally:
            if process.returncode is None:
                with suppress(OSError):  # What runs under sudo is not ours to kill.
                    os.killpg(process.pid, signal.SIGKILL)
        said = _last_words(output)
    return "{}{}".format(failure, said and ": " + said) if failure else None


def _last_words(output: IO[bytes]) -> str:
    output.seek(max(0, os.fstat(output.fileno()).st_size - READ_BYTES))
    text = " ".join(output.read(READ_BYTES).decode("utf-8", "replace").split())
    return CREDENTIALS.sub(r"\1\2...", text)[-SHOWN_CHARACTERS:]


def _output_file() -> IO[bytes]:
    """Not a pipe, which would stay open for as long as a daemon that the command started."""
    try:
        return tempfile.TemporaryFile()
    except OSError:  # Even with the disk full, the application must be started.
        return open(os.devnull, "r+b")


def _free_memory_mib() -> int:
    """Swap does not count: a Jetson's GPU cannot use it."""
    with open("/proc/meminfo") as stream:
        return int(re.findall(r"MemAvailable:\s+(\d+)", stream.read())[0]) >> 10
