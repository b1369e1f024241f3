"""The pipelines of docs/ci.md, run in the image that the top-level Dockerfile makes.

`GitHub` and `GitLab` read a pipeline as those systems do, for the keywords that the page uses.
"""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import certifi
import pytest
import tomlkit
import yaml

from tests.rigs.bases import python_base
from tests.rigs.dockerd import Dockerd
from tests.rigs.fleet import APPLICATION, XAVIER, Board
from tests.rigs.registry import Distribution
from tests.rigs.sshd import make_key
from tests.support.darknet import write_model
from tests.support.data import ROOT
from tests.support.requirements import require, slow

PAGE = (ROOT / "docs/ci.md").read_text()
WORKFLOW, GITLAB_CI = re.findall(r"(?s)```yaml\n(.*?)```", PAGE)
[CONFIG] = re.findall(r"(?s)```toml\n(.*?)```", PAGE)
[IMAGE] = re.findall(r"docker build -t (\S+) \.", PAGE)
USER = 54321
AUTHOR, COMMIT = "ada", "c0ffee12" * 5


@dataclass(frozen=True)
class Job:
    environment: str
    image: str
    script: str
    variables: dict
    lock: str | None


class GitHub:
    user = 0
    file_secrets = ()

    def jobs(self, event, secrets, origin="vision/gates"):
        workflow = yaml.safe_load(WORKFLOW)
        context = {
            "github.event_name": event,
            "github.actor": AUTHOR,
            "github.repository": "vision/gates",
            "github.event.pull_request.head.repo.full_name": None if event == "push" else origin,
        }
        for job in workflow["jobs"].values():
            if not self._evaluate(job["if"], context):
                continue
            environment = self._fill(job["environment"], context)
            granted = {f"secrets.{name}": value for name, value in secrets[environment].items()}
            _checkout, step = job["steps"]
            variables = {"HOME": "/github/home", "GITHUB_SHA": COMMIT} | {
                name: self._fill(value, context | granted)
                for name, value in (workflow["env"] | step["env"]).items()
            }
            yield Job(environment, job["container"], step["run"], variables, job.get("concurrency"))

    def _fill(self, text, context):
        return re.sub(r"\$\{\{(.*?)\}\}", lambda found: self._evaluate(found[1], context), text)

    def _evaluate(self, expression, context):
        python = expression.replace("&&", "and").replace("||", "or")
        return eval(re.sub(r"\w+\.[\w.]+", lambda name: repr(context[name[0]]), python))


class GitLab:
    user = USER
    file_secrets = ("SSH_KEY",)

    def jobs(self, event, secrets):
        pipeline = yaml.safe_load(GITLAB_CI)
        given = {"CI_COMMIT_SHA": COMMIT, "GITLAB_USER_LOGIN": AUTHOR} | {
            "push": {"CI_PIPELINE_SOURCE": "push", "CI_COMMIT_BRANCH": "main"},
            "pull_request": {"CI_PIPELINE_SOURCE": "merge_request_event"},
        }[event]
        for own in (job for name, job in pipeline.items() if not name.startswith(".")):
            job = pipeline[own["extends"]] | own
            [rule] = job["rules"]
            name, value = re.fullmatch(r'\$(\w+) == "(.*)"', rule["if"]).groups()
            if given.get(name) != value:
                continue
            assert job["image"]["entrypoint"] == [""], "the runner needs a shell"
            environment = job["environment"]["name"]
            script = "\n".join(job["before_script"] + job["script"])
            variables = given | job.get("variables", {}) | secrets[environment]
            lock = job.get("resource_group")
            yield Job(environment, job["image"]["name"], script, variables, lock)


class Site:
    """The page's project, with its boards, registry and secrets, on one CI system."""

    def __init__(self, folder, system, dockerd, registry, builder, device):
        self.folder, self.system, self.dockerd = folder, system, dockerd
        self.registry, self.builder, self.device = registry, builder, device
        self.project = write_model(folder / "project", "people").parent
        device.deployment = device.home / "engines"
        self._write_config()
        self.trust({board: board.host_keys[0] for board in (builder, device)})

        # Every environment's account may push, so that only the pipeline holds a push back.
        docker_config = registry.docker_config
        self.secrets = {}
        logins = {"review": [builder], "build": [builder], "production": [builder, device]}
        for environment, boards in logins.items():
            # The jobs name every key id_ed25519, whatever its kind.
            public_key = make_key(folder / environment, "rsa" if device in boards else "ed25519")
            for board in boards:
                board.authorize(public_key)
            key = (folder / environment).read_text().strip()  # Pasting loses the last newline.
            self.secrets[environment] = {"SSH_KEY": key, "DOCKER_AUTH_CONFIG": docker_config}

    def _write_config(self):
        config = tomlkit.parse(CONFIG)
        shutil.copy(self.registry.ca, self.project / "ca.pem")
        config["store"].update(registry=self.registry.repository, ca_bundle="ca.pem")
        for host, board in zip(config["hosts"].values(), (self.builder, self.device), strict=True):
            host["ssh"] = f"ssh://{board.user}@127.0.0.1:{board.port}"
        config["deploy"][0].update(APPLICATION)
        (self.project / "orchestrate.toml").write_text(tomlkit.dumps(config))

    def trust(self, keys):
        lines = [f"[127.0.0.1]:{board.port} {key}\n" for board, key in keys.items()]
        (self.project / "known_hosts").write_text("".join(lines))

    def jobs(self, event):
        return list(self.system.jobs(event, self.secrets))

    def run(self, job, expect=0):
        """Run a job in a new container and checkout, and return its log, with commands traced."""
        builds = Path(tempfile.mkdtemp(dir=self.folder))
        shutil.copytree(self.project, builds / "project")
        variables = dict(job.variables)
        for name in self.system.file_secrets:
            (builds / name).write_text(variables[name])
            variables[name] = f"/builds/{name}"
        for path in (builds, builds / "project"):
            os.chown(path, self.system.user, -1)
        options = [
            *("--rm", "--pull=never", "--network=host", f"--user={self.system.user}"),
            *(f"--volume={builds}:/builds", "--workdir=/builds/project", "--entrypoint="),
            *(f"--env={name}={value}" for name, value in variables.items()),
        ]
        done = subprocess.run(
            ["docker", "run", *options, job.image, "sh", "-exc", job.script],
            env=os.environ | self.dockerd.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == expect, done.stdout
        key = self.secrets[job.environment]["SSH_KEY"].splitlines()
        [login] = json.loads(self.registry.docker_config)["auths"].values()
        for secret in (self.registry.password, login["auth"], *key[1:-2]):
            assert secret not in done.stdout
        return done.stdout


@pytest.fixture(scope="module")
def dockerd(tmp_path_factory):
    """A daemon that has the top-level Dockerfile's image, under the page's name for it."""
    require(shutil.which("docker"), "Docker's client")
    # Both bases are one local image: Python, this machine's CAs, and the programs that are used.
    context = tmp_path_factory.mktemp("base")
    for program in ("docker", "cp", "mkdir", "printenv"):
        _copy_program(shutil.which(program), context / "root")
    cas = ssl.get_default_verify_paths().cafile or certifi.where()
    shutil.copy(cas, context / "root/ca.pem")
    (context / "Dockerfile").write_text(
        f"FROM python\nCOPY root /\nENV PIP_CERT=/ca.pem PATH=$PATH:{sys.base_prefix}/bin\n"
    )
    with Dockerd() as dockerd:
        dockerd.add_base("python", python_base())
        dockerd.docker("build", "--tag=base", context)
        bases = ["--build-arg=BASE=base", "--build-arg=DOCKER_CLIENT=base"]
        dockerd.docker("build", "--network=host", *bases, f"--tag={IMAGE}", ROOT)
        yield dockerd


def _copy_program(program, root):
    linked = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    places = {library: library[1:] for library in re.findall(r"=> (/\S+)", linked)}
    for source, place in (places | {program: f"usr/local/bin/{Path(program).name}"}).items():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / place)


@pytest.fixture(params=[GitHub, GitLab])
def site(request, tmp_path, dockerd):
    with (
        Distribution(tmp_path / "registry") as registry,
        Board(tmp_path / "bench-1", *XAVIER) as builder,
        Board(tmp_path / "gate-1", *XAVIER) as device,
    ):
        yield Site(tmp_path, request.param(), dockerd, registry, builder, device)
        device.await_rest()


def test_actionlint_accepts_the_workflow(tmp_path):
    require(shutil.which("actionlint"), "actionlint")
    (tmp_path / "engines.yml").write_text(WORKFLOW)
    (tmp_path / "labels.yml").write_text("self-hosted-runner: {labels: [fleet]}\n")
    command = ["actionlint", "-config-file", "labels.yml", "engines.yml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_refresh_waits_for_the_build_and_a_fork_starts_no_job():
    assert yaml.safe_load(WORKFLOW)["jobs"]["refresh"]["needs"] == "build"
    assert not list(GitHub().jobs("pull_request", {}, origin="stranger/gates"))
    gitlab = yaml.safe_load(GITLAB_CI)
    assert (gitlab["build"]["stage"], gitlab["refresh"]["stage"]) == ("build", "deploy")
    assert gitlab["refresh"]["rules"][0]["when"] == "manual"


@slow
def test_a_change_goes_from_a_pull_request_to_the_device(site):
    builder, device = site.builder, site.device
    [review], [build, refresh] = site.jobs("pull_request"), site.jobs("push")
    environments = [job.environment for job in (review, build, refresh)]
    assert environments == ["review", "build", "production"]
    assert refresh.lock

    site.run(review)
    assert len(builder.double.builds()) == 1
    assert not site.registry.tags()

    site.run(build)
    assert site.registry.tags()
    assert device.logins == 0

    shutil.rmtree(builder.workdir)  # Or a build could collect the earlier job's engine.
    built = builder.double.builds()
    assert f"pulled from {site.registry.repository}" in site.run(refresh)
    assert (builder.double.builds(), device.double.builds()) == (built, [])
    assert device.release == "000001"
    device.assert_whole_and_healthy()
    release = json.loads((device.deployment / "current/release.json").read_text())
    assert (release["label"], release["commit"]) == (COMMIT, None)
    assert release["author"].startswith(f"{AUTHOR}@")


@slow
def test_a_wrong_or_missing_host_key_stops_the_job_before_any_login(site):
    build, refresh = site.jobs("push")
    site.trust({site.device: site.builder.host_keys[0]})
    assert "is a new host" in site.run(build, expect=4)
    assert "has changed" in site.run(refresh, expect=4)
    assert (site.builder.logins, site.device.logins) == (0, 0)


@slow
def test_the_image_builds_an_engine_for_any_user(dockerd, tmp_path):
    project = write_model(tmp_path / "project").parent
    os.chown(project, USER, USER)
    run = ["run", "--rm", "--network=none", f"--user={USER}", f"--volume={project}:/work"]
    output = dockerd.docker(*run, IMAGE, "build", "--model=tiny.cfg", "--json")

    [build] = json.loads(output)["builds"]
    assert (build["target"], build["status"]) == ("rtx", "built")
    assert (project / "engines/rtx/tiny.trt").stat().st_uid == USER


@slow
def test_the_image_has_the_kubernetes_extra(dockerd):
    run = ["run", "--rm", "--network=none", "--entrypoint=python3", IMAGE]
    assert "Name: kubernetes" in dockerd.docker(*run, "-m", "pip", "show", "kubernetes")
