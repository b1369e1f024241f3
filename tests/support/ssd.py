"""The real SSD graphs, ways to alter them, and the interpreter that has TensorFlow 1.12."""

import gzip
import os
import shutil
import subprocess
from functools import cache

import numpy as np

from orchestrator.formats.ssd.frozen_graph import GraphDef
from orchestrator.formats.ssd.model import load
from orchestrator.options import Options
from tests.support.data import DATA, ROOT
from tests.support.requirements import require

TRAINED = DATA / "tensorflow" / "mobilenet_ssd_256res_0.125_person_cat_dog.pb"
EXPECTED = DATA / "expected" / "ssd-person-cat-dog.person.npz"
CONFIGS = DATA / "tensorflow" / "configs"

TRAINED_CONFIG = """model {
  ssd {
    num_classes: 3
    image_resizer { fixed_shape_resizer { height: 256 width: 256 } }
    box_coder { faster_rcnn_box_coder { y_scale: 10.0 } }
    anchor_generator {
      ssd_anchor_generator { num_layers: 5 min_scale: 0.2 aspect_ratios: [1, 2, 0.5, 3, 0.3333] }
    }
    post_processing {
      batch_non_max_suppression { score_threshold: 1e-8 iou_threshold: 0.6 }
      score_converter: SIGMOID
    }
  }
}
"""


@cache
def stock_bytes():
    """ssd_mobilenet_v1_coco, with zeros for weights."""
    packed = DATA / "tensorflow" / "ssd_mobilenet_v1_coco_2018_01_28.zero-weights.pb.gz"
    return gzip.decompress(packed.read_bytes())


def load_ssd(path, **options):
    return load(path, Options(**options))


def feed_of(pixels):
    """The engine's input for uint8 NHWC pixels."""
    return {"Input": (pixels.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)}


class Draft:
    """A copy of the trained graph, to alter and save."""

    def __init__(self):
        self.graph = GraphDef.FromString(TRAINED.read_bytes())
        self.nodes = {node.name: node for node in self.graph.node}

    def attribute(self, name, key):
        return next(entry.value for entry in self.nodes[name].attr if entry.key == key)

    def set_operand(self, name, position, values, dtype="<f4"):
        tensor = self.attribute(self.nodes[name].input[position], "value").tensor
        array = np.asarray(values, dtype)
        tensor.tensor_content = array.tobytes()
        del tensor.tensor_shape.dim[:]
        for size in array.shape:
            tensor.tensor_shape.dim.add(size=size)
        return self

    def set_op(self, name, op):
        self.nodes[name].op = op
        return self

    def without(self, *prefixes):
        self.graph = GraphDef(node=[n for n in self.graph.node if not n.name.startswith(prefixes)])
        self.nodes = {node.name: node for node in self.graph.node}
        return self

    def save(self, folder):
        path = folder / "pets.pb"
        path.write_bytes(self.graph.SerializeToString())
        return path


def tensorflow_python():
    variable = "ORCHESTRATE_TEST_TENSORFLOW112"
    python = shutil.which(os.environ.get(variable, ""))
    require(python, f"Python 3.6 with TensorFlow 1.12, named by {variable}")
    return python


def run_tensorflow(*arguments, cwd, python_path=()):
    search = os.pathsep.join(map(str, (ROOT, *python_path)))
    environment = os.environ | {"PYTHONPATH": search, "PYTHONWARNINGS": "ignore"}
    command = [tensorflow_python(), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
