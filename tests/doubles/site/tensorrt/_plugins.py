import ctypes
import re
from pathlib import Path

import numpy as np

from . import _nms, _settings
from ._enums import PluginFieldType
from ._logger import Voice
from ._strict import Strict, expect, only, within

__all__ = [
    "IPluginCreator",
    "IPluginRegistry",
    "PluginField",
    "PluginFieldCollection",
    "get_plugin_registry",
    "init_libnvinfer_plugins",
]

YOLO = "YoloLayer_TRT"
YOLO_FIELDS = {"yoloWidth", "yoloHeight", "inputMultiplier", "numClasses", "numAnchors", "anchors"}
INSTANCE_NORM = "InstanceNormalization_TRT"
_stock = []

for _library in _settings.FOLDER.glob("libnvinfer.so.*"):
    ctypes.CDLL(str(_library))


def init_libnvinfer_plugins(logger, namespace):
    Voice(logger)
    _stock[:] = [INSTANCE_NORM, *(name for name, span in _nms.SINCE.items() if within(*span))]
    return True


def registered():
    return _stock + from_libraries()


def from_libraries():
    """The plugins of the loaded libraries, each of which holds the string `registers:NAME`."""
    paths = set(re.findall(r"/.*/lib\w+\.so$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    small = [Path(path) for path in paths if Path(path).stat().st_size < 100000]
    matches = [re.search(rb"registers:(\w+)\0", path.read_bytes()) for path in small]
    return [match.group(1).decode() for match in matches if match]


def get_plugin_registry():
    return IPluginRegistry()


class IPluginRegistry(Strict):
    def _all(self):
        return [IPluginCreator(name) for name in registered()]

    def _find(self, name, version, namespace=""):
        found = name in registered() and (version, namespace) == ("1", "")
        return IPluginCreator(name) if found else None

    plugin_creator_list = only(before="11")(property(_all))
    get_plugin_creator = only(before="11")(_find)
    all_creators = only("10")(property(_all))
    get_creator = only("10")(_find)


class PluginField(Strict):
    def __init__(self, name, data, type):
        dtype = "int32" if expect(type, PluginFieldType) == PluginFieldType.INT32 else "float32"
        self._name, self._values = name, np.frombuffer(data, dtype).tolist()


class PluginFieldCollection(list):
    pass


class IPluginCreator(Strict):
    name = None

    def __init__(self, name):
        self.name = name

    def create_plugin(self, name, fields):
        fields = {field._name: field._values for field in expect(fields, PluginFieldCollection)}
        return Yolo(fields) if self.name == YOLO and set(fields) >= YOLO_FIELDS else None


class Yolo:
    _name = YOLO

    def __init__(self, fields):
        self._fields = {"scaleXY": [1.0], "newCoords": [0], **fields}

    def _output_shape(self, shape):
        anchors, classes, height, width = _sizes(self._fields)
        fits = shape == (anchors * (5 + classes), height, width)
        return (7 * anchors * height * width, 1, 1) if fits else None


def _sizes(fields):
    return [fields[name][0] for name in ("numAnchors", "numClasses", "yoloHeight", "yoloWidth")]


def decode_yolo(head, fields):
    """What YoloLayer_TRT computes, for a head with a batch axis."""
    anchors, classes, height, width = _sizes(fields)
    raw = head.reshape(-1, anchors, 5 + classes, height, width).transpose(2, 0, 1, 3, 4)
    new_coords, scale = fields["newCoords"][0], fields["scaleXY"][0]
    squashed = raw if new_coords else 1 / (1 + np.exp(-raw))
    growth = 4 * raw[2:4] ** 2 if new_coords else np.exp(raw[2:4])
    grid = np.reshape([width, height], (2, 1, 1, 1, 1))
    priors = np.reshape(fields["anchors"], (anchors, 2)).T.reshape(2, 1, anchors, 1, 1)
    size = growth * priors / (grid * fields["inputMultiplier"][0])
    cell = np.indices((height, width))[::-1].reshape(2, 1, 1, height, width)
    corner = (cell + scale * squashed[:2] - (scale - 1) / 2) / grid - size / 2
    rows = np.stack([*corner, *size, squashed[4], raw[5:].argmax(0), squashed[5:].max(0)], -1)
    return rows.reshape(len(head), -1, 1, 1).astype(np.float32)
