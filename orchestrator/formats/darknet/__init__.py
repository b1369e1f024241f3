"""DarkNet YOLO models: a cfg and its weights."""

from orchestrator.formats.base import Format

FORMAT = Format(
    "darknet",
    default_generation="trt10",
    options=["decode", "preprocessing"],
    suffix=".cfg",
    weights_suffix=".weights",
)
