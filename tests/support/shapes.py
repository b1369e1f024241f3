"""The trained example model, and labelled pictures for it."""

from examples.shapes.generate import write_pictures
from orchestrator.formats.darknet.model import load
from orchestrator.options import Options
from tests.support.data import ROOT

SHAPES_CFG = ROOT / "examples" / "shapes" / "shapes.cfg"


def shapes_model(**options):
    return load(SHAPES_CFG, Options(**options))


def shapes_pictures(folder, count, seed=1):
    write_pictures(folder, count, seed)
    return folder
