import shutil
import subprocess
import sys

import numpy as np
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.caffe.model import find, load
from orchestrator.graph.reference import Reference
from orchestrator.options import ModelOptions, Options
from tests.support.caffe import declare_input, layer, write_caffe, write_googlenet
from tests.support.caffe_layers import LAYERS, SHAPE, opencv_output
from tests.support.data import DATA, ROOT, needs_data


def mtcnn(variant="relu", **options):
    return find("mtcnn", [DATA / "caffe" / f"mtcnn_{variant}"], ModelOptions(**options))


def route_of(model, tensorrt, route=None):
    return model.route(capabilities_of(tensorrt), Options(route=route))


@needs_data
@pytest.mark.parametrize("variant", ["relu", "prelu"])
@pytest.mark.parametrize("tensorrt", ["5.1.6", "7.1.3", "10.3.0"])
def test_the_trained_mtcnn_nets_give_the_reference_outputs(variant, tensorrt):
    expected = np.load(DATA / "expected" / "mtcnn.npz")
    compared = set()
    for model in mtcnn(variant, size="67x51"):
        pixels = expected[f"{model.name}.input_uint8"].astype(np.float32)
        feed = {"data": (pixels - model.preprocessing.mean) * model.preprocessing.scale}
        for name, values in Reference(model.graph(route_of(model, tensorrt, "onnx")))(feed).items():
            compared.add(key := f"{model.name}.{variant}.{name}")
            np.testing.assert_allclose(values.squeeze(), expected[key].squeeze(), 0, 1e-4)
    assert compared == {key for key in expected if f".{variant}." in key}


@needs_data
@pytest.mark.parametrize("variant", ["relu", "prelu"])
def test_mtcnn_has_the_names_shapes_and_batches_that_programs_expect(variant):
    def summary(model):
        graph = model.reference()
        tensors = [(spec.name, spec.shape[1:]) for spec in graph.inputs + graph.outputs]
        return model.engine.file_name(), model.settings["batch"], *tensors

    pnet, rnet, onet = mtcnn(variant)

    face, box, points = ("prob1", (2, 1, 1)), (4, 1, 1), ("conv6-3", (10, 1, 1))
    maps = ("prob1", (2, 350, 187)), ("conv4-2", (4, 350, 187))
    assert summary(pnet) == ("det1.engine", 1, ("data", (3, 710, 384)), *maps)
    assert summary(rnet) == ("det2.engine", 256, ("data", (3, 24, 24)), face, ("conv5-2", box))
    assert summary(onet) == (
        "det3.engine",
        64,
        ("data", (3, 48, 48)),
        face,
        ("conv6-2", box),
        points,
    )
    assert pnet.profile == {}
    assert [shape[0] for shape in rnet.profile["data"]] == [1, 256, 256]


@needs_data
def test_only_the_original_pnet_warns_that_it_is_transposed():
    models = mtcnn("prelu") + mtcnn("relu")
    warnings = ["".join(route_of(model, "7.1.3").warnings) for model in models]
    assert "transposed" in warnings[0]
    assert not any(warnings[1:])


@needs_data
def test_a_member_of_mtcnn_loads_by_path():
    model = load(DATA / "caffe" / "mtcnn_relu" / "det2_relu.prototxt", ModelOptions())
    assert model.settings == mtcnn()[1].settings
    assert model.engine.file_name() == "det2.engine"


@needs_data
def test_mtcnn_is_found_whole_or_not_at_all(tmp_path):
    ignored = shutil.ignore_patterns("det3_relu.caffemodel")
    folder = shutil.copytree(DATA / "caffe" / "mtcnn_relu", tmp_path / "mtcnn", ignore=ignored)
    folder.chmod(0o755)
    with pytest.raises(InputError, match=r"det3_relu\.caffemodel does not exist"):
        find("mtcnn", [tmp_path], ModelOptions())


@needs_data
def test_googlenet_matches_opencv(tmp_path):
    prototxt = write_googlenet(tmp_path)
    (model,) = find("googlenet", [tmp_path], ModelOptions())
    pictures = np.random.default_rng(0).uniform(-120, 150, (1, 3, 224, 224)).astype(np.float32)
    expected = opencv_output(prototxt, pictures)
    run = Reference(model.reference())

    np.testing.assert_allclose(run({"data": pictures})["prob"][..., 0, 0], expected, rtol=1e-4)

    mirrored = run({"data": pictures[..., ::-1].copy()})["prob"][..., 0, 0]
    assert np.abs(mirrored / expected - 1).max() > 1e-2
    assert (model.name, model.engine.file_name()) == ("googlenet", "deploy.engine")
    assert (model.layout, model.preprocessing.color) == ("classes", "bgr")


def test_size_and_batch_replace_the_prototxts(tmp_path):
    prototxt = write_caffe(tmp_path, declare_input(10, 3, 8, 8) + layer("ReLU"))
    assert load(prototxt, ModelOptions()).settings == {"size": "8", "batch": 10}
    graph = load(prototxt, ModelOptions(size="6x4", batch=1)).reference()
    assert graph.outputs[0].shape == (1, 3, 4, 6)
    with pytest.raises(InputError, match="smaller --batch"):
        load(prototxt, ModelOptions(size="4096", batch=4096))


@pytest.mark.parametrize(
    ("tensorrt", "asked", "taken", "warns"),
    [
        ("5.1.6", None, "native", False),
        ("8.6.1", None, "native", False),
        ("6.0.1", "onnx", "onnx", False),
        ("8.6.1", "onnx", "onnx", True),
        ("10.0.1", None, "onnx", True),
    ],
)
def test_the_route_is_native_while_the_parser_exists(tmp_path, tensorrt, asked, taken, warns):
    model = load(write_caffe(tmp_path, declare_input(*SHAPE) + layer("ReLU")), ModelOptions())
    route = route_of(model, tensorrt, asked)
    assert (route.name, "batch axis" in "".join(route.warnings)) == (taken, warns)


DILATED = layer("Deconvolution", "convolution_param { num_output: 2 kernel_size: 2 dilation: 2 }")


@pytest.mark.parametrize(
    ("text", "tensorrt", "route", "message"),
    [
        (LAYERS["prelu"], "5.1.6", None, r"PReLU.*:2\).*\nUse --route onnx, or --generation trt8"),
        (LAYERS["slice"], "8.5.2", None, r"a Slice.*\nUse --route onnx\.$"),
        (LAYERS["weighted sum"], "8.5.2", None, "coefficients"),
        (LAYERS["inner product axis"], "8.5.2", None, "`axis` or `transpose`"),
        (LAYERS["squeeze and excite"], "8.5.2", None, "a Scale"),
        (LAYERS["scale by row"], "8.5.2", None, "a Scale"),
        (LAYERS["sum"], "10.3.0", "native", "no Caffe parser.*\nUse --route onnx"),
        (DILATED, "6.0.1", None, "dilated.*\nUse --route onnx with --generation trt8"),
        (DILATED, "6.0.1", "onnx", "ONNX parser.*\nUse --generation trt8"),
    ],
)
def test_a_blocked_pairing_names_one_that_works(tmp_path, text, tensorrt, route, message):
    model = load(write_caffe(tmp_path, declare_input(*SHAPE) + text), ModelOptions())
    with pytest.raises(Blocked, match=message):
        route_of(model, tensorrt, route)


def test_weights_under_another_name_are_suggested(tmp_path):
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + layer("PReLU"))
    weights = prototxt.with_suffix(".caffemodel").rename(tmp_path / "iter_100.caffemodel")
    with pytest.raises(InputError, match=r"--weights, such as .*iter_100"):
        load(prototxt, ModelOptions())
    assert load(prototxt, ModelOptions(weights=weights)).files["weights"] == weights


def test_finding_and_loading_import_no_heavy_library(tmp_path):
    script = """
import sys, pathlib
from orchestrator.formats.caffe import model as caffe
from orchestrator.formats.modnet import model as modnet
from orchestrator.options import ModelOptions
assert caffe.find("other", [], ModelOptions()) == modnet.find("other", [], ModelOptions()) == []
caffe.load(pathlib.Path(sys.argv[1]), ModelOptions())
assert not {"numpy", "onnx", "cv2", "google.protobuf"} & set(sys.modules)
"""
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + layer("PReLU"))
    subprocess.run([sys.executable, "-c", script, prototxt], cwd=ROOT, check=True)
