"""How `fleet status` and a rollout scale, on stand-in Jetsons behind a slow network.

    python -m benchmarks.fleet [--hosts 200] [--round-trip-ms 50] [--only status|rollout]

The soak is 0. Each host is a real sshd on loopback, behind a relay of its own that adds the round
trip. It needs what the fleet's tests need. The hosts share this machine's cores with the client,
which real ones would not, so the figures for `fleet status` are on the slow side.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.rigs.fleet import XAVIER, Fleet
from tests.rigs.relay import Relay
from tests.support.cli import COMMAND
from tests.support.darknet import TINY_CFG

MIN_SPEEDUP, MAX_GROWTH, MAX_MIB = 5, 12, 300
ROLLOUT_HOSTS = 20

# A child's peak memory starts at its parent's, so the client gets a small parent.
METER = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(code)"""
WIDE_LAYER = "[convolutional]\nbatch_normalize=1\nfilters=1668\nsize=3\npad=1\nactivation=leaky\n\n"
LAST_LAYER = "[convolutional]\nfilters=14"
CFG_OF_100_MB = TINY_CFG.replace(LAST_LAYER, 2 * WIDE_LAYER + LAST_LAYER)


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    document: dict[str, Any]


def measure(fleet: Fleet, *arguments: str) -> Run:
    started = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-c", METER, *COMMAND, *arguments, "--json"],
        cwd=fleet.project,
        env=os.environ | fleet.env,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    peak_kib = int(done.stderr.split()[-1])
    return Run(time.monotonic() - started, peak_kib / 1024, json.loads(done.stdout))


@contextmanager
def distant_fleet(count: int, round_trip: float, **deploy: Any) -> Iterator[Fleet]:
    """The first tenth of its hosts are the group `tenth`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = stack.enter_context(Fleet(folder, {f"gate-{n}": XAVIER for n in range(count)}))
        fleet.client.config.write_text("")
        fleet.client.known_hosts.write_text("")
        for name, board in fleet.boards.items():
            fleet.client.add(name, board, stack.enter_context(Relay(board.port, round_trip)).port)
        fleet.project.mkdir()
        tenth = {name: {"groups": ["tenth"]} for name in list(fleet.boards)[: count // 10]}
        fleet.declare(hosts=tenth, **deploy)
        yield fleet


def benchmark_status(count: int, round_trip: float) -> bool:
    with distant_fleet(count, round_trip, models=["people", "ppe"]) as fleet:
        fleet.train("people", seed=0)
        fleet.train("ppe", seed=1)
        first, *others = fleet
        measure(fleet, "fleet", "refresh", "--limit", "gate-0")
        for board in others:
            shutil.copytree(first.deployment, board.deployment, symlinks=True)

        few = measure(fleet, "fleet", "status", "--check", "--limit", "tenth")
        many = measure(fleet, "fleet", "status", "--check")
        assert many.document["counts"] == {"current": 2 * count}
        started = time.monotonic()
        for name in fleet.boards:
            subprocess.run([*fleet.client.openssh("ssh"), name, "true"], check=True)
        serial = time.monotonic() - started

    print(f"serial `ssh HOST true`, {count} hosts: {serial:.1f} s")
    print(f"fleet status: {many.seconds:.1f} s for {count}, {few.seconds:.1f} s for {count // 10}")
    speedup, growth = serial / many.seconds, many.seconds / few.seconds
    return all(
        [
            verdict(f"status is {speedup:.1f} times as fast as the loop", speedup >= MIN_SPEEDUP),
            verdict(f"ten times the hosts take {growth:.1f} times as long", growth <= MAX_GROWTH),
            verdict(f"the client's peak is {many.peak_mib:.0f} MiB", many.peak_mib < MAX_MIB),
        ]
    )


def benchmark_rollout(round_trip: float) -> bool:
    with distant_fleet(ROLLOUT_HOSTS, round_trip, precision="fp32") as fleet:
        fleet.train(cfg=CFG_OF_100_MB)
        measure(fleet, "build", "--model", "people", "--target", "gate-0", "--precision", "fp32")
        run = measure(fleet, "fleet", "refresh")
    assert run.document["counts"] == {"updated": ROLLOUT_HOSTS}
    [engine] = run.document["engines"]
    print(f"a {engine['size'] / 1e6:.0f} MB engine to {ROLLOUT_HOSTS} hosts: {run.seconds:.1f} s")
    return verdict(f"the client's peak is {run.peak_mib:.0f} MiB", run.peak_mib < MAX_MIB)


def verdict(finding: str, passed: bool) -> bool:
    print(f"  {'ok' if passed else 'MISSED'}: {finding}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--hosts", type=int, default=200, choices=range(10, 501, 10), metavar="N")
    parser.add_argument("--round-trip-ms", type=float, default=50)
    parser.add_argument("--only", choices=["status", "rollout"])
    arguments = parser.parse_args()
    round_trip = arguments.round_trip_ms / 1000
    status = arguments.only == "rollout" or benchmark_status(arguments.hosts, round_trip)
    rollout = arguments.only == "status" or benchmark_rollout(round_trip)
    return 0 if status and rollout else 1


if __name__ == "__main__":
    sys.exit(main())
