"""What status finds on a device, and what a refresh makes of it."""

import json
import os
import re
import shutil
import subprocess

import pytest

from builders.onboard.release_layout import stamp
from orchestrator.fleet import refresh, status
from orchestrator.remote.jobs.transfer import Bandwidth, code_archive
from tests.rigs.fleet import PATH, states, statuses
from tests.rigs.sshd import Sshd
from tests.support.cli import orchestrate
from tests.support.darknet import TINY_CFG


@pytest.fixture
def gate(pair):
    """The first board, and the project back at the weights that it has."""
    pair.train(seed=0)
    return pair["gate-1"]


@pytest.fixture
def second_operator(tmp_path, monkeypatch, pair):
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "empty store"))


def only_model(**options):
    [model] = status("gate-1", **options).devices[0].models
    return model


def flip_a_bit(path):
    """And put the size and the time of modification back."""
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def restamp(board, name, **facts):
    """Make the record vouch for a file as it is now."""
    folder = board.deployment / "current"
    facts["stamp"] = stamp(folder / name)
    edit_json(folder / "release.json", lambda record: record["files"][name].update(facts))


def test_an_altered_engine_is_seen_and_replaced_and_never_rolled_back_to(gate):
    restamp(gate, "people.trt")
    flip_a_bit(gate.deployment / "current" / "people.trt")
    assert only_model().reason == "file altered on the device: people.trt"
    assert statuses(refresh("gate-1")) == ["updated"]
    gate.assert_whole_and_healthy()
    assert json.loads((gate.deployment / "current/release.json").read_text())["previous"] is None


def test_decay_that_leaves_no_trace_in_the_inode_takes_a_rehash(gate):
    flip_a_bit(gate.deployment / "current" / "people.trt")
    restamp(gate, "people.trt")
    assert only_model().state == "current"
    assert only_model(rehash=True).reason == "file altered on the device: people.trt"


@pytest.mark.parametrize(
    ("damage", "state", "reason"),
    [
        ("rm current/people.trt.json", "stale", "file altered on the device: people.trt.json"),
        ("echo '{' > current/release.json", "missing", "release.json is damaged"),
        ("rm -r releases", "missing", ""),
        ("rm current; mkdir current", "blocked", "not a link to one of its releases"),
        ("echo '{\"format\": 2}' > state.json", "blocked", "the format of a later release"),
        ("echo '{\"holds\": 7}' > state.json", "blocked", "a reply that makes no sense"),
    ],
)
def test_damage_is_named(gate, damage, state, reason):
    subprocess.run(["sh", "-ec", damage], cwd=gate.deployment, check=True)
    found = only_model()
    assert found.state == state
    assert reason in (found.reason or "")


def test_what_a_device_says_cannot_drive_the_terminal(gate):
    def add_stranger(record):
        engine = {**record["engines"]["people.trt"], "model": "\x1b]0;title\x07"}
        record["engines"]["other.trt"] = engine

    edit_json(gate.deployment / "current" / "release.json", add_stranger)
    done = orchestrate("fleet", "status", "--limit", "gate-1")
    assert "no longer declared" in done.stdout
    assert "\x1b" not in done.text


def test_what_the_hardware_rules_out_is_blocked_and_nothing_is_switched(pair):
    pair.declare(more_deploys=[{"to": "gate-2", "models": ["people"], "path": PATH, "dla": 5}])
    found = status()
    assert (states(found), found.exit_code) == (["stale", "blocked"], 1)
    result = refresh("gate-2")
    assert (statuses(result), result.exit_code) == (["blocked"], 3)
    assert "has no DLA core 5" in result.devices[0].reason


def test_a_second_operator_sees_the_same_and_takes_the_engine(
    pair, gate, second_operator, monkeypatch
):
    shutil.rmtree(pair["gate-2"].deployment)
    assert states(status()) == ["current", "missing"]
    plan = refresh(dry_run=True)
    size = sum(path.stat().st_size for path in (gate.deployment / "current").glob("people*"))
    assert [(device.status, device.bytes) for device in plan.devices] == [
        ("current", 0),
        ("planned", size),
    ]
    assert not pair["gate-2"].deployment.exists()

    metered = []
    monkeypatch.setattr(Bandwidth, "spend", lambda _, count: metered.append(count))
    [engine] = refresh(bandwidth="1MB/s").engines
    assert sum(metered) == engine.size + size + len(code_archive())
    assert (engine.source, engine.host, engine.status) == ("device", "gate-1", "ready")
    assert pair.builds() == {"gate-1": 0, "gate-2": 0}
    pair["gate-2"].assert_whole_and_healthy()


@pytest.mark.parametrize("lie", ["bytes", "key"])
def test_an_engine_that_is_not_what_its_device_says_is_built_instead(
    pair, gate, second_operator, lie
):
    shutil.rmtree(pair["gate-2"].deployment)
    folder = gate.deployment / "current"
    if lie == "bytes":
        flip_a_bit(folder / "people.trt")
        restamp(gate, "people.trt")
    else:
        edit_json(folder / "people.trt.json", lambda m: m["identity"]["files"].update(weights="0"))
        restamp(gate, "people.trt.json")
    pair.declare(hosts={"gate-1": {"builder": True}})
    assert [engine.source for engine in refresh("gate-2").engines] == ["build"]
    pair["gate-2"].assert_whole_and_healthy()


def test_other_tensors_need_consent(pair):
    pair.train(cfg=TINY_CFG.replace("width=64", "width=96"))
    [refused] = refresh("gate-1").devices
    assert (refused.status, pair["gate-1"].release) == ("blocked", "000001")
    assert re.search(r"had \(input \S+ float32 1x3x64x64.* would have .*1x3x64x96", refused.reason)
    assert statuses(refresh("gate-1", allow_tensor_changes=True)) == ["updated"]


def test_devices_may_be_forbidden_to_build(pair, second_operator):
    result = refresh(build_on_devices=False)
    assert statuses(result) == ["blocked", "blocked"]
    assert "builder = true" in result.devices[0].remedy
    assert pair.builds() == {"gate-1": 0, "gate-2": 0}


def test_hosts_behind_a_jump_host_share_its_connection(pair, tmp_path):
    with Sshd(tmp_path / "bastion") as bastion:
        pair.client.add("bastion", bastion)
        for name, board in pair.boards.items():
            pair.client.add(f"inner-{name}", board, ProxyJump="bastion")
        pair.declare(hosts={name: {"ssh": f"inner-{name}"} for name in pair.boards})
        assert states(status(parallel=1)) == ["stale", "stale"]
        assert bastion.logins == 1
