"""The few fields of TensorFlow's GraphDef that a detector needs. Protobuf skips the others."""

from orchestrator.formats.protobuf import message_class

_MESSAGES = {
    "GraphDef": {"node": (1, "[NodeDef]")},
    "NodeDef": {
        "name": (1, "string"),
        "op": (2, "string"),
        "input": (3, "[string]"),
        "attr": (5, "[Entry]"),
    },
    "Entry": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {
        "list": (1, "List"),
        "s": (2, "bytes"),
        "i": (3, "int64"),
        "f": (4, "float"),
        "b": (5, "bool"),
        "type": (6, "int32"),
        "shape": (7, "Shape"),
        "tensor": (8, "Tensor"),
    },
    "List": {"i": (3, "[int64]")},
    "Shape": {"dim": (2, "[Dim]")},
    "Dim": {"size": (1, "int64")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "[float]"),
        "double_val": (6, "[double]"),
        "int_val": (7, "[int32]"),
        "int64_val": (10, "[int64]"),
    },
}

GraphDef = message_class(_MESSAGES, "GraphDef")
Value = message_class(_MESSAGES, "Value")
