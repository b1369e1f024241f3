import hashlib
import os
import weakref
from pathlib import Path

from . import _settings
from ._enums import DataType, LayerType
from ._logger import Voice
from ._network import ILayer, INetworkDefinition, ITensor
from ._strict import Refusal, Strict, expect, only, within

__all__ = ["CaffeParser", "IBlobNameToTensor", "OnnxParser", "ParserError", "UffParser"]

MAX_OPSETS = {"5": 9, "6": 10, "7": 11, "7.2": 13, "8.4.1": 17, "10": 20, "11": 22}
# These become two layers, of which only the second has the node's output.
TWO_LAYERS = {"Softmax", "ArgMax", "Gemm", "MatMul", "Clip", "InstanceNormalization"}
OWN_THEIR_WEIGHTS = {"Conv", "ConvTranspose", "BatchNormalization", "Reshape", "Resize", "Slice"}


def data_type(numpy_name):
    names = {"float16": "HALF", "float32": "FLOAT", "float64": "FLOAT"}
    name = names.get(numpy_name, numpy_name.upper())
    return DataType.__members__.get(name, DataType.INT32)


def _fill(network, graph, parser):
    """Add the graph's layers. Returns its tensors by name."""
    import numpy as np
    from onnx.helper import get_attribute_value

    network._graph = graph
    network._parser = weakref.ref(parser)
    shapes, skip = dict(graph.shapes), int(network._implicit_batch)
    if all(-1 not in shapes[name][skip:] for name in graph.inputs):
        vague = [n for n in graph.outputs if -1 in shapes.get(n, (-1,))[skip:] or n not in shapes]
        vague = [name for name in vague if not graph.sized_by_data(name)]
        if vague:
            results = graph.run({name: np.zeros(np.abs(shapes[name])) for name in graph.inputs})
            shapes.update({name: results[name].shape for name in vague})
    elif skip:
        raise Refusal("Dynamic shapes need a network with an explicit batch.")

    def tensor(name, holds_shape=False):
        dtype = data_type(graph.dtypes.get(name, "float32"))
        return ITensor(name, dtype, shapes.get(name, ())[skip:], holds_shape)

    def add_helper(kind, inputs, dtype):
        name = f"(Unnamed Layer* {network.num_layers}) [{kind.name.title()}]"
        name = f"ONNXTRT_helper_{network.num_layers}" if within("10") else name
        network._layers.append(ILayer(name, kind, inputs, [ITensor(name + "_output", dtype)]))
        return network._layers[-1].get_output(0)

    tensors = {name: tensor(name) for name in graph.inputs}
    network._inputs = list(tensors.values())
    for node in graph.model.graph.node:
        operator = node.op_type
        if operator == "Constant":
            continue
        inputs = [
            tensors.get(name) or add_helper(LayerType.CONSTANT, [], tensor(name).dtype)
            for name in node.input
            if name in tensors or (name and operator not in OWN_THEIR_WEIGHTS)
        ]
        if operator in TWO_LAYERS:
            inputs = [add_helper(LayerType.SHUFFLE, inputs, inputs[0].dtype)]
        holds_shape = operator == "Shape" or (
            operator not in OWN_THEIR_WEIGHTS and inputs and inputs[0]._holds_shape
        )
        outputs = [tensor(name, bool(holds_shape)) for name in node.output]
        tensors.update(zip(node.output, outputs))
        kind = LayerType.CONVOLUTION if operator == "Conv" else LayerType.ELEMENTWISE
        kind = LayerType.PLUGIN_V2 if operator.endswith("_TRT") else kind
        attributes = {each.name: get_attribute_value(each) for each in node.attribute}
        name = node.name or f"node_of_{node.output[0]}"
        network._layers.append(ILayer(name, kind, inputs, outputs, operator, attributes))
    return tensors


class ParserError(Strict):
    def __init__(self, description, node=-1):
        self._description, self._node = description, node

    def desc(self):
        return self._description

    def node(self):
        return self._node

    def func(self):
        return "importModel"


class OnnxParser(Strict):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        self._network, self._voice = expect(network, INetworkDefinition), Voice(logger)
        self._errors = []

    def get_error(self, index):
        return self._errors[index]

    def parse(self, model, *path):
        if path and not within("8"):
            raise TypeError("parse(): incompatible function arguments")
        return self._parse(bytes(memoryview(model)), *[expect(each, str) for each in path])

    @only("7.2")
    def parse_from_file(self, model):
        return self._parse(Path(expect(model, str)).read_bytes(), model)

    def _parse(self, content, path=None):
        try:
            tensors = _fill(self._network, self._import(self._read(content, path)), self)
        except Refusal as refusal:
            self._errors.append(ParserError(*refusal.args))
            return False
        self._network._outputs = [tensors[name] for name in self._network._graph.outputs]
        return True

    def _import(self, model):
        import numpy as np

        from . import _nodes
        from ._graph import Graph

        self._network._node_plugins = _nodes.import_plugins(model)
        is_misread = _nodes.ignore_shape_bounds(model)
        graph = Graph(model)
        _nodes.check_limits(graph)
        if is_misread and all(-1 not in graph.shapes[name] for name in graph.inputs):
            # With fixed shapes, the parser already fails at a node that the extra axes break.
            graph.run({name: np.zeros(graph.shapes[name]) for name in graph.inputs})
        return graph

    def _read(self, content, path):
        import onnx
        from google.protobuf.message import DecodeError

        if within("7") and self._network._implicit_batch:
            raise Refusal("This version of the ONNX parser only supports an explicit batch.")
        try:
            model = onnx.ModelProto.FromString(content)
        except DecodeError:
            raise Refusal("Failed to parse the ONNX model.") from None
        opset = max([each.version for each in model.opset_import if not each.domain], default=0)
        limit = max(most for since, most in MAX_OPSETS.items() if within(since))
        if not 7 <= opset <= limit:
            raise Refusal(f"Opset {opset} is not supported: this parser reads 7 to {limit}.")
        declared = {value.name for value in model.graph.input}
        for tensor in model.graph.initializer:
            if within(before="6") and tensor.name not in declared:
                raise Refusal("Assertion failed: tensors.count(input_name)")
            if within("7", "7.1") and 0 in tensor.dims:
                raise Refusal("Assertion failed: convertOnnxWeights(initializer, &weights, ctx)")
        if any(tensor.external_data for tensor in model.graph.initializer):
            if not path:
                raise Refusal("Failed to import initializer: its data is in another file.")
            onnx.load_external_data_for_model(model, os.path.dirname(path))
        return model


def _fill_from_twin(network, file, parser):
    """A twin only supplies the numbers, so it may use any operator."""
    import onnx

    from ._graph import Graph

    if not network._implicit_batch or not os.path.isfile(expect(file, str)):
        return None
    digest = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    for name in (digest, "any"):
        twin = _settings.FOLDER / "twins" / (name + ".onnx")
        if twin.exists():
            tensors = _fill(network, Graph(onnx.load(str(twin))), parser)
            for tensor in tensors.values():
                tensor.shape += (1,) * (3 - len(tensor.shape))
            return tensors
    os.write(2, f"The tensorrt double has no ONNX twin for {file}.\n".encode())
    return None


@only(before="10")
class IBlobNameToTensor(Strict):
    def __init__(self, tensors):
        self._tensors = tensors

    def find(self, name):
        return self._tensors.get(name)


@only(before="10")
class CaffeParser(Strict):
    def parse(self, deploy, model, network, dtype):
        expect(dtype, DataType)
        tensors = os.path.isfile(expect(deploy, str)) and _fill_from_twin(network, model, self)
        return IBlobNameToTensor(tensors) if tensors else None


@only(before="10")
class UffParser(Strict):
    def __init__(self):
        self._inputs, self._outputs = {}, []

    def register_input(self, name, shape):
        self._inputs[name] = tuple(shape)
        return True

    def register_output(self, name):
        self._outputs.append(expect(name, str))
        return True

    def parse(self, file, network):
        tensors = _fill_from_twin(network, file, self)
        if not tensors or self._inputs != {each.name: each.shape for each in network._inputs}:
            return False
        # A node's further outputs come with it, as NMS_1 does with NMS.
        network._outputs = [
            tensors[name]
            for name in network._graph.outputs
            if name in self._outputs or name.rpartition("_")[0] in self._outputs
        ]
        return bool(network._outputs)
