"""What TensorRT's build log says about the DLA, in the wordings of versions 5 to 10."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_PREFIX = re.compile(
    r"(\s*(\[(\d[\d/:-]+|[EWIV]|TRT|TensorRT)\]:?|(INTERNAL_)?ERROR:|WARNING:|INFO:|VERBOSE:))*\s*"
)
_HEADING = re.compile(r"-+ Layers running on (?P<device>DLA|GPU)\b", re.IGNORECASE)
_TAGGED = re.compile(r"\[(?P<device>Dla|Gpu)Layer\] ([A-Z_]+: )?(?P<layer>.+?),?$")
_GROUP = re.compile(r"\{[^{}]*\}")
_SEPARATORS = re.compile(r" \+ | \|\| |, |\.\.\.")
_EXPLANATION = re.compile(r"(?P<layer>.+?): (?P<why>.*DLA.*?)\.?$")
_VERDICTS = [
    re.compile(pattern)
    for pattern in (
        r"Default DLA is enabled but layer (?P<layer>.+) is (?P<why>not \w+ on DLA), falling back",
        r"Layer '(?P<layer>.+)' \((?P<kind>\w+)\): (?P<why>.+?)\. Switching this layer's device",
        r"(?P<why>.+?)\. Switching to GPU for layer (?P<layer>.+?)\.?$",
        r"(?P<why>.+?)\. Switching (?!this layer)(?P<layer>.+) device type to GPU",
        r"(?P<why>Validation failed for DLA) layer: (?P<layer>.+)\. Switching to GPU",
    )
]
_DYNAMIC = re.compile(r"DLA Layer (?P<layer>.+) (?P<why>does not support dynamic shapes)")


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
        elif verdict := next(filter(None, (each.match(line) for each in _VERDICTS)), None):
            kind = verdict.groupdict().get("kind")
            why = f"{kind}: {verdict['why']}" if kind else verdict["why"]
            log.reasons.setdefault(verdict["layer"], explanations.get(verdict["layer"], why))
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
