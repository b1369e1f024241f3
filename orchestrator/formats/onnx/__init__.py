"""Any ONNX file."""

from orchestrator.formats.base import Format

FORMAT = Format(
    "onnx",
    default_generation="trt10",
    options=["constant", "keypoints", "layout", "preprocessing", "preset", "shape"],
    suffix=".onnx",
)
