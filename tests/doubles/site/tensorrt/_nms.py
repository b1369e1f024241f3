"""TensorRT's two NMS plugins, as their READMEs and the tag 8.5.2's kernels describe them."""

import numpy as np

from ._strict import Refusal

SINCE = {"BatchedNMSDynamic_TRT": ("7.2", "11"), "EfficientNMS_TRT": ("8",)}
_EFFICIENT_FIELDS = {"score_threshold", "iou_threshold", "max_output_boxes", "background_class"}
_EFFICIENT_FIELDS |= {"score_activation", "box_coding"}


def output_types(operator, fields, batch):
    """The type and shape of each output."""
    is_efficient = operator == "EfficientNMS_TRT"
    if is_efficient and _EFFICIENT_FIELDS - set(fields):
        raise Refusal("EfficientNMS_TRT: PluginFieldCollection missing required fields")
    count = fields["max_output_boxes" if is_efficient else "keepTopK"]
    return [
        ("int32", (batch, 1)),
        ("float32", (batch, count, 4)),
        ("float32", (batch, count)),
        ("int32" if is_efficient else "float32", (batch, count)),
    ]


def compute(operator, fields, boxes, scores):
    outputs = [np.zeros(shape, kind) for kind, shape in output_types(operator, fields, len(boxes))]
    number, kept_boxes, kept_scores, kept_classes = outputs
    choose = _efficient if operator == "EfficientNMS_TRT" else _batched
    if choose is _batched:
        kept_classes[:] = -1
    for image in range(len(boxes)):
        by_class = boxes[image].reshape(len(boxes[image]), -1, 4)
        by_class = np.broadcast_to(by_class, (*scores[image].shape, 4))
        chosen = sorted(choose(fields, by_class, scores[image]), key=lambda at: -scores[image][at])
        for row, at in enumerate(chosen[: kept_scores.shape[1]]):
            box = by_class[at].clip(0, 1) if fields.get("clipBoxes") else by_class[at]
            kept_boxes[image, row], kept_scores[image, row] = box, scores[image][at]
            kept_classes[image, row], number[image] = at[1], row + 1
    return outputs


def _efficient(fields, boxes, scores):
    assert (fields["box_coding"], fields["score_activation"]) == (0, 0)
    for kind in set(range(scores.shape[1])) - {fields["background_class"]}:
        rows = [r for r in _ranked(scores[:, kind]) if scores[r, kind] >= fields["score_threshold"]]
        kept = _greedy(boxes[:, kind], rows, lambda iou: iou >= fields["iou_threshold"], 0)
        yield from ((row, kind) for row in kept)


def _batched(fields, boxes, scores):
    if not fields["keepTopK"] <= fields["topK"] <= min(len(scores), 4096):
        raise Refusal("BatchedNMSDynamic_TRT: Assertion failed: keepTopK <= topK <= numPriors")
    assert fields["numClasses"] == scores.shape[1]
    for kind in set(range(scores.shape[1])) - {fields["backgroundLabelId"]}:
        best = _ranked(scores[:, kind])[: fields["topK"]]
        rows = [row for row in best if scores[row, kind] > fields["scoreThreshold"]]
        extra = 1 - fields["isNormalized"]
        kept = _greedy(boxes[:, kind], rows, lambda iou: iou > fields["iouThreshold"], extra)
        yield from ((row, kind) for row in kept)


def _ranked(scores):
    return np.argsort(-scores, kind="mergesort").tolist()


def _greedy(boxes, rows, suppresses, extra):
    def area(box):
        return max(box[2] - box[0] + extra, 0) * max(box[3] - box[1] + extra, 0)

    def iou(a, b):
        shared = area([*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])])
        return shared and shared / (area(a) + area(b) - shared)

    kept, boxes = [], boxes.tolist()
    for row in rows:
        if not any(suppresses(iou(boxes[row], boxes[other])) for other in kept):
            kept.append(row)
    return kept
