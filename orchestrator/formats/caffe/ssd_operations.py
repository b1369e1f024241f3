"""Checking the parameters of Caffe-SSD's PriorBox and DetectionOutput."""

import math

from orchestrator.formats.caffe.operations import Operation, Shape, require_4d
from orchestrator.formats.prototxt import Block

MAX_TOP_K = 3840  # The limit of TensorRT's TopK. Its NMS plugins take 4,096.
_CODE_TYPES = ("CORNER", "CENTER_SIZE", "CORNER_SIZE")


def prior_box(block: Block, bottoms: list[Shape]) -> Operation:
    """The bottoms, a feature map and the image, give only their sizes."""
    (batch, _, rows, columns), image = (require_4d(block, shape) for shape in bottoms)
    min_sizes, max_sizes = _positive(block, "min_size"), _positive(block, "max_size")
    if not min_sizes:
        raise block.error("`min_size` is missing", "Add it.")
    if len(max_sizes) not in (0, len(min_sizes)) or any(map(float.__le__, max_sizes, min_sizes)):
        raise block.error("each `min_size` needs one larger `max_size`, or none", key="max_size")
    variances = _positive(block, "variance") or [0.1]
    if len(variances) not in (1, 4):
        raise block.error("`variance` takes one value or four", key="variance")
    ratios = _aspect_ratios(block)
    height, width = _both_sides(block, "img_size", "img") or image[2:]
    step_h, step_w = _both_sides(block, "step", "step") or (height / rows, width / columns)
    priors = rows * columns * (len(min_sizes) * len(ratios) + len(max_sizes))
    return Operation(
        [(batch, 2, 4 * priors)],
        {
            "min_size": min_sizes,
            "max_size": max_sizes,
            "aspect_ratio": ratios,
            "flip": False,
            "clip": block.flag("clip", False),
            "variance": (variances * 4)[:4],
            "img_h": math.ceil(height),
            "img_w": math.ceil(width),
            "step_h": step_h,
            "step_w": step_w,
            "offset": block.number("offset", 0.5),
        },
    )


def _aspect_ratios(block: Block) -> list[float]:
    """In Caffe's order: 1, then each new ratio, followed by its inverse if `flip` is set."""
    ratios, flip = [1.0], block.flag("flip", True)
    for ratio in _positive(block, "aspect_ratio"):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios


def _both_sides(block: Block, key: str, stem: str) -> list[float]:
    """Height and width, from `key` or from the fields that end in `_h` and `_w`. Or nothing."""
    both, height, width = (_positive(block, name) for name in (key, f"{stem}_h", f"{stem}_w"))
    if (len(both), len(height), len(width)) not in ((0, 0, 0), (1, 0, 0), (0, 1, 1)):
        raise block.error(f"give one `{key}`, or one `{stem}_h` and one `{stem}_w`", key=key)
    return both * 2 + height + width


def _positive(block: Block, key: str) -> list[float]:
    values = block.numbers(key)
    if any(value <= 0 for value in values):
        raise block.error(f"`{key}` must be above 0", key=key)
    return values


def detection_output(block: Block, bottoms: list[Shape]) -> Operation:
    """Its second top is the number of rows used, which TensorRT's plugin adds to Caffe's one."""
    classes = block.integer("num_classes", least=1)
    background = block.integer("background_label_id", 0, least=-1)
    if background >= classes or (background, classes) == (0, 1):
        raise block.error(
            f"`background_label_id: {background}` does not suit `num_classes: {classes}`",
            "Count the background among the classes, or give -1 if there is none.",
            "background_label_id",
        )
    is_shared = block.flag("share_location", True)
    offsets, scores, prior_values = (math.prod(shape[1:]) for shape in bottoms)
    priors = prior_values // 8  # Each has four corners and four variances.
    for name, found, each in (
        ("box offsets", offsets, 4 if is_shared else 4 * classes),
        ("scores", scores, classes),
    ):
        if found != priors * each:
            raise block.error(
                f"{priors:,} priors need {priors * each:,} {name}, but there are {found:,}",
                "Check `num_classes`, `share_location` and the PriorBox layers, and that the "
                "bottoms are the offsets, the scores and the priors, in that order.",
            )
    nms = _nms(block.block("nms_param"), priors)
    rows = block.integer("keep_top_k", -1, least=-1)
    if rows == 0 or rows > MAX_TOP_K:
        raise block.error(f"`keep_top_k` must be from 1 to {MAX_TOP_K}, or -1", key="keep_top_k")
    if rows == -1:
        rows = min(int(nms["top_k"]) * (classes - (background >= 0)), MAX_TOP_K)
    batch = bottoms[0][0]
    return Operation(
        [(batch, 1, rows, 7), (batch, 1, 1, 1)],
        {
            "num_classes": classes,
            "share_location": is_shared,
            "background_label_id": background,
            "nms_param": nms,
            "code_type": block.choice("code_type", _CODE_TYPES, "CORNER", first=1),
            "variance_encoded_in_target": block.flag("variance_encoded_in_target", False),
            "keep_top_k": rows,
            # A score of 0 marks an unused row.
            "confidence_threshold": max(block.number("confidence_threshold", 0.0), 0.0),
            "clip": block.flag("clip", False),  # OpenCV's addition: clip the boxes before NMS.
        },
    )


def _nms(block: Block, priors: int) -> dict[str, float]:
    threshold, top_k = block.number("nms_threshold", 0.3), block.integer("top_k", -1, least=-1)
    if not 0 <= threshold <= 1:
        raise block.error("`nms_threshold` must be from 0 to 1", key="nms_threshold")
    if top_k == 0:
        raise block.error("`top_k` must be 1 or more, or -1", key="top_k")
    if block.number("eta", 1.0) != 1:
        raise block.error(
            "`eta` asks for adaptive NMS, which is not supported", "Remove it.", "eta"
        )
    block.refuse_others()
    most = min(priors, MAX_TOP_K)
    return {"nms_threshold": threshold, "top_k": most if top_k == -1 else min(top_k, most)}
