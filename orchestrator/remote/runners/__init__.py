"""The ways to start a job on a target."""

from orchestrator.options import RunnerName
from orchestrator.platforms.facts import Environment, Target
from orchestrator.remote.runners.base import Runner
from orchestrator.remote.runners.docker.runner import DockerRunner
from orchestrator.remote.runners.native import NativeRunner

RUNNERS: dict[RunnerName, type[Runner]] = {"native": NativeRunner, "docker": DockerRunner}


def runner_for(target: Target, environment: Environment) -> Runner:
    return RUNNERS[environment.runner](target, environment)
