"""What the Caffe and ONNX parsers of each TensorRT version accept of a Caffe network."""

from collections.abc import Iterator
from typing import Any

from orchestrator.capabilities import TensorRTCapabilities, oldest_capabilities
from orchestrator.errors import Blocked
from orchestrator.formats.caffe.network import KINDS, CaffeLayer, CaffeNetwork
from orchestrator.formats.caffe.operations import padded
from orchestrator.formats.ssd.model import builds_nms
from orchestrator.options import RouteName

_ENUMS = ("pool", "operation", "code_type")


def choose_parser(
    network: CaffeNetwork, tensorrt: TensorRTCapabilities, asked: RouteName | None, *, raw: bool
) -> RouteName:
    """`raw` ends an SSD before its NMS."""
    route = asked or ("onnx" if raw or tensorrt.at_least(10) else "native")
    if obstacle := _obstacle(network, tensorrt, route, raw):
        raise Blocked(obstacle, _remedy(network, tensorrt, route, raw))
    return route


def _obstacle(
    network: CaffeNetwork, tensorrt: TensorRTCapabilities, route: RouteName, raw: bool
) -> str | None:
    if route == "native" and tensorrt.at_least(10):
        return f"{tensorrt} has no Caffe parser, so there is no native route."
    parser = f"The {'Caffe' if route == 'native' else 'ONNX'} parser of {tensorrt}"
    if route == "native" and any(len(tensor.shape) > 4 for tensor in network.inputs):
        return f"{parser} cannot take an input of more than 4 dimensions."
    if route == "native" and raw:
        return f"{parser} always ends an SSD in NMS, and raw outputs were asked for."
    unsupported = _unsupported_by_caffe_parser if route == "native" else _unsupported_by_onnx_parser
    for layer in network.layers:
        if raw and layer.kind == "DetectionOutput":
            continue
        if feature := unsupported(layer, tensorrt):
            return f"{parser} cannot take {feature}: see {network.locate(layer)}."
    return None


def _remedy(
    network: CaffeNetwork, tensorrt: TensorRTCapabilities, route: RouteName, raw: bool
) -> str:
    other: RouteName = "onnx" if route == "native" else "native"
    remedies = [] if _obstacle(network, tensorrt, other, raw) else [f"--route {other}"]
    # Both of TensorRT 8's parsers accept everything that those of any other version do.
    if not _obstacle(network, oldest_capabilities("trt8"), route, raw):
        remedies.append("--generation trt8 on a target that has it")
    remedies = remedies or ["--route onnx with --generation trt8 or later"]
    if not raw and network.detection_output and not _obstacle(network, tensorrt, "onnx", raw=True):
        by_onnx = "--route onnx with " if route == "native" else ""
        remedies.append(f"{by_onnx}--raw-outputs for boxes and scores without NMS")
    return f"Use {', or '.join(remedies)}."


def _unsupported_by_caffe_parser(layer: CaffeLayer, tensorrt: TensorRTCapabilities) -> str | None:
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
        case "DetectionOutput" if parameters["keep_top_k"] > parameters["nms_param"]["top_k"]:
            # The plugin would run, and write no rows.
            return "a DetectionOutput that keeps more boxes than its `top_k`, or its priors"
        case "Reshape" | "Flatten" | "Permute":
            return None
    return "a layer of more than 4 dimensions" if len(layer.bottoms[0].shape) > 4 else None


def _unsupported_by_onnx_parser(layer: CaffeLayer, tensorrt: TensorRTCapabilities) -> str | None:
    is_dilated = layer.kind == "Deconvolution" and layer.parameters["dilation"] != [1, 1]
    if is_dilated and not tensorrt.at_least(7, 1):
        return "a dilated Deconvolution"
    if layer.kind == "DetectionOutput" and not builds_nms(tensorrt):
        return "the NMS of a DetectionOutput"
    if len(layer.tops[0].shape) > 4 and not tensorrt.at_least(6):
        return "a layer of more than 4 dimensions"
    return None


def native_prototxt(network: CaffeNetwork) -> str:
    """Write the network for TensorRT's Caffe parser, with every parameter explicit.

    That parser silently differs from Caffe. It skips V1 `layers` and layers of the test phase,
    ignores `include`, `concat_dim` and Flatten, gives LRN a beta of 5 and Scale a bias by default,
    and swaps a deconvolution's height and width. Its SSD plugins need all four variances, and a
    second top for DetectionOutput.
    """
    inputs = [
        {
            "name": tensor.name,
            "type": "Input",
            "top": tensor.name,
            "input_param": {"shape": {"dim": [1, *padded(tensor.shape)[1:]]}},
        }
        for tensor in network.inputs
    ]
    # TensorRT needs unique layer names. Layers with weights keep theirs, to find their blobs.
    taken = {layer.name for layer in network.layers if layer.blobs}
    layers = []
    for number, layer in enumerate(network.layers):
        name = layer.name
        while not layer.blobs and (not name or name in taken):
            name += f"_{number}"
        taken.add(name)
        layers.append({"name": name, **_fields(layer)})
    return "".join(_lines({"name": network.name, "layer": inputs + layers}))


def _fields(layer: CaffeLayer) -> dict[str, Any]:
    kind, parameters = layer.kind, layer.parameters
    if kind in ("Flatten", "Reshape"):
        kind, parameters = "Reshape", {"shape": {"dim": [0, *padded(layer.tops[0].shape)[1:]]}}
    elif kind == "Permute":
        order = parameters["order"]
        parameters = {"order": [*order, *range(len(order), 4)]}
    elif kind == "Eltwise":
        parameters = {"operation": parameters["operation"]}
    elif kind == "DetectionOutput":
        parameters = {key: value for key, value in parameters.items() if key != "clip"}
    elif kind == "Pooling" and not parameters["torch_pooling"]:
        parameters = {key: value for key, value in parameters.items() if key != "torch_pooling"}
    return {
        "type": kind,
        "bottom": [tensor.name for tensor in layer.bottoms],
        "top": [tensor.name for tensor in layer.tops],
        KINDS[kind].parameter_block: parameters,
    }


def _lines(fields: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield f"{indent}{key} {{\n"
                yield from _lines(value, indent + "  ")
                yield f"{indent}}}\n"
            elif isinstance(value, str) and key not in _ENUMS:
                escaped = value.replace("\\", "\\\\").replace('"', '\\"')
                yield f'{indent}{key}: "{escaped}"\n'
            else:
                yield f"{indent}{key}: {str(value).lower() if isinstance(value, bool) else value}\n"
