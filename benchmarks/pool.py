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
from statistics import median

from benchmarks.measure import ORCHESTRATE, measure
from orchestrator import read_manifest
from tests.rigs.dockerd import Dockerd
from tests.rigs.kubernetes import Kubernetes
from tests.rigs.pool import PoolProject, push_rtx_image
from tests.support.darknet import write_model, write_yolov4_416

BUILD = [*ORCHESTRATE, "build", "--generation=rtx", "--force", "--json"]


def build(model: str, target: str, folder: Path) -> tuple[float, float]:
    """The seconds of the whole command, and those that were not the builder's."""
    run = measure([*BUILD, f"--model={model}", f"--target={target}"], folder)
    [result] = json.loads(run.stdout)["builds"]
    timings = read_manifest(result["manifest"]).timings
    own = sum(seconds for stage, seconds in timings.items() if stage.startswith("builder "))
    return run.seconds, run.seconds - own


def compare(model: str, folder: Path, runs: int) -> None:
    """A build on this machine has the same conversion and store, but no Job."""
    timed = [[build(model, target, folder) for target in ("pool", "rtx")] for _ in range(runs)]
    (whole, added), (_, added_here) = (
        map(median, zip(*each, strict=True)) for each in zip(*timed, strict=True)
    )
    print(
        f"{model}: {whole:.1f} s, which is {added:.1f} s more than the builder's own time. "
        f"With no Job that is {added_here:.1f} s, so the Job adds {added - added_here:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name, Kubernetes() as cluster:
        folder = Path(name)
        with Dockerd(ca=cluster.registry.ca) as dockerd:
            push_rtx_image(cluster, dockerd, folder)
        os.environ.update(PoolProject(cluster, "builds", folder).env)
        write_model(folder)
        write_yolov4_416(folder)
        build("tiny", "pool", folder)  # The node pulls the image.
        for model in ("tiny", "yolov4-416"):
            compare(model, folder, runs)


if __name__ == "__main__":
    main()
