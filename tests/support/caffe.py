"""Caffe models with generated weights."""

import math
import shutil

import numpy as np

from orchestrator.formats.caffe.caffemodel import encode_blobs
from orchestrator.formats.caffe.network import read_network
from orchestrator.formats.prototxt import read_prototxt
from tests.support.data import DATA


def write_googlenet(folder):
    """Write `googlenet/deploy.prototxt` and its caffemodel under `folder`; needs the test data."""
    prototxt = folder / "googlenet" / "deploy.prototxt"
    prototxt.parent.mkdir(parents=True)
    shutil.copyfile(DATA / "caffe" / "googlenet" / "deploy.prototxt", prototxt)
    blobs = random_blobs(prototxt)
    # Pixels are not scaled down. This keeps the logits near 1, where the softmax hides nothing.
    blobs["loss3/classifier"][0] /= 100
    prototxt.with_suffix(".caffemodel").write_bytes(encode_blobs(blobs))
    return prototxt


def write_caffe(folder, text, stem="net"):
    """Write a prototxt, and a caffemodel that fits it."""
    prototxt = folder / f"{stem}.prototxt"
    prototxt.write_text(text, encoding="utf-8")
    prototxt.with_suffix(".caffemodel").write_bytes(encode_blobs(random_blobs(prototxt)))
    return prototxt


def random_blobs(prototxt):
    """Weights that keep a signal's size from layer to layer, so that a mistake reaches the end."""
    random = np.random.default_rng(0)

    def blob(shape):
        if len(shape) < 2:
            return np.asarray(random.uniform(-1, 1, shape))
        return random.standard_normal(shape, np.float32) * (2 / math.prod(shape[1:])) ** 0.5

    blobs = {}
    for layer in read_network(read_prototxt(prototxt)).layers:
        if layer.kind == "BatchNorm":
            mean, variance, _ = layer.blobs
            blobs[layer.name] = [blob(mean), random.uniform(0.5, 3, variance), np.array([2.5])]
        elif layer.blobs:
            blobs[layer.name] = [blob(shape) for shape in layer.blobs]
    return blobs


def declare_input(*shape, name="data"):
    return f'input: "{name}" input_shape {{ {" ".join(f"dim: {dim}" for dim in shape)} }}\n'


def layer(kind, parameters="", bottom="data", top="out"):
    """One line of a prototxt. `bottom` and `top` may each name several blobs."""
    blobs = [f'bottom: "{b}"' for b in bottom.split()] + [f'top: "{t}"' for t in top.split()]
    return f'layer {{ name: "{kind}-{top}" type: "{kind}" {" ".join(blobs)} {parameters} }}\n'
