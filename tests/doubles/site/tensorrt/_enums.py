import enum

from ._strict import only, within

__all__ = [
    "BuilderFlag",
    "DataType",
    "DeviceType",
    "LayerInformationFormat",
    "LayerType",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "PluginFieldType",
    "ProfilingVerbosity",
    "TacticSource",
    "TensorIOMode",
    "float16",
    "float32",
    "int8",
    "int32",
]


class Enum(enum.Enum):
    def __int__(self):
        return self.value


def define(name, **members):
    """A member is its number, or its number and the versions that have it."""
    rows = [(key, row if isinstance(row, tuple) else (row,)) for key, row in members.items()]
    return Enum(name, [(key, row[0]) for key, row in rows if within(*row[1:])])


DataType = define(
    "DataType", FLOAT=0, HALF=1, INT8=2, INT32=3, BOOL=(4, "7"), UINT8=(5, "8.5"), INT64=(8, "10")
)
float32, float16, int8, int32 = DataType.FLOAT, DataType.HALF, DataType.INT8, DataType.INT32

LayerType = define(
    "LayerType",
    CONVOLUTION=0,
    CONCATENATION=8,
    ELEMENTWISE=9,
    SHUFFLE=13,
    CONSTANT=19,
    PLUGIN_V2=22,
)
PluginFieldType = define("PluginFieldType", FLOAT32=1, INT32=5)
DeviceType = only("6")(define("DeviceType", GPU=0, DLA=1))
BuilderFlag = only("6")(
    define(
        "BuilderFlag",
        FP16=(0, "6", "11"),
        INT8=(1, "6", "11"),
        GPU_FALLBACK=3,
        STRICT_TYPES=(4, "6", "10"),
        TF32=(7, "7.1"),
        OBEY_PRECISION_CONSTRAINTS=(10, "8.2", "11"),
        PREFER_PRECISION_CONSTRAINTS=(11, "8.2", "11"),
    )
)
NetworkDefinitionCreationFlag = only("6")(
    define(
        "NetworkDefinitionCreationFlag",
        EXPLICIT_BATCH=(0, "6", "11"),
        STRONGLY_TYPED=(0 if within("11") else 1, "10"),
    )
)
TacticSource = only("7.2")(
    define(
        "TacticSource",
        CUBLAS=(0, "7.2", "11"),
        CUBLAS_LT=(1, "7.2", "11"),
        CUDNN=(2, "8", "11"),
        EDGE_MASK_CONVOLUTIONS=(3, "8.4"),
        JIT_CONVOLUTIONS=(4, "8.5"),
    )
)
ProfilingVerbosity = only("7.1")(define("ProfilingVerbosity", NONE=1, DETAILED=(2, "8.2")))
LayerInformationFormat = only("8.2")(define("LayerInformationFormat", ONELINE=0, JSON=1))
MemoryPoolType = only("8.4")(define("MemoryPoolType", WORKSPACE=0, DLA_MANAGED_SRAM=1))
TensorIOMode = only("8.5")(define("TensorIOMode", NONE=0, INPUT=1, OUTPUT=2))
