"""What the manifest records about an INT8 build, and counting the convolutions in INT8."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ValidationError

from orchestrator.graph.graph import Graph
from orchestrator.graph.topology import Topology, label_of
from orchestrator.quantisation.gate import GateResult
from orchestrator.values import Check, Record

CalibrationSource = Literal["tensorrt", "host", "cache"]
_CONVOLUTION = re.compile("conv|correlation", re.IGNORECASE)  # The latter is Myelin's name.
_SEPARATORS = re.compile(r" \+ | \|\| |, |PWN\(|\)|\[ONNX Layer: |\]|[\x1e\x1f]")


class CalibrationRecord(Record):
    key: str
    source: CalibrationSource
    """TensorRT's calibrator, the host's, or the user's cache."""
    pictures: int
    reused: bool
    """Whether the scales were already stored, so that this build did not calibrate."""
    calibrator_aborted: bool = False
    """Whether the engine is from a Q/DQ graph because TensorRT's calibrator aborted."""


class Int8Report(GateResult):
    builds: int
    calibration: CalibrationRecord
    fp16_layers: tuple[str, ...] = ()
    """The layers kept out of INT8: any that feed a decode, then the most sensitive first."""
    convolutions: int | None = None
    int8_convolutions: int | None = None
    int8_share: float | None = None
    share_source: Literal["inspector", "graph"] | None = None
    """`graph` counts Q/DQ nodes, where no inspector saw what TensorRT made of them."""

    @property
    def summary(self) -> str:
        if accuracy := self.accuracy:
            subject = "the engine" if self.judged_on == "engine" else "the Q/DQ graph on the CPU"
            parts = [
                f"On {accuracy.pictures} held-out pictures {subject} drops {accuracy.drop:.2f} "
                f"points from FP32, against a budget of {self.max_drop:g} ({accuracy.summary})"
            ]
        else:
            parts = [f"INT8 accuracy was not measured: {self.reason}"]
        if self.share_source:
            parts.append(
                f"{self.int8_convolutions} of {self.convolutions} convolutions are in INT8, "
                f"by the {self.share_source}"
            )
        if self.calibration.calibrator_aborted:
            parts.append("built from a Q/DQ graph, since TensorRT's calibrator aborted")
        if self.fp16_layers:
            parts.append(f"layers kept in FP16: {len(self.fp16_layers)}")
        return "; ".join(parts) + "."

    @classmethod
    def from_check(cls, check: Check | None) -> "Int8Report | None":
        """The report in a manifest, if it is whole."""
        try:
            return cls.model_validate(
                check and check.figures | check.model_dump(exclude={"figures"})
            )
        except ValidationError:
            return None

    def as_check(self) -> Check:
        """The report as a manifest stores it."""
        figures = self.model_dump(mode="json", exclude={"status", "reason"})
        texts = {"summary": self.summary, "warnings": self.warnings}
        return Check(status=self.status, reason=self.reason, figures=texts | figures)


def count_convolutions(layers: Sequence[Any] | None, graph: Graph | None) -> dict[str, Any]:
    """The report's fields on the share of INT8; none where nothing shows it."""
    topology = Topology(graph) if graph else None
    counts, source = _count_by_inspector(layers or (), topology), "inspector"
    if not counts and topology:
        counts, source = _count_in_graph(topology), "graph"
    if not counts:
        return {}
    return {
        "int8_convolutions": counts[0],
        "convolutions": counts[1],
        "int8_share": round(counts[0] / counts[1], 4),
        "share_source": source,
    }


def _count_by_inspector(layers: Sequence[Any], topology: Topology | None) -> tuple[int, int] | None:
    """The convolutions in INT8 and in all; `None` where the inspector does not tell.

    One engine layer may contain several: `a || b` side by side, or `a + relu + b` in a row.
    """
    names = {label_of(n) for n in topology.nodes if "Conv" in n.op_type} if topology else set()
    in_int8 = total = 0
    for layer in layers:
        if not isinstance(layer, dict) or layer.get("LayerType") == "DLA":
            return None  # Names only, or a DLA subgraph, which does not show its inside.
        if not _CONVOLUTION.search(f"{layer.get('LayerType')} {layer.get('ParameterType')}"):
            continue
        name = str(layer.get("Name"))
        parts = _SEPARATORS.split(f"{name}, {layer.get('Metadata', '')}")
        count = max(len(names.intersection(parts)), name.count(" || ") + 1)
        total += count
        in_int8 += count * computes_in_int8(layer)
    return (in_int8, max(total, len(names))) if total else None


def _count_in_graph(topology: Topology) -> tuple[int, int] | None:
    """The convolutions that a Q/DQ graph asks to have in INT8, and all of them."""
    dequantised = {n.output[0] for n in topology.nodes if n.op_type == "DequantizeLinear"}
    convolutions = [node for node in topology.nodes if "Conv" in node.op_type]
    in_int8 = sum(dequantised.issuperset(node.input[:2]) for node in convolutions)
    return (in_int8, len(convolutions)) if dequantised and convolutions else None


def computes_in_int8(layer: dict[str, Any]) -> bool:
    """Judge by the input, since an INT8 convolution may write floats."""
    inputs = layer.get("Inputs")
    source = inputs[0] if isinstance(inputs, list) and inputs else None
    evidence = (
        [source.get(key) for key in ("Format/Datatype", "Datatype")]
        if isinstance(source, dict)
        else []
    )
    # With dynamic shapes the format reads "N/A", and only the weights tell.
    return "int8" in f"{evidence} {layer.get('Weights')}".lower()
