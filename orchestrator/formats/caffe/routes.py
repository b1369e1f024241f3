"""Which of TensorRT's two parsers can take a network, release by release."""

from collections.abc import Callable

from orchestrator.capabilities import TensorRTCapabilities, oldest_capabilities
from orchestrator.errors import Blocked
from orchestrator.formats.caffe.network import CaffeLayer, CaffeNetwork
from orchestrator.options import RouteName


def choose_parser(
    network: CaffeNetwork, tensorrt: TensorRTCapabilities, asked: RouteName | None
) -> RouteName:
    route = asked or ("onnx" if tensorrt.at_least(10) else "native")
    if obstacle := _obstacle(network, tensorrt, route):
        raise Blocked(obstacle, _remedy(network, tensorrt, route))
    return route


def _obstacle(
    network: CaffeNetwork, tensorrt: TensorRTCapabilities, route: RouteName
) -> str | None:
    if route == "native" and tensorrt.at_least(10):
        return f"{tensorrt} has no Caffe parser, so there is no native route."
    parser = f"The {'Caffe' if route == 'native' else 'ONNX'} parser of {tensorrt}"
    if route == "native" and any(len(tensor.shape) > 4 for tensor in network.inputs):
        return f"{parser} cannot take an input of more than 4 dimensions."
    for layer in network.layers:
        if gap := _GAPS[route](layer, tensorrt):
            return f"{parser} cannot take {gap}: see {network.locate(layer)}."
    return None


def _remedy(network: CaffeNetwork, tensorrt: TensorRTCapabilities, route: RouteName) -> str:
    other: RouteName = "onnx" if route == "native" else "native"
    remedies = [] if _obstacle(network, tensorrt, other) else [f"--route {other}"]
    # Both of TensorRT 8's parsers take all that those of any other release do.
    if not _obstacle(network, oldest_capabilities("trt8"), route):
        remedies.append("--generation trt8 on a target that has it")
    return f"Use {', or '.join(remedies or ['--route onnx with --generation trt8 or later'])}."


def _native_gap(layer: CaffeLayer, tensorrt: TensorRTCapabilities) -> str | None:
    parameters, bottoms = layer.parameters, len(layer.bottoms)
    match layer.kind:
        case "Slice":
            return "a Slice"
        case "PReLU" if not tensorrt.at_least(6):
            return "a PReLU"
        case "Deconvolution" if parameters["dilation"] != [1, 1]:
            return "a dilated Deconvolution"
        case "Eltwise" if parameters["coeff"] != [1, 1]:
            return "an Eltwise with coefficients or more than two bottoms"
        case "InnerProduct" if parameters["axis"] != 1 or parameters["transpose"]:
            return "an InnerProduct with `axis` or `transpose`"
        case "Scale" if bottoms > 1 or (parameters["axis"], parameters["num_axes"]) != (1, 1):
            return "a Scale that is not one learned factor for each channel"
        case "Crop" if parameters["axis"] < 2:
            return "a Crop of channels"
        case "Reshape" | "Flatten" | "Permute":
            return None
    return "a layer of more than 4 dimensions" if len(layer.bottoms[0].shape) > 4 else None


def _onnx_gap(layer: CaffeLayer, tensorrt: TensorRTCapabilities) -> str | None:
    is_dilated = layer.kind == "Deconvolution" and layer.parameters["dilation"] != [1, 1]
    if is_dilated and not tensorrt.at_least(7, 1):
        return "a dilated Deconvolution"
    if len(layer.tops[0].shape) > 4 and not tensorrt.at_least(6):
        return "a layer of more than 4 dimensions"
    return None


_GAPS: dict[RouteName, Callable[[CaffeLayer, TensorRTCapabilities], str | None]] = {
    "native": _native_gap,
    "onnx": _onnx_gap,
}
