"""The cases, cheapest first. Each returns its figures, or raises `Wrong` or `NotRun`."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import QuantType

from benchmarks.hardware import runtime_cases
from benchmarks.hardware.bench import SHAPES, Bench, Figures, Wrong, data, expect, expect_passed
from orchestrator.data.files import list_images
from orchestrator.data.npz import read_outputs
from orchestrator.formats.darknet.model import load
from orchestrator.formats.onnx.model import load as load_onnx
from orchestrator.heads import head_for
from orchestrator.options import Options, Size
from orchestrator.verification.verifier import Verifier
from tests.support.caffe import write_googlenet
from tests.support.caffe_ssd import write_ssd
from tests.support.darknet import write_region, write_weights
from tests.support.detectors import write_detector
from tests.support.modnet import write_modnet
from tests.support.quantised import quantise


def shapes(bench: Bench, *flags: object) -> Figures:
    [built] = bench.build(SHAPES, "--samples", bench.shapes(16, seed=3), *flags)
    extra = ["dla_placement"] if "--dla" in flags else []
    return built.figures("accuracy", "detections", *extra)


def shapes_int8(bench: Bench, *flags: object) -> Figures:
    calibration, labelled = bench.shapes(600, seed=1), bench.shapes(300, seed=2)
    [built] = bench.build(
        SHAPES, "--precision", "int8", "--calib", calibration, "--labels", labelled, *flags
    )
    figures = built.figures("int8", *([] if "--end-to-end" in flags else ["accuracy"]))
    share = figures["int8"]["int8_share"]
    expect(share is None or share >= 0.7, f"too little runs in INT8: {figures['int8']['summary']}")
    return figures


def corrupted_engine(bench: Bench) -> Figures:
    """Damage must be found by running the engine, even if its manifest vouches for it."""
    [built] = bench.build(SHAPES, "--samples", bench.shapes(16, seed=3))
    plan = built.engine.read_bytes()
    # Damage that keeps the file whole: the decode's first anchor width, tripled.
    network = load(SHAPES, Options()).network
    anchor = np.float32(network.heads[0].anchors[0][0] / network.input.width)
    damage = {
        "truncated": plan[: len(plan) // 2],
        "altered": plan.replace(anchor.tobytes() * 4, (anchor * 3).tobytes() * 4),
    }
    figures = {}
    for name, content in damage.items():
        expect(content != plan, f"nothing was {name}")
        path = bench.folder(name) / built.engine.name
        path.write_bytes(content)
        manifest = built.manifest.model_dump(mode="json")
        manifest["engine"] |= {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
        Path(f"{path}.json").write_text(json.dumps(manifest))
        code, reply = bench.orchestrate("engines", "verify", path, "--target", bench.target)
        expect(code == 1 and "checks" in reply, f"the {name} engine gave exit code {code}")
        figures[name] = [
            key for key, check in reply["checks"].items() if check["status"] == "failed"
        ]
    code, _ = bench.orchestrate("engines", "verify", built.engine, "--target", bench.target)
    expect(code == 0, "the sound engine failed too")
    return figures


def wrong_decode(bench: Bench) -> Figures:
    """An engine must fail against a model whose heads have their anchors the other way round."""
    samples = bench.shapes(16, seed=3)
    [built] = bench.build(SHAPES, "--samples", samples)
    lines = SHAPES.read_text().splitlines()
    first, second = (n for n, line in enumerate(lines) if line.startswith("mask"))
    lines[first], lines[second] = lines[second], lines[first]
    other = bench.folder("wrong-decode") / "other.cfg"
    other.write_text("\n".join(lines))
    verifier = Verifier(load(other, Options(weights=SHAPES.with_suffix(".weights"))), samples)
    verdicts = bench.judge(built, verifier)
    failed = [name for name, check in verdicts.items() if check.status == "failed"]
    expect(failed == ["accuracy", "detections"], f"the failed checks are {failed}")
    return {"failed_checks": failed}


def dla_forms(bench: Bench) -> Figures:
    """The graph that a DLA is sent, built for the GPU, against the exact model."""
    samples, path = bench.shapes(16, seed=3), bench.folder("dla-forms") / "for-dla.onnx"
    code, reply = bench.orchestrate(
        *("convert", "--model", SHAPES, "--samples", samples, "--out", path),
        *("--generation", "trt8", "--dla", 0),
    )
    expect(code == 0, str(reply))
    model, nodes = load(SHAPES, Options()), onnx.load(path).graph.node
    expect(all(node.op_type != "Softplus" for node in nodes), "Mish was not rewritten")
    # The file does not say which layers are the decode, which a DLA build keeps in FP32.
    decode = model.reference().fp32_tensors.intersection(node.output[0] for node in nodes)
    [built] = bench.build(path, *(f"--keep-fp32={name}" for name in sorted(decode)))
    verdicts = bench.judge(built, Verifier(model, samples))
    expect_passed(verdicts)
    return {name: verdicts[name].figures for name in ("accuracy", "detections", "latency")}


def yolo_fastest(bench: Bench) -> Figures:
    """Real trained weights in FP16, against what darknet itself detects."""
    cfg, samples = data("darknet/trained/yolo-fastest-1.1.cfg"), bench.folder("dog")
    shutil.copyfile(data("expected/dog-320x320.png"), samples / "dog.png")
    [built] = bench.build(cfg, "--samples", samples)
    with bench.running(built, Verifier(load(cfg, Options()), samples)) as finished:
        rows = read_outputs(finished.folder, 1)["detections"]
    darknet_rows = np.load(data("expected/yolo-fastest-1.1-320.dog.rows.npy"))
    ours, theirs = (
        head_for("darknet").detect({"rows": r}, Size(320, 320)) for r in (rows, darknet_rows)
    )
    ours, theirs = (d.select(np.lexsort((d.boxes[:, 0], d.classes))) for d in (ours, theirs))
    expect(list(ours.classes) == list(theirs.classes), f"{ours}, but darknet finds {theirs}")
    score_error = float(np.abs(ours.scores - theirs.scores).max())
    box_error = float(np.abs(ours.boxes - theirs.boxes).max())
    expect(max(score_error, box_error) <= 0.02, f"{ours}, but darknet finds {theirs}")
    against = {"detections": len(theirs), "score_error": score_error, "box_error": box_error}
    return {"darknet": against, **built.figures("accuracy", "detections")}


def checked(bench: Bench, model: object, *flags: object) -> Figures:
    return {built.engine.name: built.figures("accuracy") for built in bench.build(model, *flags)}


def rnet(bench: Bench, *flags: object) -> Figures:
    return checked(bench, data("caffe/mtcnn_relu/det2_relu.prototxt"), *flags)


def mtcnn(bench: Bench, *flags: object) -> Figures:
    return checked(bench, "mtcnn", "--models-dir", data("caffe/mtcnn_relu"), *flags)


def googlenet(bench: Bench, *flags: object) -> Figures:
    data("caffe/googlenet")
    if not (bench.folder("googlenet") / "googlenet").exists():
        write_googlenet(bench.folder("googlenet"))
    return checked(bench, "googlenet", "--models-dir", bench.folder("googlenet"), *flags)


def ssd(bench: Bench, *flags: object) -> Figures:
    graph = data("tensorflow/mobilenet_ssd_256res_0.125_person_cat_dog.pb")
    [built] = bench.build(graph, "--samples", data("images"), *flags)
    return built.figures("accuracy", "detections")


def caffe_ssd(bench: Bench, *flags: object) -> Figures:
    [built] = bench.build(write_ssd(bench.folder("caffe-ssd")), "--samples", data("images"), *flags)
    return built.figures("accuracy", "detections")


def region(bench: Bench) -> Figures:
    [built] = bench.build(write_region(bench.folder("region")), "--samples", data("images"))
    return built.figures("accuracy", "detections")


def modnet(bench: Bench) -> Figures:
    write_modnet(bench.folder("modnet"))
    return checked(bench, "modnet", "--models-dir", bench.folder("modnet"))


def ultralytics(bench: Bench, name: str, *flags: object) -> Figures:
    """A trained export, with no flag that describes it."""
    samples = data("ultralytics/pictures")
    [built] = bench.build(data(f"ultralytics/{name}.onnx"), "--samples", samples, *flags)
    return built.figures("accuracy", *([] if name.endswith("cls") else ["detections"]))


def onnx_case(bench: Bench, name: str, *flags: object) -> Figures:
    return checked(bench, data(f"onnx-cases/{name}.onnx"), *flags)


def quantised_detector(bench: Bench) -> Figures:
    """The shapes detector, as onnxruntime's quantiser leaves it."""
    source = write_detector(bench.folder("quantised") / "float.onnx", "yolov8")
    model = load_onnx(source, Options())
    feeds = list(model.batcher(model.reference()).batches(list_images(bench.shapes(32, seed=1))))
    settings = {"extra_options": {"ActivationSymmetric": True}, "op_types_to_quantize": ["Conv"]}
    path = quantise(
        source, source.with_stem("quantised"), feeds, activation_type=QuantType.QInt8, **settings
    )
    [built] = bench.build(path, "--samples", bench.shapes(16, seed=3))
    expect(built.manifest.build.precision == "int8", "it is not labelled INT8")
    return built.figures("accuracy", "detections")


def size_input(bench: Bench, *flags: object) -> Figures:
    """The shapes detector as RT-DETR's exporter would write it."""
    model = write_detector(bench.folder("size-input") / "size-input.onnx", "detr_decoded")
    [built] = bench.build(model, "--samples", bench.shapes(16, seed=3), *flags)
    return built.figures("accuracy", "detections")


def rebuild(bench: Bench, family: str) -> Figures:
    """A cold build in an empty store, then one with new weights, each as the user waits for it."""
    folder = bench.folder(family)
    cfg = Path(shutil.copyfile(data(f"darknet/cfg/{family}.cfg"), folder / f"{family}.cfg"))
    with tempfile.TemporaryDirectory(dir=folder) as home:
        builds = []
        for seed in (0, 1):
            write_weights(cfg, seed=seed)
            try:
                builds += bench.build(f"{family}-416", "--models-dir", folder, home=Path(home))
            finally:  # Later cases, and later runs, can use the timings.
                bench.orchestrate("timing", "export", folder / "timing.zip", home=Path(home))
                bench.orchestrate("timing", "import", folder / "timing.zip")
    cold, warm = builds
    if warm.status != "built":
        raise Wrong("new weights were not built")
    timings = cold.manifest.timings
    in_tensorrt = sum(
        timings[f"builder {s}"] for s in ("starting", "parsing", "configuring", "building")
    )
    return {
        "cold_seconds": round(cold.seconds, 1),
        "rebuild_seconds": round(warm.seconds, 1),
        "speed_up": round(cold.seconds / warm.seconds, 1),
        "own_share_of_cold_build": round(1 - in_tensorrt / cold.seconds, 3),
        "rebuild_timings": warm.manifest.timings,
        **warm.figures("accuracy"),
    }


def _with(case: Callable[..., Figures], *flags: object) -> Callable[[Bench], Figures]:
    return lambda bench: case(bench, *flags)


CASES: dict[str, Callable[[Bench], Figures]] = {
    "shapes-fp32": _with(shapes, "--precision", "fp32"),
    "shapes-fp16": shapes,
    "shapes-plugin": _with(shapes, "--decode", "plugin"),
    "shapes-int8": shapes_int8,
    "shapes-dla": _with(shapes, "--dla", 0),
    "dla-forms": dla_forms,
    "corrupted-engine": corrupted_engine,
    "wrong-decode": wrong_decode,
    "yolo-fastest": yolo_fastest,
    "shapes-end-to-end": _with(shapes, "--end-to-end", "--frame", "640x360"),
    "shapes-end-to-end-int8": _with(shapes_int8, "--end-to-end"),
    "shapes-end-to-end-dla": _with(shapes, "--end-to-end", "--dla", 0),
    **{
        f"end-to-end-{layout}": _with(runtime_cases.layout, layout)
        for layout in ("segment", "pose", "oriented", "detr")
    },
    **{
        f"end-to-end-as-{generation}": _with(runtime_cases.other_generation, generation)
        for generation in ("trt8", "trt11")
    },
    "yolo-fastest-end-to-end": runtime_cases.yolo_fastest,
    "runtime-leaks": runtime_cases.leaks,
    "profile": runtime_cases.profile,
    "compare": runtime_cases.compare,
    "rnet-native-fp32": _with(rnet, "--route", "native", "--precision", "fp32"),
    "mtcnn-native": _with(mtcnn, "--route", "native"),
    "mtcnn-onnx": _with(mtcnn, "--route", "onnx"),
    "ssd-onnx-fp32": _with(ssd, "--route", "onnx", "--precision", "fp32"),
    "ssd-onnx": _with(ssd, "--route", "onnx"),
    "ssd-native": _with(ssd, "--route", "native"),
    "caffe-ssd-native": _with(caffe_ssd, "--route", "native"),
    "caffe-ssd-onnx": _with(caffe_ssd, "--route", "onnx"),
    "region": region,
    "modnet": modnet,
    "googlenet-native": _with(googlenet, "--route", "native"),
    "googlenet-onnx": _with(googlenet, "--route", "onnx"),
    "already-quantised": _with(onnx_case, "already_quantised"),
    "quantised-detector": quantised_detector,
    "layernorm-overflow": _with(onnx_case, "layernorm_overflow"),
    "raw-pixels": _with(onnx_case, "raw_pixels"),
    "size-input": size_input,
    "yolo26": _with(ultralytics, "yolo26-end2end"),
    **{
        f"yolo11-{k}": _with(ultralytics, f"yolo11-{k}")
        for k in ("seg", "pose", "obb", "nms", "cls")
    },
    "frame-to-boxes-yolov4-tiny": _with(runtime_cases.frame_to_boxes, "yolov4-tiny"),
    "frame-to-boxes-yolov4": _with(runtime_cases.frame_to_boxes, "yolov4"),
    "rebuild-yolov4-tiny": _with(rebuild, "yolov4-tiny"),
    "rebuild-yolov4": _with(rebuild, "yolov4"),
}
