"""Every config is parsed with Triton's own schema."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
from google.protobuf import text_format

from orchestrator import Blocked, InputError, export_engines, read_manifest
from orchestrator.files import sha256_of
from tests.support.exports import CLASSIFIER, DETR, export_one, write_engine
from tests.support.requirements import require


@pytest.fixture(scope="module")
def schema():
    package = find_spec("tritonclient")
    require(package, "Triton's schema: pip install --no-deps tritonclient")
    # Importing the subpackage would need gRPC.
    return runpy.run_path(Path(package.origin).parent / "grpc" / "model_config_pb2.py")


@pytest.fixture
def parse(schema):
    return lambda folder: text_format.Parse(
        (folder / "config.pbtxt").read_text(), schema["ModelConfig"]()
    )


@pytest.fixture
def config_of(parse, tmp_path):
    return lambda **engine: parse(export_one(tmp_path, "triton", **engine).folder)


def profile(smallest, largest):
    return {"shape": {"x": [[smallest, 3, 8], [smallest, 3, 8], [largest, 3, 16]]}}


@pytest.mark.parametrize(
    ("taken", "given", "engine", "expected"),
    [
        ((1, 3, 8), (1, 5), {}, (0, [1, 3, 8], [1, 5])),
        ((4, 3, 8), (4, 5), {}, (0, [4, 3, 8], [4, 5])),
        ((-1, 3, -1), (-1, 5), {"settings": profile(1, 8)}, (8, [3, -1], [5])),
        ((-1, 3, 8), (-1, 5), {"settings": profile(2, 8)}, (0, [-1, 3, 8], [-1, 5])),
        ((-1, 3, 8), (7, 5), {"settings": profile(1, 8)}, (0, [-1, 3, 8], [7, 5])),
        ((-1, 3, 8), (-1, 5), {"settings": {"batch": 64}}, (64, [3, 8], [5])),
        ((3, 8, 8), (5, 1, 1), {"implicit_batch": 256}, (256, [3, 8, 8], [5, 1, 1])),
        ((3, 8, 8), (5, 1, 1), {"implicit_batch": 1}, (1, [3, 8, 8], [5, 1, 1])),
    ],
)
def test_batches_and_dimensions(config_of, taken, given, engine, expected):
    config = config_of(inputs={"x": taken}, outputs={"y": given}, **engine)
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == expected
    assert config.HasField("dynamic_batching") == (expected[0] > 1)
    assert (config.name, config.platform) == ("net", "tensorrt_plan")
    assert not config.instance_group


def test_one_number_for_each_item_is_reshaped(config_of):
    config = config_of(inputs={"x": (-1, 3, 8)}, outputs={"y": (-1,)}, settings=profile(1, 4))
    (output,) = config.output
    assert (output.dims, output.HasField("reshape"), output.reshape.shape) == ([1], True, [])


def test_data_types(config_of, schema):
    types = ["float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"]
    config = config_of(outputs=dict.fromkeys(types, (1,)), dtypes={name: name for name in types})
    found = [schema["DataType"].Name(output.data_type)[5:] for output in config.output]
    assert found == ["FP32", "FP16", "BF16", "INT8", "UINT8", "INT32", "INT64", "BOOL"]


@pytest.mark.parametrize(
    ("engine", "cause"),
    [({"dtypes": {"image": "fp8"}}, "is fp8"), ({"outputs": {"y": ()}}, "is a scalar")],
)
def test_tensors_that_triton_cannot_serve_are_blocked(config_of, engine, cause):
    with pytest.raises(Blocked, match=cause):
        config_of(**engine)


def test_names_stay_text(config_of):
    name = 'é"\n} max_batch_size: 9 #\\1'
    config = config_of(file=f"{name}.trt", inputs={name: (1, 3)})
    assert (config.name, config.input[0].name, config.max_batch_size) == (name, name, 0)


@pytest.mark.parametrize("core", [0, 1])
def test_a_dla_engine_gets_its_core(config_of, core):
    (group,) = config_of(build={"dla_core": core}).instance_group
    (device,) = group.secondary_devices
    assert (group.kind, device.kind, device.device_id) == (group.KIND_GPU, device.KIND_NVDLA, core)


def test_only_a_classifiers_output_is_labelled(config_of, tmp_path):
    config = config_of(**CLASSIFIER, class_names=["cat", "a;b", "dog"])
    assert (tmp_path / "out/net" / config.output[0].label_filename).read_text() == "cat\na;b\ndog\n"
    assert not config_of().output[0].label_filename


def test_a_config_names_no_labels_file_that_is_missing(config_of):
    assert not config_of(**CLASSIFIER | {"outputs": {"y": (1, -1)}}).output[0].label_filename


@pytest.mark.parametrize(
    ("layout", "outputs", "keypoints"),
    [
        ("segment", {"planes": (1, 8, 16, 24), "y": (1, 4 + 2 + 8, 126)}, None),
        ("pose", {"y": (1, 4 + 2 + 5 * 3, 126)}, (5, 3)),
        ("oriented", {"y": (1, 4 + 2 + 1, 126)}, None),
        ("yolox", {"y": (1, 126, 5 + 2)}, None),
        ("rtdetr_scores", {"y": (1, 300, 4 + 2)}, None),
        ("detr", {"logits": (1, 100, 2 + 1), "boxes": (1, 100, 4)}, None),
        ("detr_sigmoid", {"logits": (1, 100, 2), "boxes": (1, 100, 4)}, None),
    ],
)
def test_only_classes_get_labels(config_of, tmp_path, layout, outputs, keypoints):
    config = config_of(layout=layout, outputs=outputs, keypoints=keypoints, classes=None)
    assert {output.name: tuple(output.dims) for output in config.output} == outputs
    assert (tmp_path / "out/net/labels.txt").read_text() == "0\n1\n"


def test_a_second_input_is_batched_and_its_values_are_given(parse, schema, tmp_path):
    batched = {k: {n: (-1, *s[1:]) for n, s in DETR[k].items()} for k in ("inputs", "outputs")}
    result = export_one(tmp_path, "triton", **DETR | batched, settings={"batch": 4})
    config = parse(result.folder)
    tensors = {t.name: (t.data_type, t.dims) for t in (*config.input, *config.output)}
    assert config.max_batch_size == 4
    assert tensors["orig_target_sizes"] == (schema["TYPE_INT64"], [2])
    assert tensors["labels"] == (schema["TYPE_INT64"], [300])
    assert "Send 'orig_target_sizes' as [96, 64] for each image." in result.next_steps
    assert "# Send it as [96, 64] for each image." in (result.folder / "config.pbtxt").read_text()


def test_the_plan_keeps_its_manifest_and_plugin(tmp_path):
    result = export_one(tmp_path, "triton", plugins={"libyolo_layer.so": b"code"})
    manifest = read_manifest(result.folder / "1/model.plan.json")
    hashes = {file.file: file.sha256 for file in manifest.delivered}
    names = ("model.plan", "libyolo_layer.so")
    assert hashes == {name: sha256_of(result.folder / "1" / name) for name in names}
    assert "LD_PRELOAD naming 1/libyolo_layer.so" in result.next_steps[-1]


def test_builds_for_several_gpus_become_one_model(parse, tmp_path):
    engines = {cc: write_engine(tmp_path / cc / "net.trt", capability=cc) for cc in ("7.5", "8.6")}
    twin = write_engine(tmp_path / "twin/net.trt", capability="7.5")
    (result,) = export_engines([*engines.values(), twin], "triton", tmp_path / "out")
    plans = parse(result.folder).cc_model_filenames
    assert {cc: (result.folder / "1" / name).read_bytes() for cc, name in plans.items()} == {
        cc: path.read_bytes() for cc, path in engines.items()
    }


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"tensorrt": "8.6.1"}, "TensorRT version"),
        ({"inputs": {"image": (1, 3, 32, 32)}}, "tensors"),
        ({"plugins": {"libyolo_layer.so": b"code"}}, "plugin"),
        ({"files": {"cfg": {"path": "p", "sha256": "0" * 64, "size": 1}}}, "model files"),
        ({"capability": "7.2", "build": {"precision": "fp32"}}, "same compute capability"),
    ],
)
def test_builds_that_cannot_share_a_config_are_refused(tmp_path, other, cause):
    first = write_engine(tmp_path / "a/net.trt")
    second = write_engine(tmp_path / "b/net.trt", **{"capability": "8.7", **other})
    with pytest.raises(InputError, match=cause):
        export_engines([first, second], "triton", tmp_path / "out")
