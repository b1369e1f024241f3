"""Each kind of model by each route, and how far each has been proven on each generation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.capabilities import capabilities_of
from orchestrator.config.load import Config
from orchestrator.errors import Blocked
from orchestrator.formats.lookup import find_models
from orchestrator.options import Options
from orchestrator.planning.route import choose_route
from tests.support.caffe import declare_input, layer, write_caffe
from tests.support.caffe_ssd import write_ssd
from tests.support.darknet import write_model, write_region
from tests.support.modnet import write_modnet
from tests.support.onnx_models import write_classifier
from tests.support.shapes import SHAPES_CFG
from tests.support.ssd import TRAINED

RELEASES = {
    "trt5": "5.1.6",
    "trt6": "6.0.1",
    "trt7": "7.1.3",
    "trt8": "8.5.2",
    "trt10": "10.3.0",
    "trt11": "11.1.0",
    "rtx": "1.7.1",
}
GPU, REAL, DOUBLE = "**GPU**", "built", "double"
PLUMBING = "plumbing"
"""The double reads neither Caffe nor UFF, so it runs the reference that it is compared with."""


@dataclass(frozen=True)
class Pairing:
    model: str
    route: str
    source: Callable[[Path], object]
    options: dict = field(default_factory=dict)
    ran_on_gpu: bool = False
    """By benchmarks/hardware, on TensorRT 8.5.2.2."""

    def select(self, folder, **more):
        return find_models(self.source(folder), Options(**self.options, **more), Config(), [folder])

    def evidence(self, model_set, generation):
        """By the planner's rules, `None` if it is blocked; else how it is known to work."""
        tensorrt = capabilities_of(RELEASES[generation], rtx=generation == "rtx")
        try:
            route = choose_route(model_set.models[0], model_set.options, tensorrt)
        except Blocked:
            return None
        if generation == "trt8" and self.ran_on_gpu:
            return GPU
        if generation == "rtx":
            return REAL
        return PLUMBING if route.name == "native" else DOUBLE


def caffe(folder):
    convolution = layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 }")
    return write_caffe(folder, declare_input(2, 3, 8, 8) + convolution)


def modnet(folder):
    write_modnet(folder, size=(64, 64))
    return "modnet"


def onnx(folder):
    return write_classifier(folder / "classifier.onnx", "1,3,8,8")


def shapes(folder):
    return SHAPES_CFG


def ssd(folder):
    return TRAINED


PAIRINGS = [
    Pairing("DarkNet YOLO", "`--decode graph`", write_model, {"decode": "graph"}, True),
    Pairing("DarkNet YOLO", "`--decode plugin`", write_model, {"decode": "plugin"}, True),
    Pairing("DarkNet YOLO", "`--end-to-end`", shapes, {"end_to_end": True}, True),
    Pairing("DarkNet YOLOv2", "`--decode graph`", write_region, {}, True),
    Pairing("Any ONNX", "", onnx, {}, True),
    Pairing("Caffe", "`--route native`", caffe, {"route": "native"}, True),
    Pairing("Caffe", "`--route onnx`", caffe, {"route": "onnx"}, True),
    Pairing("Caffe-SSD", "`--route native`", write_ssd, {"route": "native"}, True),
    Pairing("Caffe-SSD", "`--route onnx`", write_ssd, {"route": "onnx"}, True),
    Pairing("Caffe-SSD", "`--raw-outputs`", write_ssd, {"raw_outputs": True}),
    Pairing("SSD", "`--route native`", ssd, {"route": "native"}),
    Pairing("SSD", "`--route onnx`", ssd, {"route": "onnx"}, True),
    Pairing("SSD", "`--raw-outputs`", ssd, {"raw_outputs": True}),
    Pairing("MODNet", "", modnet, ran_on_gpu=True),
]
