"""A Caffe network as an ONNX graph. Every tensor has at least four dimensions."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.caffe.caffemodel import Blobs
from orchestrator.formats.caffe.network import CaffeLayer, CaffeNetwork, CaffeTensor
from orchestrator.formats.caffe.operations import Shape, padded
from orchestrator.formats.caffe.ssd_to_onnx import add_detection_output, priors_of
from orchestrator.formats.nms import OutputForm
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Graph, Weight


def to_onnx(
    network: CaffeNetwork, blobs: Blobs, opset: int, form: OutputForm, *, dynamic_batch: bool
) -> Graph:
    """`form` is how a DetectionOutput ends, if there is one."""

    def shape_of(tensor: CaffeTensor) -> list[int | str]:
        return ["batch" if dynamic_batch else 1, *padded(tensor.shape)[1:]]

    builder = GraphBuilder(network.name or network.path.stem, opset)
    for tensor in network.inputs:
        builder.input(tensor.name, shape_of(tensor))
    detection = network.detection_output
    scores: set[CaffeTensor] = set()
    for layer in _needed_layers(network):
        if layer is detection:
            add_detection_output(builder, network, layer, form)
            continue
        # An SSD's scores stay in FP32, since FP16 would tie many of those that NMS sorts.
        if is_score := detection and (
            layer.kind == "Softmax" or scores.intersection(layer.bottoms)
        ):
            scores.update(layer.tops)
        emitter = _Emitter(builder, layer, blobs.get(layer.name, []))
        with builder.in_fp32() if is_score else nullcontext():
            getattr(emitter, f"emit_{layer.kind.lower()}")()
    for tensor in network.outputs:
        if not detection or tensor not in detection.tops:
            builder.output(tensor.name, shape_of(tensor))
    return builder.finish()


def _needed_layers(network: CaffeNetwork) -> list[CaffeLayer]:
    """All but those that only make a DetectionOutput's priors, which become part of its decode."""
    needed, layers = set(network.outputs), []
    for layer in reversed(network.layers):
        if needed.intersection(layer.tops):
            needed.update(layer.bottoms[:2] if layer.kind == "DetectionOutput" else layer.bottoms)
            layers.append(layer)
    return layers[::-1]


class _Emitter:
    """`emit_<kind>` adds the nodes of one layer. The last of them makes the tensor `_top`."""

    def __init__(self, builder: GraphBuilder, layer: CaffeLayer, blobs: list[Array]) -> None:
        self._builder = builder
        self._layer = layer
        self._blobs = blobs
        self._parameters = layer.parameters
        self._bottoms = [tensor.name for tensor in layer.bottoms]
        self._bottom, self._top = self._bottoms[0], layer.tops[0].name
        self._shape, self._new_shape = padded(layer.bottoms[0].shape), padded(layer.tops[0].shape)
        self._steps = 0

    def emit_convolution(self) -> None:
        op = "ConvTranspose" if self._layer.kind == "Deconvolution" else "Conv"
        group = self._parameters["group"]
        attributes = {
            "kernel_shape": self._pair("kernel"),
            "strides": self._pair("stride"),
            "pads": self._pair("pad") * 2,
            "dilations": self._parameters["dilation"],
            "group": group,
        }
        if op == "ConvTranspose" and group > 1 and len(self._blobs) == 2:
            # TensorRT 5 takes this bias to be as long as one group.
            kernel, bias = self._blobs
            unbiased = self._step(op, [self._bottom, self._weight(kernel)], **attributes)
            self._finish("Add", [unbiased, self._along(1, bias)])
        else:
            self._finish(op, [self._bottom, *map(self._weight, self._blobs)], **attributes)

    emit_deconvolution = emit_convolution

    def emit_innerproduct(self) -> None:
        """A 1x1 convolution, which every TensorRT takes, and which keeps four dimensions."""
        matrix, *bias = self._blobs
        matrix = matrix.T if self._parameters["transpose"] else matrix
        weights = [self._weight(array) for array in (matrix[:, :, None, None], *bias)]
        axis, columns = self._parameters["axis"], matrix.shape[1]
        source = self._bottom
        if axis == 1:
            if self._shape[1:] != (columns, 1, 1):
                source = self._builder.reshape(source, [0, columns, 1, 1], self._name())
            self._finish("Conv", [source, *weights], kernel_shape=[1, 1])
            return
        rows = math.prod(self._shape[1:axis])
        source = self._builder.reshape(source, [0, rows, columns, 1], self._name())
        source = self._step("Transpose", [source], perm=[0, 2, 1, 3])
        source = self._step("Conv", [source, *weights], kernel_shape=[1, 1])
        source = self._step("Transpose", [source], perm=[0, 2, 1, 3])
        self._builder.reshape(source, [0, *self._new_shape[1:]], self._top)

    def emit_pooling(self) -> None:
        """Rounding up becomes padding at the bottom and right, as opset 9 has no `ceil_mode`."""
        kernel, stride, pad = self._pair("kernel"), self._pair("stride"), self._pair("pad")
        overhang = [
            max(0, (self._new_shape[2 + i] - 1) * stride[i] + kernel[i] - side - 2 * pad[i])
            for i, side in enumerate(self._shape[2:])
        ]
        window = {"kernel_shape": kernel, "strides": stride}
        if self._parameters["pool"] == "MAX":
            far = [edge + extra for edge, extra in zip(pad, overhang, strict=True)]
            self._finish("MaxPool", [self._bottom], pads=pad + far, **window)
        elif not any(overhang):
            self._finish("AveragePool", [self._bottom], pads=pad * 2, count_include_pad=1, **window)
        else:
            # Caffe's divisor counts the padding, but not the overhang.
            source = self._pad([0, 0, *pad] * 2) if any(pad) else self._bottom
            self._finish("AveragePool", [source], pads=[0, 0, *overhang], **window)

    def emit_lrn(self) -> None:
        onnx_names = {"local_size": "size", "alpha": "alpha", "beta": "beta", "k": "bias"}
        attributes = {name: self._parameters[key] for key, name in onnx_names.items()}
        # The squares overflow FP16 from 256 on, and GoogLeNet's pixels are not scaled down.
        with self._builder.in_fp32():
            self._finish("LRN", [self._bottom], **attributes)

    def emit_normalize(self) -> None:
        axes = [1, 2, 3] if self._parameters["across_spatial"] else [1]
        with self._builder.in_fp32():  # As in LRN, the squares overflow FP16.
            squares = self._step("Mul", [self._bottom, self._bottom])
            total = self._builder.reduce_sum(squares, axes, self._name())
            total = self._step("Add", [total, self._along(1, np.array(self._parameters["eps"]))])
            unit = self._step("Div", [self._bottom, self._step("Sqrt", [total])])
        self._finish("Mul", [unit, self._along(1, self._blobs[0])])

    def emit_priorbox(self) -> None:
        with self._builder.in_fp32():
            self._finish("Identity", [self._weight(priors_of(self._layer).reshape(1, 2, -1, 1))])

    def emit_relu(self) -> None:
        if slope := self._parameters["negative_slope"]:
            self._finish("LeakyRelu", [self._bottom], alpha=slope)
        else:
            self._finish("Relu", [self._bottom])

    def emit_prelu(self) -> None:
        slopes = self._along(1, self._blobs[0])
        if self._builder.opset >= 10:
            self._finish("PRelu", [self._bottom, slopes])
            return
        positive = self._step("Relu", [self._bottom])  # TensorRT 5 has no PRelu.
        negative = self._step("Sub", [self._bottom, positive])
        self._finish("Add", [positive, self._step("Mul", [negative, slopes])])

    def emit_sigmoid(self) -> None:
        self._finish("Sigmoid", [self._bottom])

    def emit_softmax(self) -> None:
        axis = self._parameters["axis"]
        if self._builder.opset >= 13 or math.prod(self._shape[axis + 1 :]) == 1:
            self._finish("Softmax", [self._bottom], axis=axis)
            return
        # Before opset 13, Softmax spans all the later axes too, and parsers disagree about it.
        peak = self._step("ReduceMax", [self._bottom], axes=[axis])
        powers = self._step("Exp", [self._step("Sub", [self._bottom, peak])])
        self._finish("Div", [powers, self._step("ReduceSum", [powers], axes=[axis])])

    def emit_batchnorm(self) -> None:
        mean, variance, _ = self._blobs
        factor = 1 / np.sqrt(variance.astype(np.float64) + self._parameters["eps"])
        self._affine(1, factor, -mean * factor)

    def emit_scale(self) -> None:
        if len(self._bottoms) == 1:
            self._affine(self._parameters["axis"], *self._blobs)
            return
        factors, shape = self._bottoms[1], padded(self._layer.bottoms[1].shape)
        if missing := len(self._shape) - len(shape):
            factors = self._builder.reshape(factors, [0, *shape[1:]] + [1] * missing, self._name())
        self._finish("Mul", [self._bottom, factors])

    def emit_eltwise(self) -> None:
        op = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[self._parameters["operation"]]
        total, *middle, last = (
            term if factor == 1 else self._step("Mul", [term, self._along(1, np.array(factor))])
            for term, factor in zip(self._bottoms, self._parameters["coeff"], strict=True)
        )
        for term in middle:
            total = self._step(op, [total, term])
        self._finish(op, [total, last])

    def emit_concat(self) -> None:
        self._finish("Concat", self._bottoms, axis=self._parameters["axis"])

    def emit_slice(self) -> None:
        axis = self._parameters["axis"]
        bounds = pairwise([0, *self._parameters["slice_point"], self._shape[axis]])
        for top, (start, stop) in zip(self._layer.tops, bounds, strict=True):
            self._builder.slice(self._bottom, axis, start, stop, top.name)

    def emit_crop(self) -> None:
        source, cuts = self._bottom, self._parameters["offset"]
        for count, offset in enumerate(cuts, 1):
            axis = self._parameters["axis"] + count - 1
            name = self._top if count == len(cuts) else self._name()
            source = self._builder.slice(source, axis, offset, offset + self._new_shape[axis], name)

    def emit_reshape(self) -> None:
        self._builder.reshape(self._bottom, [0, *self._new_shape[1:]], self._top)

    emit_flatten = emit_reshape

    def emit_permute(self) -> None:
        order = self._parameters["order"]
        self._finish("Transpose", [self._bottom], perm=[*order, *range(len(order), 4)])

    def _affine(self, axis: int, factor: Array, bias: Array | None = None) -> None:
        operands = [self._bottom, self._along(axis, factor)]
        if bias is None:
            self._finish("Mul", operands)
        else:
            self._finish("Add", [self._step("Mul", operands), self._along(axis, bias)])

    def _pad(self, pads: list[int]) -> str:
        if self._builder.opset < 11:
            return self._step("Pad", [self._bottom], pads=pads)
        pads_input = self._builder.constant(self._name(), pads, np.int64)
        return self._step("Pad", [self._bottom, pads_input])

    def _along(self, axis: int, values: Array) -> str:
        """A weight that broadcasts over the bottom, its first dimension lying on `axis`."""
        shape: Shape = (1,) * axis + values.shape
        return self._weight(values.reshape(shape + (1,) * (len(self._shape) - len(shape))))

    def _weight(self, values: Array) -> str:
        return self._builder.weight(self._name(), Weight.of(np.asarray(values, np.float32)))

    def _pair(self, key: str) -> list[int]:
        return [self._parameters[f"{key}_h"], self._parameters[f"{key}_w"]]

    def _name(self) -> str:
        self._steps += 1
        return f"{self._top}.step{self._steps}"

    def _step(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        return self._builder.node(op, inputs, self._name(), **attributes)

    def _finish(self, op: str, inputs: Sequence[str], **attributes: Any) -> None:
        self._builder.node(op, inputs, self._top, **attributes)
