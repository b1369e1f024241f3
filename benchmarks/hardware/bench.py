"""What the cases share: the target, a work folder and the real command."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from examples.shapes.generate import write_pictures
from orchestrator import Manifest, read_manifest
from orchestrator.arrays import Array
from orchestrator.building.context import Context
from orchestrator.building.jobs import JobResult, mark_collected, run_engine, run_job
from orchestrator.config.load import load_config
from orchestrator.options import Options
from orchestrator.platforms.environment import choose_environment
from orchestrator.remote.jobs.job import PYTHON, Job
from orchestrator.remote.runners import runner_for
from orchestrator.remote.runners.base import Runner
from orchestrator.remote.targets import UnavailableTarget, resolve_targets
from orchestrator.remote.transports.connections import Connections
from orchestrator.store.manifest import manifest_path
from orchestrator.values import Check
from orchestrator.verification.verifier import BaseVerifier
from tests.support.data import DATA, ROOT

Figures = dict[str, Any]
SHAPES = ROOT / "examples" / "shapes" / "shapes.cfg"


class NotRun(Exception):
    """This target or checkout cannot run the case."""


class Wrong(Exception):
    """The case ran, and its result is not what it must be."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Wrong(problem)


def expect_passed(checks: dict[str, Check]) -> None:
    for name, check in checks.items():
        expect(check.status == "passed", f"{name} is {check.status}: {check.reason}")


def data(name: str) -> Path:
    if not (DATA / name).exists():
        raise NotRun("it needs the third-party test models; see docs/contributing.md")
    return DATA / name


@dataclass(frozen=True)
class Built:
    engine: Path
    manifest: Manifest
    status: str
    seconds: float

    def figures(self, *required: str) -> dict[str, Any]:
        """What its checks measured, once it is sure that the named ones ran."""
        expect_passed({name: self.manifest.checks[name] for name in required})
        return {name: self.manifest.checks[name].figures for name in (*required, "latency")}


@dataclass
class Bench:
    target: str
    config: Path | None
    tactic_sources: str | None
    work: Path
    peer: str | None = None
    """A checkout of tensorrt_demos on the target."""
    fingerprint: dict[str, Any] | None = None

    @property
    def build_flags(self) -> list[str]:
        """For every command that builds."""
        return ["--tactic-sources", self.tactic_sources] if self.tactic_sources else []

    def folder(self, name: str) -> Path:
        (self.work / name).mkdir(parents=True, exist_ok=True)
        return self.work / name

    def shapes(self, count: int, seed: int) -> Path:
        folder = self.work / f"shapes-{count}-{seed}"
        if not (folder / f"{count - 1:05d}.txt").exists():
            write_pictures(folder, count, seed)
        return folder

    def orchestrate(self, *arguments: object, home: Path | None = None) -> tuple[int, Any]:
        config = ["--config", self.config] if self.config else []
        done = subprocess.run(
            [sys.executable, "-m", "orchestrator", *map(str, [*arguments, *config]), "--json"],
            stdout=subprocess.PIPE,
            env={**os.environ, **({"ORCHESTRATE_HOME": str(home)} if home else {})},
        )
        return done.returncode, json.loads(done.stdout or "{}")

    def build(self, model: object, *flags: object, home: Path | None = None) -> list[Built]:
        started = time.monotonic()
        code, reply = self.orchestrate(
            *("build", "--model", model, "--target", self.target),
            *("--out", self.work / "engines", *flags, *self.build_flags),
            home=home,
        )
        seconds = time.monotonic() - started
        if code:
            reasons = [build["reason"] for build in reply.get("builds", ()) if build["remedy"]]
            raise (NotRun if code == 3 else Wrong)("; ".join(reasons) or str(reply))
        built = [
            Built(Path(b["engine"]), read_manifest(Path(b["manifest"])), b["status"], seconds)
            for b in reply["builds"]
        ]
        self.fingerprint = built[0].manifest.fingerprint.model_dump()
        return built

    @contextmanager
    def running(self, built: Built, verifier: BaseVerifier) -> Iterator[JobResult]:
        """Run an engine on the target with a verifier's inputs."""
        with self._runner(built) as (runner, context), context.store.scratch() as scratch:
            files = built.manifest.delivered_paths(built.engine)
            feeds = verifier.write_feeds(scratch)
            finished = run_engine(files, None, feeds, runner, context, scratch)
            expect(not finished.failure, str(finished.failure))
            yield finished

    def judge(self, built: Built, verifier: BaseVerifier) -> dict[str, Check]:
        """An FP16 engine's checks, by a verifier of another model than the one that was built."""
        with self.running(built, verifier) as finished:
            return verifier.judge(finished.folder, finished.result, "fp16")

    def on_target(self, task: str, engines: dict[str, Built], frame: Array, **settings: Any) -> Any:
        """Call a function of `on_target.py` beside TensorRT, with each engine in a folder."""
        first, folder = next(iter(engines.values())), self.folder("on-target")
        np.save(folder / "frame.npy", frame)
        (folder / "settings.json").write_text(json.dumps(settings))
        inputs = {name: folder / name for name in ("frame.npy", "settings.json")}
        inputs["on_target.py"] = Path(__file__).with_name("on_target.py")
        for name, built in engines.items():
            inputs[f"{name}/model.trt"] = built.engine
            inputs[f"{name}/model.trt.json"] = manifest_path(built.engine)
        command = (PYTHON, "-m", "in.on_target", task)
        job = Job(f"bench-{os.urandom(8).hex()}", task, inputs=inputs, command=command)
        with self._runner(first) as (runner, context), context.store.scratch() as scratch:
            finished = run_job(job, runner, context, scratch)
            mark_collected(job, runner, context)
            expect(not finished.failure, f"{finished.failure}\n{finished.status.log_tail}")
            return json.loads((finished.folder / "figures.json").read_text())

    @contextmanager
    def _runner(self, built: Built) -> Iterator[tuple[Runner, Context]]:
        with Connections() as connections:
            context = Context(load_config(self.config), connections)
            target = resolve_targets([self.target], context.config, connections)[0]
            if isinstance(target, UnavailableTarget):
                raise Wrong(target.error.cause)
            options = Options.model_validate({"generation": built.manifest.build.generation})
            yield runner_for(target, choose_environment(target, options, "trt10")), context

    def anonymous(self, text: str) -> str:
        """A report without this machine's folders or the target's name."""
        for private in (self.work, Path.cwd(), Path.home()):
            text = text.replace(f"{private}/", ".../")
        return text if self.target == "local" else text.replace(self.target, "the target")
