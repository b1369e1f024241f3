"""The outputs of an engine built with `--end-to-end`. It is no layout that a model can declare."""

from orchestrate_runtime.detections import Box, Detections
from orchestrate_runtime.layouts import EngineDetections
from orchestrator.arrays import Array
from orchestrator.heads.detector import DetectorHead


class EngineDetectionsHead(DetectorHead):
    """It compares masks, keypoints and angles as the head of the `network` inside does."""

    layout = "end-to-end engine"

    def __init__(self, network: DetectorHead, network_box: Box) -> None:
        self._network = network
        self.decoder = EngineDetections(network_box)
        self.similarity_of, self.min_overlap = network.similarity_of, network.min_overlap

    def similarity(self, first: Detections, second: Detections) -> Array:
        return self._network.similarity(first, second)
