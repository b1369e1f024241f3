"""Runs of every command, which note its exit code and the keys that `--json` prints."""

import gc
import io
import json
import re
import shlex
import shutil
import sys
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import tomlkit

from tests.compatibility.snapshots import PROJECT
from tests.rigs.bases import python_base
from tests.rigs.dockerd import Dockerd
from tests.rigs.fleet import XAVIER, Fleet
from tests.rigs.image_servers import Index, Registry
from tests.rigs.jetson import Jetson
from tests.rigs.sshd import SshClient, Sshd
from tests.support.data import DATA, needs_data
from tests.support.requirements import require_rtx
from tests.support.shapes import SHAPES_CFG, shapes_pictures

KEYED_BY_DATA = re.compile(r"models\[\]\.(plans|dla|dla\.\*\.reasons)|timings")
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean"}


def key_paths(value, path=""):
    """Such as `builds[].model`, and `builds[].model: string` too unless it is null."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            below = f"{path}.{'*' if KEYED_BY_DATA.fullmatch(path) else key}".lstrip(".")
            yield below
            # Which facts are null depends on the machine, as does a manifest's having Docker.
            if inner is not None and "facts." not in below:
                yield f"{below}: {TYPES.get(type(inner), 'number')}"
            if below != "target.facts.docker":
                yield from key_paths(inner, below)


class Session:
    """A user in a copy of the project. Commands run in this process, which saves their imports."""

    def __init__(self, folder, patch):
        self.folder, self.patch, self.cases = folder, patch, {}
        self.client = SshClient(folder / "laptop")
        self.client.activate(patch)
        patch.chdir(shutil.copytree(PROJECT, folder / "project"))
        patch.setenv("ORCHESTRATE_HOME", str(folder / "store"))
        patch.setenv("ORCHESTRATE_LOCKS", str(folder / "locks"))
        patch.setenv("DOCKER_HOST", f"unix://{folder}/no-docker")

    def run(self, line, when="", **values):
        """`values` fill the line's {fields}, and stay out of the case's name."""
        [script] = entry_points(group="console_scripts", name="orchestrate")
        words = [word.format(**values) for word in shlex.split(line)]
        self.patch.setattr(sys, "argv", ["orchestrate", *words, "--json"])
        out, err, threshold = io.StringIO(), io.StringIO(), gc.get_threshold()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            script.load()()
        gc.set_threshold(*threshold)
        print(f"$ {line}\n{err.getvalue()}exit code {ended.value.code}")
        assert "orchestrate has a bug" not in err.getvalue()
        document = json.loads(out.getvalue())
        self.note(f"{line} ({when})" if when else line, document, exit_code=ended.value.code)
        return document

    def build(self, line, **values):
        """Also note the manifest that lies beside the engine."""
        [result] = self.run(line, **values)["builds"]
        assert result["manifest"], result["reason"]
        self.note(f"the manifest of: {line}", json.loads(Path(result["manifest"]).read_text()))
        return result["engine"]

    def note(self, name, document, **more):
        assert name not in self.cases
        self.cases[name] = {**more, "keys": sorted(set(key_paths(document)))}


def laptop(user):
    for model in ("tiny.cfg", "net.prototxt", "ssd.pb", "modnet", "static.onnx"):
        user.run(f"check --model {model}")
    user.run("check --model tiny.cfg --target xavier-nx --dla 0")
    user.run("check --model absent.cfg")
    user.run("convert --model tiny.cfg --out tiny.onnx")
    user.run("convert --model tiny.cfg --out tiny.trt")
    user.run("build --model tiny.cfg --target xavier-nx --dry-run")
    user.run("build --model tiny.cfg --target nano --dla 0 --dry-run")
    user.run("build --model absent.cfg --target xavier-nx --dry-run")
    user.run("build --no-such-flag")
    user.run("fetch")
    user.run("fetch no-such-model")
    user.run("images list")
    user.run("images render trt8")
    user.run("images render no-such-image")
    user.run("targets list --boards")
    user.run("targets remove nobody")
    user.run("engines list")
    user.run("engines show nothing")
    user.run("jobs logs nothing")
    user.run("timing import absent.zip")
    user.run("fleet status")


def trained_model(folder):
    """The one third-party model that is needed: `fetch` accepts only the published bytes."""
    if not DATA.is_dir():
        pytest.skip(needs_data.kwargs["reason"])
    folder.mkdir()
    for suffix in ("cfg", "weights"):
        shutil.copy(DATA / "darknet" / "trained" / f"yolo-fastest-1.1.{suffix}", folder)
    return folder


def fetch(user):
    trained_model(Path("models"))
    user.run("fetch yolo-fastest-1.1")


def rtx(user):
    require_rtx()
    engine = user.build("build --model tiny.cfg --target rtx")
    user.run("engines verify {engine}", engine=engine)


def board(user):
    with Jetson(user.folder / "gate", *XAVIER) as gate:
        user.client.add("gate", gate)
        user.run("targets add gate ssh://gate --group gates")
        user.run("targets list")
        user.run("targets probe")
        user.run("doctor --target gate")
        user.run("images list --target gate")

        hold = user.folder / "hold"
        hold.touch()
        gate.double.set(hold=hold)
        try:
            user.run("build --model static.onnx --target gate --detach")
            [job] = user.run("jobs list")["jobs"]
            user.run("jobs cancel {id}", **job)
            user.run("jobs wait {id}", "cancelled", **job)
        finally:
            hold.unlink()

        user.run("build --model tiny.cfg --target gate --decode plugin --detach")
        [job] = [each for each in user.run("jobs list --all")["jobs"] if not each["cancelled"]]
        user.run("jobs wait {id}", **job)
        user.run("jobs logs {id}", **job)
        user.build("build --model tiny.cfg --target gate --decode plugin")
        engine = user.build("build --model tiny.cfg --target gate --dla 0 --samples samples")
        user.run("build --model tiny.cfg --target gate --dla 0 --samples samples", "cached")

        user.run("engines list")
        user.run("engines show {engine}", engine=engine)
        user.run("engines verify {engine}", engine=engine)
        user.run("engines export {engine} --format triton --out triton", engine=engine)
        user.run("engines export {engine} --format deepstream --out nvinfer", engine=engine)
        user.run("timing export timing.zip")
        user.run("timing import timing.zip")
        gate.double.set(wrong_outputs=0.5)
        user.run("engines verify {engine}", "wrong outputs", engine=engine)
        user.run("build --model static.onnx --target gate", "wrong outputs")
        Path(user.run("engines list", "again")["engines"][0]["engine"]).unlink()
        user.run("engines list", "damaged")
        user.run("engines prune --dry-run")
        user.run("engines prune")

        gate.flash(XAVIER[1], bindings=False)
        user.run("doctor --target gate", "no bindings")
        gate.stop()
        user.run("build --model tiny.cfg --target gate", "off")
        for line in ("targets probe", "doctor --target gate", "jobs list", "targets add two gate"):
            user.run(line, "off")
        user.run("targets remove gate")


def int8(user):
    shapes_pictures(user.folder / "project" / "frames", 10)
    shapes_pictures(user.folder / "project" / "truth", 10, seed=2)
    with Jetson(user.folder / "gate", *XAVIER) as gate:
        user.client.add("gate", gate)
        flags = "--precision int8 --calib frames --labels truth --max-drop 100"
        user.build(f"build --model {{cfg}} --target ssh://gate {flags}", cfg=SHAPES_CFG)


def fleet(user):
    with Fleet(user.folder / "fleet", {"gate": XAVIER}) as boards:
        boards.activate(user.patch)
        boards.train(seed=0)
        boards.declare()
        user.run("fleet status --check", "missing")
        user.run("fleet refresh --dry-run")
        user.run("fleet refresh")
        user.run("fleet status --check")
        boards.train(seed=1)
        user.run("fleet status", "stale")
        user.run("fleet refresh", "stale")
        user.run("fleet report")
        user.run("fleet rollback --dry-run")
        user.run("fleet rollback")
        boards["gate"].fall_sick_with(boards.train(seed=1))
        user.run("fleet refresh --retry-held", "unhealthy")
        boards["gate"].stop()
        for line in ("fleet status --check", "fleet refresh", "fleet rollback"):
            user.run(line, "off")


def images(user):
    dockerfile = user.run("images render trt10")["dockerfile"]
    for name, version in re.findall(r"(\w+)==([\d.]+)", dockerfile):
        _write_empty_wheel(user.folder, name, version)
    with (
        Dockerd() as daemon,
        Sshd(user.folder / "box", env=daemon.env) as box,
        Registry(python_base()) as registry,
        Index(user.folder) as index,
    ):
        user.client.add("box", box)
        user.patch.setenv("DOCKER_HOST", daemon.env["DOCKER_HOST"])
        config = {"images": {"mirror": registry.address, **index.settings}, "hosts": {"box": {}}}
        Path("orchestrate.toml").write_text(tomlkit.dumps(config))
        user.run("images build trt10")
        user.run("images list --target local")
        user.run("images push trt10 --target box")
        user.run("images push jetpack5.1 --target box")
        user.run("images prune --all --dry-run")
        facts = user.run("targets probe box")["targets"][0]["facts"]
        # Only a machine with a GPU has a fingerprint.
        user.cases["targets probe box"]["keys"] = sorted(key_paths(facts, "targets[].facts"))


def _write_empty_wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")


SCENARIOS = {each.__name__: each for each in (laptop, fetch, rtx, board, int8, fleet, images)}


def play(name, folder, patch):
    user = Session(folder, patch)
    SCENARIOS[name](user)
    return user.cases
