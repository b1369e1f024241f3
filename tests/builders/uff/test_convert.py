"""The `uff` task under real TensorFlow 1.12. Only NVIDIA's `uff` package is a double."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.formats.ssd.frozen_graph import read_graph
from orchestrator.graph.builder import GraphBuilder
from orchestrator.options import Options
from tests.doubles import install
from tests.support.data import ROOT, needs_data
from tests.support.ssd import (
    EXPECTED,
    TRAINED,
    Draft,
    feed_of,
    load_ssd,
    run_tensorflow,
    stock_bytes,
)

pytestmark = needs_data

DOUBLE = ROOT / "tests" / "doubles" / "uff_package"


def prepare(folder, graph, tensorrt):
    model = load_ssd(graph)
    native = model.native_source(model.route(capabilities_of(tensorrt), Options()), folder)
    (folder / "in").mkdir()
    for name, path in native.files.items():
        (folder / "in" / name).symlink_to(path)
    (folder / "job.json").write_text(json.dumps(native.uff_job.to_json()))
    return native


def rewritten(folder, graph, tensorrt, pixels):
    native = prepare(folder, graph, tensorrt)
    np.save(folder / "feed.npy", feed_of(pixels)["Input"].transpose(0, 2, 3, 1))
    for arguments in ["-m", "builders"], [Path(__file__).with_name("inspect_rewritten.py")]:
        done = run_tensorflow(*arguments, cwd=folder, python_path=[DOUBLE])
        assert done.returncode == 0, done.stderr
    description = json.loads((folder / "nodes.json").read_text())
    assert description["tensorflow"].startswith("1.12.")
    nodes = description["nodes"]

    read = {name for node in nodes.values() for name in node["inputs"]}
    assert sorted(set(nodes) - read) == native.source.outputs == ["NMS"]
    sizes = [int(dim["size"]) for dim in nodes["Input"]["fields"]["shape"]["shape"]["dim"]]
    assert sizes == [1, *native.source.inputs["Input"]] == [1, 3, *pixels.shape[1:3]]
    assert nodes["Input"]["inputs"] == []
    assert [node["op"] for node in nodes.values() if "Input" in node["inputs"]] == ["Conv2D"]
    assert nodes["MultipleGridAnchorGenerator"]["inputs"] == ["AnchorInput"]
    assert nodes["concat_priorbox"] == {
        "op": "ConcatV2",
        "inputs": ["MultipleGridAnchorGenerator"],
        "fields": {"axis": {"i": "2"}},
    }
    return nodes


def fields_of(node):
    def plain(value):
        ((kind, content),) = value.items()
        if kind == "list":
            ((kind, items),) = content.items()
            return [plain({kind: item}) for item in items]
        return int(content) if kind == "i" else round(content, 6)

    return {key: plain(value) for key, value in node["fields"].items()}


def test_the_stock_graph_for_tensorrt_6(tmp_path):
    (tmp_path / "stock.pb").write_bytes(stock_bytes())
    nodes = rewritten(tmp_path, tmp_path / "stock.pb", "6.0.1", np.zeros((1, 300, 300, 3)))

    operators = Counter(node["op"] for node in nodes.values())
    assert (operators["Conv2D"], operators["DepthwiseConv2dNative"]) == (34, 13)
    assert nodes["NMS"]["op"] == "NMS_TRT"
    assert nodes["NMS"]["inputs"] == ["concat_box_loc", "concat_priorbox", "concat_box_conf"]
    assert fields_of(nodes["NMS"]) == {
        "shareLocation_u_int": 1,
        "varianceEncodedInTarget_u_int": 0,
        "backgroundLabelId_u_int": 0,
        "numClasses_u_int": 91,
        "confidenceThreshold_u_float": 0.3,
        "nmsThreshold_u_float": 0.6,
        "topK_u_int": 100,
        "keepTopK_u_int": 100,
        "inputOrder_u_ilist": [0, 2, 1],
        "confSigmoid_u_int": 1,
        "isNormalized_u_int": 1,
    }
    assert nodes["MultipleGridAnchorGenerator"]["op"] == "GridAnchor_TRT"
    assert fields_of(nodes["MultipleGridAnchorGenerator"]) == {
        "numLayers_u_int": 6,
        "featureMapShapes_u_ilist": [19, 10, 5, 3, 2, 1],
        "minSize_u_float": 0.2,
        "maxSize_u_float": 0.95,
        "aspectRatios_u_flist": [1, 2, 0.5, 3, 0.3333],
        "variance_u_flist": [0.1, 0.1, 0.2, 0.2],
    }
    for name, reshape in ("concat_box_loc", "Reshape"), ("concat_box_conf", "Reshape_1"):
        heads = [f"BoxPredictor_{index}/{reshape}" for index in range(6)]
        assert nodes[name] == {"op": "FlattenConcat_TRT", "inputs": heads, "fields": {}}


def test_the_trained_graph_for_tensorrt_7_still_predicts_the_same(tmp_path):
    expected = np.load(EXPECTED)
    nodes = rewritten(tmp_path, TRAINED, "7.1.3", expected["image_rgb_uint8"])

    for name, values in np.load(tmp_path / "heads.npz").items():
        np.testing.assert_allclose(values, expected[name].ravel(), atol=1e-4)
    nms, anchors = fields_of(nodes["NMS"]), fields_of(nodes["MultipleGridAnchorGenerator"])
    assert (nms["numClasses_u_int"], nms["inputOrder_u_ilist"]) == (4, [1, 2, 0])
    assert nodes["NMS"]["inputs"] == ["concat_priorbox", "concat_box_loc", "concat_box_conf"]
    assert anchors["featureMapShapes_u_ilist"] == [16, 8, 4, 2, 1]
    assert (anchors["minSize_u_float"], anchors["maxSize_u_float"]) == pytest.approx((0.2, 0.95))
    assert fields_of(nodes["concat_box_loc"]) == {"axis_u_int": 1, "ignoreBatch_u_int": 0}


def test_operators_of_later_tensorflow_versions_get_the_names_that_uff_knows(tmp_path):
    draft = Draft().set_op("BoxPredictor_0/ClassPredictor/BiasAdd", "AddV2")
    norm = next(node for node in draft.graph.node if node.op == "FusedBatchNorm")
    norm.op = "FusedBatchNormV3"
    norm.attr.add(key="U", value={"type": 1})
    prepare(tmp_path, draft.save(tmp_path), "7.1.3")
    assert run_tensorflow("-m", "builders", cwd=tmp_path, python_path=[DOUBLE]).returncode == 0
    nodes = read_graph(tmp_path / "out" / "model.uff").nodes
    assert nodes["BoxPredictor_0/ClassPredictor/BiasAdd"].op == "Add"
    assert (nodes[norm.name].op, nodes[norm.name].attribute("U").type) == ("FusedBatchNorm", 0)


def test_the_build_that_follows_delivers_the_plugin_that_programs_load(tmp_path):
    native = prepare(tmp_path, TRAINED, "6.0.1")
    double = install(tmp_path / "site", "6.0.1.10", toolkit=True)
    twin = GraphBuilder("twin", 10)
    shape = (1, 3, 256, 256)
    twin.output(twin.node("Relu", [twin.input("Input", shape)], "NMS"), shape)
    double.twin(None, *twin.finish().save(tmp_path / "twin.onnx"))
    (tmp_path / native.source.file).touch()
    source = asdict(native.source)
    job = {"task": "build", "generation": "trt6", "precision": "fp16", "source": source}
    (tmp_path / "job.json").write_text(json.dumps(job | {"plugins": ["flatten_concat"]}))
    environment = os.environ | double.env | {"PYTHONPATH": f"{ROOT}:{double.folder}"}
    subprocess.run([sys.executable, "-m", "builders"], cwd=tmp_path, env=environment, check=True)
    assert len(double.builds()) == 1
    assert (tmp_path / "out" / "libflattenconcat.so").exists()


def test_a_place_without_the_converter_says_where_to_find_one(tmp_path):
    prepare(tmp_path, TRAINED, "7.1.3")
    assert run_tensorflow("-m", "builders", cwd=tmp_path).returncode == 1
    error = json.loads((tmp_path / "out" / "result.json").read_text())["error"]
    assert "No module named 'uff'" in error["message"]
    assert "--via" in error["message"]
    assert not (tmp_path / "out" / "model.uff").exists()
