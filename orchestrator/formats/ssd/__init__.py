"""SSD detectors from the TensorFlow 1 Object Detection API."""

from orchestrator.formats.base import Format

FORMAT = Format(
    "ssd", default_generation="trt6", options=["pipeline_config", "raw_outputs"], suffix=".pb"
)
