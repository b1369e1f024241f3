"""The operators that each version's ONNX parser imports. It needs no other part of the double.

Up to 10.2 they are the importers of onnx/onnx-tensorrt's releases, without TensorRT's own `TRT_`
operators. Later ones are from NVIDIA's changelog. Never fill this in from `targets/`: the two
tables test each other.
"""

# What each version added, and with a minus, what it dropped.
CHANGES = {
    "5": """
        Abs Add ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Constant Conv
        ConvTranspose DepthToSpace Div Dropout Elu Exp Flatten Floor Gather Gemm GlobalAveragePool
        GlobalMaxPool HardSigmoid Identity ImageScaler InstanceNormalization LRN LeakyRelu Log
        LogSoftmax MatMul Max MaxPool Mean Min Mul Neg Pad Pow Reciprocal ReduceL1 ReduceL2
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare Relu Reshape Selu Shape Sigmoid Size Slice Softmax Softplus Softsign
        SpaceToDepth SpatialBN Split Sqrt Squeeze Sub Sum Tanh ThresholdedRelu TopK Transpose
        Unsqueeze Upsample
    """,
    "5.1": """
        Acos Acosh Asin Asinh Atan Atanh Cos Cosh ParametricSoftplus ScaledTanh Sin Sinh Tan
    """,
    "6": "PRelu Resize -Sin -Sinh",
    "7": """
        And ConstantOfShape DequantizeLinear Equal Erf Expand GRU GlobalLpPool Greater LSTM Less
        Loop Not Or QuantizeLinear RNN RandomUniform RandomUniformLike Range Scan Sin Sinh Tile
        Where -SpatialBN
    """,
    "7.1": "If",
    "8": """
        Celu CumSum EyeLike GatherElements GreaterOrEqual LessOrEqual LpNormalization LpPool
        NonMaxSuppression ReverseSequence
    """,
    "8.2": "Einsum GatherND IsNaN Round Scatter ScatterElements ScatterND Sign",
    "8.4": "HardSwish Shrink Xor",
    "8.5": """
        GridSample MeanVarianceNormalization Mod NonZero OneHot RandomNormal RandomNormalLike
        RoiAlign Trilu
    """,
    "8.6": "GroupNormalization IsInf LayerNormalization",
    "10": "CastLike Gelu Hardmax Mish",
    "10.1": "DeformConv",
    "10.4": "BlackmanWindow HammingWindow HannWindow",
    "10.5": "STFT",
    "10.14": "Attention",
    "10.15": "RMSNormalization RotaryEmbedding TensorScatter",
    "11": "Swish",
    "11.2": "DFT",
}


def importers_of(version):
    """The operators of a version such as "8.5.2.2"."""
    operators = set()
    for since, names in CHANGES.items():
        if _numbers(since) <= _numbers(version):
            operators |= {name for name in names.split() if name[0] != "-"}
            operators -= {name[1:] for name in names.split() if name[0] == "-"}
    return frozenset(operators)


def _numbers(version):
    return [int(part) for part in version.split(".") if part.isdigit()]
