"""Layer names in the forms that TensorRT 7 to 11 print them."""

import pytest

from orchestrator.tuning.layers import profile_layers
from orchestrator.tuning.results import ProfileResult

FP32, FP16 = "Row major linear FP32", "Channel major FP16 format where channel % 8 == 0"
INT8 = "Thirty-two wide channel vectorized row major Int8 format"


def read(name, subgraphs=(), **inspected):
    (layer,) = profile_layers([(name, 1)], [{"Name": name, **inspected}], subgraphs)
    return layer


def tensors(kind, key="Format/Datatype"):
    return [{key: kind}]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Conv_5 + Add_6 + Relu_7", "Conv_5, Add_6, Relu_7"),
        ("Conv_3 || Conv_9", "Conv_3, Conv_9"),
        ("c + PWN(PWN(PWN(s), m), a)", "c, s, m, a"),
        ("PWN(PWN(/m/Constant + (Unnamed Layer* 12) [Shuffle], /m/Div))", "/m/Constant, /m/Div"),
        ("(Unnamed Layer* 52) [Shuffle]", "(Unnamed Layer* 52) [Shuffle]"),
        ("copied_squeeze_after_add_3", "add_3"),
        ("conv_1_myl0_2", "conv_1"),
        ("__myl_CastMul_myl0_1", "__myl_CastMul_myl0_1"),
        ("{ForeignNode[/e/Unsqueeze_3 + /e/Mul.../m/Squeeze]}", "/e/Unsqueeze_3 ... /m/Squeeze"),
        ("{ForeignNode[only]}", "only"),
        ("{conv0,relu,pool}", "conv0 ... pool"),
        ("copy_cat", "copy_cat"),
    ],
)
def test_a_layer_is_shown_under_the_models_names(name, shown):
    assert (read(name).name, read(name).is_reformat) == (shown, False)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Reformatting CopyNode for Input Tensor 0 to Conv_0 + Relu_1", "input of Conv_0, Relu_1"),
        ("Reformatting CopyNode for Output Tensor 1 to {ForeignNode[a...z]}", "output of a ... z"),
        ("Conv_19 + Relu_21 output reformatter 0", "output of Conv_19, Relu_21"),
        ("{a,b,c} input reformatter 0", "input of a ... c"),
        ("294 copy", "294"),
        ("/model.2/Split_output_1 copy", "/model.2/Split"),
    ],
)
def test_a_reformat_is_known_by_its_name(name, shown):
    assert (read(name).name, read(name).is_reformat) == (f"reformat: {shown}", True)


def test_a_compiled_kernel_takes_its_names_from_the_inspector():
    fused = read("__myl_TranGrid_myl0_3", Metadata="[ONNX Layer: /T]\x1e[ONNX Layer: x[0]]")
    assert (fused.model_layers, fused.is_reformat) == (("/T", "x[0]"), False)
    assert read("__myl_Tran_myl0_3", Metadata="").is_reformat
    assert not read("__myl_Tran_myl0_3", Metadata="[ONNX Layer: /Transpose]").is_reformat


@pytest.mark.parametrize(
    ("inspected", "precision"),
    [
        ({"Inputs": tensors(INT8), "Outputs": tensors(FP32)}, "int8"),
        ({"Inputs": tensors(FP16)}, "fp16"),
        ({"Inputs": tensors("Float", "Datatype")}, "fp32"),
        ({"Inputs": tensors("BFloat16")}, "bf16"),
        ({"Inputs": tensors("UInt8")}, "uint8"),
        ({"Inputs": tensors("N/A due to dynamic shapes"), "Weights": {"Type": "Half"}}, "fp16"),
        ({"LayerType": "Reformat", "Inputs": tensors(FP32), "Outputs": tensors(INT8)}, "fp32>int8"),
        ({"Inputs": 7, "Outputs": [None], "Weights": []}, None),
    ],
)
def test_precision(inspected, precision):
    assert read("layer", **inspected).precision == precision


def test_a_foreign_node_is_on_the_dla_only_if_the_inspector_or_the_build_said_so():
    name = "{ForeignNode[a...z]}"
    assert read(name, None, LayerType="DLA").device == "DLA"
    assert read(name, None, LayerType="Myelin").device == "GPU"
    assert read(name, None).device is None
    assert read(name, ["a...z"]).device == read("{a,m,z}", ["a...z"]).device == "DLA"
    assert read(name, ["b...c"]).device == "GPU"
    assert read("{a,m,z} output reformatter 0", ["a...z"]).device == "GPU"


@pytest.mark.parametrize(("times", "share"), [((1, 2.5, 0.5), 0.375), ((0, 0, 0), 0)])
def test_the_share_of_reformatting(times, share):
    names = ["a input reformatter 0", "a", "a copy"]
    layers = profile_layers(list(zip(names, times, strict=True)), names, ())
    result = ProfileResult("model", "key", "target", None, None, None, layers)
    assert result.to_json()["reformat_share"] == share
