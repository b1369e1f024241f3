"""The forms that a model's own Q/DQ nodes take, and which of them a TensorRT refuses."""

from dataclasses import dataclass

from onnx import NodeProto, TensorProto, numpy_helper

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.graph.graph import Graph
from orchestrator.graph.topology import QDQ_OPS, Topology, attributes_of, label_of
from orchestrator.text import first_few


@dataclass(frozen=True)
class QdqForms:
    """Each list has the names of the nodes of that form."""

    is_int8: bool
    """Whether any node has 8-bit integers, and not only FP8 or INT4."""
    weights_only: bool
    asymmetric: list[str]
    unsigned: list[str]
    unsigned_weights: list[str]

    @classmethod
    def of(cls, graph: Graph) -> "QdqForms":
        topology = Topology(graph)
        nodes = [node for node in topology.nodes if node.op_type in QDQ_OPS]
        constants = {tensor.name: tensor for tensor in graph.proto.graph.initializer}
        types: dict[str, int] = {name: tensor.data_type for name, tensor in constants.items()}
        asymmetric, unsigned, unsigned_weights = [], [], []
        for node in nodes:
            zero_point = constants.get(_zero_point(node))
            if zero_point and numpy_helper.to_array(zero_point).any():
                asymmetric.append(label_of(node))
            if node.op_type == "QuantizeLinear":
                types[node.output[0]] = _quantised_type(node, types)
                if types[node.output[0]] == TensorProto.UINT8:
                    unsigned.append(label_of(node))
            elif node.input[0] in constants and types[node.input[0]] == TensorProto.UINT8:
                unsigned_weights.append(label_of(node))
        integers = (
            node.output[0] if node.op_type == "QuantizeLinear" else node.input[0] for node in nodes
        )
        found = {types.get(name, TensorProto.INT8) for name in integers}
        return cls(
            is_int8=bool(found & {TensorProto.INT8, TensorProto.UINT8}),
            weights_only=not any(node.input[0] in topology.activations for node in nodes),
            asymmetric=asymmetric,
            unsigned=unsigned,
            unsigned_weights=unsigned_weights,
        )

    def refused_by(self, tensorrt: TensorRTCapabilities) -> list[str]:
        """Each form that it refuses, with the first nodes that have it."""
        refused = {
            "a zero point other than 0": self.asymmetric,
            "weights stored as UINT8": self.unsigned_weights,
        }
        if not tensorrt.at_least(10):
            refused["UINT8 activations"] = self.unsigned
        return [f"{form} ({first_few(names)})" for form, names in refused.items() if names]


def _zero_point(node: NodeProto) -> str:
    return "".join(node.input[2:3])


def _quantised_type(node: NodeProto, types: dict[str, int]) -> int:
    """What a QuantizeLinear writes. A zero point that is computed is taken to be INT8."""
    if zero_point := _zero_point(node):
        return types.get(zero_point, TensorProto.INT8)
    return int(attributes_of(node).get("output_dtype") or TensorProto.UINT8)
