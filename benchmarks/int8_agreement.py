"""Simulated INT8 accuracy of any model, with and without the automatic FP16 layers. Needs no GPU.

    python -m benchmarks.int8_agreement MODEL PICTURES [--crops 100]

The pictures are divided, and the layers chosen, by a build's own code. Every figure comes from
pictures that neither calibrated nor chose. Crops of one original do fall on both sides.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from orchestrator.capabilities import oldest_capabilities
from orchestrator.config.load import load_config
from orchestrator.data.files import list_images
from orchestrator.errors import OrchestrateError
from orchestrator.events import SILENT
from orchestrator.files import sha256_of
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import find_models
from orchestrator.graph.reference import Reference
from orchestrator.graph.topology import Topology
from orchestrator.options import Generation, Options
from orchestrator.quantisation.dataset import read_dataset
from orchestrator.quantisation.layers import find_layers, needed_scales
from orchestrator.quantisation.ranges import measure_scales
from orchestrator.quantisation.simulation import Simulation
from orchestrator.strategies.base import BuildInputs
from orchestrator.strategies.int8_attempts import Int8Attempts


def write_crops(originals: Path, folder: Path, each: int) -> None:
    """Seeded crops of 50 to 100% of each side, half of them mirrored."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for number, path in enumerate(list_images(originals)):
        picture = cv2.imread(str(path))
        for index in range(each):
            height, width = (random.uniform(0.5, 1, 2) * picture.shape[:2]).astype(int)
            top, left = random.integers(np.subtract(picture.shape[:2], (height, width)) + 1)
            crop = picture[top : top + height, left : left + width][:, :: random.choice([1, -1])]
            cv2.imwrite(str(folder / f"{number}-{index}.jpg"), crop)


def compare(model: Model, options: Options, generation: Generation, scratch: Path) -> None:
    route = model.route(
        oldest_capabilities(generation), options.model_copy(update={"route": "onnx"})
    )
    started = time.perf_counter()
    build = Int8Attempts(BuildInputs(model, route, model.graph(route), scratch, scratch), options)
    pinned = build.first().fp16_layers
    seconds = time.perf_counter() - started

    graph = model.reference()
    data = read_dataset(model, graph, options, sha256_of, SILENT)
    assert data
    tensors = needed_scales(find_layers(Topology(graph)))
    scales = measure_scales(graph, tensors, data.batcher.batches(data.calibration))
    simulation = Simulation(graph, scales, rounds_outputs=not route.tensorrt.strongly_typed)
    exact = list(data.batcher.run(Reference(graph), data.validation))
    print(
        f"{generation}: {len(data.calibration)} pictures calibrate, {len(data.tuning)} choose "
        f"and {len(data.validation)} judge; preparing the build took {seconds:.0f} s"
    )
    for kept in dict.fromkeys([(), pinned]):
        network = simulation.with_int8(set(simulation.layers) - set(kept))
        accuracy = data.accuracy(data.validation, exact, data.batcher.run(network, data.validation))
        print(
            f"  {len(kept)} of {len(simulation.layers)} layers in FP16:",
            accuracy.summary if accuracy else "nothing was detected",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="as for `orchestrate build --model`")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--crops", type=int, help="use this many crops of each picture instead")
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--max-drop", type=float, default=1.0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, pictures = Path(folder), arguments.pictures
        if arguments.crops:
            write_crops(pictures, pictures := scratch / "crops", arguments.crops)
        given = Options(calib=pictures, labels=arguments.labels, max_drop=arguments.max_drop)
        model_set = find_models(arguments.model, given, load_config())
        for model in model_set.models:
            for generation in ("trt8", "rtx"):
                compare(model, model_set.options, generation, scratch)


if __name__ == "__main__":
    try:
        main()
    except OrchestrateError as error:
        raise SystemExit(str(error)) from None
