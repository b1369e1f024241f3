"""`engines pull` against `oras pull`, and a lookup among 10 engines and among 1,000.

    python -m benchmarks.registry [--megabytes 125] [--runs 21] [--gigabits 1]

The registry is a real Distribution on loopback, with TLS and a password. There the CPU is the
limit, and starting Python counts for the most. `--gigabits` needs root: it has the kernel limit
that link's rate, in a network namespace of its own.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.measure import ORCHESTRATE, measure, median_of
from orchestrator.events import SILENT
from orchestrator.files import sha256_of
from orchestrator.registries import open_repository
from orchestrator.store.manifest import Manifest, manifest_path, read_manifest
from orchestrator.store.registry import EngineRegistry
from orchestrator.values import digest_of
from tests.rigs.registry import Distribution
from tests.support.darknet import write_model

LOOKUPS = 200


def variant(manifest: Manifest, engine: Path, number: int) -> Manifest:
    """The manifest of another key, for these bytes."""
    identity = manifest.identity | {"options": {"workspace": number}}
    content = {"sha256": sha256_of(engine), "size": engine.stat().st_size}
    changes = {"key": digest_of(identity), "identity": identity}
    return manifest.model_copy(
        update=changes | {"engine": manifest.engine.model_copy(update=content)}
    )


def compare_pulls(server: Distribution, manifest: Manifest, engine: Path, runs: int) -> None:
    registry = EngineRegistry(open_repository(server.repository, None))
    registry.push(manifest, engine, SILENT)
    commands = {
        "orchestrate": [*ORCHESTRATE, "engines", "pull", manifest.key],
        "oras": ["oras", "pull", f"--ca-file={server.ca}", registry.reference(manifest.key)],
    }
    timed = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            (folder := engine.with_name("empty")).mkdir()
            timed[name].append(measure(command, folder))
            [pulled] = folder.rglob(manifest.engine.file)
            assert sha256_of(pulled) == manifest.engine.sha256
            shutil.rmtree(folder)
    ours, theirs = (median_of(timed[name]) for name in commands)
    print(f"pull: {ours}; oras pull: {theirs}; {ours.seconds / theirs.seconds:.2f} times as long")


def compare_lookups(server: Distribution, manifest: Manifest, engine: Path) -> None:
    registries = {
        count: EngineRegistry(open_repository(f"{server.address}/of-{count}", None))
        for count in (10, 1000)
    }
    manifests = [variant(manifest, engine, number) for number in range(max(registries))]
    for count, registry in registries.items():
        for each in manifests[:count]:
            registry.push(each, engine, SILENT)
    seconds = {count: [] for count in registries}
    for number in range(LOOKUPS):
        for count, registry in registries.items():
            started = time.perf_counter()
            assert registry.find(manifests[number * 7 % count].key)
            seconds[count].append(time.perf_counter() - started)
    few, many = (median(each) * 1000 for each in seconds.values())
    print(f"lookup: {few:.1f} ms among 10, {many:.1f} ms among 1,000; {many / few:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=125)
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("--gigabits", type=float)
    arguments = parser.parse_args()
    if arguments.gigabits:
        shape = f"tc qdisc add dev lo root tbf rate {arguments.gigabits}gbit burst 1mb latency 50ms"
        script = f'ip link set lo up && {shape} && exec "$@"'
        again = [sys.executable, "-m", "benchmarks.registry", f"--runs={arguments.runs}"]
        again.append(f"--megabytes={arguments.megabytes}")
        os.execvp("unshare", ["unshare", "--net", "sh", "-c", script, "sh", *again])
    with tempfile.TemporaryDirectory() as name, Distribution(Path(name, "registry")) as server:
        folder = write_model(Path(name)).parent
        measure([*ORCHESTRATE, "build", "--target=rtx", "--model=tiny"], folder)
        manifest = read_manifest(manifest_path(small := folder / "engines/rtx/tiny.trt"))
        os.environ.update(server.log_in(folder / "docker"))
        (large := folder / "large").write_bytes(os.urandom(arguments.megabytes * 10**6))
        compare_pulls(server, variant(manifest, large, 0), large, arguments.runs)
        compare_lookups(server, manifest, small)


if __name__ == "__main__":
    main()
