"""Caffe models: a prototxt and a caffemodel, read without Caffe."""

from orchestrator.formats.base import Format

FORMAT = Format(
    "caffe",
    default_generation="trt7",
    options=["layout", "preprocessing", "raw_outputs"],
    suffix=".prototxt",
    weights_suffix=".caffemodel",
)
