"""Colleagues who share a real registry, each with an empty store."""

import itertools
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import orchestrator
from orchestrate_oci import session
from orchestrate_oci.repository import Artifact
from orchestrator import fleet
from orchestrator.config.store import StoreSettings
from orchestrator.events import SILENT
from orchestrator.registries import open_repository
from orchestrator.store.engines import Store
from orchestrator.store.shared import SharedStore
from orchestrator.values import digest_of
from tests.rigs.registry import Distribution
from tests.rigs.registry_services import Gateway
from tests.support.cli import orchestrate
from tests.support.darknet import write_weights
from tests.support.jobs import Recorder
from tests.support.onnx_models import write_classifier
from tests.support.shapes import SHAPES_CFG, shapes_pictures


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "FIRST_PAUSE_SECONDS", 0.001)
    with Distribution(tmp_path / "registry") as registry:
        for name, value in registry.log_in(tmp_path / "docker").items():
            monkeypatch.setenv(name, value)
        yield registry


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "FIRST_PAUSE_SECONDS", 0.001)
    with Distribution(tmp_path / "plain", secure=False) as plain, Gateway(plain) as gateway:
        monkeypatch.setenv("ORCHESTRATE_REGISTRY", gateway.repository)
        gateway.registry = plain
        yield gateway


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    """Call it to become another colleague, who has built nothing."""
    numbers = itertools.count()

    def switch():
        monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / f"colleague-{next(numbers)}"))
        shutil.rmtree("engines", ignore_errors=True)

    return switch


def build(model="tiny", **options):
    """The result, and the warnings that were shown."""
    recorder = Recorder()
    [result] = orchestrator.build(model, "gate", listener=recorder.events.append, **options)
    assert not result.error, result.error
    return result, [text for text in recorder.texts("warning") if "registry" in text]


def forget_on_board(board):
    [cache] = board.home.glob(".cache/trt-orchestrator/cache/timing")
    shutil.rmtree(cache)


def kernels_timed(board):
    return [build["kernels_timed"] > 0 for build in board.double.builds()]


def test_a_second_empty_store_reports_cached_and_gets_the_plugins(board, registry, empty_store):
    command = ["build", "--model=tiny", "--target=gate", "--decode=plugin", "--json", "--verbose"]
    first = orchestrate(*command)
    files = {p.name: p.read_bytes() for p in Path("engines/gate").iterdir() if p.suffix != ".json"}
    empty_store()
    assert "would be pulled" in orchestrate(*command, "--dry-run").json["builds"][0]["reason"]
    assert not Store().entries()
    second = orchestrate(*command)

    [built], [pulled] = first.json["builds"], second.json["builds"]
    assert (built["status"], pulled["status"]) == ("built", "cached")
    assert pulled["reason"] == f"pulled from {registry.repository}"
    assert len(board.double.builds()) == 1
    assert "libyolo_layer.so" in files
    assert {name: Path("engines/gate", name).read_bytes() for name in files} == files
    [tag] = registry.tags("engine-")
    assert set(registry.layers(tag)) == {*files, "manifest.json"}
    stored = registry.blob_file(registry.layers(tag)["manifest.json"]).read_text()
    auth = json.loads(registry.docker_config)["auths"][registry.address]["auth"]
    for text in (first.text, second.text, stored):
        assert registry.password not in text
        assert auth not in text
    registry.kill()  # What the store has needs no registry.
    assert "warning" not in orchestrate(*command).stderr


def test_new_weights_time_no_kernel_with_only_the_registry(board, registry, empty_store):
    build()
    for seed in (1, 2):
        write_weights(Path("tiny.cfg"), seed=seed)
        empty_store()
        forget_on_board(board)
        build()
    assert kernels_timed(board) == [True, False, False]
    [tag] = registry.tags("timing-")
    assert len(registry.layers(tag)) == 1


def test_new_weights_time_no_kernel_with_only_the_builders_cache(board, empty_store):
    for seed in range(3):
        write_weights(Path("tiny.cfg"), seed=seed)
        empty_store()
        if seed == 2:
            forget_on_board(board)
        build()
    assert kernels_timed(board) == [True, False, True]


def test_a_push_of_timings_replaces_only_those_that_went_into_it(board, registry, tmp_path):
    fingerprint = build()[0].manifest.fingerprint
    [tag] = registry.tags("timing-")
    before = list(registry.layers(tag))

    def push(number):
        (cache := tmp_path / f"cache-{number}").write_bytes(b"tactic %d" % number)
        shared = SharedStore(StoreSettings(registry=registry.repository))
        shared.push_timings(fingerprint, cache, before, SILENT)

    push(0)
    push(1)
    kept = {registry.blob_file(digest).read_bytes() for digest in registry.layers(tag).values()}
    assert kept == {b"tactic 0", b"tactic 1"}


def test_a_push_of_timings_that_a_rival_overwrites_is_repeated(board, gateway, tmp_path):
    fingerprint, overwritten = build()[0].manifest.fingerprint, []
    [tag] = gateway.registry.tags("timing-")
    direct = open_repository(f"http://{gateway.registry.repository}", None)
    rivals = Artifact("timing", {"rival.cache": direct.upload(b"rival")}, {})

    def overwrite_once(request):
        answer = gateway.forward(request)
        if request.command == "PUT" and request.path.endswith(tag) and not overwritten:
            overwritten.append(direct.put(tag, rivals))
        return answer

    gateway.fault = overwrite_once
    (cache := tmp_path / "cache").write_bytes(b"ours")
    shared = SharedStore(StoreSettings(registry=gateway.repository))
    shared.push_timings(fingerprint, cache, (), SILENT)
    digests = gateway.registry.layers(tag).values()
    assert {gateway.registry.blob_file(d).read_bytes() for d in digests} == {b"rival", b"ours"}


def test_scales_are_calibrated_once_for_the_team(board, registry, empty_store):
    int8 = {"precision": "int8", "calib": shapes_pictures(Path("calib"), 24), "max_drop": 1}
    first, _ = build(SHAPES_CFG, **int8)
    empty_store()
    second, _ = build(SHAPES_CFG, workspace=300, **int8)
    assert (first.status, second.status) == ("built", "built")
    assert [r.manifest.calibration["reused"] for r in (first, second)] == [False, True]
    [tag] = registry.tags("calibration-")
    assert "tensorrt.cache" in registry.layers(tag)
    assert "lock" not in registry.layers(tag)


def test_a_pulled_engine_belongs_to_this_checkout(board, registry, empty_store, monkeypatch):
    write_classifier(Path("net.onnx"), "1,3,8,8")
    build("net.onnx")
    empty_store()
    shutil.copytree(".", "../checkout")
    monkeypatch.chdir("../checkout")
    result, _ = build("net.onnx")

    assert result.status == "cached"
    assert result.manifest.model.files["onnx"].path == str(Path("net.onnx").absolute())
    assert orchestrator.verify(result.engine)["accuracy"].status == "passed"
    Path("net.onnx").write_bytes(Path("net.onnx").read_bytes() + b"\x2a\x00")
    assert build("net.onnx")[0].manifest.key != result.manifest.key


def test_read_only_pulls_and_never_pushes(board, gateway, empty_store, monkeypatch):
    build()
    empty_store()
    monkeypatch.setenv("ORCHESTRATE_REGISTRY_READ_ONLY", "1")
    gateway.requests.clear()
    assert build()[0].status == "cached"
    write_weights(Path("tiny.cfg"), seed=1)
    result, warnings = build()
    assert (result.status, warnings) == ("built", [])
    assert "read-only" in orchestrate("engines", "push", "--all", expect=2).stderr
    assert {method for method, *_ in gateway.requests} == {"GET"}


def test_force_builds_and_replaces_the_registrys_engine(board, registry, empty_store):
    build()
    empty_store()
    result, _ = build(force=True)
    assert result.status == "built"
    assert [each.created for each in orchestrator.engines(remote=True)] == [result.manifest.created]


@pytest.mark.parametrize("file", ["tiny.trt", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data[:9] + b"?" + data[10:], lambda data: data + b"!"],
    ids=["truncated", "altered", "longer"],
)
def test_a_damaged_blob_is_refused_and_rebuilt(board, registry, empty_store, file, damage):
    key = build()[0].manifest.key
    blob = registry.blob_file(registry.layers(f"engine-{key}")[file])
    blob.write_bytes(damage(blob.read_bytes()))
    empty_store()

    with pytest.raises(orchestrator.BuildFailed, match="damaged"):
        orchestrator.pull_engines(key)
    assert not Store().entries()
    result, [warning] = build()
    assert (result.status, len(board.double.builds())) == ("built", 2)
    assert "holds something damaged" in warning
    assert orchestrator.verify(result.engine)["integrity"].status == "passed"


def test_a_damaged_timing_cache_costs_only_time(board, registry, empty_store):
    build()
    [tag] = registry.tags("timing-")
    [digest] = registry.layers(tag).values()
    registry.blob_file(digest).write_bytes(b"junk")
    empty_store()
    forget_on_board(board)
    write_weights(Path("tiny.cfg"), seed=1)
    result, warnings = build()
    assert "damaged" in warnings[0]
    assert not [text for text in result.manifest.warnings if "timing cache" in text]


def test_a_manifest_that_lies_is_refused(board, registry, empty_store, tmp_path):
    result, _ = build()
    good, key = result.manifest.model_dump(mode="json"), result.manifest.key
    repository = open_repository(registry.repository, None)
    engine = repository.upload(result.engine)
    other = good["identity"] | {"options": {"precision": "fp32"}}
    lies = {
        "another build": [{"identity": other}, {"identity": other, "key": digest_of(other)}],
        "another device": [{"fingerprint": good["fingerprint"] | {"device": "T4"}}],
        "check that failed": [{"checks": {"accuracy": {"status": "failed"}}}],
        "not a whole manifest": [
            {"engine": good["engine"] | {"file": name}} for name in ("../../up", "..", "/tmp/up")
        ],
        "cannot be stored": [
            {"engine": good["engine"] | {"file": name}} for name in ("MANIFEST.json", "a\nb")
        ],
        "not those of its manifest": [{"engine": good["engine"] | {"sha256": "0" * 64}}],
    }
    empty_store()
    for message, changes in lies.items():
        for lie in (good | change for change in changes):
            text = repository.upload(json.dumps(lie).encode())
            files = {lie["engine"]["file"]: engine, "manifest.json": text}
            repository.put(f"engine-{key}", Artifact("engine", files, {}))
            with pytest.raises(orchestrator.BuildFailed, match=message):
                orchestrator.pull_engines(key)
    assert not Store().entries()
    assert not list(tmp_path.rglob("up"))
    assert [
        each["key"] for each in orchestrate("engines", "list", "--remote", "--json").json["damaged"]
    ] == [key]
    assert build()[0].status == "built"
    assert [each.key for each in orchestrator.engines(remote=True)] == [key]


@pytest.mark.parametrize("fault", ["down", "untrusted", "wrong password"])
def test_a_registry_that_cannot_be_used_costs_one_warning(board, registry, tmp_path, fault):
    docker = tmp_path / "docker"
    if fault == "down":
        registry.kill()
    elif fault == "untrusted":
        shutil.rmtree(docker / "certs.d")
    else:
        login = {"username": registry.user, "password": "hunter2"}
        (docker / "config.json").write_text(json.dumps({"auths": {registry.address: login}}))
    remedy = {"down": "Check its address", "untrusted": "ca_bundle"}.get(fault, "docker login")

    result, [warning] = build()
    assert result.status == "built"
    assert remedy in warning
    assert not [text for text in result.manifest.warnings if "registry" in text]
    for command in (["push", "tiny"], ["pull", "tiny"], ["list", "--remote"]):
        said = orchestrate("engines", *command, "--debug", expect=4).text
        assert remedy in said
        assert "hunter2" not in said


def test_a_silent_registry_is_waited_for_once(board, gateway, monkeypatch):
    monkeypatch.setattr(session, "SILENT_SECONDS", 0.5)
    gateway.fault = lambda request: time.sleep(2)
    result, [warning] = build()
    assert (result.status, len(gateway.requests)) == ("built", 1)
    assert "did not answer in time" in warning


@pytest.mark.parametrize("status", [413, 500, 403])
def test_a_full_registry_still_gives_what_it_has(board, gateway, empty_store, status):
    build()
    empty_store()
    body = json.dumps({"errors": [{"code": "DENIED", "message": "quota exceeded"}]}).encode()
    gateway.fault = lambda request: (status, {}, body) if request.command == "POST" else None
    other, [warning] = build(precision="fp32")
    assert (other.status, "quota exceeded" in warning) == ("built", True)
    assert build()[0].status == "cached"
    with pytest.raises(orchestrator.OrchestrateError, match="quota exceeded"):
        orchestrator.push_engines(other.manifest.key)


def test_a_registry_that_dies_in_mid_push_shows_nothing_of_it(board, gateway, monkeypatch):
    with monkeypatch.context() as alone:
        alone.delenv("ORCHESTRATE_REGISTRY")
        key = build(decode="plugin")[0].manifest.key
    registry = gateway.registry

    def die_in_put(number):
        puts = itertools.count()

        def fault(request):
            if request.command == "PUT" and next(puts) == number:
                body = request.body()

                def halves():
                    yield body[: len(body) // 2]
                    registry.kill()
                    raise ConnectionError

                return gateway.forward(request, halves())
            return None

        return fault

    # The engine, its plugin, its manifest, the config, and last the tag.
    for number in range(5):
        gateway.fault = die_in_put(number)
        shutil.rmtree(registry.data, ignore_errors=True)
        with pytest.raises(orchestrator.Unreachable):
            orchestrator.push_engines(key)
        registry.start()
        assert registry.tags() == []
        assert orchestrator.engines(remote=True) == []
    assert [each.status for each in orchestrator.push_engines(key)] == ["pushed"]


def test_two_pushes_of_one_key_leave_one_whole_artifact(board, registry, empty_store, tmp_path):
    result, _ = build()
    engines = {}
    for number in range(4):  # Real builds of one key differ in their bytes.
        (folder := tmp_path / f"built-{number}").mkdir()
        (path := folder / "tiny.trt").write_bytes(content := os.urandom(1 << 20))
        manifest = result.manifest.model_dump(mode="json")
        manifest["engine"] |= {"sha256": Store().digests.of(path), "size": len(content)}
        (folder / "tiny.trt.json").write_text(json.dumps(manifest))
        engines[path] = content
    with ThreadPoolExecutor(len(engines)) as pool:
        list(pool.map(lambda path: orchestrator.push_engines(path, force=True), engines))

    assert len(registry.tags("engine-")) == 1
    empty_store()
    assert build()[0].engine.read_bytes() in engines.values()


def test_push_pull_and_list(board, registry, empty_store, monkeypatch):
    def run(*arguments):
        return [
            each["status"] for each in orchestrate("engines", *arguments, "--json").json["engines"]
        ]

    with monkeypatch.context() as alone:
        alone.setenv("ORCHESTRATE_REGISTRY", "")
        keys = [build(precision=each)[0].manifest.key for each in ("fp16", "fp32")]
        assert "No registry is set" in orchestrate("engines", "push", "--all", expect=2).stderr
    assert "--all" in orchestrate("engines", "push", expect=2).stderr
    assert run("push", "engines/gate/tiny.trt") == ["pushed"]
    assert run("push", "--all") == ["pushed", "present"]
    local = orchestrate("engines", "list").stdout
    Path("engines/gate/tiny.trt").write_bytes(b"changed")
    assert "damaged" in orchestrate("engines", "push", "engines/gate/tiny.trt", expect=2).stderr

    empty_store()
    assert orchestrate("engines", "list", "--remote").stdout == local
    assert keys[0][:12] in orchestrate("engines", "pull", "tiny", expect=2).stderr
    assert "Did you mean 'tiny'" in orchestrate("engines", "pull", "tinny", expect=2).stderr
    assert "No engine" in orchestrate("engines", "pull", "0" * 64, expect=2).stderr
    assert run("pull", keys[0][:6]) == ["pulled"]
    assert run("pull", *keys) == ["present", "pulled"]
    assert run("pull", keys[0], "--force") == ["pulled"]
    assert orchestrate("engines", "list").stdout == local


def test_a_refresh_pulls_what_a_build_pushed_and_pushes_what_it_builds(
    board, registry, empty_store
):
    with Path("orchestrate.toml").open("a") as config:
        config.write('[models.tiny]\nsource = "tiny.cfg"\n')
        config.write('[[deploy]]\nto = "gate"\nmodels = ["tiny"]\npath = "~/engines"\n')
    build()
    empty_store()
    assert [(e.source, e.status) for e in fleet.refresh(dry_run=True).engines] == [
        ("registry", "planned")
    ]
    assert [(e.source, e.status) for e in fleet.refresh().engines] == [("registry", "ready")]
    write_weights(Path("tiny.cfg"), seed=1)
    [engine] = fleet.refresh().engines
    assert engine.source == "build"
    assert f"engine-{engine.key}" in registry.tags()
    assert len(board.double.builds()) == 2


def test_a_device_that_cannot_build_gets_the_registrys_engine(board, registry, empty_store):
    build()
    empty_store()
    with Path("orchestrate.toml").open("a") as config:
        config.write('runner = "docker"\n[models.tiny]\nsource = "tiny.cfg"\n')
        config.write('[[deploy]]\nto = "gate"\nmodels = ["tiny"]\npath = "~/engines"\n')
    assert fleet.refresh().counts == {"updated": 1}
    write_weights(Path("tiny.cfg"), seed=1)
    assert fleet.refresh().counts == {"blocked": 1}
