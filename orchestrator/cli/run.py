"""`orchestrate run`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command
from orchestrator.cli.console import Console


@command
def run(
    console: Console,
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGE|DIR...", help="Images, or folders of them.")
    ],
    model: flags.Model,
    *,
    target: flags.OneTarget = None,
    threshold: Annotated[float, typer.Option(metavar="SCORE", help="The lowest score.")] = 0.25,
    iou: Annotated[
        float, typer.Option("--iou", metavar="IOU", help="The overlap at which NMS drops a box.")
    ] = 0.7,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw the results into this folder.")
    ] = None,
    options: flags.BuildOptions,
    models_dir: flags.ModelsDir = None,
) -> None:
    """Print what a model finds in images.

    With --target, the engine runs there, and is built first if need be. Without, the FP32 graph
    runs on this machine's CPU.

    \b
    Examples:
      orchestrate run --model best.onnx frames/ --out drawn/
      orchestrate run --model yolov4-tiny-416 dog.jpg --threshold 0.5 --target gate-1
    """
    from orchestrator import api

    result = api.run(
        model,
        images,
        threshold=threshold,
        iou=iou,
        out=out,
        models_dir=models_dir or (),
        target=target,
        **console.api_arguments,
        **options,
    )
    document = result.to_json()
    console.show(document, _describe(document))


def _describe(document: dict[str, Any]) -> Iterator[str]:
    yield from (f"model: {note}" for note in document["notes"])
    for image in document["images"]:
        drawn = f", drawn into {image['drawing']}" if "drawing" in image else ""
        rows = image.get("detections", image.get("top_classes", []))
        count = f": {len(rows) or 'nothing'} found" if "detections" in image else ""
        yield f"{image['file']}{count}{drawn}"
        width = max((len(row["name"]) for row in rows), default=0)
        for row in rows:
            yield "  ".join(["", row["name"].ljust(width), f"{row['score']:.2f}", *_places(row)])
        for name, facts in image.get("outputs", {}).items():
            values = facts["values"] if "values" in facts else f"{facts['min']} to {facts['max']}"
            yield f"  {name}  {'x'.join(map(str, facts['shape']))}  {values}"
    if engine := document.get("engine"):
        yield "Computed by TensorRT {tensorrt} on {target}, in {precision}.".format(**engine)
    else:
        yield f"Computed by {document['computed_by']}, from the FP32 graph."


def _places(detection: dict[str, Any]) -> Iterator[str]:
    if "corners" in detection:
        yield f"corners {_points(detection['corners'])}"
    elif box := detection.get("box"):
        yield f"box {_points([box[:2], box[2:]])}"
    if "keypoints" in detection:
        yield f"keypoints {_points(detection['keypoints'])}"
    if "mask_area" in detection:
        yield f"mask of {detection['mask_area']:,} pixels"


def _points(points: list[list[float]]) -> str:
    return " ".join(f"{point[0]:.0f},{point[1]:.0f}" for point in points)
