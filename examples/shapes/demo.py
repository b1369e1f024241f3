"""Build the shapes detector with the real command, and draw its detections on a new picture."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from generate import draw_picture

from orchestrator.data.preprocessing import load_image, normalise
from orchestrator.formats.darknet.model import load
from orchestrator.graph.reference import Reference
from orchestrator.heads.detections import Detections
from orchestrator.options import ModelOptions, Size

CFG = Path(__file__).parent / "shapes.cfg"
NAMES = CFG.with_suffix(".names").read_text().split()
SIDE = 640
SEED = 12
THRESHOLD = 0.5
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def build(folder: Path, options: list[str]) -> dict[str, Any]:
    """Run `orchestrate build`, with its progress on the terminal, and return its one result."""
    arguments = ["build", "--model", str(CFG), "--out", str(folder), "--json", *options]
    print("$ orchestrate", *arguments, flush=True)
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator", *arguments], stdout=subprocess.PIPE
    )
    if done.returncode:
        sys.stderr.buffer.write(done.stdout)
        raise SystemExit(done.returncode)
    return json.loads(done.stdout)["builds"][0]


def verdict(manifest: Path) -> str:
    check = json.loads(manifest.read_text())["checks"]["accuracy"]
    if check["status"] == "passed":
        return "The engine was verified: on the GPU it matched onnxruntime."
    return f"The engine was not verified: {check['reason']}."


def find_shapes(path: Path) -> Detections:
    model = load(CFG, ModelOptions())
    graph = model.reference()
    (spec,) = graph.inputs
    pixels = load_image(path, model.preprocessing, spec.shape).pixels
    outputs = Reference(graph)({spec.name: normalise(pixels[np.newaxis], model.preprocessing)})
    return model.head.detect(
        outputs["detections"][0], Size(spec.shape[3], spec.shape[2]), THRESHOLD
    )


def write(picture: np.ndarray, text: str, left: int, baseline: int) -> None:
    font = (cv2.FONT_HERSHEY_SIMPLEX, 0.5)
    (width, height), depth = cv2.getTextSize(text, *font, 1)
    cv2.rectangle(
        picture, (left, baseline - height - 3), (left + width, baseline + depth), BLACK, -1
    )
    cv2.putText(picture, text, (left, baseline), *font, WHITE, 1, cv2.LINE_AA)


def annotate(picture: np.ndarray, found: Detections, caption: list[str]) -> np.ndarray:
    picture = cv2.copyMakeBorder(picture, 0, 22 * len(caption) + 10, 0, 0, cv2.BORDER_CONSTANT)
    for box, score, kind in zip(found.boxes, found.scores, found.classes, strict=True):
        left, top, right, bottom = (box.clip(0, 1) * SIDE).astype(int).tolist()
        cv2.rectangle(picture, (left, top), (right, bottom), WHITE, 2)
        write(picture, f"{NAMES[kind]} {score:.2f}", left, max(top - 6, 14))
    for row, line in enumerate(caption, 1):
        write(picture, line, 8, SIDE + 22 * row)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the build.")
    parser.add_argument("--out", type=Path, default=Path("engines", "demo"))
    arguments, options = parser.parse_known_args()
    result = build(arguments.out, options)

    path = arguments.out / "detections.png"
    picture, labels = draw_picture(np.random.default_rng(SEED), SIDE)
    cv2.imencode(".png", picture)[1].tofile(path)
    found = find_shapes(path)
    caption = [
        "Boxes by onnxruntime on the CPU, from the FP32 graph behind the engine.",
        verdict(Path(result["manifest"])),
    ]
    cv2.imencode(".png", annotate(picture, found, caption))[1].tofile(path)

    print(f"\nEngine: {result['engine']} ({result['status']} for {result['target']})")
    print(*caption, f"{path} has {len(labels)} shapes; {len(found)} were found:", sep="\n")
    for score, kind in zip(found.scores, found.classes, strict=True):
        print(f"  {NAMES[kind]:<9}{score:.2f}")


if __name__ == "__main__":
    main()
