"""What a device sends back writes nothing outside its place, and neither crashes nor shows off."""

import json
from pathlib import Path

import pytest

import orchestrator
from orchestrator.cli.summaries import describe_manifest
from orchestrator.job_format import MAX_WARNINGS, read_result
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.store.manifest import parse_manifest
from tests.support.exports import write_engine


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"latency_ms": {"median": 1, "p95": 1, "runs": NaN}}', "latency_ms.runs"),
        ('{"latency_ms": {"median": -1e999, "p95": 1, "runs": 1}}', "latency_ms.median"),
        ('{"latency_ms": {"mean": 1}}', "latency_ms.median"),
        ('{"timings": {"building": NaN}}', "timings.building"),
        ("[" * 100_000, "Invalid JSON"),
        ("{\0}", "not text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_result_that_makes_no_sense_is_not_believed(tmp_path, text, problem):
    (tmp_path / "result.json").write_text(text)
    assert problem in read_result(tmp_path)


def test_warnings_are_few_short_and_plain(tmp_path):
    warning = "\x1b[2J\n  accuracy passed" + "!" * 9000
    (tmp_path / "result.json").write_text(json.dumps({"warnings": [warning] * 300}))
    warnings = read_result(tmp_path).warnings
    assert (len(warnings), len(warnings[0]), warnings[0].isprintable()) == (MAX_WARNINGS, 400, True)


@pytest.fixture
def manifest(tmp_path):
    write_engine(tmp_path / "net.trt", plugins={"libyolo_layer.so": b"so"})
    return (tmp_path / "net.trt.json").read_text()


@pytest.mark.parametrize(
    ("sound", "faulty"),
    [
        ('"net.trt"', '"../net.trt"'),
        ('"net.trt"', '".."'),
        ("libyolo_layer.so", "lib$(id).so"),
        ("libyolo_layer.so", "release.json"),
        ('"size": 2', f'"size": {10**400}'),
        ('"classes": 3', f'"classes": {10**12}'),
        ("2025-01-01T00:00:00Z", "0001-01-01T00:00:00"),
        ('"timings": {}', '"timings": {"total": NaN}'),
    ],
    ids=lambda value: value[:20],
)
def test_a_manifest_that_makes_no_sense_is_refused(manifest, sound, faulty):
    with pytest.raises(orchestrator.InputError, match="not a whole manifest"):
        parse_manifest(manifest.replace(sound, faulty), "it")


def test_checks_that_a_manifest_lacks_are_not_run(manifest):
    checks = '"checks": {"latency": {"status": "passed", "figures": {"median_ms": "x"}}}'
    read = parse_manifest(manifest.replace('"checks": {}', checks), "it")
    assert "has not been run" in "\n".join(describe_manifest(read, Path("net.trt")))


def test_a_library_that_nobody_asked_for_is_not_published(board, monkeypatch):
    collect = Workdir.collect

    def with_a_stray_file(self, job_id, destination, reporter):
        collect(self, job_id, destination, reporter)
        (destination / "libcuda.so").write_text("stray")

    monkeypatch.setattr(Workdir, "collect", with_a_stray_file)
    [result] = orchestrator.build("tiny", "gate")
    assert result.reason == "The builder left 1 plugin libraries, not 0."
    assert not Path("engines").exists()
