from pathlib import Path

import pytest

from orchestrator.config.load import parse_config
from orchestrator.errors import Blocked, InputError, Unreachable
from orchestrator.events import Reporter
from orchestrator.platforms.boards import assumed_facts
from orchestrator.platforms.facts import Facts
from orchestrator.remote import targets
from orchestrator.remote.targets import hosts_named, resolve_targets
from orchestrator.remote.transports.connections import Connections

NX_5 = assumed_facts("xavier-nx", "5.1.2")
NX_4 = assumed_facts("xavier-nx", "4.6.0")
NX_16_GB = assumed_facts("xavier-nx", "5.1.2", "p3668-0003")
OFF = Unreachable("It did not answer.")


@pytest.fixture
def fleet(monkeypatch):
    """Resolve names among machines that are given as their facts, with their settings or not."""

    def resolve(names, dry_run=False, here=None, **machines):
        pairs = {n: m if isinstance(m, tuple) else (m, {}) for n, m in machines.items()}
        hosts = {name: {"board": "xavier-nx", **keys} for name, (_, keys) in pairs.items()}

        def probe(transport):
            resolve.probed.append(transport.host.name)
            facts = pairs.get(transport.host.name, (here or Facts(),))[0]
            if isinstance(facts, Exception):
                raise facts
            return facts

        monkeypatch.setattr(targets, "probe", probe)
        config = parse_config({"hosts": hosts}, Path("/project/orchestrate.toml"))
        with Connections() as connections:
            reporter = Reporter(resolve.events.append)
            return resolve_targets(names, config, connections, dry_run=dry_run, reporter=reporter)

    resolve.probed, resolve.events = [], []
    return resolve


def hosts_by_name(found):
    return {target.name: target.host.name for target in found}


def test_a_board_type_is_one_target_for_each_fingerprint(fleet):
    declared = (NX_4, {"tensorrt": "8.0.1.6"})
    found = fleet(["xavier-nx"], a=NX_5, b=(NX_5, {"builder": True}), c=NX_4, d=declared)
    assert hosts_by_name(found) == {"xavier-nx@4.6": "c", "xavier-nx@5.1.2": "b"}


def test_targets_that_share_a_jetpack_get_names_of_their_own(fleet):
    found = fleet(["xavier-nx"], a=NX_5, b=NX_16_GB, c=(NX_5, {"tensorrt": "8.6.2"}))
    names = {host: name for name, host in hosts_by_name(found).items()}
    assert names["b"] == "xavier-nx@5.1.2+p3668-0003"
    assert len(names) == 3
    assert names["a"].startswith("xavier-nx@5.1.2+p3668-0000+")


def test_two_narrowed_types_do_not_collapse_into_one(fleet):
    found = fleet(["xavier-nx+p3668-0000", "xavier-nx+p3668-0003"], a=NX_5, b=NX_16_GB)
    assert hosts_by_name(found) == {
        "xavier-nx@5.1.2+p3668-0000": "a",
        "xavier-nx@5.1.2+p3668-0003": "b",
    }


@pytest.mark.parametrize(
    ("name", "host"), [("xavier-nx@4", "a"), ("xavier-nx@5.1", "b"), ("xavier-nx@5.1.2", "b")]
)
def test_a_jetpack_narrows_a_board_type(fleet, name, host):
    assert list(hosts_by_name(fleet([name], a=NX_4, b=NX_5)).values()) == [host]


def test_a_group_is_each_of_its_hosts_once_builders_first(fleet):
    member = {"groups": ["gates"]}
    found = fleet(["gates", "a", "all"], a=(NX_5, member), b=(NX_5, member | {"builder": True}))
    assert [target.name for target in found] == ["b", "a"]
    assert sorted(fleet.probed) == ["a", "b"]


def test_this_machine_serves_if_it_is_such_a_board(fleet):
    here = NX_4.model_copy(update={"interpreter": "/usr/bin/python3"})
    [target] = fleet(["xavier-nx"], here=here)
    assert (target.name, target.host.is_local) == ("xavier-nx@4.6", True)
    assert target.host.python == "/usr/bin/python3"


def test_with_no_such_board_the_remedy_is_the_line_to_run(fleet):
    [missing] = fleet(["xavier-nx@5"], a=NX_4)
    assert isinstance(missing.error, Blocked)
    assert "a is xavier-nx@4.6" in missing.error.cause
    assert missing.error.remedy.endswith("orchestrate targets add xavier-nx-2 ssh://USER@HOST")
    assert "`orchestrate build --dry-run`" in missing.error.remedy  # `run` has no such flag.


@pytest.mark.parametrize("machines", [{}, {"a": OFF}])
def test_a_dry_run_needs_no_device_and_says_what_it_assumes(fleet, machines):
    [target] = fleet(["xavier-nx"], dry_run=True, **machines)
    assert (target.name, target.assumed, target.facts.dla_cores) == ("xavier-nx@5.1.6", True, 2)
    assert "JetPack 5.1.6 (TensorRT 8.5.2) and Docker with the NVIDIA runtime" in target.notes[0]


def test_a_board_that_is_off_is_left_out_with_a_warning_unless_it_is_the_only_one(fleet):
    assert hosts_by_name(fleet(["xavier-nx"], a=OFF, b=NX_5)) == {"xavier-nx@5.1.2": "b"}
    assert [event.subject for event in fleet.events if event.kind == "warning"] == ["a"]
    assert [target.error for target in fleet(["xavier-nx"], a=OFF)] == [OFF]


@pytest.mark.parametrize("name", ["a", "xavier-nx"])
@pytest.mark.parametrize(
    ("facts", "found"), [(assumed_facts("nano"), "a Jetson Nano"), (Facts(), "not a Jetson")]
)
def test_a_host_that_is_not_its_declared_board_is_blocked(fleet, name, facts, found):
    refused = fleet([name], a=facts, b=NX_5)[-1]
    assert isinstance(refused.error, Blocked)
    assert refused.error.cause == f"a is declared to be a Jetson Xavier NX, but it is {found}."


@pytest.mark.parametrize(
    ("here", "name"),
    [
        (Facts(), "rtx"),
        (Facts(gpu="A10", compute_capability="8.6"), "local"),
        (Facts(gpu_problem="the driver is not loaded"), "local"),
    ],
)
def test_the_default_is_rtx_only_with_no_gpu_at_all(fleet, here, name):
    [target] = fleet([], here=here)
    assert (target.name, target.portable, bool(target.notes)) == (name, *[name == "rtx"] * 2)


def test_local_and_rtx_share_one_probe(fleet):
    found = fleet(["local", "rtx"])
    assert [(target.name, target.portable) for target in found] == [("local", False), ("rtx", True)]
    assert fleet.probed == ["local"]


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("ssh://me@gate.example", "gate.example"),
        ("ssh://me@gate.example:2222", "gate.example-2222"),
        ("ssh://[2001:db8::1]", "2001_db8__1"),
        ("ssh://[..]", "_."),
        ("ssh://local", "local"),
    ],
)
def test_an_address_gets_a_name_that_is_safe_for_a_folder(fleet, address, name):
    [target] = fleet([address])
    assert (target.name, target.host.ssh) == (name, address)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("xavier_nx@5.1", "Did you mean 'xavier-nx'"),
        ("gate1", "Did you mean 'gate'"),
        ("xavier-nx@latest", "not of the form BOARD@JETPACK"),
        ("orin-nx+p3767-0009", "has no module"),
        ("me@board.example", "ssh://USER@HOST"),
        ("", "is not a host"),
        ("me:hunter2@board", "may not hold a password"),
        ("ssh://me:hunter2@board", "may not hold a password"),
        ("ssh://gate", "would both be called 'gate'"),
    ],
)
def test_a_bad_name_is_refused_before_any_machine_is_contacted(fleet, name, message):
    with pytest.raises(InputError, match=message) as refusal:
        fleet(["gate", name], gate=NX_5)
    assert "hunter2" not in str(refusal.value)
    assert fleet.probed == []


def test_a_mistyped_board_in_the_file_is_named(fleet):
    with pytest.raises(InputError, match=r"hosts\.a\.board(?s:.*)Did you mean 'xavier-nx'"):
        fleet(["xavier-nx"], a=(NX_5, {"board": "xaviernx"}))


def test_hosts_are_named_without_a_probe():
    config = parse_config({"hosts": {"a": {"board": "nano"}, "b": {}}}, Path("orchestrate.toml"))
    hosts = hosts_named(["nano@4", "a", "thor", "rtx", "ssh://c"], config)
    assert [host.name for host in hosts] == ["a", "local", "c"]
