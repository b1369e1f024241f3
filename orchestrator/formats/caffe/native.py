"""A network as TensorRT's Caffe parser takes it.

That parser departs from Caffe without a word. It skips V1 `layers` and layers of the test phase,
ignores `include`, `concat_dim` and Flatten, gives LRN a beta of 5 and Scale a bias by default, and
swaps a deconvolution's height and width. So it gets a prototxt that leaves it nothing to decide.
"""

from collections.abc import Iterator
from typing import Any

from orchestrator.formats.caffe.network import KINDS, CaffeLayer, CaffeNetwork
from orchestrator.formats.caffe.operations import padded

_ENUMS = ("pool", "operation")


def native_prototxt(network: CaffeNetwork) -> str:
    inputs = [
        {
            "name": tensor.name,
            "type": "Input",
            "top": tensor.name,
            "input_param": {"shape": {"dim": [1, *padded(tensor.shape)[1:]]}},
        }
        for tensor in network.inputs
    ]
    # TensorRT wants each layer's name to be its own. Those with weights are looked up by theirs.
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
