"""The native route: the job that rewrites a graph for TensorRT's plugins and makes a UFF file."""

from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.formats.base import NativeSource, Route
from orchestrator.formats.ssd.anchors import anchors_differ, generate_anchors
from orchestrator.formats.ssd.detector import Detector
from orchestrator.formats.ssd.pipeline_config import AnchorSettings, Scoring, spread_scales
from orchestrator.job_format import UffSource, UffSpec
from orchestrator.options import Size

_PLUGIN_SCORINGS = (Scoring("sigmoid"), Scoring("identity"))
_CANDIDATES_PER_CLASS = 100


def native_obstacle(detector: Detector) -> str | None:
    """Why the plugins would not give the graph's detections, if they would not."""
    if detector.scoring not in _PLUGIN_SCORINGS:
        return f"NMS_TRT cannot score by {detector.scoring}"
    if detector.input_correction:
        return "its network does not take the input of -1 to 1 that programs feed"
    try:
        _anchor_fields(detector)
    except ValueError as error:
        return f"GridAnchor_TRT cannot reproduce its anchors: {error}"
    return None


def uff_source(detector: Detector, graph: Path, route: Route) -> NativeSource:
    endpoints, settings = detector.endpoints, detector.suppression
    shape = [3, detector.size.height, detector.size.width]
    job = UffSpec(
        graph="in/model.pb",
        input={"replaces": endpoints.image, "shape": shape},
        box_heads=[node.name for node in endpoints.boxes.reshapes],
        class_heads=[node.name for node in endpoints.classes.reshapes],
        plugin_fields={
            "GridAnchor_TRT": _anchor_fields(detector),
            # Our own plugin, used where TensorRT has none, takes no fields.
            "FlattenConcat_TRT": {} if route.plugins else {"axis": 1, "ignoreBatch": 0},
            "NMS_TRT": {
                "shareLocation": 1,
                "varianceEncodedInTarget": 0,
                "backgroundLabelId": 0,
                "numClasses": detector.classes,
                "confidenceThreshold": float(settings.score_threshold),
                "nmsThreshold": float(settings.iou_threshold),
                # The plugin writes nothing at all if keepTopK is above topK.
                "topK": max(detector.rows, min(_CANDIDATES_PER_CLASS, len(detector.anchors))),
                "keepTopK": detector.rows,
                "inputOrder": list(detector.input_order),
                "confSigmoid": int(detector.scoring.function == "sigmoid"),
                "isNormalized": 1,
            },
        },
    )
    source = UffSource(file="in/model.uff", inputs={"Input": shape}, outputs=["NMS"], max_batch=1)
    return NativeSource(source, {"model.pb": graph}, {"NMS": "NMS", "NMS_1": "NMS_1"}, job)


def _anchor_fields(detector: Detector) -> dict[str, Any]:
    """The fields that make GridAnchor_TRT give the detector's anchors, or a ValueError."""
    maps = detector.maps
    if len(maps) < 2 or any(grid.height != grid.width for grid in maps):
        raise ValueError("it needs two or more feature maps, all square")
    heights, widths = (detector.anchors[:, 2:] - detector.anchors[:, :2]).T
    scales = np.sqrt(np.abs(heights * widths))
    second_cell = slice(maps[0].anchor_count, maps[0].anchor_count + maps[1].anchors_per_cell - 1)
    ratios = [round(float(ratio), 4) for ratio in widths[second_cell] / heights[second_cell]]
    smallest, largest = (round(float(scales[i]), 5) for i in (1, -maps[-1].anchor_count))
    # The plugin gives its lowest layer the first three ratios, and TensorFlow always these.
    if ratios[:3] != [1, 2, 0.5]:
        raise ValueError(f"its aspect ratios are {ratios}, which do not start 1, 2, 0.5")
    settings = AnchorSettings(spread_scales(smallest, largest, len(maps)), tuple(ratios))
    if difference := anchors_differ(detector.anchors, generate_anchors(settings, maps, Size(1, 1))):
        raise ValueError(difference)
    box = detector.box_scales
    return {
        "numLayers": len(maps),
        "featureMapShapes": [grid.height for grid in maps],
        "minSize": smallest,
        "maxSize": largest,
        "aspectRatios": ratios,
        "variance": [1 / box.x, 1 / box.y, 1 / box.width, 1 / box.height],
    }
