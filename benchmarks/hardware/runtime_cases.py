"""The cases for end-to-end engines, the runtime, `profile` and `compare`."""

import json
import shutil

import cv2
import numpy as np
import onnx

from benchmarks.hardware.bench import SHAPES, Bench, Built, Figures, data, expect, expect_passed
from orchestrator.capabilities import oldest_capabilities
from orchestrator.end_to_end.interface import EndToEnd
from orchestrator.formats.darknet.model import load
from orchestrator.graph.reference import Reference
from orchestrator.options import Generation, Options
from orchestrator.verification.end_to_end import EndToEndVerifier
from tests.support.darknet import write_weights
from tests.support.detectors import write_detector

FULL_HD = (1920, 1080)
CANDIDATES = 36
PEER_IOU = 0.5
SPEED_UPS = {"yolov4-tiny": 3, "yolov4": 2}
LEAK_MIB = 4
"""Under the 5 MiB that 100 lost input buffers of the shapes engine would take."""


def layout(bench: Bench, name: str) -> Figures:
    """The shapes detector in another layout, from frames that the engine letterboxes."""
    flags: list[object] = ["--samples", bench.shapes(16, seed=3)]
    model = write_detector(bench.folder("layouts") / f"{name}.onnx", name)
    if name == "detr":
        flags += ["--preset", "detr"]
    [built] = bench.build(model, "--end-to-end", "--frame", "320x240", *flags)
    return built.figures("accuracy", "detections")


def other_generation(bench: Bench, generation: Generation) -> Figures:
    """The graph that a generation's first version is sent, built with this target's TensorRT."""
    samples, path = bench.shapes(16, seed=3), bench.folder("generations") / f"{generation}.onnx"
    flags = ("--end-to-end", "--generation", generation, "--out", path)
    code, reply = bench.orchestrate("convert", "--model", SHAPES, *flags)
    expect(code == 0, str(reply))
    options = Options(end_to_end=True)
    engine = EndToEnd(load(SHAPES, options), options, oldest_capabilities(generation))
    # The file does not say which layers a build keeps in FP32.
    made = {node.output[0] for node in onnx.load(path).graph.node}
    pins = ["end_to_end/*", *sorted(engine.model.reference().fp32_tensors & made)]
    [built] = bench.build(path, *(f"--keep-fp32={name}" for name in pins))
    verdicts = bench.judge(built, EndToEndVerifier(engine, samples))
    expect_passed(verdicts)
    figures = {name: verdicts[name].figures for name in ("detections", "latency")}
    return {"nms": engine.record()["nms"], "input": engine.input.dtype, **figures}


def yolo_fastest(bench: Bench) -> Figures:
    """Trained weights, through the runtime and through `run --target`, against darknet's own."""
    cfg, image = data("darknet/trained/yolo-fastest-1.1.cfg"), bench.folder("dog") / "dog.png"
    shutil.copyfile(data("expected/dog-320x320.png"), image)
    flags = ["--end-to-end", "--score-threshold", 0.3, "--iou-threshold", 0.5]
    flags += ["--samples", image.parent]
    [built] = bench.build(cfg, *flags)
    expected = json.loads(data("expected/yolo-fastest-1.1-320.json").read_text())
    theirs = np.array(
        [
            [row["class_id"], row["score"], left, top, left + width, top + height]
            for row in expected["images"]["dog.jpg"]["darknet"]
            for left, top, width, height in [row["box_xywh_norm"]]
        ]
    )
    theirs[:, 2:] = theirs[:, 2:].clip(0, 1)

    found = bench.on_target("detect", {"model": built}, cv2.imread(str(image)))
    expect(found["refusal"], "a frame of floats was accepted")
    flags += bench.build_flags
    code, reply = bench.orchestrate("run", "--model", cfg, image, "--target", bench.target, *flags)
    expect(code == 0 and reply["computed_by"] == "tensorrt", str(reply))
    by_run = [[d["class"], d["score"], *d["box"]] for d in reply["images"][0]["detections"]]
    errors = []
    for rows in (*found["rows"], by_run):
        expect(len(rows) == len(theirs), f"{rows}, but darknet finds {theirs}")
        ours = np.array(rows) / (1, 1, 320, 320, 320, 320)
        ours, wanted = (each[np.lexsort((each[:, 2], each[:, 0]))] for each in (ours, theirs))
        errors.append(np.abs(ours - wanted).max(axis=0))
    worst = np.max(errors, axis=0)
    expect(worst.max() <= 0.02, f"{found['rows']}, but darknet finds {theirs}")
    against = {"detections": len(theirs), "score_error": worst[1], "box_error": worst[2:].max()}
    return {"darknet": against, "cuda_graph": found["cuda_graph"], **built.figures("detections")}


def leaks(bench: Bench) -> Figures:
    """Nothing else may use the GPU meanwhile, since CUDA gives only the whole device's memory."""
    samples = bench.shapes(16, seed=3)
    [first] = bench.build(SHAPES, "--samples", samples)
    [second] = bench.build(SHAPES, "--samples", samples, "--end-to-end", "--frame", "640x360")
    frame = cv2.resize(cv2.imread(str(samples / "00000.png")), (640, 360))
    engines = {"first": first, "second": second}
    growth = bench.on_target("leaks", engines, frame, frames=10_000, changes=100)
    expect(max(growth.values()) < LEAK_MIB, f"memory grew: {growth}")
    return growth


def profile(bench: Bench) -> Figures:
    samples = bench.shapes(16, seed=3)
    [built] = bench.build(SHAPES, "--samples", samples, "--end-to-end", "--frame", "640x360")
    code, reply = bench.orchestrate("profile", built.engine, "--target", bench.target)
    expect(code == 0, str(reply))
    graph = load(SHAPES, Options()).reference().proto.graph
    convolutions = {node.name for node in graph.node if node.op_type == "Conv"}
    named = {name for layer in reply["layers"] for name in layer["model_layers"]}
    expect(convolutions <= named, f"no layer is named for {sorted(convolutions - named)}")
    return {key: value for key, value in reply.items() if isinstance(value, float)}


def compare(bench: Bench) -> Figures:
    samples = bench.shapes(16, seed=3)
    code, reply = bench.orchestrate(
        *("compare", "--model", SHAPES, "--target", bench.target, *bench.build_flags),
        *("--precision", "fp16", "--precision", "int8", "--samples", samples, "--labels", samples),
        *("--html", bench.folder("compare") / "shapes.html"),
    )
    expect(code == 0, str(reply))
    fp16, int8 = reply["variants"]
    expect(fp16["accuracy"]["value"] > 90 and fp16["images_per_second"], str(fp16))
    expect(int8["status"] == "blocked", "INT8 was not blocked, with no calibration set")
    return {key: fp16[key] for key in ("latency_ms", "images_per_second", "device_memory_mib")}


def frame_to_boxes(bench: Bench, family: str) -> Figures:
    """From a full HD frame in host memory to boxes. Generated weights find things everywhere."""
    engines, threshold, frame = frame_to_boxes_engines(bench, family)
    settings = {"threshold": threshold, "iou": PEER_IOU, "peer": bench.peer}
    figures = bench.on_target("frame_to_boxes", engines, frame, **settings)
    ms = figures["ms"]
    if call := ms.get("end_to_end_from_its_buffer"):
        gpu, with_copies = ms["end_to_end_gpu"], ms["end_to_end_gpu_and_copies"]
        figures["overhead"] = round((call - gpu) / gpu, 3)
        figures["overhead_without_copies"] = round((call - with_copies) / gpu, 3)
    if bench.peer:
        speed_ups = {name: round(ms["tensorrt_demos"] / ms[name], 2) for name in ms}
        figures["speed_up"] = {name: speed_ups[name] for name in figures["detections"]}
        expect(speed_ups["end_to_end"] >= SPEED_UPS[family], f"it is too slow: {figures}")
    return {"threshold": threshold, **figures}


def frame_to_boxes_engines(bench: Bench, family: str) -> tuple[dict[str, Built], float, np.ndarray]:
    """The three engines, a threshold that leaves a few dozen candidates, and the frame."""
    folder = bench.folder(f"frame-{family}")
    cfg = shutil.copyfile(data(f"darknet/cfg/{family}.cfg"), folder / f"{family}.cfg")
    write_weights(cfg)
    frame = cv2.resize(cv2.imread(str(data("images/dog.jpg"))), FULL_HD)
    cv2.imwrite(str(image := bench.folder("full-hd") / "dog.png"), frame)
    model = load(cfg, Options(size=416))
    graph = model.reference()
    [outputs] = model.batcher(graph).run(Reference(graph), [image])
    scores = model.head.candidates(outputs, (416, 416)).scores
    threshold = round(float(np.sort(scores)[-CANDIDATES]), 4)
    inside = ("--end-to-end", "--score-threshold", threshold, "--iou-threshold", PEER_IOU)
    forms = {"plain": (), "resized": inside, "framed": (*inside, "--frame", "1920x1080")}
    common = ("--size", 416, "--samples", image.parent)
    engines = {name: bench.build(cfg, *common, *flags)[0] for name, flags in forms.items()}
    return engines, threshold, frame
