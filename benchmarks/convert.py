"""Time `convert` against another converter, or against an earlier commit.

python -m benchmarks.convert --against "python /path/to/yolo_to_onnx.py -m yolov4-416"
python -m benchmarks.convert --commit d780eea

The first converts yolov4-416. The second lowers and folds a transformer of 100 MB for trt8, and
checks it for a Nano. The weights are generated.
"""

import argparse
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.measure import ORCHESTRATE, measure, median_of
from tests.support.darknet import write_yolov4_416
from tests.support.data import ROOT
from tests.support.transformer import write_transformer

RUNS = 5


def _compare(commands: Mapping[str, Sequence[str]], folder: Path) -> None:
    """Take turns, so that a change in the machine's speed falls on all alike."""
    rounds = [[measure(command, folder) for command in commands.values()] for _ in range(RUNS)]
    medians = [median_of(runs) for runs in zip(*rounds, strict=True)]
    for label, median in zip(commands, medians, strict=True):
        print(f"{label}: {median}; {median.seconds / medians[0].seconds:.2f} times the first")


def _yolov4(folder: Path, against: str | None) -> None:
    write_yolov4_416(folder)
    commands = {
        "orchestrate": [*ORCHESTRATE, "convert", "--model", "yolov4-416", "--out", "ours.onnx"],
        "copying the weights": ["cp", "yolov4-416.weights", "copy"],
        **({"the other converter": shlex.split(against)} if against else {}),
    }
    _compare(commands, folder)


def _transformer(folder: Path, commit: str) -> None:
    write_transformer(folder / "net.onnx", blocks=32, width=256)
    (earlier := folder / "earlier").mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
    for task in ("convert --generation trt8 --out out.onnx", "check --target nano"):
        name, *flags = task.split()
        command = [*ORCHESTRATE, name, "--model", "net.onnx", "--size", "224", *flags]
        sources = {f"{name} at {commit}": earlier, f"{name} now": ROOT}
        _compare(
            {k: ["env", f"PYTHONPATH={root}", *command] for k, root in sources.items()}, folder
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--against", help="a command to run beside yolov4-416.cfg and .weights")
    other.add_argument("--commit", help="an earlier commit of this repository")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.commit:
            _transformer(Path(name), arguments.commit)
        else:
            _yolov4(Path(name), arguments.against)


if __name__ == "__main__":
    main()
