"""The ways to start a job on a target."""

from orchestrator.platforms.facts import Environment, RunnerKind, Target
from orchestrator.remote.runners.base import Runner
from orchestrator.remote.runners.docker.runner import DockerRunner
from orchestrator.remote.runners.kubernetes import KubernetesRunner
from orchestrator.remote.runners.native import NativeRunner

RUNNERS: dict[RunnerKind, type[Runner]] = {
    "native": NativeRunner,
    "docker": DockerRunner,
    "kubernetes": KubernetesRunner,
}


def runner_for(target: Target, environment: Environment) -> Runner:
    return RUNNERS[environment.runner](target, environment)
