"""Builds on a real API server and kubelet, under the shipped Role, with two pretend GPUs."""

import itertools
import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import tomlkit
import yaml

import orchestrator
from orchestrator import fleet
from orchestrator.files import sha256_of
from orchestrator.remote.kubernetes.cluster import RIGHTS
from tests.rigs.dockerd import Dockerd
from tests.rigs.kubernetes import NODE, Kubernetes
from tests.rigs.pool import DOUBLE, PoolProject, push_double_images, push_rtx_image
from tests.support.cli import COMMAND, orchestrate
from tests.support.darknet import write_model, write_weights
from tests.support.data import ROOT
from tests.support.gpu_box import gpu_box
from tests.support.jobs import eventually
from tests.support.requirements import slow

pytestmark = slow

RTX = ["build", "--target=pool", "--model=tiny", "--generation=rtx"]
BUILD = RTX[:3]
BUILD_JOB = "orchestrate-build-"
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(gpus=2) as cluster:
        with Dockerd(ca=cluster.registry.ca) as dockerd:
            folder = tmp_path_factory.mktemp("images")
            cluster.rtx_image = push_rtx_image(cluster, dockerd, folder)
            cluster.double_images = push_double_images(cluster, dockerd, folder)
        yield cluster


@pytest.fixture
def pool(cluster, tmp_path, monkeypatch):
    folder = write_model(tmp_path / "a $(project)").parent
    monkeypatch.chdir(folder)
    pool = PoolProject(cluster, f"team-{next(NUMBERS)}", folder)
    for name, value in pool.env.items():
        monkeypatch.setenv(name, value)
    yield pool
    pool.kubectl("delete", "jobs,pods", "--all", "--wait=false")


@pytest.fixture
def gpu_pool(pool):
    pool.use_double()
    return pool


@contextmanager
def stalled_build(pool, *command):
    """A client whose pod is running, and gets no further until the block ends."""
    with pool.start(*command) as client:
        said = []
        for line in client.stdout:
            said.append(line)
            if "tiny for pool: starting the pod" in line:
                break
        with pool.cluster.registry.frozen():
            assert client.poll() is None, "".join(said)
            [pod] = eventually(lambda: running(pool))
            yield client, pod
        client.said = "".join(said) + client.stdout.read()


def running(pool):
    return [p for p in pool.items("pods", BUILD_JOB) if p["status"]["phase"] == "Running"]


def assert_right_engine(pool, outcome):
    """It is what the same TensorRT builds on this machine, it is shared, and no Job is left."""
    [build] = outcome.json["builds"]
    manifest = orchestrator.read_manifest(build["manifest"])
    assert (build["status"], manifest.build.runner) == ("built", "kubernetes")
    assert sha256_of(Path(build["engine"])) == manifest.engine.sha256
    assert pool.tags("engine-") == [f"engine-{manifest.key}"]
    eventually(lambda: not pool.items("jobs,pods"))
    [here] = orchestrator.build("tiny", "rtx", generation="rtx", force=True)
    assert (here.manifest.key, here.manifest.engine) == (manifest.key, manifest.engine)


@contextmanager
def all_gpus_taken(cluster):
    def offer(count):
        gpus = {"nvidia.com/gpu": str(count)}
        cluster.set_status(NODE, {"capacity": gpus, "allocatable": gpus})

    offer(0)
    try:
        yield
    finally:
        offer(2)


def test_real_tensorrt_builds_in_a_job_with_the_pools_settings(pool, cluster):
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    cluster.create(runtime | {"metadata": {"name": "nvidia"}})
    toleration = {"key": "team", "operator": "Equal", "value": "vision", "effect": "NoSchedule"}
    selector = {"kubernetes.io/hostname": NODE}
    pool.configure(
        node_selector=selector,
        tolerations=[toleration],
        runtime_class="nvidia",
        limits={"memory": "2Gi", "cpu": 2},
        requests={"cpu": 0.1},
    )
    with stalled_build(pool, *RTX) as (client, pod):
        [job] = orchestrate("jobs", "list", "--json").json["jobs"]
        everything = pool.kubectl("get", "jobs,pods", "-ojson")

    assert client.returncode == 0, client.said
    for stage in ("uploading", "fetching the inputs", "building", "downloading", "pushing"):
        assert f"tiny for pool: {stage}\n" in client.said
    assert (job["host"], job["state"], job["title"]) == ("pool", "running", "tiny (fp16) for pool")
    assert pod["metadata"]["name"].startswith(f"orchestrate-{job['id']}-")
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    assert (spec["nodeSelector"], spec["runtimeClassName"]) == (selector, "nvidia")
    assert toleration in spec["tolerations"]
    assert container["resources"] == {
        "limits": {"cpu": "2", "memory": "2Gi", "nvidia.com/gpu": "1"},
        "requests": {"cpu": "100m", "memory": "2Gi", "nvidia.com/gpu": "1"},
    }
    image = orchestrator.read_manifest("engines/pool/tiny.trt.json").build.image
    assert image.reference == cluster.rtx_image
    assert container["image"] == f"{image.reference}@{image.digest}"
    assert (
        json.loads(cluster.registry.docker_config)["auths"].popitem()[1]["auth"] not in everything
    )
    assert not [tag for tag in pool.tags("job-") if tag.endswith("-in")]
    eventually(lambda: not pool.items("jobs,pods"))


def test_a_killed_client_loses_nothing_and_its_pod_frees_the_gpu(pool, monkeypatch, tmp_path):
    with stalled_build(pool, *RTX) as (client, _):
        client.kill()
    eventually(lambda: pool.items("pods", BUILD_JOB)[0]["status"]["phase"] == "Succeeded")
    [job] = orchestrate("jobs", "list", "--json").json["jobs"]
    assert "Collect it with" in orchestrate("jobs", "wait", job["id"]).stdout

    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "another client"))
    rerun = orchestrate(*RTX, "--json")
    assert f"Attached to job {job['id']} (succeeded)" in rerun.stderr
    assert_right_engine(pool, rerun)
    assert len(pool.tags("job-")) == 1


@pytest.mark.parametrize("fate", ["deleted", "evicted"])
def test_a_pod_that_is_taken_away_is_explained_and_a_rerun_builds(pool, fate):
    with stalled_build(pool, *RTX) as (client, pod):
        name = pod["metadata"]["name"]
        if fate == "deleted":
            pool.kubectl("delete", "pod", name)
        else:
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            path = f"/api/v1/namespaces/{pool.namespace}/pods/{name}/eviction"
            pool.cluster.kubectl("create", "--raw", path, "-f-", stdin=json.dumps(eviction))
            eventually(lambda: not running(pool))
    assert client.returncode == 1
    assert f"The pod was {fate}" in client.said
    assert "Run the same command" in client.said
    assert not Path("engines").exists()
    assert_right_engine(pool, orchestrate(*RTX, "--json"))


def test_six_builds_are_queued_by_the_cluster_and_run_two_at_a_time(pool, cluster):
    models = [write_model(Path.cwd(), f"net{number}") for number in range(6)]
    for seed, model in enumerate(models, 1):
        write_weights(model, seed=seed)
    fields = "{.metadata.name} {.status.phase} {.spec.nodeName}{'\\n'}"
    watch = ["kubectl", f"--kubeconfig={cluster.admin}", f"--cache-dir={cluster.folder}/kubectl"]
    watch += ["get", "pods", f"-n{pool.namespace}", "--watch", f"-ojsonpath={fields}"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            results = orchestrator.build(models, "pool", generation="rtx")
        finally:
            watcher.terminate()
        changes = [line.split() for line in watcher.stdout if line.startswith(BUILD_JOB)]

    assert [(result.status, result.error) for result in results] == [("built", None)] * 6
    assert len({result.manifest.engine.sha256 for result in results}) == 6
    pods, with_gpu, waiting = {}, [], []
    for name, phase, *node in changes:
        pods[name] = "ended" if phase == "Succeeded" else "placed" if node else "waiting"
        with_gpu.append(list(pods.values()).count("placed"))
        waiting.append(list(pods.values()).count("waiting"))
    assert (len(pods), max(with_gpu)) == (6, 2)
    assert max(waiting) >= 2


def test_the_fingerprint_is_the_pods_and_timings_pass_between_pods(gpu_pool, monkeypatch, tmp_path):
    [first] = orchestrator.build("tiny", "pool")
    fingerprint = first.manifest.fingerprint
    assert (fingerprint.device, fingerprint.compute_capability) == ("Tesla T4", "7.5")
    assert first.manifest.target.facts.hostname == NODE
    assert first.manifest.checks["accuracy"].status == "passed"
    assert orchestrator.verify(first.engine)["accuracy"].status == "passed"
    with all_gpus_taken(gpu_pool.cluster):  # Its facts are kept, so nothing waits.
        assert orchestrator.build("tiny", "pool")[0].status == "cached"

    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "colleague"))
    write_weights(Path("tiny.cfg"), seed=1)
    orchestrate(*BUILD, "--detach")
    [job] = gpu_pool.items("jobs", BUILD_JOB)
    [tag] = gpu_pool.tags("timing-")
    [cache] = gpu_pool.cluster.registry.layers(tag, gpu_pool.namespace)
    [inputs] = [tag for tag in gpu_pool.tags("job-") if tag.endswith("-in")]
    [digest] = gpu_pool.cluster.registry.layers(inputs, gpu_pool.namespace).values()
    assert f"in/{cache}".encode() in gpu_pool.cluster.registry.blob_file(digest).read_bytes()
    assert job["spec"]["ttlSecondsAfterFinished"] > 0


def test_a_pod_on_another_gpu_builds_nothing_and_gives_the_selector(gpu_pool, cluster):
    other = cluster.double_images["Quadro RTX 4000"]
    said = orchestrate(*BUILD, f"--image={other}", expect=3).text
    assert "had a Tesla T4, and node-1 has a Quadro RTX 4000" in said
    assert 'node_selector = { "nvidia.com/gpu.product" = "Tesla-T4" }' in said
    assert not gpu_pool.tags("engine-")
    assert not orchestrator.engines()


def test_labels_that_differ_refuse_the_pool_until_its_selector_is_set(gpu_pool, cluster):
    label, gpus = "nvidia.com/gpu.product", {"capacity": {"nvidia.com/gpu": "1"}}
    account = f"--serviceaccount={gpu_pool.namespace}:orchestrate"
    cluster.kubectl("create", "clusterrole", "list-nodes", "--verb=list", "--resource=nodes")
    cluster.kubectl("create", "clusterrolebinding", "nodes", "--clusterrole=list-nodes", account)
    cluster.kubectl("label", "node", NODE, f"{label}=Tesla-T4")
    taint = {"taints": [{"key": "reserved", "effect": "NoSchedule"}]}
    for name, product, spec, status in (
        ("node-2", "NVIDIA-L4", {}, gpus),
        ("reserved", "NVIDIA-H100", taint, gpus),
        ("no-gpu", "none", {}, {}),
    ):
        metadata = {"name": name, "labels": {label: product, "added": "yes"}}
        node = {"metadata": metadata, "spec": spec, "status": status}
        cluster.create({"apiVersion": "v1", "kind": "Node", **node})
    try:
        said = orchestrate(*BUILD, expect=3).text
        assert "NVIDIA-L4 (node-2); Tesla-T4 (node-1)." in said
        assert not gpu_pool.items("events")
        gpu_pool.use_double(**tomlkit.loads(re.search('node_selector = .*T4" }', said)[0]))
        report = orchestrate("doctor", "--target=pool", "--json").json["targets"][0]
    finally:
        cluster.kubectl("delete", "nodes", "--selector=added")
    assert {finding["level"] for finding in report["findings"]} == {"ok"}
    assert "in a Kubernetes Job" in report["findings"][-1]["text"]


def test_a_queued_job_is_explained_attached_to_and_cancelled(gpu_pool, monkeypatch, tmp_path):
    gpu_pool.use_double(wait_minutes=0.02)
    orchestrate("targets", "probe", "pool")
    with all_gpus_taken(gpu_pool.cluster):
        first = orchestrate(*BUILD, expect=3).text
        assert "tiny for pool: waiting for a GPU" in first
        assert "no node of the pool has a free GPU" in first
        assert "device plugin" in first
        monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "another client"))
        gpu_pool.use_double(limits={"memory": "1Gi"}, wait_minutes=0.02)  # It keeps its place.
        assert "Attached to job" in orchestrate(*BUILD, "--detach").stderr
        [job] = orchestrate("jobs", "list", "--json").json["jobs"]
        assert job["state"] == "queued"
        [name] = [each["metadata"]["name"] for each in gpu_pool.items("jobs")]
        gpu_pool.kubectl("patch", "job", name, '-p{"spec": {"suspend": true}}')
        eventually(lambda: not gpu_pool.items("pods", BUILD_JOB))
        assert "is suspended" in orchestrate("jobs", "wait", job["id"], expect=3).stderr
        assert "is cancelled" in orchestrate("jobs", "cancel", job["id"]).stdout
        assert not gpu_pool.items("jobs")
        assert not gpu_pool.tags("job-")


def test_new_settings_replace_a_job_that_waits_behind_a_quota(gpu_pool):
    gpu_pool.use_double(limits={"memory": "2Gi"}, wait_minutes=0.02)
    orchestrate("targets", "probe", "pool")
    gpu_pool.kubectl("create", "quota", "small", "--hard=limits.memory=1Gi")
    eventually(lambda: gpu_pool.items("quota", "")[0]["status"].get("used"))
    said = orchestrate(*BUILD, expect=3).text
    assert "waiting for the quota" in said
    assert "exceeded quota: small" in said
    assert "lower `limits`" in said

    gpu_pool.use_double(limits={"mem ory": 1})
    assert "refused" in orchestrate(*BUILD, expect=2).text
    assert len(gpu_pool.items("jobs")) == len(gpu_pool.tags("job-")) == 1
    gpu_pool.use_double()
    assert "Give those amounts as `limits`" in orchestrate(*BUILD, expect=3).text
    gpu_pool.use_double(limits={"memory": "1Gi"})
    assert "tiny for pool: built" in orchestrate(*BUILD).stdout


def test_a_pod_that_is_oom_killed_names_its_limit_and_keeps_its_log(pool):
    pool.configure(limits={"memory": "64Mi"})
    said = orchestrate(*RTX, expect=1).text
    assert "ran out of memory at its limit of 64Mi (OOMKilled)" in said
    assert "Raise `limits.memory`" in said
    assert orchestrate("jobs", "list", "--json").json["jobs"] == []
    [job] = pool.items("jobs")
    assert job["spec"]["ttlSecondsAfterFinished"] == 3600
    name = job["metadata"]["name"].removeprefix("orchestrate-")[:-7]
    assert orchestrate("jobs", "logs", name, "--json").json["job"]["state"] == "failed"


def test_an_image_that_cannot_be_pulled_is_explained_and_frees_its_gpu(gpu_pool, cluster):
    absent = f"--image={cluster.registry.address}/absent:1"
    said = orchestrate(*BUILD, absent, "--detach", expect=3).text
    assert "cannot pull the builder image (ImagePullBackOff)" in said
    assert "not found" in said
    assert "`pull_secrets`" in said
    assert (gpu_pool.items("jobs"), gpu_pool.tags("job-")) == ([], [])
    gpu_pool.use_double({"tensorrt": "8.6.1"})
    assert "images push trt8.6.1 --target pool" in orchestrate(*BUILD, expect=3).text


@pytest.mark.parametrize(
    ("settings", "code", "advice"),
    [
        ({"registry_secret": "absent"}, 4, "kubectl create secret docker-registry absent"),
        ({"registry_secret": "wrong"}, 4, "The registry refused the pod: it answered 401"),
        ({"runtime_class": "absent"}, 3, 'RuntimeClass "absent" not found'),
        ({"node_selector": {"a": "b"}, "wait_minutes": 0.01}, 3, "Check `node_selector`"),
        ({"limits": {"mem ory": 1}}, 3, "Check `kubernetes` under [hosts.pool]"),
        ({"tolerations": [{"kee": "a"}]}, 3, "kee"),
        ({"context": "absent"}, 3, "kubectl config get-contexts"),
        ({"namespace": "default"}, 3, "may not create jobs, get jobs"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_doctor_names_a_wrong_setting(gpu_pool, settings, code, advice):
    login = [f"--docker-server={gpu_pool.cluster.registry.address}", "--docker-username=a"]
    gpu_pool.kubectl("create", "secret", "docker-registry", "wrong", *login, "--docker-password=b")
    gpu_pool.use_double(**settings)
    assert advice in orchestrate("doctor", "--target=pool", expect=code).stdout
    assert not gpu_pool.items("jobs")


def test_the_role_has_what_the_client_asks_for_and_a_missing_right_is_named(gpu_pool):
    role = next(yaml.safe_load_all((ROOT / "examples/kubernetes/role.yaml").read_text()))
    assert {r: tuple(rule["verbs"]) for rule in role["rules"] for r in rule["resources"]} == RIGHTS
    gpu_pool.kubectl(
        "patch", "role/orchestrate", "--type=json", '-p[{"op":"remove","path":"/rules/2"}]'
    )
    said = orchestrate(*BUILD, expect=3).text
    assert f"may not get pods/log in the namespace {gpu_pool.namespace}" in said
    assert "role.yaml" in said


def test_a_pool_builds_for_a_fleet_of_its_kind(gpu_pool, monkeypatch, tmp_path):
    box, _ = gpu_box(tmp_path, f"{DOUBLE}.2")
    server = box.facts.model_copy(update={"gpu": "Tesla T4", "tensorrt": DOUBLE})
    monkeypatch.setattr("orchestrator.remote.targets.probe", lambda transport: server)
    gpu_pool.use_double({"builder": True})
    with Path("orchestrate.toml").open("a") as config:
        config.write(
            f'[hosts.local]\npython = "{box.host.python}"\n[models.tiny]\nsource = "tiny.cfg"\n'
        )
        config.write(f'[[deploy]]\nto = "local"\nmodels = ["tiny"]\npath = "{Path.cwd()}/live"\n')
    result = fleet.refresh()
    assert result.counts == {"updated": 1}
    [engine] = result.engines
    assert (engine.source, engine.host, engine.status) == ("build", "pool", "ready")
    assert gpu_pool.tags("engine-") == [f"engine-{engine.key}"]


@pytest.mark.parametrize(
    ("user", "code", "advice"),
    [
        ({"token": "hunter2\n"}, 3, "line break"),
        ({"token": "hunter2"}, 4, "Log in to it again"),
        (
            {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "false"}},
            4,
            "Log in to it again",
        ),
    ],
    ids=["malformed", "wrong", "expired"],
)
def test_a_login_that_fails_is_explained_and_not_shown(pool, user, code, advice):
    path = Path(pool.env["KUBECONFIG"])
    config = json.loads(path.read_text()) | {"users": [{"name": "tests", "user": user}]}
    path.write_text(json.dumps(config))
    said = orchestrate(*BUILD, expect=code).text
    assert advice in said
    assert "hunter2" not in said


def test_inside_a_pod_its_service_account_is_used(pool, cluster, tmp_path, monkeypatch):
    (account := tmp_path / "account").mkdir()
    (account / "token").write_text(pool.kubectl("create", "token", "orchestrate").strip())
    (account / "namespace").write_text(pool.namespace)
    (account / "ca.crt").write_bytes((cluster.folder / "certs/apiserver.crt").read_bytes())
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", cluster.address)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    place = "/var/run/secrets/kubernetes.io"
    script = (
        f'mount -t tmpfs run /run && mkdir -p {place} && cp -r "$0" {place}/serviceaccount && "$@"'
    )
    command = ["unshare", "--mount", "sh", "-c", script, account, *COMMAND]
    listed = subprocess.check_output([*command, "jobs", "list", "--target=pool", "--json"])
    assert json.loads(listed) == {"jobs": [], "unavailable": []}


def test_a_read_only_store_needs_another_repository_for_jobs(gpu_pool, cluster, monkeypatch):
    orchestrate(*BUILD, "--detach")
    monkeypatch.setenv("ORCHESTRATE_REGISTRY_READ_ONLY", "1")
    assert "set another repository as `registry`" in orchestrate(*BUILD, expect=3).text
    gpu_pool.use_double(registry=f"{cluster.registry.address}/scratch")
    assert "tiny for pool: built" in orchestrate(*BUILD).stdout
    assert gpu_pool.tags() == gpu_pool.tags("job-")
    assert len(gpu_pool.items("jobs")) == 1, "the Job of the other repository is left alone"


def test_the_manifest_names_the_image_that_ran(gpu_pool, cluster):
    ran = cluster.double_images["Tesla T4"]
    orchestrate(*BUILD, "--detach")
    [job] = gpu_pool.items("jobs")
    digest = job["spec"]["template"]["spec"]["containers"][0]["image"].partition("@")[2]
    # The same tag now has another image.
    moved = f"{cluster.registry.address}/moved"
    copy = ["oras", "copy", *(f"--{side}-ca-file={cluster.registry.ca}" for side in ("from", "to"))]
    other = cluster.double_images["Quadro RTX 4000"]
    subprocess.run([*copy, other, f"{moved}:{ran.rpartition(':')[2]}"], check=True)
    gpu_pool.configure({"tensorrt": DOUBLE}, image_registry=moved)
    [attached] = orchestrator.build("tiny", "pool")
    assert (attached.manifest.build.image.reference, attached.manifest.build.image.digest) == (
        ran,
        digest,
    )

    # A tag that has moved is pulled again.
    subprocess.run([*copy, other, f"{moved}:own"], check=True)
    assert "differ" in orchestrator.build("tiny", "pool", image=f"{moved}:own")[0].reason
    subprocess.run([*copy, ran, f"{moved}:own"], check=True)
    gpu_pool.use_double()
    [own] = orchestrator.build("tiny", "pool", image=f"{moved}:own")
    assert own.manifest.build.image.digest == digest
