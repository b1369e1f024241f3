"""The runtime as an application uses it, on Python 3.6 against each version's double."""

import json
import shutil

import cv2
import pytest

import orchestrator
from tests.doubles import build_plugin_library
from tests.support.data import ROOT
from tests.support.detectors import write_detector
from tests.support.onnx_models import write_classifier
from tests.support.requirements import slow
from tests.support.shapes import SHAPES_CFG

E2E, FRAMED = {"end_to_end": True}, {"end_to_end": True, "frame": "320x180"}
NAMES = SHAPES_CFG.with_suffix(".names")


@pytest.mark.parametrize(
    ("version", "options", "has_graph"),
    [
        ("6.0.1.10", {}, True),
        ("7.1.3.0", {"decode": "plugin"}, True),
        ("7.2.1.6", {"batch": 2}, True),
        ("8.0.1.6", E2E, True),
        ("8.2.1.8", {}, True),
        ("8.5.2.2", {**FRAMED, "batch": 2}, True),
        ("8.6.1", {}, True),
        ("10.3.0", E2E, True),
        ("11.1.0.106", {}, True),
        ("11.1.0.106", FRAMED, False),  # NonMaxSuppression waits for the GPU.
    ],
)
def test_it_gives_detections_in_the_frames_pixels(application, version, options, has_graph):
    app = application(version)
    app.expect(names=NAMES)
    engine = app.build("out", names=NAMES, **options)
    assert json.loads(app.play("detect", engine)) == {"cuda_graph": has_graph}


@pytest.mark.parametrize("options", [{}, FRAMED], ids=["plain", "end-to-end"])
@pytest.mark.parametrize("layout", ["segment", "pose", "oriented", "detr_decoded"])
def test_other_layouts_with_opencv(application, tmp_path, layout, options):
    app, source = application(), write_detector(tmp_path / "net.onnx", layout)
    app.expect(source, threshold=0.58)  # One weaker box is a tie between two classes.
    assert app.play("detect", app.build("out", source, **options), 0.58, opencv=True)


def test_a_dynamic_batch_and_a_classifier(application, tmp_path):
    app, source = application(), write_classifier(tmp_path / "net.onnx", "N,3,8,8")
    app.expect(source, preset="imagenet")
    shape = "x=1x3x8x8:2x3x8x8:4x3x8x8"
    app.play("classify", app.build("a", source, preset="imagenet", shape=shape), opencv=True)
    app.play("give_tensors", app.build("b", source, shape=shape), opencv=True)


def test_a_frame_of_the_wrong_shape_or_type_gets_a_clear_error(application):
    app = application()
    app.expect()
    plain, framed = app.build("out"), app.build("out", **FRAMED)
    app.play("capture_into_the_buffer", framed)
    said = json.loads(app.play("give_wrong_frames", plain, framed))
    assert [text.partition("but this is ")[2] for text in said[:8]] == [
        "None, as from a failed read.",
        "list.",
        "float64 of 180 x 320 x 3.",
        "uint8 of 180 x 320.",
        "uint8 of 3 x 320 x 180.",
        "uint8 of 3 x 180 x 320 x 3. For several frames, call `batch`.",
        "uint8 of 0 x 320 x 3.",
        "320x100. Build it with --frame 320x100, or with no --frame for any size.",
    ]
    assert "Build it with --score-threshold 0.1" in said[8]
    assert "Build it with --iou-threshold 0.4" in said[9]
    assert "from 0 to 1" in said[10]
    assert said[11:] == [
        "The engine takes frame as uint8, not float64.",
        "Give the inputs by name, as in {'input': array}.",
    ]


def edit_manifest(engine, change):
    path = engine.with_name(engine.name + ".json")
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def test_it_says_why_an_engine_cannot_run_here(application):
    app = application()
    app.expect()
    engine = app.build("out")

    def refusal(path=engine):
        return app.play("fail_to_load", path)

    app.double.set(gpu="8.7")
    assert "is for T4, of compute capability 7.5, but this GPU has 8.7. Build it" in refusal()
    app.double.set(gpu="7.5", load_error="no memory")
    assert "TensorRT 8.5.2.2 could not load the engine" in refusal()
    engine.write_bytes(engine.read_bytes()[:-1])
    assert "does not match its manifest's hash" in refusal()
    edit_manifest(engine, lambda values: values["build"].update(tensorrt="8.5.2.1"))
    assert "is for TensorRT 8.5.2.1, but this is 8.5.2.2" in refusal()
    edit_manifest(engine, lambda values: values["model"].update(layout="later"))
    assert "does not know the layout 'later'" in refusal()
    edit_manifest(engine, lambda values: values.pop("engine"))
    assert "is not a whole manifest" in refusal()
    edit_manifest(engine, lambda values: values.update(schema_version=2))
    assert "newer than this runtime" in refusal()
    assert "absent.trt.json cannot be read" in refusal("absent.trt")


def test_it_selects_the_dla_core_and_then_records_no_graph(application):
    app = application(dla_cores=2)
    app.expect()
    engine = app.build("out")
    edit_manifest(engine, lambda values: values["build"].update(dla_core=1))
    assert json.loads(app.play("detect", engine)) == {"cuda_graph": False}
    assert app.double.journal("load")[-1]["dla_core"] == 1


def renamed(engine, name):
    for ending in ("", ".json"):
        shutil.move(f"{engine}{ending}", engine.with_name(name + ending))
    return engine.with_name(name)


def releases(app):
    """A plain engine and an end-to-end one, under one name."""
    app.expect()
    plain = app.build("one")
    return plain, renamed(app.build("two", **E2E), plain.name)


def test_it_follows_current_and_outlasts_a_broken_release(application, tmp_path):
    app = application()
    first, second = releases(app)
    broken = shutil.copytree(first.parent, tmp_path / "broken") / first.name
    broken.write_bytes(b"half")
    unfit = renamed(app.build("unfit", end_to_end=True, frame="64x48"), first.name)
    damaged, too_small = app.play("follow", first, second, broken, unfit).splitlines()
    assert "takes frames of 64x48, but this is 320x180" in too_small
    assert damaged.startswith(f"ERROR Still running {second}. {broken} does not match")


def test_a_changed_plugin_needs_a_restart(application, tmp_path):
    app = application()
    app.expect()
    engines = [
        app.build(name, plugin_library=build_plugin_library(tmp_path / name / "libmine.so", name))
        for name in ("One", "Two")
    ]
    assert "Another libmine.so is loaded already. Restart" in app.play("change_plugin", *engines)


@pytest.mark.parametrize(("count", "changes"), [(400, 10), pytest.param(10_000, 100, marks=slow)])
def test_frames_and_changes_of_release_leak_nothing(application, count, changes):
    app = application()
    growth = json.loads(app.play("last_long", *releases(app), count, changes, opencv=True))
    assert growth["objects"] == 0
    assert growth["bytes"] < 50_000  # One reference for each of 10,000 frames would be more.


def test_the_camera_example_runs_from_an_exported_folder(application, tmp_path, frames):
    app = application()
    engine = app.build("out", **FRAMED)
    [exported] = orchestrator.export_engines(engine, "python", tmp_path / "app", names=NAMES)
    script = shutil.copy(ROOT / "examples" / "camera.py", exported.folder)
    video = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 5, (320, 180))
    for path in frames:
        video.write(cv2.imread(str(path)))
    video.release()

    lines = app.execute(script, exported.folder / engine.name, "v.avi", opencv=True).splitlines()

    wanted = orchestrator.run(SHAPES_CFG, frames, names=NAMES).images
    names = [each.name for image in wanted for each in image.detections]
    assert sorted(line.split()[0] for line in lines) == sorted(names) != []
    assert any((exported.folder / "orchestrate_runtime").glob("model.py"))
