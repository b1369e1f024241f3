"""What a file says about itself, and how flags override it."""

from pathlib import Path

import onnx
import pytest

import orchestrator
from orchestrator.config.load import Config
from orchestrator.formats.lookup import find_models
from orchestrator.formats.onnx import metadata
from orchestrator.formats.onnx.model import load
from orchestrator.options import Options
from orchestrator.verification.verifier import Verifier
from tests.support.cli import orchestrate
from tests.support.data import DATA, needs_data
from tests.support.detectors import NAMES, write_detector
from tests.support.onnx_models import edit_onnx, write_classifier, write_onnx
from tests.support.requirements import require_rtx
from tests.support.shapes import shapes_pictures

CLASSIFIER = {"stride": "1", "task": "classify", "imgsz": "[48, 64]", "names": str([*"abcdefghij"])}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def annotated(path, **entries):
    edit_onnx(path, lambda model: onnx.helper.set_model_props(model, entries))
    return path


def test_the_size_fills_dynamic_axes_unless_a_flag_does():
    path = annotated(write_classifier(Path("m.onnx")), **CLASSIFIER)
    model = load(path, Options())
    assert (model.layout, model.reference().inputs[0].shape) == ("classes", (1, 3, 48, 64))
    assert model.notes == (
        "read from the file: task classify, 10 classes (a, b, c, ...), size 64x48",
    )
    assert load(path, Options(size=32)).reference().inputs[0].shape == (1, 3, 32, 32)
    assert load(path, Options(shape="x=2x3x8x8")).reference().inputs[0].shape == (2, 3, 8, 8)


def test_flags_override_names_and_preprocessing():
    path = write_detector(Path("m.onnx"), "yolov8")
    Path("names").write_text("a\nb\nc\n")
    assert load(path, Options()).class_names(Options()) == NAMES
    options = Options(names="names", preprocessing={"color": "bgr"})
    model = load(path, options)
    assert (model.layout, model.class_names(options)) == ("yolov8", ("a", "b", "c"))
    assert (model.preprocessing.color, model.preprocessing.scale) == ("bgr", 1)


@pytest.mark.parametrize(
    ("layout", "entries", "options", "words"),
    [
        ("segment", {}, {"preset": "yolov8"}, "it is a segmenter.*the file says task segment"),
        ("segment", {"stride": None, "names": None}, {"preset": "yolov8"}, "segmenter.*yolo-seg"),
        ("pose", {}, {"preset": "yolov8"}, "9 classes for 3 names.*the file says task pose"),
        ("oriented", {}, {"layout": "yolov8"}, "4 classes for 3 names"),
        ("end_to_end", {}, {"preset": "yolov8"}, "has been through a TopK or NMS"),
        ("yolov8", {}, {"names": "two"}, "3 classes for 2 names.*leave out --names"),
        ("yolov8", {}, {"preset": "yolo-seg"}, "7 values for each of 640 boxes"),
        ("yolov8", {}, {"keypoints": "2x3"}, "not read as a pose model"),
        ("pose", {"kpt_shape": None}, {"preset": "yolo-pose"}, "--keypoints"),
        ("pose", {}, {"keypoints": "1x3"}, "6 classes for 3 names"),
        ("yolov5", {}, {"preset": "yolox"}, "not the cells of YOLOX's grids"),
        ("yolov5", {}, {"preset": "detr"}, "needs an output of boxes and one of logits"),
        ("detr_decoded", {}, {"constant": "orig_target_sizes=640,480"}, "the network's size"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(layout, entries, options, words):
    Path("two").write_text("a\nb\n")
    path = write_detector(Path("m.onnx"), layout, **entries)
    if options.get("preset") == "yolox":  # The network's own decode would mark it as decoded.
        edit_onnx(
            path,
            lambda m: [setattr(n, "op_type", "Abs") for n in m.graph.node if n.op_type == "Exp"],
        )
    with pytest.raises(orchestrator.InputError) as refusal:
        load(path, Options(**options))
    assert refusal.match("(?s)" + words)


def test_keypoints_that_only_their_values_betray_are_not_taken_for_scores():
    path = write_detector(Path("m.onnx"), "pose", stride=None, names=None)
    images = shapes_pictures(Path("images"), 1)
    with pytest.raises(orchestrator.InputError, match="gives a score of"):
        orchestrator.run(path, images, preset="yolov8")
    [image] = orchestrator.run(path, images, preset="yolo-pose", keypoints="2x3").images
    assert image.detections[0].keypoints.shape == (2, 3)


@pytest.mark.parametrize(
    ("entries", "words"),
    [({"task": "segment"}, "the file suggests the segment layout"), ({"task": "depth"}, "depth")],
)
def test_metadata_that_does_not_fit_the_graph_is_set_aside(entries, words):
    model = load(write_detector(Path("m.onnx"), "yolov8", **entries), Options())
    assert model.layout is None
    assert words in model.notes[0]
    assert "plain tensors" in model.notes[0]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("{0: 'a', 1: 'b\\n\\x1b[2J c'}", ("a", "b [2J c")),
        ('{"1": "b", "0": "a"}', ("a", "b")),
        ("['a', 7]", ("a", "7")),
        ("{0: 'a', 2: 'b'}", ()),
        ("open('x', 'w')", ()),
        ("[" * 10_000, ()),
    ],
    ids=range(6),
)
def test_names_are_data(text, names):
    assert metadata._names({"names": text}) == names
    assert not Path("x").exists()


def test_an_engine_from_before_metadata_was_read_stays_cached(monkeypatch):
    require_rtx()
    path = write_detector(Path("best.onnx"), "pose")
    with monkeypatch.context() as earlier:
        earlier.setattr(metadata, "read_metadata", lambda *_, **__: metadata.Metadata())
        [old] = orchestrator.build(path, "rtx")
    assert (old.status, old.manifest.model.layout) == ("built", None)
    shown = orchestrate("build", "-m", path, "-t", "rtx").stdout
    assert "best for rtx: cached\n  model         read from the file: task pose, 3 classes" in shown
    record = orchestrator.read_manifest("engines/rtx/best.engine.json").model
    assert (record.layout, record.class_names, record.keypoints) == ("pose", NAMES, (2, 3))
    assert [manifest.model for manifest in orchestrator.engines()] == [record]


def test_another_task_in_the_metadata_is_not_the_same_engine():
    require_rtx()
    path = write_detector(Path("best.onnx"), "yolov8")
    builds = []
    for entries in ({}, {"names": ["x", "y", "z"]}, {"task": "obb", "names": ["x", "y"]}):
        write_detector(path, "yolov8", **entries)
        builds += orchestrator.build(path, "rtx")
    assert [build.status for build in builds] == ["built", "cached", "built"]
    assert builds[1].manifest.model.class_names == ("x", "y", "z")


TWO_INPUTS = """(int64[1,2] {name}, float[1,3,8,16] images) => (float[1,2] y) {{
    mean = ReduceMean<axes=[1,2,3], keepdims=0>(images)
    zero = Sub(mean, mean)
    scale = Cast<to=1>({name})
    y = Add(scale, zero)
}}"""


@pytest.mark.parametrize(
    ("name", "constant", "fed"),
    [
        ("sizes", (), [16, 8]),
        ("im_shape", (), [8, 16]),
        ("sizes", "sizes=height,3", [8, 3]),
        ("sizes", {"sizes": 5}, [5, 5]),
    ],
)
def test_a_second_input_gets_a_constant_or_the_size(name, constant, fed):
    path = write_onnx(Path("m.onnx"), TWO_INPUTS.format(name=name))
    images, options = (
        shapes_pictures(Path("images"), 1),
        {"preprocessing": {}, "constant": constant},
    )
    [image] = orchestrator.run(path, images, **options).images
    assert image.outputs["y"].tolist() == fed
    generated, sample = Verifier(load(path, Options(**options)), images).expected
    assert generated["y"].tolist() == sample["y"].tolist() == [fed]


@pytest.mark.parametrize(
    ("constant", "words"),
    [
        ("size=1", "no input 'size'"),
        ("images=1", "takes the images"),
        ("sizes=1,2,3", "3 values do not fill"),
        ("sizes=0.5", "cannot hold"),
        ("sizes=wide", "Write numbers"),
    ],
)
def test_a_wrong_constant_is_refused_by_check(constant, words):
    path = write_onnx(Path("m.onnx"), TWO_INPUTS.format(name="sizes"))
    with pytest.raises(orchestrator.InputError, match=words):
        orchestrator.check(path, preprocessing={}, constant=constant)


def test_a_preset_settles_a_dynamic_channel_axis():
    path = write_classifier(Path("m.onnx"), "N,C,H,W")
    assert load(path, Options(preset="imagenet", size=32)).source.inputs[0].shape == (1, 3, 32, 32)
    with pytest.raises(orchestrator.InputError) as refusal:
        load(path, Options(size=32))
    assert "--size" not in refusal.value.remedy


def test_an_exporters_names_on_other_shapes_imply_nothing():
    text = """(float[1,3,5,5] input) => (float[1,15,5] dets, float[1,15] labels) {
        dets = Reshape(input, rows) labels = ReduceMax<axes=[2], keepdims=0>(dets) }"""
    model = load(write_onnx(Path("m.onnx"), text, rows=[1, 15, 5]), Options())
    assert (model.layout, model.preprocessing, model.notes) == (None, None, ())


def test_a_feature_map_beside_the_boxes_is_no_segmenter():
    text = """(float[1,3,28,28] x) => (float[1,7,336] y, float[1,3,28,28] features) {
        y = Reshape(x, columns) features = Relu(x) }"""
    path = write_onnx(Path("m.onnx"), text, columns=[1, 7, 336])
    assert load(path, Options(preset="yolov8")).classes == 3


def test_a_classifiers_names_may_leave_out_the_background():
    Path("names").write_text("\n".join("bcdefghij"))
    images, path = shapes_pictures(Path("images"), 1), write_classifier(Path("m.onnx"))
    [image] = orchestrator.run(path, images, preset="imagenet", size=32, names="names").images
    assert all(name == ["background", *"bcdefghij"][kind] for kind, name, _ in image.top_classes)


def test_boxes_in_pixels_are_not_taken_for_fractions():
    path = write_detector(Path("m.onnx"), "end_to_end")
    with pytest.raises(orchestrator.InputError, match="times its input's size"):
        orchestrator.run(path, shapes_pictures(Path("images"), 1), preset="rtdetr")


def test_a_stored_yolov8_preset_gives_way_to_the_files_task_and_keeps_its_engine(monkeypatch):
    require_rtx()
    write_detector(Path("m.onnx"), "pose")
    Path("orchestrate.toml").write_text('[models.people]\nsource = "m.onnx"\npreset = "yolov8"\n')
    with monkeypatch.context() as earlier:
        earlier.setattr(metadata, "read_metadata", lambda *_: metadata.Metadata())
        [old] = orchestrator.build("people", "rtx")
    [new] = orchestrator.build("people", "rtx")
    assert (old.manifest.model.layout, old.manifest.model.classes) == ("yolov8", 9)
    assert (new.status, new.manifest.model.layout, new.manifest.model.classes) == (
        "cached",
        "pose",
        3,
    )
    with pytest.raises(orchestrator.InputError, match="9 classes for 3 names"):
        orchestrator.build("people", "rtx", preset="yolov8")
    deployed = find_models("m.onnx", Options(preset="yolov8"), Config(), stored=True)
    assert deployed.models[0].layout == "pose"


@needs_data
def test_the_reported_model_with_two_inputs():
    path, images = DATA / "onnx-cases" / "two_inputs.onnx", shapes_pictures(Path("images"), 1)
    sized, declared = (
        orchestrator.run(path, images, preprocessing={}, constant=each).images[0].outputs["boxes"]
        for each in ((), "sizes=64,16")
    )
    assert declared / sized == pytest.approx([2, 0.5])
