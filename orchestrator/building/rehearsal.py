"""As much of a build as can be tried on the host without writing anything that lasts."""

import tempfile
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.conversion import fitted_graph
from orchestrator.building.native_route import uff_target
from orchestrator.planning import Plan
from orchestrator.platforms.environment import uff_environment


def dry_run(plan: Plan, context: Context) -> None:
    """Raise what the conversion would raise."""
    plan.model.class_names(plan.options)
    if plan.route.name == "onnx":
        for weight in fitted_graph(plan.model, plan.route).weights.values():
            weight.read()
        return
    with tempfile.TemporaryDirectory() as folder:
        if plan.model.native_source(plan.route, Path(folder)).uff_job:
            uff_environment(uff_target(plan, context))
