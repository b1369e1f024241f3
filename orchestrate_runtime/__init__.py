"""Runs the engines that `orchestrate` builds. It needs Python 3.6, numpy and TensorRT.

model = Model("current/people.trt")
for found in model(frame):
    print(found.name, found.score, found.box)
"""

from orchestrate_runtime.detections import Detected, Detections, Mask
from orchestrate_runtime.errors import EngineError, FrameError
from orchestrate_runtime.model import Model

__all__ = ["Detected", "Detections", "EngineError", "FrameError", "Mask", "Model"]
