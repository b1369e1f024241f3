"""Transfers against scp, and what a warm remote build adds to the builder's own time.

    python -m benchmarks.transfer [--megabytes 250] [--runs 5]

Both run against a real sshd on loopback, where the CPU is the limit and Python is at its worst.
The build is a small darknet network on TensorRT-RTX, with the native runner.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from orchestrator.config.hosts import Host
from orchestrator.files import sha256_of
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.transports.connections import Connections
from tests.rigs.sshd import SshClient, Sshd
from tests.support.cli import orchestrate
from tests.support.darknet import write_model


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def transfer_once(host: Host, server: Sshd, scp: list[str], file: Path) -> dict[str, float]:
    """Each figure includes its login. Ours also include hashing at both ends, and a sync."""
    digest, back = sha256_of(file), file.with_name("back")
    blob, copy = server.workdir / "blobs" / digest, file.with_name("copy")

    def ours(action: Callable[[Workdir], object]) -> None:
        with Connections() as connections:
            action(Workdir(connections.open(host)))

    steps: dict[str, Callable[[], object]] = {
        "scp up": lambda: subprocess.run([*scp, file, f"{host.name}:{copy}"], check=True),
        "our up": lambda: ours(lambda workspace: workspace.upload(file)),
        "scp down": lambda: subprocess.run([*scp, f"{host.name}:{copy}", back], check=True),
        "our down": lambda: ours(lambda workspace: workspace.download(str(blob), digest, back)),
    }
    file.touch()  # Or its hash would be remembered from the run before.
    seconds = {}
    for name, step in steps.items():
        back.unlink(missing_ok=True)
        os.sync()  # scp leaves its writes in the cache, for the next step to pay for.
        seconds[name] = timed(step)
    copy.unlink()
    shutil.rmtree(server.workdir)
    return seconds


def compare_transfers(host: Host, server: Sshd, scp: list[str], megabytes: int, runs: int) -> None:
    file = server.folder / "payload"
    with file.open("wb") as stream:
        stream.writelines(os.urandom(10**6) for _ in range(megabytes))
    results = [transfer_once(host, server, scp, file) for _ in range(runs)]
    for way in ("up", "down"):
        theirs, ours = (median(run[f"{who} {way}"] for run in results) for who in ("scp", "our"))
        print(
            f"{way}load of {megabytes} MB: scp {theirs:.2f} s, orchestrate {ours:.2f} s, "
            f"{theirs / ours:.2f} of scp's speed"
        )


def measure_build(folder: Path, runs: int) -> None:
    (folder / "orchestrate.toml").write_text(f"[hosts.gate]\npython = '{sys.executable}'\n")
    write_model(folder)
    command = [
        "build",
        "--model=tiny.cfg",
        "--target=gate",
        "--generation=rtx",
        "--force",
        "--json",
    ]
    totals, builders = [], []
    for _ in range(1 + runs):
        started = time.perf_counter()
        [build] = orchestrate(*command, cwd=folder).json["builds"]
        totals.append(time.perf_counter() - started)
        timings = json.loads((folder / build["manifest"]).read_text())["timings"]
        builders.append(sum(s for stage, s in timings.items() if stage.startswith("builder ")))
    total, builder = median(totals[1:]), median(builders[1:])
    print(
        f"warm remote build: {total:.2f} s in all, {builder:.2f} s of it in the builder, "
        f"{total - builder:.2f} s added (conversion and transfers included)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=250)
    parser.add_argument("--runs", type=int, default=5, help="the median is reported")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Sshd(Path(scratch, "gate")) as server:
        client = SshClient(Path(scratch, "laptop"))
        os.environ.update(client.env, ORCHESTRATE_HOME=f"{scratch}/store")
        host = client.add("gate", server)
        scp = [*client.openssh("scp"), "-q"]
        compare_transfers(host, server, scp, arguments.megabytes, arguments.runs)
        measure_build(client.home, arguments.runs)


if __name__ == "__main__":
    main()
