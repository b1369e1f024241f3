"""Labels as the gate reads them, shown by the mAP of a model that finds every shape."""

import json

import numpy as np
import pytest

from orchestrator.data.categories import ModelClasses
from orchestrator.data.labels import read_labels
from orchestrator.errors import InputError
from orchestrator.events import SILENT
from orchestrator.files import sha256_of
from orchestrator.formats.onnx.model import load
from orchestrator.graph.reference import Reference
from orchestrator.heads import head_for
from orchestrator.options import Options
from orchestrator.quantisation.dataset import read_dataset
from tests.support.onnx_models import write_yolov8
from tests.support.shapes import SHAPES_CFG, shapes_model, shapes_pictures

NAMES = SHAPES_CFG.with_suffix(".names")


@pytest.fixture
def folder(tmp_path):
    return shapes_pictures(tmp_path / "labelled", 6)


def write_coco(folder, ids, names):
    """The folder's labels as COCO: `ids` are the classes' categories, and `names` go by id."""
    images, annotations = [], []
    for number, path in enumerate(sorted(folder.glob("*.txt"))):
        images.append({"id": number, "file_name": f"{path.stem}.png", "width": 1, "height": 1})
        for kind, x, y, width, height in np.loadtxt(path, ndmin=2):
            box = [x - width / 2, y - height / 2, width, height]
            annotations.append({"image_id": number, "category_id": ids[int(kind)], "bbox": box})
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    document = {"images": images, "categories": categories, "annotations": annotations}
    (path := folder / "coco.json").write_text(json.dumps(document))
    return path


def measure(folder, labels, **options):
    model, options = shapes_model(), Options(samples=folder, labels=labels, **options)
    data = read_dataset(model, model.reference(), options, sha256_of, SILENT)
    outputs = list(data.batcher.run(Reference(model.reference()), data.validation))
    return data.accuracy(data.validation, outputs, outputs), data.warnings


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        ([2, 1, 0], ["Triangle", "Square", "Circle"]),
        ([3, 2, 1], ["all", "triangle", "square", "circle"]),
    ],
    ids=["letter case", "unused category"],
)
def test_coco_names_give_the_true_map(folder, ids, names):
    """In the order of the ids, only the squares are right, and mAP reads 33."""
    accuracy, warnings = measure(folder, write_coco(folder, ids, names), names=NAMES)
    assert (accuracy.fp32, warnings) == (100, [])


def test_names_come_from_the_model(folder, monkeypatch):
    own = ("circle", "square", "triangle")
    monkeypatch.setattr(type(shapes_model()), "class_names", lambda *_: own)
    accuracy, warnings = measure(folder, write_coco(folder, [2, 1, 0], own[::-1]))
    assert (accuracy.fp32, warnings) == (100, [])


def test_without_names_the_guess_is_shown(folder):
    labels = write_coco(folder, [3, 2, 1], ["all", "triangle", "square", "circle"])
    accuracy, [warning] = measure(folder, labels)
    assert round(accuracy.fp32) == 33
    assert warning.startswith(f"{labels}: ")
    assert "'triangle' is class 0, 'square' is class 1, 'circle' is class 2" in warning


def test_classes_beyond_the_models_are_refused(folder):
    for path in folder.glob("*.txt"):
        path.write_text(path.read_text() + "3 0.5 0.5 0.1 0.1\n")
    with pytest.raises(InputError, match="of class 3, but the last class of shapes is 2"):
        measure(folder, folder)


def test_an_onnx_models_classes_are_counted_from_its_output(folder, tmp_path):
    model = load(write_yolov8(tmp_path / "three.onnx"), Options(preset="yolov8"))
    options = Options(samples=folder, labels=write_coco(folder, [1, 2, 3], "abcd"))
    labels = json.loads(options.labels.read_text())
    labels["annotations"][0]["category_id"] = 0
    options.labels.write_text(json.dumps(labels))
    with pytest.raises(InputError, match="of class 3, but the last class of three is 2"):
        read_dataset(model, model.reference(), options, sha256_of, SILENT)


def test_wrong_labels_are_found_among_many_empty_ones(folder, monkeypatch):
    monkeypatch.setattr("orchestrator.quantisation.dataset._IMAGES_TO_TRY_LABELS", 1)
    for path in folder.glob("*.txt"):
        path.write_text("")
    last = max(folder.glob("*.png"), key=sha256_of)
    last.with_suffix(".txt").write_text("0 0.01 0.01 0.01 0.01")
    with pytest.raises(InputError, match=r"scores only 0\.0 mAP"):
        measure(folder, folder)


def read_line(folder, form, line):
    (folder / "00000.txt").write_text(line)
    head = type("Head", (type(head_for("yolov8")),), {"label_form": form})()
    batcher = shapes_model().batcher(shapes_model().reference())
    truths, _ = read_labels(folder, head, ModelClasses(), [folder / "00000.png"], batcher)
    [truth] = truths.values()
    return [*truth.classes, *truth.boxes.ravel()]


EITHER = "1 0.5 0.4 0.2 0.6 0.3 0.1 0.9 0.2"
"""Four corners, or a box and two keypoints."""


@pytest.mark.parametrize(
    ("form", "line", "box"),
    [
        *((form, "1 0.5 0.4 0.2 0.6", [0.4, 0.1, 0.6, 0.7]) for form in ("polygon", "keypoints")),
        *((form, EITHER, [0.2, 0.1, 0.9, 0.6]) for form in ("box", "polygon")),
        ("polygon", "1 -0.1 0.4 0.2 1.1 0.3 0.1", [-0.1, 0.1, 0.3, 1.1]),
        ("keypoints", EITHER, [0.4, 0.1, 0.6, 0.7]),
        ("keypoints", "1 0.5 0.4 0.2 0.6 0.3 0.1 2 0 0 0 0.9 0.9 1", [0.4, 0.1, 0.6, 0.7]),
    ],
)
def test_every_task_is_read_as_its_enclosing_box(folder, form, line, box):
    assert read_line(folder, form, line) == pytest.approx([1, *box])


@pytest.mark.parametrize(
    ("form", "line", "advice"),
    [
        ("box", "1 0.5 0.4 0.2 0.6 0.9", "or a polygon"),
        ("box", "1 0.5 0.4 -0.2 0.6", "or a polygon"),
        ("box", "1 0.5 0.4 0.2 0.6 0.3 0.1 2 0.3 0.1 2", "or a polygon"),
        ("polygon", "1 10 10 50 10 50 40", "corners from 0 to 1"),
        ("polygon", "1 0.1 0.1 0.5 nan 0.5 0.4", "corners from 0 to 1"),
        ("polygon", "1", "three or more"),
        ("keypoints", "1 0.5 0.4 0.2 0.6 0.9", "for each keypoint"),
    ],
)
def test_a_line_of_another_form_is_refused(folder, form, line, advice):
    with pytest.raises(InputError, match=r"00000\.txt:1") as caught:
        read_line(folder, form, line)
    assert advice in caught.value.remedy
