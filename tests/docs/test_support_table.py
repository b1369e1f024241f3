"""Every cell of the support table that says double, plumbing or built is built here."""

import os

import pytest

from orchestrator.building.context import Context
from orchestrator.building.request import BuildRequest
from orchestrator.building.sources import BuildSource
from orchestrator.config.hosts import Host
from orchestrator.config.load import Config
from orchestrator.errors import Blocked
from orchestrator.planning.plan import make_plan
from orchestrator.platforms.environment import choose_environment
from orchestrator.platforms.facts import Facts, Target
from orchestrator.remote.transports.connections import Connections
from tests.docs.pairings import DOUBLE, PAIRINGS, RELEASES
from tests.support.data import DATA, ROOT, needs_data
from tests.support.gpu_box import gpu_box, host_with
from tests.support.requirements import require_rtx, slow
from tests.support.ssd import tensorflow_python

pytestmark = [needs_data, slow]


def turing_box(folder, generation):
    return gpu_box(folder, RELEASES[generation])


def rtx_target():
    require_rtx()
    from tensorrt_rtx import __version__

    facts = Facts(tensorrt_rtx=__version__, has_numpy=True)
    return Target(name="rtx", host=Host(name="local"), facts=facts, portable=True), None


@pytest.fixture
def uff_without_docker(tmp_path, monkeypatch):
    """Real TensorFlow 1.12, natively: the image that holds it cannot be pulled in a test."""
    (folder := tmp_path / "uff").mkdir()
    box, _ = turing_box(folder, "trt8")
    path = {"PYTHONPATH": os.fspath(ROOT / "tests" / "doubles" / "uff_package")}
    target = box.model_copy(update={"host": host_with(folder, tensorflow_python(), path)})
    native = "orchestrator.building.job_inputs"
    monkeypatch.setattr(f"{native}.uff_target", lambda *_: target)
    monkeypatch.setattr(
        f"{native}.uff_environment",
        lambda _: choose_environment(box, PAIRINGS[0].select(folder).options, "trt8"),
    )


@pytest.mark.parametrize("generation", RELEASES)
@pytest.mark.parametrize("pairing", PAIRINGS, ids=lambda p: f"{p.model} {p.route.strip('`')}")
def test_the_cell_is_true(tmp_path, request, pairing, generation):
    samples = {"samples": DATA / "images"} if pairing.model == "SSD" else {}
    model_set = pairing.select(tmp_path, **samples)
    [model] = model_set.models
    target, double = rtx_target() if generation == "rtx" else turing_box(tmp_path, generation)
    if pairing.evidence(model_set, generation) is None:
        with pytest.raises(Blocked) as refusal:
            make_plan(model, model_set.options, target)
        assert "--" in refusal.value.remedy or "TensorRT 7" in refusal.value.remedy
        return

    plan = make_plan(model, model_set.options, target)
    assert plan.environment.generation == generation
    if plan.route.name == "native":  # The double parses neither format, and runs a twin.
        assert pairing.evidence(model_set, generation) != DOUBLE
        double.twin(None, model.reference().save(tmp_path / "twin.onnx")[0])
        if model.format == "ssd":
            request.getfixturevalue("uff_without_docker")
    with Connections() as connections:
        context = Context(Config(), connections)
        request = BuildRequest.of(model_set, plan, context.store.digests)
        manifest = BuildSource(request, context).fetch().manifest
    assert manifest.checks["accuracy"].status == ("passed" if double else "not_run")
    assert len(manifest.plugins) == len(plan.route.plugins)
