"""Compiling a release's DeepStream parser, on the device that has DeepStream's headers."""

import os
from typing import Optional

from builders.onboard import command, container
from builders.onboard.disk import Json
from builders.onboard.layout import announce
from builders.onboard.release_application import Refusal

COMPILE_SECONDS = 600
DEEPSTREAM = "/opt/nvidia/deepstream/deepstream"


def compile_parser(release: str, library: str, image: Optional[Json]) -> Optional[str]:
    """Make `library`, a path in the folder `release`. Return why not, if there is no DeepStream."""
    announce("compiling the parser")
    folder = os.path.dirname(os.path.join(release, library))
    if image:
        failure = container.run(image, ["make"], folder, COMPILE_SECONDS, folder, release).failure
        if not failure:
            return None
    headers = os.path.join(os.environ.get("DEEPSTREAM", DEEPSTREAM), "sources", "includes")
    if not os.path.isdir(headers):
        return "in app_image, make {}".format(failure) if image else "there is no " + headers
    failure = command.run(["sh", "-c", "make"], folder, COMPILE_SECONDS).failure
    if failure:
        raise Refusal(
            "failed",
            "{} could not be compiled: make {}".format(library, failure),
            "Install make, g++ and CUDA's headers on the device.",
        )
    return None
