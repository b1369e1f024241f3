import socket
from pathlib import Path

import pytest

import orchestrator
from orchestrator.building import engine
from tests.support.cli import orchestrate
from tests.support.darknet import write_model
from tests.support.onnx_models import write_yolov8
from tests.support.requirements import require_rtx
from tests.support.shapes import SHAPES_CFG, shapes_pictures
from tests.support.transformer import write_transformer


class Sent(BaseException):
    """Ends a build once its job is ready."""


def graph_sent(monkeypatch, model, target, **options):
    def intercept(job, *_):
        raise Sent(job.inputs["model.onnx"].read_bytes())

    monkeypatch.setattr(engine, "run_job", intercept)
    with pytest.raises(Sent) as sent:
        orchestrator.build(model, target, **options)
    return sent.value.args[0]


def graph_written(model, target, **options):
    return orchestrator.convert(model, "out.onnx", target=target, **options)[0].read_bytes()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_convert_writes_what_rtx_is_sent(project, monkeypatch, precision):
    require_rtx()
    model, options = write_transformer(Path("m.onnx")), {"size": 32, "precision": precision}
    sent = graph_sent(monkeypatch, model, "rtx", **options)
    assert graph_written(model, "rtx", **options) == sent


def test_convert_writes_what_a_board_is_sent(board, monkeypatch):
    model = write_yolov8(Path("m.onnx"), opset=19)
    plain = graph_sent(monkeypatch, model, "gate")
    assert graph_written(model, "gate") == plain
    assert graph_written(model, "gate", precision="fp16") == plain
    assert graph_written(model, None, generation="trt8") != plain

    options = {"precision": "int8", "dla": 0, "calib": shapes_pictures(Path("calib"), 2)}
    for_dla = graph_sent(monkeypatch, SHAPES_CFG, "gate", **options)
    assert graph_written(SHAPES_CFG, "gate", **options) == for_dla
    assert graph_written(SHAPES_CFG, "gate") != for_dla


def test_convert_assumes_a_board_type_and_refuses_what_build_would(project):
    orchestrate(
        "convert", "-m", "tiny", "-t", "xavier-nx", "--dla=0", "--precision=fp16", "--out=a.onnx"
    )
    [planned] = orchestrator.build("tiny", "nano", generation="trt10", dry_run=True)
    with pytest.raises(orchestrator.Blocked) as refusal:
        graph_written("tiny", "nano", generation="trt10")
    assert refusal.value.cause == planned.reason


@pytest.fixture
def offline(project):
    """The host `off`, on a port of this machine that nothing listens on."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"ssh://me@127.0.0.1:{closed.getsockname()[1]}"
        Path("orchestrate.toml").write_text(f'[hosts.off]\nssh = "{address}"\n')
        yield


def test_check_reports_every_target(offline):
    targets = ["-t", "nano@4.6.6", "-t", "off", "-t", "xavier-nx@5.1.2"]
    command = ["check", "-m", "tiny", "--dla", "0", *targets]
    outcome = orchestrate(*command, expect=3)
    for line in ("nano@4.6.6: blocked", "off: unreachable", "xavier-nx@5.1.2:\n"):
        assert f"tiny for {line}" in outcome.stdout

    outcome = orchestrate(*command, "--json", expect=3)
    document = outcome.json
    [report] = document["models"]
    assert list(report["plans"]) == list(report["dla"]) == ["xavier-nx@5.1.2"]
    assert document["error"] == report["blocked"]["nano@4.6.6"]
    assert [fault["exit_code"] for fault in report["blocked"].values()] == [3, 4]
    for target, fault in report["blocked"].items():
        assert f"tiny for {target}: {fault['cause']}\n{fault['remedy']}" in outcome.stderr


def test_check_raises_the_first_fault_with_every_report(project):
    write_model(project, "other")
    with pytest.raises(orchestrator.Blocked, match="DLA") as refusal:
        orchestrator.check(["tiny", "missing.onnx", "other"], ["nano", "xavier-nx"], dla=0)
    tiny, missing, other = refusal.value.reports
    assert [(len(r["plans"]), len(r["blocked"])) for r in (tiny, other)] == [(1, 1)] * 2
    assert (missing["model"], missing["error"]["exit_code"]) == ("missing.onnx", 2)
