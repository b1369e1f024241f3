from pathlib import Path

import numpy as np
import onnx
import pytest

import orchestrator
from orchestrator.errors import InputError
from orchestrator.formats.onnx.shapes import apply_shapes
from orchestrator.graph.reading import read_onnx
from orchestrator.options import Options, Size
from tests.support.cli import orchestrate
from tests.support.data import DATA, needs_data
from tests.support.exports import export_one
from tests.support.modnet import write_modnet
from tests.support.onnx_models import write_onnx
from tests.support.requirements import require_rtx, slow
from tests.support.small_graphs import operators

CASES = {
    "float_range": (
        """(float[n,3,h,w] x) => (float[n,3,h,w] y) {
            shape = Shape(x) width = Gather(shape, last) limit = Cast<to=1>(width)
            grid = Range(zero, limit, one) y = Add(x, grid) }""",
        {"last": np.int64(3), "zero": np.float32(0), "one": np.float32(1)},
    ),
    "uint8_nhwc": ("(uint8[n,h,w,3] x) => (float[n,h,w,3] y) { y = Cast<to=1>(x) }", {}),
    "baked_batch": (
        "(float[n,3,8,8] x) => (float[n,192] y) { y = Reshape(x, flat) }",
        {"flat": [1, 192]},
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["written", pytest.param("third-party", marks=needs_data)])
def case(request):
    def path_of(name):
        if request.param == "third-party":
            return DATA / f"onnx-cases/{name}.onnx"
        return write_onnx(Path(f"{name}.onnx"), CASES[name][0], **CASES[name][1])

    return path_of


def shaped(path, default_size=None, **options):
    return apply_shapes(read_onnx(path), Options(**options), default_size=default_size)


def input_shapes(inputs, **options):
    """Of a model that takes `inputs`, the first of which is x."""
    path = write_onnx(Path("m.onnx"), f"({inputs}) => (float[] y) {{ y = Relu(x) }}")
    return [spec.shape for spec in shaped(path, **options).graph.inputs]


@pytest.mark.parametrize("flags", [{"size": 32}, {"shape": "x=1x3x8x32:2x3x16x32:4x3x32x32"}])
def test_a_range_over_a_fixed_axis_is_a_constant(case, flags):
    [path] = orchestrator.convert(case("float_range"), "out.onnx", generation="trt8", **flags)
    graph = onnx.load(path).graph
    assert [node.op_type for node in graph.node] == ["Add"]
    assert onnx.numpy_helper.to_array(graph.initializer[0]).tolist() == list(range(32))


def test_the_reference_is_not_folded(case):
    assert "Range" in operators(shaped(case("float_range"), size=32).checked)


def test_size_finds_the_sides_of_a_channels_last_input(case):
    [report] = orchestrator.check(case("uint8_nhwc"), size="64x48")
    assert report["inputs"][0]["shape"] == (1, 48, 64, 3)


@pytest.mark.parametrize("flags", [{"batch": 4}, {"shape": "x=1x3x8x8:1x3x8x8:4x3x8x8"}])
def test_a_baked_batch_is_refused_by_its_reshape(case, flags):
    path, words = case("baked_batch"), "its Reshape 'y'"
    with pytest.raises(InputError, match=words):
        orchestrator.check(path, **flags)
    with pytest.raises(InputError, match=words):
        orchestrator.convert(path, "out.onnx", **flags)
    assert orchestrator.check(path, batch=1)[0]["outputs"][0]["shape"] == (1, 192)


@pytest.mark.parametrize("flag", ["--shape=x=4x3x8x8", "--shape=x=1x3x8x8:1x3x8x8:1x3x8x16"])
def test_a_build_of_a_baked_shape_exits_2(flag):
    require_rtx()
    path = write_onnx(Path("m.onnx"), CASES["baked_batch"][0].replace("8,8", "8,w"), flat=[1, 192])
    assert "Reshape 'y'" in orchestrate("build", "-m", path, "-t", "rtx", flag, expect=2).stderr


@pytest.mark.parametrize("flags", [{"batch": 4}, {"shape": "x=1x3x8x8:1x3x8x8:4x3x8x8"}])
def test_a_baked_batch_that_would_mix_the_images_is_refused(flags):
    path = write_onnx(Path("m.onnx"), CASES["baked_batch"][0], flat=[1, -1])
    with pytest.raises(InputError, match="Reshape 'y' fixes the batch at 1"):
        orchestrator.check(path, **flags)


@pytest.mark.parametrize(
    ("inputs", "flags"),
    [
        ("n,3,h,w", {"size": 16}),
        ("n,3,h,w", {"shape": "x=1x3x4x4:1x3x8x8:1x3x8x8"}),
        ("1,3,16,16", {}),
    ],
)
def test_a_baked_size_is_refused(inputs, flags):
    text = f"(float[{inputs}] x) => (float[1,192] y) {{ y = Reshape(x, flat) }}"
    with pytest.raises(InputError, match="its Reshape 'y'"):
        orchestrator.check(write_onnx(Path("m.onnx"), text, flat=[1, 192]), **flags)


def test_an_outdated_output_shape_is_corrected():
    path = write_onnx(Path("m.onnx"), "(float[n,4] x) => (float[1,4] y) { y = Relu(x) }")
    assert shaped(path, batch=3).graph.outputs[0].shape == (3, 4)
    assert shaped(path, shape="x=1x4:2x4:3x4").graph.outputs[0].shape == (None, 4)


@pytest.mark.parametrize(
    ("second", "shape"),
    [
        ("int64[n,2] sizes", (4, 2)),
        ("float[2] gain", (2,)),
        ("float[1,1,8,8] prior", (1, 1, 8, 8)),
        ("float[n,h,w,1] mask", (4, 48, 64, 1)),
    ],
)
def test_a_second_input_takes_the_flags_on_its_dynamic_axes(second, shape):
    shapes = input_shapes(f"float[n,3,h,w] x, {second}", batch=4, size="64x48")
    assert shapes == [(4, 3, 48, 64), shape]


@pytest.mark.parametrize("flags", [{"batch": 4}, {"size": 64}])
def test_a_flag_that_the_image_cannot_take_is_refused(flags):
    with pytest.raises(InputError, match="fixes the input 'x'"):
        input_shapes("float[1,3,8,8] x, int64[n,2] sizes", **flags)


@pytest.mark.parametrize(
    ("declared", "flags", "shape"),
    [
        ("n,3,h,w", {}, (1, 3, 48, 64)),
        ("n,3,32,w", {}, (1, 3, 32, 64)),
        ("n,3,8,8", {}, (1, 3, 8, 8)),
        ("n,7", {}, (1, 7)),
        ("n,3,h,w", {"size": 16}, (1, 3, 16, 16)),
        ("n,3,h,w", {"shape": "x=2x3x8x8"}, (2, 3, 8, 8)),
    ],
)
def test_a_default_size_only_fills_what_is_left(declared, flags, shape):
    assert input_shapes(f"float[{declared}] x", default_size=Size(64, 48), **flags) == [shape]


def test_check_shows_the_size_of_modnets_matte(tmp_path):
    write_modnet(tmp_path)
    assert orchestrator.check("modnet")[0]["outputs"][0]["shape"] == (1, 1, 480, 640)


def write_dynamic_detector():
    text = """(float[n,3,h,w] images) => (float[n,7,anchors] output0) {
        cells = Conv<strides=[8,8]>(images, kernel) batch = Shape<end=1>(cells)
        shape = Concat<axis=0>(batch, rest) output0 = Reshape(cells, shape) }"""
    return write_onnx(Path("m.onnx"), text, 18, kernel=(7, 3, 8, 8), rest=[7, -1])


@pytest.mark.parametrize(
    ("model", "anchors"),
    [
        (write_dynamic_detector, 576),
        pytest.param(
            lambda: DATA / "ultralytics/yolo11-dynamic.onnx", 756, marks=[needs_data, slow]
        ),
    ],
)
def test_a_dynamic_batch_of_one_size_reaches_deepstream(tmp_path, model, anchors):
    require_rtx()
    ends = [[batch, 3, 192, 192] for batch in (1, 2, 4)]
    shape = "images=" + ":".join("x".join(map(str, end)) for end in ends)
    [built] = orchestrator.build(model(), "rtx", preset="yolov8", shape=shape)
    record = built.manifest.model
    tensors = {tensor.name: tensor.shape for tensor in built.manifest.engine.tensors}
    assert tensors == {"images": (-1, 3, 192, 192), "output0": (-1, 7, anchors)}
    assert record.settings == {"shape": {"images": ends}}

    # DeepStream cannot load a TensorRT-RTX engine, so its tensors go into a board's manifest.
    exported = export_one(
        tmp_path / "board",
        "deepstream",
        inputs={"images": tensors["images"]},
        outputs={"output0": tensors["output0"]},
        **record.model_dump(include={"settings", "preprocessing", "layout", "classes"}),
    )
    assert "batch-size=4" in (exported.folder / "nvinfer.txt").read_text()
