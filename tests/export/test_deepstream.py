from configparser import ConfigParser

import pytest

from orchestrator import Blocked, InputError, export_engines
from orchestrator.heads import head_of_preset
from orchestrator.heads.darknet import DarknetHead
from tests.support.exports import CLASSIFIER, export_one, write_engine


class Exported:
    def __init__(self, folder, **engine):
        result = export_one(folder, "deepstream", **engine)
        self.files, self.warnings = result.files, " ".join(result.warnings)
        self.groups = ConfigParser(interpolation=None)
        self.groups.read(result.folder / "nvinfer.txt")
        self.properties = dict(self.groups["property"])
        self.labels = (result.folder / self.properties["labelfile-path"]).read_text()

    def values(self, keys):
        return [self.properties.get(key) for key in keys.split()]


def preset(name):
    head = head_of_preset(name)
    preprocessing, layout = head.presets[name], head.layout
    return {"preprocessing": preprocessing.model_dump(), "layout": layout, "classes": None}


def test_a_darknet_detector(tmp_path):
    exported = Exported(tmp_path)
    assert exported.properties == {
        "gie-unique-id": "1",
        "process-mode": "1",
        "model-engine-file": "model.engine",
        "labelfile-path": "labels.txt",
        "network-mode": "2",
        "batch-size": "1",
        "model-color-format": "0",
        "net-scale-factor": "0.00392156862745098",
        "offsets": "0.0;0.0;0.0",
        "scaling-filter": "1",
        "maintain-aspect-ratio": "0",
        "network-type": "0",
        "num-detected-classes": "3",
        "custom-lib-path": "libparser.so",
        "parse-bbox-func-name": "parse_darknet",
        "cluster-mode": "2",
    }
    clustering = {"pre-cluster-threshold": "0.3", "nms-iou-threshold": "0.5", "topk": "300"}
    assert dict(exported.groups["class-attrs-all"]) == clustering
    assert (exported.labels, exported.warnings) == ("0\n1\n2\n", "")
    assert "model.engine" in exported.files


@pytest.mark.parametrize(("name", "shape"), [("yolov5", (1, 378, 85)), ("yolov8", (1, 84, 126))])
def test_ultralytics_models_are_letterboxed(tmp_path, name, shape):
    exported = Exported(tmp_path, outputs={"head": (1, 3, 8, 8, 85), "y": shape}, **preset(name))
    keys = "parse-bbox-func-name num-detected-classes maintain-aspect-ratio symmetric-padding"
    assert exported.values(keys) == [f"parse_{name}", "80", "1", "1"]
    assert "pads with black" in exported.warnings


def test_ssd_has_a_background_class_and_no_second_nms(tmp_path):
    exported = Exported(
        tmp_path,
        inputs={"Input": (3, 300, 300)},
        outputs={"NMS": (1, 100, 7), "NMS_1": (1, 1, 1)},
        implicit_batch=1,
        layout="ssd",
        names="cat\ndog\n",
    )
    assert exported.values("cluster-mode num-detected-classes") == ["4", "3"]
    assert exported.labels == "background\ncat\ndog\n"


def test_a_classifier_has_one_line_of_labels_and_no_parser(tmp_path):
    bgr = {"color": "bgr", "mean": [104, 117, 123]}
    exported = Exported(tmp_path, **CLASSIFIER, preprocessing=bgr, class_names=["a", "b c", "d"])
    keys = "network-type model-color-format offsets net-scale-factor custom-lib-path"
    assert exported.values(keys) == ["1", "1", "104.0;117.0;123.0", "1.0", None]
    assert exported.labels == "a;b c;d\n"
    assert "Makefile" not in exported.files


def test_imagenets_scales_and_crop_are_explained(tmp_path):
    exported = Exported(tmp_path, outputs={"logits": (1, 1000)}, **preset("imagenet"))
    assert float(exported.properties["net-scale-factor"]) == pytest.approx(1 / 57.625, rel=1e-4)
    assert "up to 1.3% off" in exported.warnings
    assert "expects its centre" in exported.warnings


DYNAMIC = {"inputs": {"x": (-1, 3, 8, 8)}, "outputs": {"y": (-1, 70)}}


@pytest.mark.parametrize(
    ("engine", "keys", "expected"),
    [
        ({"build": {"precision": "fp32"}}, "network-mode enable-dla", ["0", None]),
        ({"build": {"precision": "int8"}}, "network-mode", ["1"]),
        ({"build": {"dla_core": 0}}, "enable-dla use-dla-core", ["1", "0"]),
        ({"inputs": {"x": (4, 3, 8, 8)}}, "batch-size", ["4"]),
        ({**DYNAMIC, "settings": {"shape": {"x": [[1], [2], [8]]}}}, "batch-size", ["8"]),
        ({**DYNAMIC, "settings": {"batch": 4096}}, "batch-size", ["1024"]),
        ({"inputs": {"x": (1, 1, 8, 8)}}, "model-color-format offsets", ["2", "0.0"]),
        (
            {"inputs": {"x": (1, 64, 96, 3)}, "preprocessing": {"axes": "nhwc"}},
            "network-input-order infer-dims",
            ["1", "3;64;96"],
        ),
    ],
)
def test_properties_follow_the_manifest(tmp_path, engine, keys, expected):
    assert Exported(tmp_path, **engine).values(keys) == expected


def test_no_name_shifts_the_labels_after_it(tmp_path):
    exported = Exported(tmp_path, names="\ufeffcafé; bar\r\n\r\ndog\r\n", class_names=list("abc"))
    assert exported.labels == "café, bar\n1\ndog\n"
    assert "semicolons" in exported.warnings


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"tensorrt": "6.0.1"}, "older than DeepStream 5"),
        ({"preprocessing": None}, "how a picture becomes"),
        ({"layout": None}, "what its outputs mean"),
        ({"classes": None}, "how many classes"),
        ({"preprocessing": {"scale": [1, 1, 2]}}, "one positive scale"),
        ({"preprocessing": {"scale": 0}}, "one positive scale"),
        ({"preprocessing": {"axes": "nhwc"}, "tensorrt": "7.1.3"}, "channels last"),
        ({"inputs": {"x": (1, 3, -1, -1)}}, "any size"),
        ({"inputs": {"x": (1, 4, 8, 8)}}, "one float32 picture"),
        ({"inputs": {"x": (1, 3, 8, 8), "z": (1, 2)}}, "one float32 picture"),
        ({"inputs": {"x": (2048, 3, 8, 8)}}, "limit is 1024"),
        ({"dtypes": {"image": "float16"}}, "one float32 picture"),
        ({"dtypes": {"detections": "float16"}}, "float32 output"),
        ({"outputs": {"y": (1, 10)}}, "darknet layout"),
        ({"outputs": {"y": (1, 70), "z": (1, -1)}}, "fixed shapes"),
        ({**CLASSIFIER, "outputs": {"y": (1, 1, 1, 10)}}, "classes layout"),
    ],
)
def test_an_engine_that_nvinfer_cannot_use_is_blocked(tmp_path, engine, cause):
    with pytest.raises(Blocked, match=cause) as caught:
        Exported(tmp_path, **engine)
    assert caught.value.remedy
    assert not (tmp_path / "out").exists()


def test_a_head_with_no_parser_is_blocked(tmp_path, monkeypatch):
    monkeypatch.setattr(DarknetHead, "deepstream_parser", None)
    with pytest.raises(Blocked, match="no parser for the darknet layout"):
        Exported(tmp_path)


def test_two_builds_of_one_name_are_refused(tmp_path):
    engines = [write_engine(tmp_path / cc / "net.trt", capability=cc) for cc in ("7.2", "8.7")]
    with pytest.raises(InputError, match="nvinfer takes one"):
        export_engines(engines, "deepstream", tmp_path / "out")
