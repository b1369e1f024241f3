"""An ONNX model, as onnxruntime computes it."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from . import _nms
from ._strict import Refusal

MAX_IR_VERSION = 7  # TensorRT ignores it; old releases of onnxruntime do not.
SMALL_TENSOR = 1024
NUMPY_TYPES = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "uint8",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.BOOL: "bool",
}


class Graph:
    def __init__(self, model):
        model.ir_version = min(model.ir_version, MAX_IR_VERSION)
        self.model = model
        self.weights = {tensor.name for tensor in model.graph.initializer}
        self.inputs = [value.name for value in model.graph.input if value.name not in self.weights]
        self.outputs = [value.name for value in model.graph.output]
        self.operators = {node.op_type for node in model.graph.node}
        self._plugins = [node for node in model.graph.node if node.op_type in _nms.SINCE]
        self.dtypes, self.shapes = _infer(self._without_plugins())
        self._session = None

    def sized_by_data(self, name):
        return -1 in self.shapes.get(name, ()) and self.operators & {"NonZero", "NonMaxSuppression"}

    def overflows_half(self):
        floats = (t for t in self.model.graph.initializer if t.data_type == TensorProto.FLOAT)
        return any((np.abs(numpy_helper.to_array(tensor)) > 65504).any() for tensor in floats)

    def expose(self, names):
        self.model.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in names if name not in self.outputs
        )
        self.outputs = [value.name for value in self.model.graph.output]
        self._session = None

    def run(self, feed):
        import onnxruntime

        try:
            if self._session is None:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = 1, 4
                self._session = onnxruntime.InferenceSession(
                    self._without_plugins().SerializeToString(),
                    options,
                    providers=["CPUExecutionProvider"],
                )
            feed = {name: array.astype(self.dtypes[name]) for name, array in feed.items()}
            for node in self._plugins:
                feed.update({n: np.zeros(self.shapes[n], self.dtypes[n]) for n in node.output})
            for node in self._plugins:  # Each takes one more run of the whole graph.
                inputs = self._session.run(list(node.input), feed)
                feed.update(zip(node.output, _nms.compute(node.op_type, _fields(node), *inputs)))
            return dict(zip(self.outputs, self._session.run(self.outputs, feed)))
        except Exception as error:
            raise Refusal(str(error)) from None

    def _without_plugins(self):
        """The model with a plugin's inputs as outputs, and its outputs as inputs."""
        if not self._plugins:
            return self.model
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        graph, batch = model.graph, model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
        del graph.value_info[:]
        for node in [node for node in graph.node if node.op_type in _nms.SINCE]:
            graph.node.remove(node)
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.input)
            types = _nms.output_types(node.op_type, _fields(node), batch)
            for name, (kind, shape) in zip(node.output, types):
                element = TensorProto.INT32 if kind == "int32" else TensorProto.FLOAT
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
        return model

    def run_items(self, feed):
        """Run a batch of any size, whatever size the graph is fixed at."""
        count = len(next(iter(feed.values())))
        fixed = self.shapes[self.inputs[0]][0]
        if fixed < 0:
            return self.run(feed)
        chunks = [np.arange(start, start + fixed) % count for start in range(0, count, fixed)]
        results = [self.run({name: array[rows] for name, array in feed.items()}) for rows in chunks]
        return {
            name: np.concatenate([np.atleast_1d(result[name]) for result in results])[:count]
            for name in self.outputs
        }


def _fields(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _infer(model):
    """Each tensor's type and shape, found on a copy without the large weights."""
    graph = model.graph
    small = [tensor for tensor in graph.initializer if np.prod(tensor.dims) <= SMALL_TENSOR]
    declared = {value.name for value in graph.input}
    weights = [
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
        for tensor in graph.initializer
        if tensor.name not in declared
    ]
    light = onnx.helper.make_graph(
        graph.node, "light", [*graph.input, *weights], graph.output, small
    )
    light = onnx.helper.make_model(light, opset_imports=model.opset_import)
    inferred = onnx.shape_inference.infer_shapes(light).graph
    dtypes, shapes = {}, {}
    for value in [*inferred.value_info, *inferred.input, *inferred.output]:
        kind = value.type.tensor_type
        if kind.elem_type:
            dtypes[value.name] = NUMPY_TYPES[kind.elem_type]
        if kind.HasField("shape"):
            shapes[value.name] = tuple(max(dim.dim_value, 0) or -1 for dim in kind.shape.dim)
    return dtypes, shapes
