"""Print what an engine finds in a camera's frames: python3 camera.py ENGINE [CAMERA_OR_VIDEO]"""

import sys

import cv2

from orchestrate_runtime import Model

engine, source = (*sys.argv[1:], "0")[:2]
camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
if not camera.isOpened():
    sys.exit(f"{source} cannot be opened.")

with Model(engine, follow=True) as model:  # It follows `current` to each new release.
    while True:
        is_read, frame = camera.read(model.frame_buffer)
        if not is_read:
            break
        for found in model(frame):
            print(f"{found.name} {found.score:.2f} at {found.box.round().tolist()}")
