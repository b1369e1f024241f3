import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.onnx.model import load
from orchestrator.graph.graph import Graph
from orchestrator.graph.reference import Reference
from orchestrator.options import Options
from tests.support.onnx_models import write_classifier, write_onnx, write_yolov8


def fitted(model, tensorrt):
    return model.graph(model.route(capabilities_of(tensorrt), Options()))


def assert_equal_outputs(graph, original):
    random = np.random.default_rng(1)
    feed = {s.name: random.normal(size=s.shape).astype(s.dtype) for s in graph.inputs}
    expected = Reference(Graph(onnx.load(original)))(feed)
    for name, values in Reference(graph)(feed).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("tensorrt", "opset"),
    [("5.1.6", 9), ("6.0.1", 10), ("7.1.3", 11), ("8.2.1", 13), ("8.5.2", 17)],
)
@pytest.mark.parametrize("exported_at", [17, 19])
def test_a_yolov8_export_is_lowered(tmp_path, exported_at, tensorrt, opset):
    path = write_yolov8(tmp_path / "v8.onnx", exported_at)
    graph = fitted(load(path, Options()), tensorrt)
    assert graph.opset == opset
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    assert_equal_outputs(graph, path)


LOWERED = {
    "y = HardSwish(x)": {},
    "y = Mish(x)": {},
    "y = Gelu(x)": {},
    'y = Gelu<approximate="tanh">(x)': {},
    "y = LayerNormalization(x, a, b)": {"a": (4,), "b": (4,)},
    "y = Softmax<axis=1>(x)": {},
    "y = LogSoftmax(x)": {},
    "y = Clip(x, low, high)": {"low": np.float32(0), "high": np.float32(1)},
    "m = ReduceMax<keepdims=0>(x, last) u = Unsqueeze(m, last) y = Sub(x, u)": {"last": [-1]},
    "a = Slice(x, one, two, last, one) y = Add(x, a)": {"one": [1], "two": [2], "last": [-1]},
    "m = ReduceMean(x, axes) y = Sub(x, m)": {"axes": [1]},
    "m = ReduceSum<keepdims=0>(x, axes) u = Unsqueeze(m, axes) y = Sub(x, u)": {"axes": [2]},
    "a, b = Split<axis=3, num_outputs=2>(x) y = Concat<axis=3>(b, a)": {},
    "c = GreaterOrEqual(x, zero) y = Where(c, x, zero)": {"zero": np.float32(0)},
    "y = BatchNormalization<training_mode=0>(x, v, b, b, v)": {"v": np.ones(3, "f"), "b": (3,)},
    "y = Reshape<allowzero=1>(x, shape)": {"shape": [2, 3, 4, 4]},
    "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)": {},
}
NEED_7 = ("y = Gelu(x)", "c = GreaterOrEqual(x, zero) y = Where(c, x, zero)")


@pytest.mark.parametrize(
    ("nodes", "tensorrt"),
    [(n, t) for n in LOWERED for t in ("5.1.6", "7.1.3") if t == "7.1.3" or n not in NEED_7],
)
def test_lowering_keeps_the_result(tmp_path, nodes, tensorrt):
    text = f"(float[2,3,4,4] x) => (float[2,3,4,4] y) {{ {nodes} }}"
    path = write_onnx(tmp_path / "m.onnx", text, 20, **LOWERED[nodes])
    graph = fitted(load(path, Options()), tensorrt)
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    assert_equal_outputs(graph, path)


@pytest.mark.parametrize(
    ("nodes", "named"),
    [
        ("y = Relu<slope=1>(x)", "unknown attribute slope"),
        ("y = Resize<antialias=1>(x, , scales)", "antialias"),
        ("y = Resize<axes=[0,1,2,3]>(x, , scales)", "Resize with axes"),
    ],
)
def test_what_cannot_be_lowered_is_blocked_by_name(tmp_path, nodes, named):
    text = f"(float[2,3,4,4] x) => (float[2,3,4,4] y) {{ {nodes} }}"
    model = load(write_onnx(tmp_path / "m.onnx", text, 18, scales=np.ones(4, "f")), Options())
    with pytest.raises(Blocked, match=named) as refusal:
        fitted(model, "8.2.1")
    assert "opset 13" in refusal.value.remedy


def test_an_old_opset_is_raised(tmp_path):
    text = "(float[1,3,4,4] x) => (float[1,32,2,2] y) { y = Conv(x, w) }"
    path = write_onnx(tmp_path / "m.onnx", text, 7, w=(32, 3, 3, 3))
    graph = fitted(load(path, Options()), "10.3.0")
    assert (graph.opset, [spec.name for spec in graph.inputs]) == (9, ["x"])
    assert_equal_outputs(graph, path)


def test_a_preset_keeps_the_decode_in_fp32_and_can_be_amended(tmp_path):
    options = Options(preset="yolov8", preprocessing={"fill": 0})
    model = load(write_yolov8(tmp_path / "v8.onnx"), options)
    held = fitted(model, "8.5.2").fp32_tensors
    assert {"expected", "boxes", "output0"} <= held
    assert not {"head", "up"} & held
    assert (model.preprocessing.resize, model.preprocessing.fill) == ("letterbox", 0)


def test_shapes_come_from_the_options(tmp_path):
    path = write_classifier(tmp_path / "m.onnx")
    fixed = load(path, Options(size="48x32", batch=2))
    assert (fixed.profile, fixed.reference().inputs[0].shape) == ({}, (2, 3, 32, 48))
    assert fixed.reference().outputs[0].shape == (2, 10)
    ranged = load(path, Options(shape=["x=1x3x8x8:2x3x16x16:4x3x32x32"]))
    assert ranged.profile["x"].max == (4, 3, 32, 32)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--shape x=MIN:OPT:MAX"),
        ({"shape": ["y=1x3x8x8"]}, "no input 'y'"),
        ({"shape": ["x=1x4x8x8"]}, r"fixes the input 'x' at \?x3x\?x\?"),
        ({"shape": ["x=1x3"]}, "fixes the input"),
        ({"shape": ["x=1x3x8x8"], "batch": 4}, "would do nothing"),
        ({"size": 16384, "batch": 8}, "8x3x16384x16384, more than TensorRT can hold"),
        ({"size": 8, "preset": "yolov8"}, "has 2 dimensions, not 3"),
    ],
)
def test_wrong_shapes_are_explained(tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        load(write_classifier(tmp_path / "m.onnx"), Options(**options))


@pytest.fixture
def external(tmp_path):
    whole = write_classifier(tmp_path / "whole.onnx", "1,3,8,8")
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load(whole), path, save_as_external_data=True, location="w.bin", size_threshold=0
    )
    return path


def test_external_data_is_read_and_keyed(external, tmp_path):
    model = load(external, Options())
    assert set(model.files.values()) == {external, external.with_name("w.bin")}
    assert_equal_outputs(model.reference(), tmp_path / "whole.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "ABSOLUTE", "link"])
def test_external_data_cannot_leave_the_folder(external, tmp_path, location):
    outside = external.with_name("w.bin").rename(tmp_path / "w.bin")
    external.with_name("link").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location.replace("ABSOLUTE", str(outside))
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        load(external, Options())


def test_short_external_data_is_refused(external):
    external.with_name("w.bin").write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match="has 100 bytes, but 'kernel' ends at"):
        load(external, Options())


@pytest.mark.parametrize("kept", [0, 1, 200, 3000, -3])
def test_a_truncated_file_is_refused(tmp_path, kept):
    path = write_classifier(tmp_path / "m.onnx", "1,3,8,8")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="not a whole ONNX"):
        load(path, Options())


@pytest.mark.parametrize("limit", [2**31, 1000])
def test_a_streamed_file_is_the_model_that_onnx_would_write(tmp_path, limit):
    graph = load(write_classifier(tmp_path / "m.onnx", "1,3,8,8"), Options()).reference()
    files = graph.save(tmp_path / "out.onnx", limit=limit)
    assert len(files) == (2 if limit == 1000 else 1)
    saved, whole = onnx.load(files[0]).graph, graph.to_proto().graph
    assert saved.node == whole.node
    assert [t.raw_data for t in saved.initializer] == [t.raw_data for t in whole.initializer]


def test_every_unsettled_input_is_named_at_once(tmp_path):
    text = "(float[N,L] a, float[N,L] b) => (float[N,L] y) { y = Add(a, b) }"
    with pytest.raises(InputError, match="--shape a=MIN:OPT:MAX --shape b=MIN:OPT:MAX"):
        load(write_onnx(tmp_path / "m.onnx", text), Options())


def test_weights_shared_through_identity_become_constants(tmp_path):
    text = """(float[1,3,4,4] x) => (float[1,3,4,4] y) {
        same = Identity(bias) again = Identity(same) a = Conv(x, w, bias) y = Conv(a, w, again) }"""
    path = write_onnx(tmp_path / "m.onnx", text, w=(3, 3, 1, 1), bias=(3,))
    graph = load(path, Options()).reference()
    assert [node.input[2] for node in graph.proto.graph.node] == ["bias", "bias"]
    assert_equal_outputs(graph, path)


@pytest.mark.parametrize(
    ("nodes", "damage", "words"),
    [
        ("y = Add(x, nothing)", None, "uses the tensor 'nothing'"),
        ("y = Sub(x)", None, "the Sub 'y' has 1 inputs"),
        ('y = Softmax<axis="last">(x)', None, "wrong type of axis"),
        ("y = Relu(x)", (b"Relu", b"Re\xa0u"), "a name in it is not text"),
        (
            "y = Reshape(x, shape)",
            (b"\x10\x07B\x05shape", b"\x10\x60B\x05shape"),
            "'shape' is damaged",
        ),
    ],
)
def test_a_damaged_graph_is_refused_when_it_is_read(tmp_path, nodes, damage, words):
    path = write_onnx(
        tmp_path / "m.onnx", f"(float[N] x) => (float[N] y) {{ {nodes} }}", shape=[-1]
    )
    if damage:
        path.write_bytes(path.read_bytes().replace(*damage))
    with pytest.raises(InputError, match=words):
        load(path, Options())


def test_a_plugin_needs_no_imported_domain(tmp_path):
    text = "(float[N,4] x) => (float[N,4] y) { a = Relu(x) y = trt.plugins.LReLU_TRT(a) }"
    graph = fitted(load(write_onnx(tmp_path / "m.onnx", text, 18), Options()), "8.2.1")
    assert [node.op_type for node in graph.proto.graph.node] == ["Relu", "LReLU_TRT"]


def test_a_softmax_on_no_axis_is_not_lowered(tmp_path):
    text = "(float[2,3] x) => (float[2,3] y) { y = Softmax<axis=9>(x) }"
    with pytest.raises(Blocked, match="no axis 9"):
        fitted(load(write_onnx(tmp_path / "m.onnx", text), Options()), "7.1.3")
