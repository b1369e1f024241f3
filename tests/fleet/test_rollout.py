"""The order of canaries and waves, with no device behind it."""

import threading
from types import SimpleNamespace

from orchestrator.building.context import Context
from orchestrator.config.deploy import DeploySettings, FleetSettings
from orchestrator.config.hosts import Host
from orchestrator.config.load import Config
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.results import DeviceResult
from orchestrator.fleet.rollout import Delivery, Rollout
from orchestrator.remote.transports.connections import Connections


def roll_out(names, outcomes=None, last_refused=(), chosen=(), meanwhile=lambda: None, **settings):
    """A host's first letter is its release. Returns each one's wave, and the reason for a halt."""

    def bundle(name):
        host = Host(name=name)
        history = [SimpleNamespace(event="refused")] * (name in last_refused)
        device = SimpleNamespace(
            host=host,
            deployment=Deployment(host, "/engines", {}, DeploySettings()),
            snapshot=SimpleNamespace(history=history, current=None, live=None),
        )
        return SimpleNamespace(id=name[0], device=device)

    def deliver(bundle, is_canary):
        meanwhile()
        status = (outcomes or {}).get(bundle.device.host.name, "updated")
        effect = {"failed": "blamed", "inconclusive": "inconclusive"}.get(status)
        status = "failed" if effect else status
        return Delivery(DeviceResult.of(bundle.device.deployment, status), effect)

    bundles = [bundle(name) for name in names.split()]
    with Connections() as connections:
        context = Context(Config(fleet=FleetSettings(**settings)), connections)
        rollout = Rollout(deliver, context, chosen)
        rollout.run(bundles)
    return [rollout.results[bundle.device.deployment].wave for bundle in bundles], rollout.halted


def test_a_canary_for_each_release_and_then_waves():
    assert roll_out("a1 a2 a3 a4 b1 b2 b3", wave=2) == ([0, 1, 1, 2, 0, 2, 3], None)


def test_one_failed_canary_halts_every_release_whatever_the_threshold():
    waves, halted = roll_out("a1 a2 b1 b2", {"b1": "failed"}, max_failures=9, parallel=1)
    assert (waves, halted) == ([0, None, 0, None], "the canary b1 failed")


def test_a_canary_with_no_verdict_is_replaced():
    outcomes = {"a1": "unreachable", "a2": "blocked", "b1": "unreachable"}
    assert roll_out("a1 a2 a3 a4 b1", outcomes) == ([0, 0, 0, 1, 0], None)


def test_a_device_that_failed_last_time_is_not_the_canary():
    assert roll_out("a1 a2", last_refused=["a1"]) == ([1, 0], None)


def test_a_chosen_canary_goes_first_and_is_not_replaced():
    assert roll_out("a1 a2 a3 b1 b2", chosen=["a2"]) == ([1, 0, 1, 0, 1], None)
    waves, halted = roll_out("a1 a2 b1", {"a2": "unreachable"}, chosen=["a2"])
    assert (waves, halted) == ([None, 0, None], "the canary a2 could not test the release")


def test_a_command_that_works_nowhere_is_tried_on_three_canaries_and_no_more():
    names = "a1 a2 a3 a4"
    waves, halted = roll_out(names, dict.fromkeys(names.split(), "inconclusive"))
    assert (waves, halted) == ([0, 0, 0, None], "`restart` or `health` does not work on a1, a2, a3")


def test_the_waves_halt_at_the_threshold():
    outcomes = {"a2": "failed", "a3": "unreachable", "a4": "failed"}
    waves, halted = roll_out("a1 a2 a3 a4 a5 a6", outcomes, wave=2, max_failures=2, parallel=1)
    assert (waves, halted) == ([0, 1, 1, 2, None, None], "a2, a4 failed")


def test_as_many_devices_as_allowed_are_worked_on_at_once_and_no_more():
    together, workers = threading.Barrier(3, timeout=60), set()

    def meanwhile():
        workers.add(threading.current_thread())
        together.wait()

    roll_out("a1 b1 c1 d1 e1 f1 g1 h1 i1", meanwhile=meanwhile, parallel=3)
    assert len(workers) == 3
