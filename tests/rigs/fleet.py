"""A fleet of stand-in Jetsons, an application on each, and an operator's project folder.

The application is three shell lines. It notes what it is asked in ~/journal, "runs" the release
that was live at its last restart, and is healthy unless ~/sick names the weights that it runs.
A command waits for as long as ~/hold-COMMAND exists. A health check with no restart since the last
one, as before a switch, is neither noted nor held.
"""

import hashlib
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import tomlkit

from orchestrator.files import sha256_of
from tests.rigs.jetson import Jetson
from tests.rigs.sshd import SshClient
from tests.support.cli import COMMAND
from tests.support.darknet import TINY_CFG, write_model
from tests.support.data import ROOT
from tests.support.jobs import eventually

XAVIER, OLD_XAVIER, NANO = ("xavier-nx", "5.1.2"), ("xavier-nx", "4.6.1"), ("nano", "4.6.1")
PATH = "~/mes modèles"
FORMAT_1 = ROOT / "tests/fleet/deployment-v1"


def _command(name, line):
    wait = f"for i in $(seq 3000); do [ -e ~/hold-{name} ] || break; sleep 0.02; done"
    is_noted = '[ "$(tail -n 1 ~/journal)" = restart ]' if name == "health" else "true"
    return f"if {is_noted} 2> /dev/null; then echo {name} >> ~/journal; {wait}; fi; {line}"


APPLICATION = {
    "restart": _command("restart", "cat current/*.*.json > ~/running; true"),
    "health": _command("health", "[ -s ~/running ] && ! grep -qsFf ~/sick ~/running"),
    "health_wait": 0,
    "soak": 0,
}


class Board(Jetson):
    def __init__(self, folder, *kind, **options):
        super().__init__(folder, *kind, **options)
        self.deployment = self.home / PATH[2:]
        self._env["PATH"] = f"{self.system.folder}/bin:{self._env['PATH']}"

    def install(self, program, script):
        self.system.write(f"bin/{program}", f"#!/bin/sh\n{script}\n")

    @property
    def release(self):
        link = self.deployment / "current"
        return link.readlink().name if link.is_symlink() else None

    @property
    def releases(self):
        return sorted(path.name for path in (self.deployment / "releases").iterdir())

    @property
    def state(self):
        return json.loads((self.deployment / "state.json").read_text())

    @property
    def history(self):
        lines = (self.deployment / "history.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def journal(self):
        path = self.home / "journal"
        return path.read_text().split() if path.exists() else []

    def manifest(self, model="people"):
        return json.loads((self.deployment / "current" / f"{model}.trt.json").read_text())

    def weights(self, model="people"):
        return self.manifest(model)["identity"]["files"]["weights"]

    def fall_sick_with(self, weights):
        (self.home / "sick").write_text(weights)

    def hold(self, command):
        (self.home / f"hold-{command}").touch()

    def let_go(self, command):
        (self.home / f"hold-{command}").unlink(missing_ok=True)

    def processes(self):
        """The ids of its jobs' processes."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if (folder / "cwd").readlink().is_relative_to(self.home):
                    found.append(int(folder.name))
            except OSError:
                continue
        return found

    def kill_jobs(self):
        while processes := self.processes():
            for process in processes:
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)

    def inside(self, *argv):
        """Run a command among the board's own mounts."""
        server = (self.folder / "sshd.pid").read_text().strip()
        subprocess.run(["nsenter", "--mount", "--target", server, *argv], check=True)

    def await_rest(self):
        eventually(lambda: not self.processes())

    def assert_whole_and_healthy(self):
        """Judged from its files and its application, with none of the product's code."""
        current = self.deployment / "current"
        for name, file in json.loads((current / "release.json").read_text())["files"].items():
            assert hashlib.sha256((current / name).read_bytes()).hexdigest() == file["sha256"]
        manifests = "".join(path.read_text() for path in sorted(current.glob("*.trt.json")))
        assert manifests == (self.home / "running").read_text()
        sick = self.home / "sick"
        assert not (sick.exists() and sick.read_text() in manifests)
        assert (self.state["pending"], self.state["stopped"]) == (None, False)


class Fleet:
    """`boards` maps names to (board, JetPack). Its store and ~/.ssh are its own."""

    def __init__(self, folder, boards, **board_options):
        self.folder = Path(folder)
        self.project = self.folder / "project"
        self.config = self.project / "orchestrate.toml"
        self.client = SshClient(self.folder / "laptop")
        self.env = {**self.client.env, "ORCHESTRATE_HOME": str(self.folder / "store")}
        self.boards = {
            name: Board(self.folder / name, *kind, **board_options) for name, kind in boards.items()
        }
        self._saved = self.folder / "saved"

    def __enter__(self):
        with ExitStack() as stack:
            for name, board in self.boards.items():
                self.client.add(name, stack.enter_context(board))
            self._servers = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._quieten()
        self._servers.close()

    def __getitem__(self, name):
        return self.boards[name]

    def __iter__(self):
        return iter(self.boards.values())

    def activate(self, monkeypatch):
        self.project.mkdir(exist_ok=True)
        monkeypatch.chdir(self.project)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)

    def train(self, model="people", seed=0, cfg=TINY_CFG):
        """Write a model, and return the hash of its weights."""
        return sha256_of(write_model(self.project, model, cfg, seed).with_suffix(".weights"))

    def declare(self, models=("people",), hosts=None, more_deploys=(), fleet=None, **deploy):
        document = {
            "fleet": fleet or {},
            "hosts": {name: (hosts or {}).get(name, {}) for name in [*self.boards, *(hosts or {})]},
            "models": {name: {"source": f"{name}.cfg"} for name in models},
            "deploy": [
                {"to": "all", "models": list(models), "path": PATH, **APPLICATION, **deploy},
                *more_deploys,
            ],
        }
        self.config.write_text(tomlkit.dumps(document))

    def builds(self):
        return {name: len(board.double.builds()) for name, board in self.boards.items()}

    def releases(self):
        return [board.release for board in self]

    def start(self, *arguments):
        """`orchestrate fleet ...` in the background, with its progress on a pipe."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        # A shell makes its background jobs ignore Ctrl-C, and their children inherit that.
        command = ["env", "--default-signal=INT", *COMMAND, "fleet", *arguments]
        return subprocess.Popen(command, text=True, **pipes)

    def save(self):
        """Remember the devices' home folders, for `restore`."""
        for name, board in self.boards.items():
            board.await_rest()
            shutil.rmtree(board.workdir, ignore_errors=True)
            (board.home / "journal").unlink(missing_ok=True)
            shutil.copytree(board.home, self._saved / name, symlinks=True)
        self._ssh_config = self.client.config.read_text()

    def restore(self):
        self._quieten()
        self.client.config.write_text(self._ssh_config)
        for name, board in self.boards.items():
            shutil.rmtree(board.home)
            shutil.copytree(self._saved / name, board.home, symlinks=True)
            journal = board.double.folder / "tensorrt-journal.jsonl"
            board.double.set(load_error=None, build_error=None, hold=None, journal=journal)
            journal.unlink(missing_ok=True)
            board.system.set_memory(free_mib=3000)
            shutil.rmtree(board.system.folder / "bin", ignore_errors=True)

    def retrained(self, monkeypatch, seed):
        """Go back to the saved devices, and move the project on. Return the new weights' hash."""
        self.restore()
        self.activate(monkeypatch)
        self.declare()
        return self.train(seed=seed)

    def _quieten(self):
        for board in self:
            for hold in board.home.glob("hold-*"):
                hold.unlink()
        for board in self:
            board.await_rest()


def statuses(result):
    return [device.status for device in result.devices]


def states(status):
    return [model.state for device in status.devices for model in device.models]
