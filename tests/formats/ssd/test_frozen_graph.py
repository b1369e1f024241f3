"""What the reader makes of graphs that are damaged, foreign or too large."""

import random
from contextlib import suppress

import pytest

from orchestrator.errors import InputError
from orchestrator.formats.ssd import evaluator, frozen_graph, layers
from orchestrator.formats.ssd.frozen_graph import GraphDef
from orchestrator.formats.ssd.native import native_obstacle
from orchestrator.formats.ssd.pipeline_config import NmsSettings
from tests.support.data import needs_data
from tests.support.ssd import TRAINED, Draft, load_ssd

FIRST = "FeatureExtractor/MobilenetV1/MobilenetV1/Conv2d_0"
NMS = "Postprocessor/BatchMultiClassNonMaxSuppression/map/while/MultiClassNonMaxSuppression"
WEIGHTS = "FeatureExtractor/MobilenetV1/Conv2d_0/weights"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no nodes"),
        (b"\x08\x01\x12\x00", "a SavedModel"),
        (b"\x0a\x7fshort", "cut short"),
        (b"<!DOCTYPE html>", "HTML page"),
        (GraphDef(node=[{"name": "x", "op": "Placeholder"}]).SerializeToString(), "not an SSD"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "a.pb").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_ssd(tmp_path / "a.pb")


def loop(draft):
    draft.nodes[f"{WEIGHTS}/read"].input[0] = f"{WEIGHTS}/read"


def huge_constant(draft):
    tensor = draft.attribute(WEIGHTS, "value").tensor
    tensor.tensor_content = b""
    tensor.tensor_shape.dim[3].size = 1 << 40


def soft_nms(draft):
    node = draft.nodes[f"{NMS}/non_max_suppression/NonMaxSuppressionV2"]
    node.op = "NonMaxSuppressionV5"
    node.input.extend([node.input[3]] * 2)


def training(draft):
    draft.attribute(f"{FIRST}/BatchNorm/FusedBatchNorm", "is_training").b = True


@needs_data
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (loop, "weights/read': it depends on itself"),
        (huge_constant, "weights': its shape .* is outside the limit"),
        (training, "FusedBatchNorm': it is in training mode"),
        (lambda d: d.set_op(f"{FIRST}/Relu6", "Elu"), "operator Elu, of the node .*Conv2d_0"),
        (lambda d: d.set_op(WEIGHTS, "VariableV2"), "VariableV2 node .* a constant was expected"),
        (lambda d: d.without(f"{WEIGHTS}/read"), "weights/read', which no node makes"),
        (lambda d: d.set_op("Postprocessor/Decode/Exp", "Sqrt"), "Pack node .*Decode/stack"),
        (lambda d: d.set_op("Postprocessor/Slice", "Identity"), "with a background class"),
        (lambda d: d.without(f"{NMS}/non_max_suppression_1"), "only NMS within each class"),
        (soft_nms, "soft NMS is not supported"),
        (lambda d: d.set_op("Preprocessor/map/while/add", "Mul"), "more than resize"),
        (
            lambda d: d.set_operand("Postprocessor/Tile", 1, [1 << 30, 1, 1], "<i4"),
            "Tile': its shape .* is outside the limit",
        ),
    ],
)
def test_a_fault_names_its_node(tmp_path, damage, message):
    draft = Draft()
    damage(draft)
    with pytest.raises(InputError, match=message):
        load_ssd(draft.save(tmp_path)).describe()


@needs_data
@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (frozen_graph, "MAX_GRAPH_BYTES"),
        (frozen_graph, "MAX_NODES"),
        (layers, "MAX_LAYERS"),
        (layers, "MAX_CHANNELS"),
        (evaluator, "MAX_TOTAL_VALUES"),
    ],
)
def test_limits_are_enforced(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(InputError, match=r"limit .*\b50\b"):
        load_ssd(TRAINED).describe()


@needs_data
def test_a_chain_deeper_than_pythons_stack_is_converted(tmp_path):
    draft, source = Draft(), f"{FIRST}/BatchNorm/FusedBatchNorm"
    for index in range(3000):
        source = draft.graph.node.add(name=f"relu{index}", op="Relu", input=[source]).name
    draft.nodes[f"{FIRST}/Relu6"].input[0] = source
    nodes = load_ssd(draft.save(tmp_path)).reference().proto.graph.node
    assert sum(node.op_type == "Relu" for node in nodes) == 3000


@needs_data
def test_combined_nms_gives_its_settings(tmp_path):
    draft = Draft().without("Postprocessor/BatchMultiClassNonMaxSuppression")
    settings = {"per_class": 10, "total": 40, "iou": 0.5, "threshold": 0.25}
    for name, value in settings.items():
        entry = {"key": "value", "value": {"tensor": {"dtype": 1, "float_val": [value]}}}
        draft.graph.node.add(name=name, op="Const", attr=[entry])
    inputs = ["Postprocessor/ExpandDims_1", "Postprocessor/convert_scores", *settings]
    draft.graph.node.add(name="Postprocessor/NMS", op="CombinedNonMaxSuppression", input=inputs)
    found = load_ssd(draft.save(tmp_path)).detector.suppression
    assert found == NmsSettings(0.25, 0.5, 40, clips_first=False)


def mutate(draft, chance):
    nodes = draft.graph.node
    node, other = chance.choice(nodes), chance.choice(nodes)
    kind = chance.randrange(5)
    if kind == 0:
        node.op = other.op
    elif kind == 1 and node.input:
        node.input[chance.randrange(len(node.input))] = other.name + chance.choice(["", ":1", ":x"])
    elif kind == 2:
        del node.input[chance.randrange(3) :]
    elif kind == 3:
        del node.attr[:]
        node.attr.extend(other.attr)
    else:
        for tensor in (entry.value.tensor for entry in node.attr if entry.key == "value"):
            tensor.int_val[:] = [chance.choice([0, -1, 2**31 - 1])]
            tensor.float_val[:] = [chance.choice([0, -1, 3e38, float("nan")])]
            tensor.tensor_content = b""


@needs_data
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_any_graph_gives_a_model_or_a_clear_error(tmp_path, seed):
    draft, chance = Draft(), random.Random(seed)
    for _ in range(2):
        mutate(draft, chance)
    with suppress(InputError):
        model = load_ssd(draft.save(tmp_path))
        native_obstacle(model.detector)
        assert [output.name for output in model.reference().outputs] == ["NMS", "NMS_1"]
