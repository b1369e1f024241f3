import numpy as np

from ._enums import DataType, LayerType
from ._strict import Strict, expect, only

__all__ = ["IConcatenationLayer", "ILayer", "INetworkDefinition", "ITensor"]


class ITensor(Strict):
    name = dtype = shape = None
    is_shape_tensor = only("6")(property(lambda self: self._holds_shape))

    def __init__(self, name, dtype, shape=(), holds_shape=False):
        self.name, self.dtype, self.shape = name, dtype, tuple(shape)
        self._key = name  # Its name in the ONNX graph, whatever it is renamed to.
        self._holds_shape = holds_shape


class ILayer(Strict):
    name = type = None
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    precision = only(before="11")(None)

    def __init__(self, name, kind, inputs, outputs, operator=None, attributes=None):
        self.name, self.type, self._inputs, self._outputs = name, kind, inputs, outputs
        self._operator, self._attributes = operator, attributes or {}
        self._output_types = {}

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    @only(before="11")
    def set_output_type(self, index, dtype):
        self._output_types[index] = expect(dtype, DataType)


class IConcatenationLayer(ILayer):
    @property
    def axis(self):
        return self._attributes["axis"]

    @axis.setter
    def axis(self, axis):
        self._attributes["axis"] = axis
        joined = np.concatenate([np.empty(tensor.shape, "b") for tensor in self._inputs], axis)
        self._outputs[0].shape = joined.shape


class INetworkDefinition(Strict):
    num_layers = property(lambda self: len(self._layers))
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def __init__(self, implicit_batch):
        self._implicit_batch = implicit_batch
        self._layers, self._inputs, self._outputs, self._tail = [], [], [], []
        self._graph = self._parser = None
        self._node_plugins = set()

    def get_layer(self, index):
        return self._layers[index]

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    def mark_output(self, tensor):
        self._outputs.append(expect(tensor, ITensor))

    def unmark_output(self, tensor):
        self._outputs.remove(tensor)

    def add_plugin_v2(self, inputs, plugin):
        batch = () if self._implicit_batch else inputs[0].shape[:1]
        shape = plugin._output_shape(inputs[0].shape[len(batch) :])
        if shape is None:
            return None
        layer = self._add(ILayer, LayerType.PLUGIN_V2, inputs, plugin._name, plugin._fields)
        layer._outputs[0].shape = batch + shape
        return layer

    def add_concatenation(self, inputs):
        layer = self._add(IConcatenationLayer, LayerType.CONCATENATION, inputs, "Concat", {})
        layer.axis = max(len(inputs[0].shape) - 3, 0)
        return layer

    def _add(self, layer_class, kind, inputs, operator, attributes):
        name = f"(Unnamed Layer* {len(self._layers)}) [{operator}]"
        output = ITensor(name + "_output", DataType.FLOAT)
        layer = layer_class(name, kind, list(inputs), [output], operator, attributes)
        self._layers.append(layer)
        self._tail.append(layer)
        return layer
