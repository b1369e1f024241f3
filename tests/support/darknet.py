"""Generated darknet models."""

import re
import struct

import numpy as np

from orchestrator.formats.darknet.layers import Convolution
from orchestrator.formats.darknet.network import read_network
from tests.support.data import DATA

# The size of a matching weights file, by darknet's own count.
OFFICIAL_CFGS = {
    "yolov3-tiny": 35_434_956,
    "yolov4-tiny": 24_251_276,
    "yolov4-tiny-3l": 25_336_200,
    "yolov7-tiny": 24_967_560,
    "yolov3": 248_007_048,
    "yolov3-spp": 252_209_544,
    "yolov4": 257_717_640,
    "yolov4-csp": 211_944_840,
    "yolov4x-mish": 399_388_168,
    "yolov4-p5": 283_669_892,
}

TINY_CFG = """\
[net]
width=64
height=64
channels=3

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=4
stride=4

[convolutional]
batch_normalize=1
filters=16
size=3
stride=2
pad=1
activation=mish

[convolutional]
filters=14
size=1
activation=linear

[yolo]
mask=0,1
anchors=10,14, 23,27
classes=2
num=2
"""

# YOLOv2 in small: a finer map joins the last one through [reorg].
REGION_CFG = (
    TINY_CFG.replace("width=64", "width=96").partition("[convolutional]\nfilters=14")[0]
    + """\
[route]
layers=-2

[reorg]
stride=2

[route]
layers=-1,-3

[convolutional]
filters=16
size=1
activation=linear

[region]
anchors=0.6,0.9, 2.5,1.7
classes=3
coords=4
num=2
softmax=1
"""
)


def write_weights(cfg, path=None, seed=0):
    """Random weights that keep activations near 1 at any depth, so that mistakes show."""
    path = path or cfg.with_suffix(".weights")
    random = np.random.default_rng(seed)
    layers = read_network(cfg).layers
    # Without damping, every residual block would double the variance.
    damped = {layer.index - 1 for layer in layers if layer.kind in ("shortcut", "yolo")}
    with path.open("wb") as stream:
        stream.write(struct.pack("<3iq", 0, 2, 5, 0))
        for layer in layers:
            if not isinstance(layer, Convolution):
                continue
            filters = layer.shape.channels
            parts = [random.normal(0, 0.2, filters)]
            if layer.batch_normalize:
                scale, variance = random.uniform(0.8, 1.2, (2, filters))
                parts += [scale, random.normal(0, 0.2, filters), variance]
            gain = 0.3 if layer.index in damped else 1.2
            bound = gain * np.sqrt(3 / np.prod(layer.kernel_shape[1:]), dtype=np.float32)
            parts.append((random.random(layer.kernel_shape, np.float32) * 2 - 1) * bound)
            for part in parts:
                stream.write(np.asarray(part, "<f4").data)
    return path


def write_model(folder, name="tiny", cfg=TINY_CFG, seed=0):
    """Write `name`.cfg and `name`.weights, and return the cfg's path."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.cfg"
    path.write_text(cfg, encoding="utf-8")
    write_weights(path, seed=seed)
    return path


def write_region(folder):
    """Write a small YOLOv2, which detects something in any image."""
    cfg = write_model(folder, "region", REGION_CFG)
    values = np.fromfile(cfg.with_suffix(".weights"), "<f4")
    values[-16 * 48 :] *= 3  # The head's kernel. Larger logits make some scores high.
    values.tofile(cfg.with_suffix(".weights"))
    return cfg


def write_yolov4_416(folder):
    """Write the official cfg at 416x416, and return its weights. Needs the test data."""
    cfg = re.sub(
        r"(?m)^(width|height)=.*", r"\1=416", (DATA / "darknet/cfg/yolov4.cfg").read_text()
    )
    return write_model(folder, "yolov4-416", cfg).with_suffix(".weights")
