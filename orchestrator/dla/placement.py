"""Where an engine's layers run, from its build log (TensorRT 5 to 10) or the inspector."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.values import Record

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph

_PREFIX = re.compile(
    r"(\s*(\[(\d[\d/:-]+|[EWIV]|TRT|TensorRT)\]:?|(INTERNAL_)?ERROR:|WARNING:|INFO:|VERBOSE:))*\s*"
)
_HEADING = re.compile(r"-+ Layers running on (?P<device>DLA|GPU)\b", re.IGNORECASE)
_TAGGED = re.compile(r"\[(?P<device>Dla|Gpu)Layer\] ([A-Z_]+: )?(?P<layer>.+?),?$")
_GROUP = re.compile(r"\{[^{}]*\}")
_SEPARATORS = re.compile(r" \+ | \|\| |, |\.\.\.")
_EXPLANATION = re.compile(r"(?P<layer>.+?): (?P<why>.*DLA.*?)\.?$")
_FALLBACK_MESSAGES = [
    re.compile(pattern)
    for pattern in (
        r"Default DLA is enabled but layer (?P<layer>.+) is (?P<why>not \w+ on DLA), falling back",
        r"Layer '(?P<layer>.+)'( \((?P<kind>\w+)\))?: (?P<why>.+?)\. Switching this layer's device",
        r"(?P<why>.+?)\. Switching to GPU for layer (?P<layer>.+?)\.?$",
        r"(?P<why>.+?)\. Switching (?!this layer)(?P<layer>.+) device type to GPU",
        r"(?P<why>Validation failed for DLA) layer: (?P<layer>.+)\. Switching to GPU",
    )
]
_DYNAMIC = re.compile(r"DLA Layer (?P<layer>.+) (?P<why>does not support dynamic shapes)")

HEAVY_SHARE = 0.8
"""Fallback is heavy when the DLA has a smaller share of the convolutions than this..."""
HEAVY_SUBGRAPHS = 4
"""...or more subgraphs than this, since each hands its tensors to the GPU and back."""

NO_REASON = "TensorRT gave no reason"
_NO_LAYER_OPS = ("Constant", "QuantizeLinear", "DequantizeLinear")
_FOREIGN_NODE = re.compile(r"\{ForeignNode\[(.*)\]\}")

Source = Literal["log", "inspector", "prediction"]


def max_subgraphs(tensorrt: TensorRTCapabilities) -> int:
    """How many one DLA core holds at once, for all the engines on it."""
    return 16 if tensorrt.at_least(8) else 8


@dataclass
class PlacementLog:
    has_report: bool = False
    """Whether TensorRT listed the layers on each device."""
    subgraphs: list[str] = field(default_factory=list)
    gpu_layers: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each layer fell back."""


def read_log(lines: Sequence[str]) -> PlacementLog:
    log = PlacementLog()
    explanations: dict[str, str] = {}
    device = None
    for line in (_PREFIX.sub("", part, 1).strip() for text in lines for part in text.split("\n")):
        listing, device = device, None
        if heading := _HEADING.match(line):
            device = heading["device"].upper()
            if device == "DLA":  # Calibration builds an engine of its own first.
                log.has_report, log.subgraphs, log.gpu_layers = True, [], []
        elif tagged := _TAGGED.match(line):
            log.has_report = True
            (log.subgraphs if tagged["device"] == "Dla" else log.gpu_layers).append(tagged["layer"])
        elif fallback := next(
            filter(None, (each.match(line) for each in _FALLBACK_MESSAGES)), None
        ):
            kind = fallback.groupdict().get("kind")
            why = f"{kind}: {fallback['why']}" if kind else fallback["why"]
            log.reasons.setdefault(fallback["layer"], explanations.get(fallback["layer"], why))
        elif listing == "DLA":
            log.subgraphs += _GROUP.findall(line)
        elif listing == "GPU" and line.endswith(","):
            log.gpu_layers += line.removesuffix(",").split(", ")
        elif explanation := _DYNAMIC.match(line) or _EXPLANATION.match(line):
            explanations.setdefault(explanation["layer"], explanation["why"])
    return log


def layer_names(fused: str) -> list[str]:
    """The network's layers in one of the engine's: a, b and c in `a + PWN(PWN(b), c)`."""
    names = []
    for part in _SEPARATORS.split(fused.removeprefix("{ForeignNode[").removesuffix("]}")):
        part = part.replace("PWN(", "")
        surplus = part.count(")") - part.count("(")
        names.append(part[: len(part) - max(0, surplus)])
    return [name for name in names if name]


class Fallback(Record):
    layer: str
    reason: str


class Placement(Record):
    source: Source
    subgraphs: tuple[str, ...]
    """Each as `first layer...last layer`."""
    fallbacks: tuple[Fallback, ...]
    dla_layers: int | None = None
    """Unknown where TensorRT names only the ends of a subgraph, and there is no ONNX graph."""
    dla_convolutions: int | None = None
    convolutions: int | None = None

    @property
    def summary(self) -> str:
        start = (
            "Predicted, not measured" if self.source == "prediction" else f"By the {self.source}"
        )
        layers = "" if self.dla_layers is None else f"{self.dla_layers} layers in "
        share = f", with {self.dla_convolutions} of {self.convolutions} convolutions"
        return (
            f"{start}: the DLA runs {layers}{len(self.subgraphs)} "
            f"subgraph{'s' * (len(self.subgraphs) != 1)}{share if self.convolutions else ''}; "
            f"layers on the GPU: {len(self.fallbacks)}."
        )

    @property
    def reasons(self) -> dict[str, int]:
        """How many layers fell back for each reason, the commonest first."""
        return dict(Counter(fallback.reason for fallback in self.fallbacks).most_common())

    @property
    def warning(self) -> str | None:
        if self.convolutions:
            is_light = (self.dla_convolutions or 0) >= HEAVY_SHARE * self.convolutions
        else:
            is_light = self.dla_layers is None or self.dla_layers >= len(self.fallbacks)
        if is_light and 0 < len(self.subgraphs) <= HEAVY_SUBGRAPHS:
            return None
        causes = "; ".join(f"{reason} ({n})" for reason, n in list(self.reasons.items())[:3])
        return (
            f"Much of this network falls back to the GPU, so a GPU engine may well be faster. "
            f"{self.summary}" + (f" Main causes: {causes}." if causes else "")
        )


def read_placement(
    log_lines: Sequence[str], layers: Sequence[Any] | None, graph: Graph | None = None
) -> Placement | None:
    """`None` if neither the log nor the inspector's `layers` say where anything runs."""
    log = read_log(log_lines)
    source: Source = "log"
    if not log.has_report:
        inspected = [layer for layer in layers or () if isinstance(layer, dict)]
        if not any("LayerType" in layer for layer in inspected):
            return None
        source = "inspector"
        for layer in inspected:
            kind, name = layer.get("LayerType"), str(layer.get("Name"))
            if kind not in ("Reformat", "NoOp"):
                (log.subgraphs if kind == "DLA" else log.gpu_layers).append(name)
    members = [subgraph_members(subgraph) for subgraph in log.subgraphs]
    spans = [span_of(names) for names in members]
    if graph and (placement := _place_nodes(source, spans, members, log, graph)):
        return placement
    on_gpu = dict.fromkeys(name for layer in log.gpu_layers for name in layer_names(layer))
    is_complete = not any(_FOREIGN_NODE.match(subgraph) for subgraph in log.subgraphs)
    return Placement(
        source=source,
        subgraphs=tuple(spans),
        fallbacks=tuple(
            Fallback(layer=name, reason=log.reasons.get(name, NO_REASON))
            for name in on_gpu | log.reasons
        ),
        dla_layers=sum(map(len, members)) if is_complete else None,
    )


def placement_of(
    source: Source, spans: Sequence[str], kinds: dict[str, str], reasons: dict[str, str]
) -> Placement:
    """`kinds` has each layer's operator, and `reasons` says why a layer is on the GPU."""
    convolutions = [name for name, kind in kinds.items() if "Conv" in kind]
    return Placement(
        source=source,
        subgraphs=tuple(spans),
        fallbacks=tuple(Fallback(layer=n, reason=reasons[n]) for n in kinds if n in reasons),
        dla_layers=len(kinds.keys() - reasons.keys()),
        dla_convolutions=sum(name not in reasons for name in convolutions),
        convolutions=len(convolutions),
    )


def subgraph_members(subgraph: str) -> list[str]:
    """All of a subgraph's layers in TensorRT 7, and only its first and last from 8."""
    if foreign := _FOREIGN_NODE.match(subgraph):
        return foreign[1].split("...")
    return subgraph.strip("{}").split(",")


def span_of(members: list[str]) -> str:
    """A subgraph as `Placement` records it."""
    return "...".join(dict.fromkeys(members[:1] + members[-1:]))


def _place_nodes(
    source: Source, spans: list[str], members: list[list[str]], log: PlacementLog, graph: Graph
) -> Placement | None:
    """Count the graph's nodes on each device, if TensorRT's layer names match the nodes'."""
    from orchestrator.graph.topology import Topology, label_of

    topology = Topology(graph)
    nodes = [n for n in topology.nodes if topology.sources(n) and n.op_type not in _NO_LAYER_OPS]
    kinds = {label_of(node): node.op_type for node in nodes}
    named = {name for names in members for name in names}
    if named and named.isdisjoint(kinds):
        return None
    on_gpu: Collection[str]
    if not any(_FOREIGN_NODE.match(subgraph) for subgraph in log.subgraphs):
        on_gpu = kinds.keys() - named
    else:
        on_gpu = {name for layer in log.gpu_layers for name in layer_names(layer)}
        on_gpu |= log.reasons.keys() | _inside_gpu_fusions(log.gpu_layers, list(kinds))
    reasons = {name: log.reasons.get(name, NO_REASON) for name in on_gpu if name not in named}
    return placement_of(source, spans, kinds, reasons)


def _inside_gpu_fusions(gpu_layers: list[str], order: list[str]) -> set[str]:
    """The GPU has foreign nodes too, which also show only their ends."""
    inside: set[str] = set()
    for layer in filter(_FOREIGN_NODE.match, gpu_layers):
        if ends := [order.index(name) for name in layer_names(layer) if name in order]:
            inside.update(order[min(ends) : max(ends) + 1])
    return inside
