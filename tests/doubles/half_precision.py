"""Added to an installed double by `compute_in_fp16`: unpinned nodes really compute in FP16.

onnx's ReferenceEvaluator does the arithmetic, in numpy's float16.
"""

import json
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from tensorrt import _graph, _settings


def run(self, feed):
    journal = map(json.loads, Path(_settings.get("journal")).read_text().splitlines())
    build = [entry for entry in journal if entry["event"] == "build"][-1]
    graph = self.model.graph
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    tensors.update(feed)
    for node in graph.node:
        is_half = "FP16" in build["flags"] and node.name not in build["fp32"]
        operands = {
            name: tensors[name].astype(np.float16 if is_half else np.float32) for name in node.input
        }
        tensors.update(zip(node.output, ReferenceEvaluator(node).run(None, operands)))
    return {name: tensors[name].astype(np.float32) for name in self.outputs}


_graph.Graph.run = run
