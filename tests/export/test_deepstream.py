from configparser import ConfigParser

import pytest

from orchestrator import Blocked, InputError, export_engines
from orchestrator.heads import head_of_preset
from tests.support.exports import CLASSIFIER, DETR, PICTURE, export_one, write_engine


class Exported:
    def __init__(self, folder, **engine):
        result = export_one(folder, "deepstream", **engine)
        self.folder = result.folder
        self.files, self.warnings = result.files, " ".join(result.warnings)
        self.groups = ConfigParser(interpolation=None)
        self.groups.read(result.folder / "nvinfer.txt")
        self.properties = dict(self.groups["property"])
        self.labels = (result.folder / self.properties["labelfile-path"]).read_text()

    @property
    def header(self):
        return (self.folder / "model.h").read_text()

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


def test_yolox_is_padded_on_the_right_and_at_the_bottom(tmp_path):
    exported = Exported(tmp_path, outputs={"y": (1, 126, 85)}, **preset("yolox"))
    keys = "parse-bbox-func-name maintain-aspect-ratio symmetric-padding model-color-format"
    assert exported.values(keys) == ["parse_yolox", "1", None, "1"]
    assert "expects grey 114" in exported.warnings


@pytest.mark.parametrize(
    ("layout", "shape"), [("segment", (1, 4 + 2 + 8, 126)), ("end_to_end_segment", (1, 300, 6 + 8))]
)
def test_a_segmenter_has_a_mask_parser_and_no_clustering(tmp_path, layout, shape):
    outputs = {"planes": (1, 8, 16, 24), "rows": shape}
    exported = Exported(tmp_path, outputs=outputs, layout=layout, classes=None, names="a\nb")
    keys = "network-type cluster-mode output-instance-mask segmentation-threshold"
    assert exported.values(keys) == ["3", "4", "1", "0.5"]
    keys = "parse-bbox-instance-mask-func-name parse-bbox-func-name num-detected-classes"
    assert exported.values(keys) == [f"parse_{layout}", None, "2"]
    assert 'kOutputs = {"rows", "planes"}' in exported.header
    assert f"kMaxMasks = {exported.groups['class-attrs-all']['topk']};" in exported.header


def test_a_detr_has_its_outputs_in_order_and_its_size_input(tmp_path):
    exported = Exported(tmp_path, **DETR)
    assert exported.values("parse-bbox-func-name cluster-mode") == ["parse_detr_decoded", "4"]
    assert 'kOutputs = {"boxes", "scores", "labels"}' in exported.header
    assert '{"orig_target_sizes", {96.0, 64.0}}' in exported.header


@pytest.mark.parametrize(
    "engine",
    [
        {"inputs": PICTURE | {"gain": (1, 1)}, "constants": {"gain": [2]}},
        {"plugins": {"libmine.so": b"code"}},
    ],
)
def test_a_classifier_gets_the_library_for_its_constants_or_plugins(tmp_path, engine):
    exported = Exported(tmp_path, **CLASSIFIER, **engine)
    assert exported.values("custom-lib-path parse-bbox-func-name") == ["libparser.so", None]
    assert "Makefile" in exported.files


def test_an_ultralytics_classifier_only_scales_its_pixels(tmp_path):
    exported = Exported(tmp_path, outputs={"y": (1, 3)}, **preset("yolo-cls"))
    keys = "network-type net-scale-factor offsets maintain-aspect-ratio"
    assert exported.values(keys) == ["1", str(1 / 255), "0.0;0.0;0.0", "0"]
    assert "expects its centre" in exported.warnings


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
        ({"preprocessing": None}, "how an image becomes"),
        ({"layout": None}, "what its outputs mean"),
        ({"classes": None}, "how many classes"),
        ({"preprocessing": {"scale": [1, 1, 2]}}, "one positive scale"),
        ({"preprocessing": {"scale": 0}}, "one positive scale"),
        ({"preprocessing": {"axes": "nhwc"}, "tensorrt": "7.1.3"}, "channels last"),
        ({"inputs": {"x": (1, 3, -1, -1)}}, "any size"),
        ({"inputs": {"x": (1, 4, 8, 8)}}, "a float32 image"),
        ({"inputs": {"x": (1, 3, 8, 8), "z": (1, 2)}}, "constants to any others"),
        (DETR | {"inputs": {"orig_target_sizes": (1, 2), **PICTURE}}, "image to the first input"),
        (DETR | {"inputs": PICTURE | {"orig_target_sizes": (2,)}}, "cannot fill orig_target"),
        (DETR | {"inputs": PICTURE | {"orig_target_sizes": ()}}, "cannot fill orig_target"),
        (DETR | {"inputs": PICTURE | {"orig_target_sizes": (1, -1)}}, "cannot fill orig_target"),
        (DETR | {"dtypes": {"orig_target_sizes": "bool"}}, "cannot fill orig_target"),
        (DETR | {"dtypes": {"scores": "float16"}}, "float32 outputs"),
        ({"layout": "end_to_end", "outputs": {"y": (1, -1, 6)}}, "fixed shapes"),
        ({"layout": "segment", "outputs": {"y": (1, 39, 126)}}, "segment layout"),
        ({"inputs": {"x": (2048, 3, 8, 8)}}, "limit is 1024"),
        ({"dtypes": {"image": "float16"}}, "a float32 image"),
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


@pytest.mark.parametrize("layout", ["pose", "oriented", "end_to_end_pose", "end_to_end_oriented"])
def test_a_head_with_no_parser_is_blocked_by_name(tmp_path, layout):
    with pytest.raises(Blocked, match=f"no parser for the {layout} layout") as caught:
        Exported(tmp_path, layout=layout, inputs={"x": (1, 3, -1, -1)})
    assert "--format triton" in caught.value.remedy


def earlier(largest_height=64):
    """As the first version recorded a dynamic batch: with the file's other dynamic axes open."""
    profile = [[1, 3, 64, 96], [1, 3, 64, 96], [4, 3, largest_height, 96]]
    return {"inputs": {"x": (-1, 3, -1, -1)}, "settings": {"shape": {"x": profile}}}


def test_an_axis_that_the_profile_fixes_is_fixed(tmp_path):
    engine = {"outputs": {"y": (-1, 84, -1)}, **preset("yolov8")}
    exported = Exported(tmp_path, **earlier(), **engine)
    assert exported.values("batch-size num-detected-classes") == ["4", "80"]
    with pytest.raises(Blocked, match="any size"):
        Exported(tmp_path, **earlier(128), **engine)


@pytest.mark.parametrize(("layout", "shape"), [("yolov8", (-1, -1, -1)), ("rtdetr", (-1, -1, 6))])
def test_an_earlier_engine_whose_outputs_are_unknown_must_be_rebuilt(tmp_path, layout, shape):
    with pytest.raises(Blocked, match="fixed shapes") as caught:
        Exported(tmp_path, **earlier(), outputs={"y": shape}, layout=layout)
    assert "--force" in caught.value.remedy


def test_two_builds_of_one_name_are_refused(tmp_path):
    engines = [write_engine(tmp_path / cc / "net.trt", capability=cc) for cc in ("7.2", "8.7")]
    with pytest.raises(InputError, match="nvinfer takes one"):
        export_engines(engines, "deepstream", tmp_path / "out")
