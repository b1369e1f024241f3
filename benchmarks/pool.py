"""What a Kubernetes Job adds to the builder's own time, once the node has the image.

    python -m benchmarks.pool [--runs 5]

It needs root, and the servers that `.ci/run` installs. The builder is TensorRT-RTX. The node has no
real GPU, so the pool's facts are not kept, and each build also pays for a probe's pod.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.measure import ORCHESTRATE, measure
from orchestrator import read_manifest
from tests.rigs.dockerd import Dockerd
from tests.rigs.kubernetes import Kubernetes
from tests.rigs.pool import PoolProject, push_rtx_image
from tests.support.darknet import write_model, write_weights, write_yolov4_416

BUILD = [*ORCHESTRATE, "build", "--target=pool", "--generation=rtx", "--json"]


def build(model: str, folder: Path) -> tuple[float, float]:
    """The seconds of the whole command, and of the builder."""
    run = measure([*BUILD, f"--model={model}"], folder)
    [result] = json.loads(run.stdout)["builds"]
    assert result["status"] == "built"
    timings = read_manifest(result["manifest"]).timings
    return run.seconds, sum(s for stage, s in timings.items() if stage.startswith("builder "))


def report(name: str, runs: list[tuple[float, float]]) -> None:
    whole, own = sorted(runs, key=lambda run: run[0] - run[1])[len(runs) // 2]
    print(f"{name}: {whole:.1f} s, {own:.1f} s of it in the builder; {whole - own:.1f} s added")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name, Kubernetes() as cluster:
        folder = Path(name)
        with Dockerd(ca=cluster.registry.ca) as dockerd:
            push_rtx_image(cluster, dockerd, folder)
        os.environ.update(PoolProject(cluster, "builds", folder).env)
        cfg, timed = write_model(folder), []
        for seed in range(runs + 1):
            write_weights(cfg, seed=seed)
            timed.append(build("tiny", folder))
        report("a small model", timed[1:])  # The first pulled the image.
        write_yolov4_416(folder)
        report("yolov4-416, with its conversion", [build("yolov4-416", folder)])


if __name__ == "__main__":
    main()
