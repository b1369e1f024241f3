"""This machine as a GPU host, with the TensorRT double and no SSH."""

import shlex
import sys

from orchestrator.building.context import Context
from orchestrator.building.matrix import plan_group, run_builds
from orchestrator.config.hosts import Host
from orchestrator.config.load import Config
from orchestrator.formats.lookup import find_models
from orchestrator.options import Options
from orchestrator.platforms.facts import Facts, Target
from orchestrator.remote.transports.connections import Connections
from tests import doubles
from tests.support.requirements import old_python


def host_with(folder, python, environment):
    """This machine, whose native runner starts `python` with more variables."""
    words = ["env", *(f"{name}={value}" for name, value in environment.items()), str(python)]
    (wrapper := folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    wrapper.chmod(0o755)
    return Host(name="local", python=str(wrapper))


def gpu_box(folder, version, **settings):
    """The target and its double. Before TensorRT 8 it runs Python 3.6, as those boards do."""
    double = doubles.install(folder / "site", version, gpu="7.5", toolkit=True, **settings)
    python = old_python("3.6") if int(version.split(".")[0]) < 8 else sys.executable
    facts = Facts(
        gpu="T4", compute_capability="7.5", tensorrt=version, has_bindings=True, has_numpy=True
    )
    return Target(name="box", host=host_with(folder, python, double.env), facts=facts), double


def build_on(target, source, out, **options):
    """One model's `BuildResult`, published under `out`."""
    with Connections() as connections:
        context = Context(Config(), connections)
        group = plan_group(find_models(source, Options(**options), Config()), target, out, context)
        [result] = group if isinstance(group, list) else run_builds([group], context)[0]
    return result
