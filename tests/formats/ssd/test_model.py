import shutil
import subprocess
import sys

import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.ssd.model import NAMES, find
from orchestrator.options import Options
from tests.support.data import needs_data
from tests.support.ssd import TRAINED, Draft, load_ssd, stock_bytes

pytestmark = needs_data

RTX = capabilities_of("1.7", rtx=True)
ANCHORS = "MultipleGridAnchorGenerator"


@pytest.fixture(scope="module")
def model():
    return load_ssd(TRAINED)


def test_the_stock_graph_needs_no_hints(tmp_path):
    (tmp_path / "stock.pb").write_bytes(stock_bytes())
    facts = load_ssd(tmp_path / "stock.pb").describe()
    assert (facts["classes"], facts["anchors"], facts["size"]) == (91, 1917, "300x300")
    assert facts["feature_maps"] == ["19x19", "10x10", "5x5", "3x3", "2x2", "1x1"]
    assert facts["input_order"] == [0, 2, 1]


@pytest.mark.parametrize("name", NAMES)
def test_each_key_is_found_in_a_tensorrt_demos_checkout(tmp_path, name):
    with pytest.raises(InputError, match=f"ssd/{name}.pb"):
        find(name, [tmp_path], Options())
    (tmp_path / "ssd").mkdir()
    shutil.copy(TRAINED, tmp_path / "ssd" / f"{name}.pb")
    (found,) = find(name, [tmp_path], Options())
    assert (found.engine.file_name(), found.layout) == (f"TRT_{name}.bin", "ssd")


@pytest.mark.parametrize("name", ["yolov4-416", "ssd_made_elsewhere"])
def test_other_names_are_left_to_other_formats(tmp_path, name):
    assert find(name, [tmp_path], Options()) == []


def test_an_export_is_named_after_its_folder(tmp_path):
    (tmp_path / "mes chats").mkdir()
    path = tmp_path / "mes chats" / "frozen_inference_graph.pb"
    shutil.copy(TRAINED, path)
    assert load_ssd(path).engine.file_name("int8") == "TRT_mes chats-int8.bin"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 2}, "batch 1"),
        ({"preset": "yolov8"}, "`preset` does not apply"),
        ({"size": "300"}, "exported for the size 256, and its anchors do not fit 300"),
    ],
)
def test_options_that_contradict_the_graph_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_ssd(TRAINED, **options).describe()


@pytest.mark.parametrize(
    ("tensorrt", "name", "plugins"),
    [
        ("5.1.6", "native", ("flatten_concat",)),
        ("6.0.1", "native", ("flatten_concat",)),
        ("7.1.3", "native", ()),
        ("8.6.1", "native", ()),
        ("10.3.0", "onnx", ()),
        ("11.1", "onnx", ()),
    ],
)
def test_the_default_route_is_native_wherever_there_is_a_uff_parser(model, tensorrt, name, plugins):
    route = model.route(capabilities_of(tensorrt), Options())
    assert (route.name, route.plugins) == (name, plugins)
    assert bool(route.warnings) == (name == "onnx")


@pytest.mark.parametrize(
    ("tensorrt", "route", "remedy"),
    [
        (capabilities_of("7.2.3"), "onnx", "--route native"),
        (capabilities_of("10.3.0"), "native", "--route onnx"),
        (RTX, None, "--raw-outputs"),
        (RTX, "onnx", "--raw-outputs"),
        (RTX, "native", "--raw-outputs"),
    ],
)
def test_a_pairing_that_cannot_work_names_one_that_can(model, tensorrt, route, remedy):
    with pytest.raises(Blocked) as blocked:
        model.route(tensorrt, Options(route=route))
    assert remedy in blocked.value.remedy
    assert load_ssd(TRAINED, raw_outputs=True).route(tensorrt, Options()).name == "onnx"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda d: d.set_operand(f"{ANCHORS}/mul", 0, 0.25), "GridAnchor_TRT .* anchor 0 is"),
        (lambda d: d.set_operand(f"{ANCHORS}/Sqrt_1", 0, [2, 1, 0.5, 3, 4, 1]), "aspect ratios"),
        (lambda d: d.set_op("Postprocessor/convert_scores", "Softmax"), "cannot score by softmax"),
        (lambda d: d.set_operand("Preprocessor/sub", 1, 0.5), "input of -1 to 1"),
    ],
)
def test_what_the_plugins_would_get_wrong_goes_through_onnx(tmp_path, change, reason):
    model = load_ssd(change(Draft()).save(tmp_path))
    for tensorrt, route in ("7.1.3", None), ("8.5.2", "native"):
        with pytest.raises(Blocked, match=reason):
            model.route(capabilities_of(tensorrt), Options(route=route))
    assert model.route(capabilities_of("8.5.2"), Options()).name == "onnx"


def test_variances_are_in_the_plugins_order_of_x_before_y(tmp_path):
    draft = Draft().set_operand("Postprocessor/Decode/div", 1, 8)
    model = load_ssd(draft.set_operand("Postprocessor/Decode/div_2", 1, 4).save(tmp_path))
    job = model.native_source(
        model.route(capabilities_of("7.1.3"), Options()), tmp_path
    ).uff_job.to_json()
    assert job["plugin_fields"]["GridAnchor_TRT"]["variance"] == [0.1, 0.125, 0.2, 0.25]


def test_planning_the_onnx_route_loads_no_heavy_library():
    script = """
import pathlib, sys
from orchestrator.capabilities import capabilities_of
from orchestrator.formats.ssd.model import load
from orchestrator.options import Options
load(pathlib.Path(sys.argv[1]), Options()).route(capabilities_of("10.3"), Options())
print(sorted({"numpy", "onnx", "cv2"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, TRAINED], text=True) == "[]\n"
