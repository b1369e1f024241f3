import struct

import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.dla.rewrites import rewrite_for_dla
from orchestrator.errors import InputError
from orchestrator.formats.darknet.model import load
from orchestrator.graph.topology import Topology
from orchestrator.options import Options
from orchestrator.quantisation.calibration import format_cache, read_cache, read_covering_cache
from tests.support.darknet import write_weights
from tests.support.data import DATA, needs_data
from tests.support.small_graphs import SmallGraph


def write(tmp_path, text):
    path = tmp_path / "calib.bin"
    path.write_bytes(text.encode())
    return path


@pytest.fixture
def topology():
    g = SmallGraph()
    active = g.node("LeakyRelu", [g.conv("x", "a")], "active")
    head = g.conv(g.pool(active, "pooled", 3), "head")
    with g.in_fp32():
        return Topology(g.ending_in(g.node("Sigmoid", [head], "score")))


def test_names_may_hold_colons_and_the_file_may_come_from_windows(tmp_path):
    text = "\ufeffTRT-100300-MinMaxCalibration\r\nimages:0: 3f800000\r\n(a b) [c]: 3E000000\r\n\r\n"
    assert read_cache(write(tmp_path, text)) == {"images:0": 1, "(a b) [c]": 0.125}


@pytest.mark.parametrize(
    ("version", "number"), [((7, 1, 3), 7103), ((8, 5, 2, 2), 8502), ((10, 3), 100300)]
)
def test_the_header_names_the_target(version, number):
    assert format_cache({"x": 0.5}, version) == f"TRT-{number}-EntropyCalibration2\nx: 3f000000\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a TensorRT calibration cache"),
        ("frames/1.jpg\n", "not a TensorRT calibration cache"),
        ("TRT-8502-EntropyCalibration2\nx: 3f800000\ny: 0.5\n", r"calib\.bin:3 "),
    ],
)
def test_other_files_are_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_cache(write(tmp_path, text))


def test_the_decode_needs_no_scales_and_a_pool_borrows_one(tmp_path, topology):
    scales = {"x": 1, "a": 2, "active": 3, "head": 4, "(Unnamed Layer* 9)": 5}
    fitted = read_covering_cache(write(tmp_path, format_cache(scales, (8,))), topology)
    assert fitted == {"x": 1, "a": 2, "active": 3, "pooled": 3, "head": 4}


@pytest.mark.parametrize("scale", [None, 0.0, float("inf"), float("nan"), -1.0])
def test_a_cache_with_a_gap_is_refused(tmp_path, topology, scale):
    scales = {"x": 1, "a": 2, "active": 3} | ({} if scale is None else {"head": scale})
    with pytest.raises(InputError, match=r"does not cover.* 1 of its tensors, starting with head"):
        read_covering_cache(write(tmp_path, format_cache(scales, (8,))), topology)


def test_a_tensor_that_a_dla_rewrite_adds_follows_the_batch_norm_too(tmp_path, topology):
    scales = {"000_net": 1, "a": 9, "a_bn": 2, "active": 3, "head": 4}
    rewritten = Topology(rewrite_for_dla(topology.graph, capabilities_of("7.1.3")))
    fitted = read_covering_cache(write(tmp_path, format_cache(scales, (7,))), rewritten)
    assert [fitted[name] for name in rewritten.producers["active"].input] == [2, 2]


@needs_data
def test_tensorrt_demos_caches_fit_their_own_network_only(tmp_path):
    cfg = DATA / "darknet" / "cfg" / "yolov4-tiny.cfg"
    model = load(cfg, Options(weights=write_weights(cfg, tmp_path / "w.weights")))
    topology = Topology(model.reference())
    fitted = read_covering_cache(DATA / "calibration/calib_yolov4-tiny-int8-416.bin", topology)
    bits = {name: struct.pack(">f", scale).hex() for name, scale in fitted.items()}
    assert bits["input"] == "3c010a14"
    assert bits["001_convolutional"] == "3e4974f2"  # 001_convolutional_bn's
    assert bits["037_convolutional"] == "3e46fd84"  # A head has no batch norm.
    with pytest.raises(InputError, match="does not cover"):
        read_covering_cache(DATA / "calibration/calib_yolov3-tiny-int8-416.bin", topology)
