"""Secrets, a device whose storage is failing, and a laptop whose own disk is full."""

import errno
import re
import subprocess

from orchestrator.fleet import refresh, report, status
from orchestrator.fleet.bundle import ReleaseBundle
from tests.rigs.fleet import APPLICATION, states, statuses

SECRET = "s3cr3t-hunter2"


def test_no_secret_reaches_a_log_a_job_a_manifest_or_the_report(pair, tmp_path, monkeypatch):
    address = f"https://me:{SECRET}@example.invalid"
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "store"))
    monkeypatch.setenv("HTTPS_PROXY", address)
    pair.declare(
        hosts={"gate-1": {"images": {"proxy": address, "index_url": address}}},
        restart=f"env > ~/environment; {APPLICATION['restart']}",
        health=f"echo 'no answer from {address}/?token={SECRET} (Bearer {SECRET})'; false",
    )
    events = []
    result = refresh("gate-1", listener=events.append)
    assert "no answer from https://...@example.invalid/?token=..." in result.devices[0].reason

    found = status("gate-1")
    report(found, tmp_path / "fleet.html")
    assert SECRET not in repr([events, result, found])
    pair["gate-1"].await_rest()
    search = ["grep", "-rl", SECRET, tmp_path, pair["gate-1"].home]
    assert subprocess.run(search, capture_output=True, text=True).stdout == ""


def test_a_decayed_record_does_not_put_a_device_beyond_repair(pair):
    pair.train(seed=0)
    board = pair["gate-1"]
    history, record = board.deployment / "history.jsonl", board.deployment / "current/release.json"
    history.write_text(history.read_text().replace('"at": "2', '"at": "r') + "7\n")
    assert states(status("gate-1")) == ["current"]

    sound = record.read_text()
    for decayed in (re.sub(r'"id": ".', '"id": "g', sound), sound.replace('"key"', '"kex"')):
        record.write_text(decayed)
        assert status("gate-1").devices[0].models[0].reason == "release.json is damaged"
    assert statuses(refresh("gate-1")) == ["updated"]
    board.assert_whole_and_healthy()


def test_a_stored_engine_reaches_a_device_that_could_not_build_it(pair, monkeypatch):
    pair.train(seed=0)
    folder = "-a $(touch x) 'b' \"c\", *"
    pair.declare(hosts={"gate-1": {"runner": "docker"}}, path=f"~/{folder}")

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ReleaseBundle, "inputs", fill_the_disk)
        result = refresh("gate-1")
    assert (statuses(result), result.halted) == (["failed"], None)
    assert "is full" in result.devices[0].reason

    result = refresh("gate-1")
    assert (statuses(result), result.engines[0].source) == (["updated"], "store")
    assert (pair["gate-1"].home / folder / "current" / "people.trt").is_file()
