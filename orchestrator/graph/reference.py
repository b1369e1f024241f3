"""Running a graph on the CPU with onnxruntime."""

import tempfile
from pathlib import Path

import onnxruntime

from orchestrator.arrays import Tensors
from orchestrator.errors import InputError
from orchestrator.graph.graph import Graph


class Reference:
    """Call it with input tensors to get the outputs, in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Higher levels swap in fused and integer kernels whose rounding depends on the CPU.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with tempfile.TemporaryDirectory() as folder:
            path = graph.save(Path(folder, "reference.onnx"))[0]
            try:
                self._session = onnxruntime.InferenceSession(
                    path, options, providers=["CPUExecutionProvider"]
                )
            except Exception as error:  # onnxruntime's errors share no narrower base.
                raise _cannot_run(error) from error
        self._output_names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Tensors) -> Tensors:
        try:
            return dict(zip(self._output_names, self._session.run(None, inputs), strict=True))
        except Exception as error:
            raise _cannot_run(error) from error


def _cannot_run(error: Exception) -> InputError:
    return InputError(
        f"onnxruntime cannot run the model: {error}",
        "Check the model's export and the shapes that you gave.",
    )
