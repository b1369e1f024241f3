"""A small Caffe-SSD whose generated weights detect something in any photograph, and its oracle."""

import numpy as np

from orchestrator.formats.caffe.caffemodel import encode_blobs
from tests.support.caffe import declare_input, layer, random_blobs
from tests.support.caffe_layers import opencv_output

SHAPE = (1, 3, 48, 64)
PRIORS = {
    "min_size": 16,
    "max_size": 28,
    "aspect_ratio": 2,
    "clip": "false",  # Caffe's default, but not OpenCV's.
    "variance": [0.1, 0.1, 0.2, 0.2],
}
DETECTION = {
    "num_classes": 4,
    "share_location": "true",
    "background_label_id": 0,
    "code_type": "CENTER_SIZE",
    "keep_top_k": 100,
    "confidence_threshold": 0.25,
}
NMS = {"nms_threshold": 0.45, "top_k": 100}


def ssd_prototxt(priors=None, detection=None, nms=None, per_cell=4):
    """Each dictionary amends the one above, and `None` in it removes a field."""
    detection = DETECTION | (detection or {})
    classes = detection["num_classes"]
    offsets = 4 if detection["share_location"] == "true" else 4 * classes
    text = 'name: "MobileNet-SSD"\n' + declare_input(*SHAPE)
    text += _convolution("data", "stem", 16, "kernel_size: 8 stride: 8")
    text += layer("ReLU", bottom="stem", top="stem")
    text += layer(
        "Normalize", "norm_param { across_spatial: false channel_shared: false }", "stem", "fine"
    )
    text += _convolution("stem", "coarse", 16, "kernel_size: 3 pad: 1 stride: 2 group: 16")
    for source in ("fine", "coarse"):
        for kind, values in (("loc", offsets), ("conf", classes)):
            top = f"{source}_{kind}"
            text += _convolution(source, top, per_cell * values, "kernel_size: 1")
            text += layer("Permute", "permute_param { order: [0, 2, 3, 1] }", top, f"{top}_perm")
            text += layer("Flatten", "flatten_param { axis: 1 }", f"{top}_perm", f"{top}_flat")
        parameters = f"prior_box_param {{ {_fields(PRIORS | (priors or {}))} }}"
        text += layer("PriorBox", parameters, f"{source} data", f"{source}_priors")
    for kind in ("loc", "conf"):
        text += layer("Concat", "", f"fine_{kind}_flat coarse_{kind}_flat", kind)
    text += layer("Concat", "concat_param { axis: 2 }", "fine_priors coarse_priors", "priors")
    text += layer(
        "Reshape", f"reshape_param {{ shape {{ dim: [0, -1, {classes}] }} }}", "conf", "a"
    )
    text += layer("Softmax", "softmax_param { axis: 2 }", "a", "b")
    text += layer("Flatten", "flatten_param { axis: 1 }", "b", "c")
    parameters = f"{_fields(detection)} nms_param {{ {_fields(NMS | (nms or {}))} }}"
    return text + layer(
        "DetectionOutput",
        f"detection_output_param {{ {parameters} }}",
        "loc c priors",
        "detection_out",
    )


def write_ssd(folder, text=None, classes=4):
    """Write ssd.prototxt and its caffemodel. It takes MobileNet-SSD's name and preprocessing."""
    prototxt = folder / "ssd.prototxt"
    prototxt.write_text(text or ssd_prototxt())
    blobs = random_blobs(prototxt)
    blobs["Normalize-fine"][0] *= 6
    for source in ("fine", "coarse"):  # Most priors see only background.
        blobs[f"Convolution-{source}_conf"][1][::classes] += 3
    prototxt.with_suffix(".caffemodel").write_bytes(encode_blobs(blobs))
    return prototxt


def opencv_rows(prototxt, image):
    """OpenCV's detections, best first."""
    rows = opencv_output(prototxt, image).reshape(-1, 7)
    rows = rows[rows[:, 2] > 0]
    return rows[np.argsort(-rows[:, 2], kind="stable")]


def _convolution(bottom, top, outputs, parameters):
    parameters = f"convolution_param {{ num_output: {outputs} {parameters} }}"
    return layer("Convolution", parameters, bottom, top)


def _fields(values):
    return " ".join(f"{key}: {value}" for key, value in values.items() if value is not None)
