import json
import re
import shutil

import cv2
import numpy as np
import pytest

from orchestrator.errors import InputError
from orchestrator.events import SILENT
from orchestrator.files import sha256_of
from orchestrator.options import Options, Preprocessing
from orchestrator.quantisation.dataset import read_dataset
from orchestrator.strategies.int8 import Int8Strategy
from tests.support.shapes import SHAPES_CFG, shapes_model, shapes_pictures


def read(model=None, **options):
    model = model or shapes_model()
    return read_dataset(model, model.reference(), Options(**options), sha256_of, SILENT)


def names(data):
    return [
        [path.name for path in each] for each in (data.calibration, data.tuning, data.validation)
    ]


@pytest.fixture
def calib(tmp_path):
    return shapes_pictures(tmp_path / "calib", 20)


def test_no_picture_has_two_jobs_wherever_the_folder_is(calib, tmp_path):
    shutil.copy(calib / "00003.png", calib / "copy.PNG")
    calibration, tuning, validation = names(read(calib=calib))
    assert [len(each) for each in (calibration, tuning, validation)] == [14, 2, 4]
    assert sorted(calibration + tuning + validation) == [f"{n:05d}.png" for n in range(20)]
    assert calibration == sorted(calibration)
    moved = shutil.copytree(calib, tmp_path / "é lsewhere")
    assert names(read(calib=moved)) == names(read(calib=calib, samples=moved))
    assert names(read(calib=moved)) == [calibration, tuning, validation]


def test_samples_judge_and_never_calibrate(calib, tmp_path):
    samples = shapes_pictures(tmp_path / "samples", 5)  # The first five over again.
    data = read(calib=calib, samples=samples)
    assert sorted(data.validation) == sorted(samples.glob("*.png"))
    assert min(path.name for path in (*data.calibration, *data.tuning)) == "00005.png"


def test_few_and_unreadable_pictures_are_reported(calib):
    (calib / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    (calib / "gone.png").symlink_to(calib / "nowhere")
    unreadable, few = read(calib=calib).warnings
    assert unreadable.endswith("left out: cut.jpg, gone.png.")
    assert "has 20 distinct pictures" in few
    assert Int8Strategy(Options(calib=calib)).data_sources().keys() == {"calib"}


def test_a_folder_of_unreadable_pictures_is_refused(tmp_path):
    (tmp_path / "a.jpg").write_text("no")
    with pytest.raises(InputError, match=r"No picture in .*a\.jpg"):
        read(calib=tmp_path)


def test_one_picture_only_calibrates(tmp_path):
    assert names(read(calib=shapes_pictures(tmp_path, 1))) == [["00000.png"], [], []]


def test_labels_do_not_leak_to_namesakes_in_another_folder(calib, tmp_path):
    labelled = shapes_pictures(tmp_path / "labelled", 20, seed=2)
    data = read(calib=calib, labels=labelled)
    assert set(data.truths) == set(data.validation) == set(labelled.glob("*.png"))


def test_unlabelled_pictures_do_not_judge(calib, tmp_path):
    labelled = shapes_pictures(tmp_path / "labelled", 3, seed=2)
    (labelled / "00001.txt").unlink()
    data = read(calib=calib, labels=labelled)
    assert len(data.validation) == 2
    assert "00001.png" in data.warnings[-1]


def test_every_byte_of_pictures_and_labels_is_in_the_key(calib):
    def key():
        sources = Int8Strategy(Options(calib=calib, labels=calib)).data_sources()
        return json.dumps({role: source.digest(sha256_of) for role, source in sources.items()})

    keys = [key()]
    for name in ("00000.png", "00000.txt"):
        with (calib / name).open("ab") as stream:
            stream.write(b" ")
        keys.append(key())
    assert len(set(keys)) == 3


@pytest.fixture
def wide(tmp_path):
    (folder := tmp_path / "wide").mkdir()
    picture = np.full((100, 200, 3), 127, np.uint8)
    picture[10:60, 50:100] = (0, 0, 255)
    cv2.imwrite(str(folder / "a.JPG"), picture)
    return folder


COCO = {
    "images": [{"id": 7, "file_name": "val\\a.JPG", "width": 200, "height": 100}],
    "categories": [{"id": 9, "name": "square"}, {"id": 4, "name": "triangle"}],
    "annotations": [{"image_id": 7, "category_id": 9, "bbox": [50, 10, 50, 50]}],
}


@pytest.mark.parametrize("kind", ["darknet", "coco", "coco with numbers as text"])
def test_boxes_follow_the_letterbox(calib, wide, kind):
    (wide / "a.txt").write_bytes(b"\xef\xbb\xbf1\t0.375 0.35 0.25 0.5 # caf\xc3\xa9\r\n\r\n")
    coco = json.dumps(COCO)
    (wide / "coco.json").write_text(coco if kind == "coco" else re.sub(r"(\d+)", r'"\1"', coco))
    model = shapes_model(preprocessing=Preprocessing(resize="letterbox", scale=1 / 255))
    labels = wide if kind == "darknet" else wide / "coco.json"
    (truth,) = read(model, calib=calib, samples=wide, labels=labels).truths.values()
    np.testing.assert_allclose(truth.boxes, [[0.25, 0.3, 0.5, 0.55]])
    assert truth.classes.tolist() == [1]


def test_coco_categories_go_by_name_when_names_are_given(calib, wide):
    (wide / "coco.json").write_text(json.dumps(COCO | {"categories": COCO["categories"][:1]}))
    model = shapes_model(preprocessing=Preprocessing(resize="letterbox", scale=1 / 255))
    options = {"calib": calib, "samples": wide, "labels": wide / "coco.json"}
    data = read(model, names=SHAPES_CFG.with_suffix(".names"), **options)
    assert [truth.classes.tolist() for truth in data.truths.values()] == [[1]]
    with pytest.raises(InputError, match=r"FP32 model scores only 0\.0 mAP"):
        read(model, **options)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "0 0.5 0.5 0.1 0.1\n0 50 40 10 10", r"a\.txt:2 is not a darknet label"),
        ("a.txt", "dog 0.5 0.5 0.1 0.1", r"a\.txt:1"),
        ("a.txt", "0 nan 0.5 0.1 0.1", r"a\.txt:1"),
        ("b.txt", "", "has no labels for the pictures"),
        ("coco.json", "[1, 2", "not a COCO annotation file"),
        ("coco.json", "[]", "not a COCO annotation file"),
        ("coco.json", '{"categories": []}', "it lacks 'images'"),
        (
            "coco.json",
            json.dumps(COCO).replace("50, 10", "NaN, 10"),
            r"\[0\] has a bbox that is not",
        ),
        ("coco.json", json.dumps(COCO).replace('y_id": 9', 'y_id": 8'), "an unknown category_id"),
    ],
)
def test_bad_labels_are_refused(calib, wide, name, text, cause):
    (wide / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read(calib=calib, samples=wide, labels=wide / name if "json" in name else wide)
