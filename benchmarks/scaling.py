"""Time and peak memory at a usual size of each input, and at ten and a hundred times that.

python -m benchmarks.scaling

Starting Python and its libraries costs more than a usual input does, which would hide a cost
that grows faster than the input; hence the third size. The ratios are of time and of memory
against the size before, and linear growth keeps them at 10 or below.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import ORCHESTRATE, Measured, measure, median_of
from orchestrator.cli.console import table
from tests.support.caffe import declare_input, layer, write_caffe
from tests.support.darknet import write_model
from tests.support.onnx_models import write_onnx
from tests.support.transformer import write_transformer

RUNS = 3
_CONVERT = ["convert", "--out", "out.onnx", "--model"]


def _darknet(folder: Path, layers: int, filters: int) -> list[str]:
    convolution = f"[convolutional]\nbatch_normalize=1\nfilters={filters}\nactivation=leaky\n"
    head = "[convolutional]\nfilters=6\nactivation=linear\n[yolo]\nclasses=1\nanchors=8,8\n"
    cfg = "[net]\nwidth=32\nheight=32\nchannels=3\n" + convolution * (layers - 2) + head
    write_model(folder, "net", cfg)
    return [*_CONVERT, "net.cfg"]


def _cfg_layers(folder: Path, count: int) -> list[str]:
    return _darknet(folder, count, 8)


def _weights(folder: Path, mib: int) -> list[str]:
    return _darknet(folder, mib + 3, 512)  # Each layer after the first holds 1 MiB.


def _caffe_layers(folder: Path, count: int) -> list[str]:
    blobs = ["data", *(f"blob{number}" for number in range(count))]
    parameters = "convolution_param { num_output: 8 kernel_size: 1 }"
    layers = [layer("Convolution", parameters, *blobs[n : n + 2]) for n in range(count)]
    write_caffe(folder, declare_input(1, 3, 32, 32) + "\n".join(layers))
    return [*_CONVERT, "net.prototxt"]


def _onnx_nodes(folder: Path, count: int) -> list[str]:
    """Lowered by nine opsets and written in FP16, which is the most that is done to a graph."""
    steps = count // 3
    nodes = " ".join(
        f"k{n} = Constant<value=float[1]{{0.5}}>() m{n} = Mul(x{n}, k{n}) x{n + 1} = Mish(m{n})"
        for n in range(steps)
    )
    write_onnx(folder / "net.onnx", f"(float[N,8] x0) => (float[N,8] x{steps}) {{ {nodes} }}", 20)
    return [*_CONVERT, "net.onnx", "--generation", "trt7", "--precision", "fp16"]


def _checked_blocks(folder: Path, count: int) -> list[str]:
    """51 nodes each, tried at three shapes, then folded and lowered."""
    write_transformer(folder / "net.onnx", count, width=8)
    shapes = "images=1x3x64x64:2x3x64x64:4x3x64x64"
    return ["check", "--model", "net.onnx", "--shape", shapes, "--target", "nano"]


def _hosts(folder: Path, count: int) -> list[str]:
    hosts = (
        f'[hosts.h{n}]\nssh = "ssh://me@h{n}"\ngroups = ["g{n // 10}"]\n' for n in range(count)
    )
    (folder / "orchestrate.toml").write_text("".join(hosts))
    return ["targets", "list"]


Writer = Callable[[Path, int], list[str]]
"""Writes an input of some size, and returns the command that reads it."""

INPUTS: dict[str, tuple[Writer, int]] = {
    "cfg layers": (_cfg_layers, 100),
    "MiB of weights": (_weights, 10),
    "Caffe layers": (_caffe_layers, 99),
    "ONNX nodes": (_onnx_nodes, 600),
    "transformer blocks": (_checked_blocks, 12),
    "hosts": (_hosts, 100),
}


def _run(write: Writer, size: int) -> Measured:
    with tempfile.TemporaryDirectory() as name:
        command = [*ORCHESTRATE, *write(Path(name), size)]
        return median_of([measure(command, Path(name)) for _ in range(RUNS)])


def _ratios(large: Measured, small: Measured) -> str:
    return f"{large.seconds / small.seconds:.1f}, {large.peak_mib / small.peak_mib:.1f}"


def main() -> None:
    rows = []
    for name, (write, size) in INPUTS.items():
        usual, tenfold, hundredfold = (_run(write, size * factor) for factor in (1, 10, 100))
        ratios = _ratios(tenfold, usual), _ratios(hundredfold, tenfold)
        rows.append((f"{size} {name}", usual, tenfold, ratios[0], hundredfold, ratios[1]))
    print(*table(("input", "usual", "x10", "ratios", "x100", "ratios"), rows), sep="\n")


if __name__ == "__main__":
    main()
