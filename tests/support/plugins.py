"""A model that needs a plugin."""

from orchestrator.data import plugin_libraries
from tests.support.onnx_models import write_onnx


def write_plugin_model(path):
    graph = "(float[1,3,8,8] x) => (float[1,3,8,8] y) { r = Relu(x) y = house.HouseWarp(r) }"
    return write_onnx(path, graph)


def pass_for_aarch64(monkeypatch):
    """A stand-in Jetson says that it is aarch64, but loads libraries compiled for this machine."""
    monkeypatch.setitem(plugin_libraries._MACHINES, 62, "aarch64")
