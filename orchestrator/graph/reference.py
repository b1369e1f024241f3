"""Running a graph on the CPU with onnxruntime: whole, or one node at a time."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from orchestrator.arrays import Array, Tensors
from orchestrator.errors import InputError
from orchestrator.graph.graph import Graph
from orchestrator.graph.topology import Topology, names_read_by

_KEPT_SESSIONS = 32
_NODE_THREADS = min(os.cpu_count() or 1, 8)  # Each session has threads of its own.


class Reference:
    """Call it with input tensors to get the outputs, in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self._session = _open(graph.save(Path(folder, "reference.onnx"))[0], _options())
        self._output_names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._output_names, _run(self._session, inputs), strict=True))


class Interpreter:
    """Runs one node at a time, so that the caller sees, and may change, every tensor.

    Only the tensors still to be read are in memory, with the weights of one node. Nodes that differ
    only in their names share a session.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        # Not a method: in a reference cycle, the sessions' threads would outlive the interpreter.
        self._session_for = lru_cache(_KEPT_SESSIONS)(partial(_new_session, topology.graph.proto))
        self._last_readers = {
            name: index for index, node in enumerate(topology.nodes) for name in self._reads(node)
        }

    def nodes(self, *tensors: Tensors) -> Iterator[onnx.NodeProto]:
        """Each node in turn. After each, what is no longer needed is dropped from `tensors`."""
        for index, node in enumerate(self._topology.nodes):
            yield node
            for name in {*self._reads(node), *node.output} - self._topology.outputs:
                if self._last_readers.get(name, index) == index:
                    for each in tensors:
                        each.pop(name, None)

    def operands(self, node: onnx.NodeProto, tensors: Tensors) -> Tensors:
        """What the node reads. Raises `InputError` if an earlier node gave no result."""
        constants = self._topology.constants
        try:
            return {
                name: constants[name].read() if name in constants else tensors[name]
                for name in self._reads(node)
            }
        except KeyError as error:
            raise _cannot_run(error) from error

    def run(self, node: onnx.NodeProto, operands: Tensors) -> Tensors:
        """The node's results. Raises `InputError` if onnxruntime cannot compute them."""
        nameless = onnx.NodeProto(
            op_type=node.op_type, domain=node.domain, attribute=node.attribute
        )
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        # A subgraph reads the outer tensors by name.
        aliases = {name: name if has_body else f"in.{n}" for n, name in enumerate(operands)}
        nameless.input.extend(name and aliases[name] for name in node.input)
        nameless.output.extend(name and f"out.{n}" for n, name in enumerate(node.output))
        inputs = {aliases[name]: np.asarray(values) for name, values in operands.items()}
        types = tuple((name, values.dtype) for name, values in inputs.items())
        results = _run(self._session_for(nameless.SerializeToString(), types), inputs)
        if not all(isinstance(values, np.ndarray) for values in results):
            raise _cannot_run(TypeError(f"{node.op_type} gives something other than tensors"))
        return dict(zip(filter(None, node.output), results, strict=True))

    def _reads(self, node: onnx.NodeProto) -> list[str]:
        """Without the names that are local to a subgraph."""
        topology = self._topology
        return [
            name
            for name in filter(None, names_read_by(node))
            if name in topology.producers
            or name in topology.constants
            or name in topology.activations
        ]


def _new_session(
    whole: onnx.ModelProto, serialised: bytes, types: Sequence[tuple[str, np.dtype[np.generic]]]
) -> onnxruntime.InferenceSession:
    node = onnx.NodeProto.FromString(serialised)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in types
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], "node", inputs, outputs),
        opset_imports=whole.opset_import,
        ir_version=whole.ir_version,
        functions=whole.functions,
    )
    options = _options()
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = _NODE_THREADS
    return _open(model.SerializeToString(), options)


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Higher levels swap in fused and integer kernels whose rounding depends on the CPU.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _open(model: Path | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise _cannot_run(error) from error


def _run(session: onnxruntime.InferenceSession, inputs: Tensors) -> list[Array]:
    try:
        return list(session.run(None, inputs))
    except Exception as error:
        raise _cannot_run(error) from error


def _cannot_run(error: Exception) -> InputError:
    return InputError(
        f"onnxruntime cannot run the model: {error}",
        "Check the model's export and the shapes that you gave.",
    )
