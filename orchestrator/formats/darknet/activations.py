"""darknet's activations in operators that every TensorRT reads."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.graph.builder import GraphBuilder


@dataclass
class Formula:
    """Adds nodes named `<layer>_<suffix>`, as existing calibration caches name them."""

    graph: GraphBuilder
    layer: str

    def __call__(self, op: str, suffix: str, *operands: str | float, **attributes: object) -> str:
        name = f"{self.layer}_{suffix}"
        inputs = [
            operand
            if isinstance(operand, str)
            # Old parsers broadcast only between tensors of one rank.
            else self.graph.constant(f"{name}.constant", [[[[operand]]]])
            for operand in operands
        ]
        return self.graph.node(op, inputs, name, **attributes)

    def clip(self, x: str, low: float, high: float) -> str:
        return self.graph.clip(x, low, high, f"{self.layer}_clip")


def _leaky(f: Formula, x: str, slope: float = 0.1) -> str:
    return f("LeakyRelu", "lrelu", x, alpha=slope)


def _mish(f: Formula, x: str) -> str:
    return f("Mul", "mish", x, f("Tanh", "tanh", f("Softplus", "softplus", x)))


def _hard_mish(f: Formula, x: str) -> str:
    return f("Mul", "mish", x, f("Add", "gate", f("Mul", "half", f.clip(x, -2, 0), 0.5), 1.0))


def _gelu(f: Formula, x: str) -> str:
    square = f("Mul", "cubic", f("Mul", "square", x, x), 2 * 0.035677)
    inner = f("Mul", "inner", x, f("Add", "factor", square, 2 * 0.797885))
    return f("Mul", "gelu", x, f("Sigmoid", "sigmoid", inner))  # (1 + tanh(y)) / 2 = sigmoid(2y)


def _soft_clip(f: Formula, x: str, low: float, high: float, inside: float, outside: float) -> str:
    """A line through the origin, of slope `inside` from `low` to `high` and `outside` beyond."""
    steep = f("Mul", "steep", f.clip(x, low, high), inside - outside)
    return f("Add", "line", steep, f("Mul", "shallow", x, outside))


def _stair(f: Formula, x: str) -> str:
    step = f("Floor", "step", f("Mul", "half", x, 0.5))
    beyond = f("Sub", "beyond", f("Sub", "rest", x, f("Mul", "even", step, 2.0)), 1.0)
    return f("Add", "stair", step, f("Relu", "rise", beyond))


def _normalise_channels(f: Formula, parts: str) -> str:
    if f.graph.opset < 13:
        total = f("ReduceSum", "sum", parts, axes=[1])
    else:
        total = f("ReduceSum", "sum", parts, f.graph.constant(f"{f.layer}_sum.axes", [1], "int64"))
    return f("Div", "share", parts, f("Add", "total", total, 1e-4))


def _stable_softmax(f: Formula, x: str) -> str:
    lowered = f("Sub", "lowered", x, f("ReduceMax", "max", x, axes=[1]))
    return _normalise_channels(f, f("Exp", "exp", lowered))


FORMULAS: dict[str, Callable[[Formula, str], str]] = {
    "linear": lambda f, x: x,
    "leaky": _leaky,
    "revleaky": _leaky,
    "relie": lambda f, x: _leaky(f, x, 0.01),
    "ramp": lambda f, x: f("Mul", "ramp", _leaky(f, x, 0.1 / 1.1), 1.1),
    "relu": lambda f, x: f("Relu", "relu", x),
    "relu6": lambda f, x: f.clip(x, 0, 6),
    "hardtan": lambda f, x: f.clip(x, -1, 1),
    "logistic": lambda f, x: f("Sigmoid", "lgx", x),
    "loggy": lambda f, x: f("Tanh", "tanh", f("Mul", "half", x, 0.5)),
    "tanh": lambda f, x: f("Tanh", "tanh", x),
    "elu": lambda f, x: f("Elu", "elu", x),
    "selu": lambda f, x: f("Selu", "selu", x, alpha=1.6732, gamma=1.0507),
    "gelu": _gelu,
    "swish": lambda f, x: f("Mul", "swish", x, f("Sigmoid", "sigmoid", x)),
    "mish": _mish,
    "hard_mish": _hard_mish,
    "plse": lambda f, x: f("Add", "plse", _soft_clip(f, x, -4, 4, 0.125, 0.01), 0.5),
    "lhtan": lambda f, x: _soft_clip(f, x, 0, 1, 1, 0.001),
    "stair": _stair,
    "normalize_channels": lambda f, x: _normalise_channels(f, f("Relu", "relu", x)),
    "normalize_channels_softmax": lambda f, x: _normalise_channels(f, f("Exp", "exp", x)),
    "normalize_channels_softmax_maxval": _stable_softmax,
}
