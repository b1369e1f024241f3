"""Random sequences of retraining, refresh, rollback and mishaps, against the fleet's promises.

The checks read the devices' files and what the operators did, never the ledger.
ORCHESTRATE_TEST_SEQUENCES and ORCHESTRATE_TEST_SEED choose a longer or another run.
"""

import hashlib
import itertools
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import FlakyFailure
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from builders.onboard import release_files
from builders.onboard.release_switch import Switch
from orchestrator import fleet
from orchestrator.errors import Blocked, InputError
from orchestrator.fleet.holds import Holds
from orchestrator.fleet.ledger import Ledger
from tests.rigs.simulated_fleet import FATAL, FATES, GOOD, SimulatedFleet, export_onnx
from tests.support.requirements import slow

IS_CI = bool(os.environ.get("ORCHESTRATE_TEST_EVERYTHING"))
SEQUENCES = int(os.environ.get("ORCHESTRATE_TEST_SEQUENCES", 200 if IS_CI else 5))
SEED = int(os.environ.get("ORCHESTRATE_TEST_SEED", 1))

KINDS = {"g1": ("xavier-nx", "5.1.2"), "g2": ("xavier-nx", "5.1.2"), "g3": ("nano", "4.6.1")}
MODELS = {"~/a": ("people", "ppe"), "~/b": ("ppe",)}
PLACES = [("g1", "~/a"), ("g2", "~/a"), ("g3", "~/a"), ("g1", "~/b")]
CONFIG = """
fleet = {{wave = 1}}
hosts = {{g1 = {{}}, g2 = {{}}, g3 = {{}}}}
models = {{people = {{source = "{people}"}}, ppe = {{source = "{ppe}"}}}}
deploy = [
    {{to = "all", path = "~/a", models = ["people", "ppe"], {application}}},
    {{to = "g3", path = "~/a", models = ["people"], precision = "fp32"}},
    {{to = "g1", path = "~/b", models = ["ppe"], {application}}},
]
"""
APPLICATION = 'restart = "restart", health = "health", health_wait = 0, soak = 2, min_free_mib = 0'

hosts = st.sampled_from(list(KINDS))
operators = st.sampled_from([0, 0, 1])
limits = st.sampled_from([(), (), (), ("g1",), ("g3",), ("g2", "g3")])
cuts = st.none() | st.tuples(hosts, st.integers(0, 24))
retrained = st.tuples(st.sampled_from(["people", "ppe"]), st.sampled_from([GOOD] * 4 + [*FATES]))


@dataclass
class Operator:
    folder: Path
    clock_error: timedelta
    weights: dict
    date: int = 1

    def release(self, path):
        return path, tuple(self.weights[model] for model in MODELS[path])


@dataclass
class Command:
    """One command in progress. A release is its path and its models' weights."""

    operator: Operator
    answering: set
    may_not_start: set
    """Withdrawn releases of which some device that answers was told."""
    installs: set = field(default_factory=set)
    had_rival: bool = False


class FleetMachine(RuleBasedStateMachine):
    def __init__(self, folder):
        super().__init__()
        self.models, self.folder = folder, Path(tempfile.mkdtemp(dir=folder))
        self.patch = pytest.MonkeyPatch()
        self.fleet = SimulatedFleet(self.folder, KINDS, self.patch)
        self.fleet.before_step, self.fleet.after_step = self.before_step, self.after_step
        self.fleet.on_restart = self.on_restart
        self.trainings = itertools.count(2)
        self.past = [{"people": 0, "ppe": len(FATES)}]
        self.operators = [
            Operator(self.folder / name, timedelta(hours=hours), dict(self.past[0]))
            for name, hours in (("first", 0), ("second", -1))
        ]
        self.commands, self.rival = [], None
        self.releases = {}
        """By path and id."""
        self.withdrawn = {}
        """Each release that a rollback of the whole fleet withdrew, with the devices it reached."""
        self.ever_withdrawn, self.withdrawn_ids, self.suspect_weights = set(), set(), set()
        self.last_new = None
        """The new releases of the last refresh, and the devices that it reached."""
        self.brought_down, self.foreign, self.tampered = set(), {}, set()

    # What operators do.

    @initialize(releases=st.integers(0, 2))
    def start(self, releases):
        for _ in range(releases):
            self.retrain_and_refresh(0, ("people", GOOD), (), None, None)

    @rule(who=operators, change=retrained, limit=limits, cut=cuts, rival=st.none() | hosts)
    def retrain_and_refresh(self, who, change, limit, cut, rival):
        model, fate = change
        self.operators[who].weights[model] = next(self.trainings) * len(FATES) + fate
        self.past.append(dict(self.operators[who].weights))
        self.rival = rival and (rival, lambda: self.rollback(1 - who, (), None, None))
        self.refresh(who, limit, cut, retry=False)
        self.rival = None

    @rule(who=operators, back=st.integers(1, 3), date=st.integers(1, 2), rival=st.none() | hosts)
    def export_again_and_refresh(self, who, back, date, rival):
        self.operators[who].weights = dict(self.past[-back:][0])
        self.operators[who].date = date
        self.rival = rival and (rival, lambda: self.refresh(1 - who, (), None, retry=False))
        self.refresh(who, (), None, retry=False)
        self.rival = None

    @rule(who=operators, limit=limits, cut=cuts, retry=st.sampled_from([False, False, True]))
    def refresh(self, who, limit, cut, retry):
        operator = self.operators[who]
        live, self.last_new = {self.release_on(*place) for place in PLACES}, None
        if retry:
            self.withdrawn.clear()
            self.brought_down.clear()
        result, command = self.run(fleet.refresh, who, cut, limit, retry_held=retry)
        for release in result.releases:
            self.releases[release.path, release.id] = operator.release(release.path)
        is_first_try = self.past.count(operator.weights) == 1 and operator.weights == self.past[-1]
        new = {operator.release(path) for path in MODELS} - live
        is_plain = is_first_try and command.installs and command.installs <= new
        is_alone = not (self.commands or command.had_rival)
        self.last_new = (new, command.answering) if is_plain and is_alone else None
        for device in result.devices:
            if device.status in ("current", "updated") and not command.had_rival:
                self.assert_has_what_is_declared(device.host, device.path, operator, command)
        self.refreshed = result

    @rule(who=operators, limit=limits, cut=cuts, how=st.sampled_from([None, None, "further", "to"]))
    def rollback(self, who, limit, cut, how):
        ids = [name for _, name in self.releases]
        options = {"further": how == "further", "to": ids[-2] if how == "to" and ids[1:] else None}
        if options["to"]:
            self.withdrawn = {
                release: told
                for release, told in self.withdrawn.items()
                if release not in (self.releases.get((path, options["to"])) for path in MODELS)
            }
        before = {place: self.release_on(*place) for place in PLACES}
        settled = {place for place in PLACES if not self.state_of(*place).get("pending")}
        earlier = set(self.ever_withdrawn)
        try:
            result, command = self.run(fleet.rollback, who, cut, limit, **options)
        except (InputError, Blocked):
            assert options["to"]
            return
        withdrawn = {self.releases.get((each.path, each.id)) for each in result.releases} - {None}
        self.ever_withdrawn |= withdrawn
        self.withdrawn_ids |= {(each.path, each.id) for each in result.releases}
        moved = {before[place] for place in settled if self.release_on(*place) != before[place]}
        if not options["to"] and not self.commands:
            assert moved <= self.ever_withdrawn, "a device was moved off a release not withdrawn"
        if not (how or limit) and self.last_new and self.last_new[1] & command.answering:
            assert moved <= self.last_new[0] | earlier, "the wrong release was withdrawn"
        if not (limit or options["to"]):
            for release in withdrawn:
                self.withdrawn.setdefault(release, set()).update(command.answering)

    @rule(who=operators)
    def status(self, who):
        found, command = self.run(fleet.status, who, None, ())
        for device in found.devices:
            if all(model.state == "current" for model in device.models):
                operator = self.operators[who]
                self.assert_has_what_is_declared(device.host, device.path, operator, command)

    # What happens to devices.

    @rule(host=hosts)
    def switch_off_or_on(self, host):
        self.fleet.devices[host].is_up ^= True

    @precondition(lambda self: not all(device.is_up for device in self.fleet))
    @rule()
    def switch_all_on(self):
        for device in self.fleet:
            device.is_up = True

    @rule(
        host=hosts, name=st.sampled_from(["current/notes", "releases/240105/notes", "engine", ""])
    )
    def meddle(self, host, name):
        """Leave a file of the user's, overwrite an engine, or break or mend the application."""
        device = self.fleet.devices[host]
        root = device.home / "a"
        if not name:
            device.is_broken ^= True
        elif (root / "current").exists():
            file = (root / ("current/ppe.engine" if name == "engine" else name)).resolve()
            text = json.dumps(device.engines("~/a")["ppe"] | {"tensorrt": "mine"})
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
            self.foreign[file] = text
            if name == "engine":
                self.tampered.add(file)

    # The promises.

    @invariant()
    def current_is_whole(self):
        for host, path in PLACES:
            current = self.fleet.devices[host].home / path[2:] / "current"
            if current.is_symlink():
                record = json.loads((current / "release.json").read_text())
                assert len(record["files"]) == 2 * len(MODELS[path])
                for name, facts in record["files"].items():
                    digest = hashlib.sha256((current / name).read_bytes()).hexdigest()
                    assert digest == facts["sha256"] or (current / name).resolve() in self.tampered

    @invariant()
    def no_foreign_file_is_lost(self):
        for file, text in self.foreign.items():
            assert file.exists(), "a user's file was lost"
            assert file.read_text() == text

    def assert_has_what_is_declared(self, host, path, operator, command):
        device = self.fleet.devices[host]
        assert device.engines(path) == {
            model: {
                "weights": operator.weights[model],
                "tensorrt": device.facts.tensorrt,
                "precision": "fp32" if (host, model) == ("g3", "people") else "fp16",
            }
            for model in MODELS[path]
        }
        assert operator.release(path) not in command.may_not_start, "a withdrawn release is current"

    def before_step(self, device, spec):
        if self.rival and (self.rival[0], "install") == (device.name, spec["action"]):
            for_rival = self.commands[-1].operator.release(spec["path"])
            self.releases[spec["path"], spec["change"]["release"]["release"]] = for_rival
            (_, act), self.rival = self.rival, None
            act()
            self.commands[-1].had_rival = True
        self.before = self.release_on(device.name, spec["path"])
        self.step = spec
        if spec["action"] == "install":
            self.commands[-1].installs.add(self.commands[-1].operator.release(spec["path"]))

    def after_step(self, device, spec):
        self.current_is_whole()

    def on_restart(self, device, path):
        release, command = self.release_on(device.name, path), self.commands[-1]
        if release != self.before and self.step["action"] in ("install", "rollback"):
            told_itself = device.name in self.withdrawn.get(release, ())
            is_withdrawn = release in command.may_not_start or told_itself
            assert not is_withdrawn, "a withdrawn release was installed"
        if any(weights % len(FATES) == FATAL for weights in release[1]):
            fall = device.name, release
            assert fall not in self.brought_down, "a release took the same board down again"
            self.brought_down.add(fall)

    def converge(self):
        """With every device up and well, one refresh leaves each current, or says it is held."""
        for file in [file for file in self.foreign if "240105" in file.parts]:
            shutil.rmtree(file.parent)
            del self.foreign[file]
        for device in self.fleet:
            device.is_up, device.is_broken = True, False
        for name in self.withdrawn_ids & self.releases.keys():
            self.suspect_weights.update(self.releases[name][1])
        weights = self.operators[0].weights
        if all(each % len(FATES) == GOOD for each in weights.values()):
            self.refresh(0, (), None, retry=False)
            for device in self.refreshed.devices:
                if device.status not in ("current", "updated", "rolled_back"):
                    assert device.status == "blocked", device
                    assert self.suspect_weights.intersection(weights.values()), device
                assert not self.state_of(device.host, device.path).get("pending")
        self.operators[0].weights["ppe"] = next(self.trainings) * len(FATES)
        self.retrain_and_refresh(0, ("people", GOOD), (), None, None)
        assert self.refreshed.counts == {"updated": len(PLACES)}, self.refreshed
        self.no_foreign_file_is_lost()

    def teardown(self):
        try:
            if sys.exc_info() == (None, None, None):
                self.converge()
        finally:
            self.patch.undo()
            shutil.rmtree(self.folder)

    # The means.

    def run(self, function, who, cut, limit, **options):
        operator = self.operators[who]
        operator.folder.mkdir(exist_ok=True)
        files = {m: export_onnx(self.models, w, operator.date) for m, w in operator.weights.items()}
        config = operator.folder / "orchestrate.toml"
        config.write_text(CONFIG.format(**files, application=APPLICATION))
        self.patch.setenv("ORCHESTRATE_HOME", str(operator.folder / "store"))
        clock_error, self.fleet.clock_error = self.fleet.clock_error, operator.clock_error
        answering = {device.name for device in self.fleet if device.is_up}
        known = {release for release, told in self.withdrawn.items() if told & answering}
        self.commands.append(Command(operator, answering, known))
        if cut:
            self.fleet.devices[cut[0]].writes_until_cut = cut[1]
        try:
            result = function(limit, config=config, **options)
        finally:
            command = self.commands.pop()
            self.fleet.clock_error = clock_error
            if cut:
                self.fleet.devices[cut[0]].writes_until_cut = None
        command.answering = {name for name in answering if self.fleet.devices[name].is_up}
        if command.answering != answering or any(device.is_broken for device in self.fleet):
            self.suspect_weights |= set(operator.weights.values())
        return result, command

    def release_on(self, host, path):
        engines = self.fleet.devices[host].engines(path)
        return path, tuple(engine["weights"] for engine in engines.values())

    def state_of(self, host, path):
        file = self.fleet.devices[host].home / path[2:] / "state.json"
        return json.loads(file.read_text()) if file.exists() else {}


def run_sequences(folder, count):
    chosen = settings(
        max_examples=count,
        stateful_step_count=10,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Ten steps read well enough, and shrinking them takes minutes.
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(SEED)(lambda: FleetMachine(folder)), settings=chosen)


@pytest.mark.timeout(300 + 5 * SEQUENCES)
def test_the_promises_hold_in_every_sequence(tmp_path):
    run_sequences(tmp_path, SEQUENCES)


def delete_whole(deployment, number):
    shutil.rmtree(deployment.folder(number))


@slow
@pytest.mark.parametrize(
    ("owner", "name", "without_the_fix", "broken_promise"),
    [
        (Ledger, "share", lambda _, survey, claims=(): survey, "withdrawn"),
        (Holds, "entries_against", lambda *_: (), "a withdrawn release was installed"),
        (release_files, "discard", delete_whole, "a user's file was lost"),
        (Switch, "recover", lambda switch, _: switch.run(), "took the same board down again"),
    ],
    ids=["no ledger", "no hold", "deleting whole folders", "resuming a switch"],
)
def test_it_fails_without_a_fix(
    tmp_path, monkeypatch, owner, name, without_the_fix, broken_promise
):
    monkeypatch.setattr(owner, name, without_the_fix)
    # Hypothesis replays a failure, and wraps it if the replay goes another way.
    with pytest.raises((AssertionError, FlakyFailure)) as raised:
        run_sequences(tmp_path, 200)
    failure = getattr(raised.value, "exceptions", [raised.value])[0]
    assert isinstance(failure, AssertionError)
    assert broken_promise in str(failure)
