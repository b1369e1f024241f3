"""What existing programs expect of GoogLeNet and of MTCNN's three nets."""

from dataclasses import dataclass

from orchestrator.formats.caffe.network import CaffeNetwork
from orchestrator.options import Layout, Preprocessing, Size


@dataclass(frozen=True)
class Convention:
    outputs: tuple[str, ...]
    """In binding order."""
    batch: int
    preprocessing: Preprocessing
    layout: Layout | None = None
    engine: str | None = None
    size: Size | None = None


_FACES = Preprocessing(mean=127.5, scale=1 / 128)
GOOGLENET = Convention(("prob",), 1, Preprocessing(color="bgr", mean=(104, 117, 123)), "classes")
# PNet takes nine scales of a frame, stacked into one image.
PNET = Convention(("prob1", "conv4-2"), 1, _FACES, engine="det1", size=Size(384, 710))
RNET = Convention(("prob1", "conv5-2"), 256, _FACES, engine="det2")
ONET = Convention(("prob1", "conv6-2", "conv6-3"), 64, _FACES, engine="det3")

_BY_FILE = {
    f"{convention.engine}{ending}": convention
    for convention in (PNET, RNET, ONET)
    for ending in ("", "_relu")
}


def convention_of(network: CaffeNetwork) -> Convention | None:
    """By the network's or the file's name, provided that the outputs bear it out."""
    is_googlenet = network.name.lower() == "googlenet"
    convention = GOOGLENET if is_googlenet else _BY_FILE.get(network.path.stem)
    if convention and set(convention.outputs) == {tensor.name for tensor in network.outputs}:
        return convention
    return None
