"""Build the shapes detector, then draw what it finds in a new image, with the real commands."""

import argparse
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
from generate import draw_picture

CFG = Path(__file__).parent / "shapes.cfg"
MODEL = ["--model", CFG, "--names", CFG.with_suffix(".names")]
SIDE = 640
SEED = 12


def orchestrate(*arguments: object) -> None:
    words = list(map(str, arguments))
    print("\n$ orchestrate", *words, flush=True)
    if code := subprocess.run([sys.executable, "-m", "orchestrator", *words]).returncode:
        raise SystemExit(code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the build.")
    parser.add_argument("--out", type=Path, default=Path("engines", "demo"))
    arguments, options = parser.parse_known_args()
    orchestrate("build", *MODEL, "--out", arguments.out, *options)

    path = arguments.out / "shapes.png"
    image, labels = draw_picture(np.random.default_rng(SEED), SIDE)
    cv2.imencode(".png", image)[1].tofile(path)
    print(f"\n{path} has {len(labels)} shapes.")
    orchestrate("run", *MODEL, path, "--threshold", 0.5, "--out", arguments.out / "drawn")


if __name__ == "__main__":
    main()
