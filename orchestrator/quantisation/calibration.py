"""Calibration scales: TensorRT's cache format, fitting scales to a graph, and storing them."""

import math
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from orchestrator.dla.rewrites import original_of
from orchestrator.errors import InputError
from orchestrator.files import Digest, write_atomically
from orchestrator.formats.base import Model, Route
from orchestrator.graph.pointwise import PointwiseFunctions
from orchestrator.graph.topology import Topology
from orchestrator.quantisation.layers import MOVING_OPS, find_layers, needed_scales
from orchestrator.quantisation.report import CalibrationSource
from orchestrator.text import printable, read_text
from orchestrator.values import Version, digest_of

STEPS = 127
Scales = dict[str, float]
"""For each tensor, the value of one integer step: its range divided by 127."""

_HEADER = re.compile(r"TRT-\d+-(EntropyCalibration2?|MinMaxCalibration)")
_ENTRY = re.compile(r"(?P<name>.+):\s*(?P<bits>[0-9a-fA-F]{1,8})")
_USE_IMAGES = "Give --calib a folder of pictures, or the cache that was made for this network."
METHOD = 1
"""Raise it when scales that were stored earlier should no longer be used."""


def read_cache(path: Path) -> Scales:
    header, *lines = read_text(path).split("\n")
    if not _HEADER.fullmatch(header.strip()):
        raise InputError(
            f"{path} is not a TensorRT calibration cache: it does not begin with a line such as "
            "TRT-8502-EntropyCalibration2.",
            _USE_IMAGES,
        )
    scales = {}
    for number, line in enumerate(lines, 2):
        if not line.strip():
            continue
        if not (entry := _ENTRY.fullmatch(line.strip())):
            raise InputError(f"{path}:{number} is not `tensor: hexadecimal scale`.", _USE_IMAGES)
        (scale,) = struct.unpack(">f", int(entry["bits"], 16).to_bytes(4, "big"))
        # TensorRT writes such scales for tensors that overflowed or stayed at zero.
        if math.isfinite(scale) and scale > 0:
            scales[entry["name"]] = scale
    return scales


def format_cache(scales: Scales, version: Version) -> str:
    """A cache for that TensorRT. The algorithm is the one that the builder's calibrator names."""
    major, minor, patch = (*version, 0, 0)[:3]
    number = major * (10000 if major >= 10 else 1000) + minor * 100 + patch
    entries = (f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in scales.items())
    return f"TRT-{number}-EntropyCalibration2\n" + "".join(entries)


def fit_scales(scales: Scales, topology: Topology) -> Scales:
    """A scale for each tensor of this graph that has one in `scales`, or can derive one."""
    fitted = {}
    for spec in topology.graph.inputs:
        # tensorrt_demos' caches call the input 000_net.
        if scale := scales.get(spec.name) or scales.get("000_net"):
            fitted[spec.name] = scale
    for node in topology.nodes:
        sources = topology.sources(node)
        for name in topology.activations.intersection(node.output):
            # A convolution that has absorbed its batch norm gives what the batch norm gave.
            is_folded = node.op_type == "Conv" and f"{name}_bn" not in topology.producers
            own = (is_folded and scales.get(f"{name}_bn")) or scales.get(name)
            if scale := own or fitted.get(original_of(name)) or scales.get(original_of(name)):
                fitted[name] = scale
            elif node.op_type in MOVING_OPS and all(source in fitted for source in sources):
                fitted[name] = max(fitted[source] for source in sources)
    return dict(sorted(fitted.items()))


def with_inner_scales(fitted: Scales, topology: Topology) -> Scales:
    """Add scales for the tensors inside activations, as if calibrated on their inputs' ranges.

    A DLA's form of Mish has other tensors than the GPU's, and one without a scale stays in FP16.
    """
    functions, scales = PointwiseFunctions(topology), dict(fitted)
    for source in (name for name in topology.producers if name in fitted):
        nodes = functions.nodes_from(source)
        if all(node.output[0] in scales for node in nodes):
            continue
        with suppress(InputError):
            steps = fitted[source] * np.arange(-STEPS, STEPS + 1)
            for name, values in functions.values(source, nodes, steps).items():
                if 0 < (largest := float(np.abs(values).max())) < math.inf:
                    scales.setdefault(name, float(np.float32(largest / STEPS)))
    return dict(sorted(scales.items()))


def missing_scales(fitted: Scales, topology: Topology) -> list[str]:
    return [name for name in needed_scales(find_layers(topology)) if name not in fitted]


def read_covering_cache(path: Path, topology: Topology) -> Scales:
    """The user's cache, if it covers the network up to the decode."""
    fitted = fit_scales(read_cache(path), topology)
    if missing := missing_scales(fitted, topology):
        raise InputError(
            f"{path} does not cover this network: it has no usable scale for {len(missing)} of "
            f"its tensors, starting with {printable(', '.join(missing[:3]))}.",
            _USE_IMAGES,
        )
    return fitted


@dataclass(frozen=True)
class Calibration:
    model: Model
    route: Route
    reference: Topology
    images: Sequence[Path]
    user_cache: Path | None
    store: Path
    digest: Digest

    @cached_property
    def calibrator_aborted(self) -> bool:
        """Whether this TensorRT's calibrator has aborted on this network, so Q/DQ replaces it."""
        return not self.route.for_dla and self._abort_path.exists()

    def after_abort(self) -> "Calibration":
        """Store that, so that a rerun attaches to the Q/DQ build, and other devices start there."""
        write_atomically(self._abort_path, f"{self.route.tensorrt}\n")
        return replace(self)

    @property
    def is_explicit(self) -> bool:
        """Whether the scales go into Q/DQ nodes, and not to TensorRT's calibrator."""
        return self.route.tensorrt.strongly_typed or self.calibrator_aborted

    @property
    def source(self) -> CalibrationSource:
        if self.user_cache:
            return "cache"
        # TensorRT's calibrator would need an end-to-end engine's frames, which take gigabytes.
        return "host" if self.is_explicit or self.route.end_to_end else "tensorrt"

    @cached_property
    def key(self) -> str:
        """Everything that decides the scales or their names, and nothing about the device."""
        model = self.model
        files = [self.user_cache] if self.user_cache else self.images
        content = {
            "method": METHOD,
            "model": {role: self.digest(path) for role, path in model.files.items()},
            "settings": {key: value for key, value in model.settings.items() if key != "batch"},
            "profile": model.profile,
            "preprocessing": model.preprocessing and model.preprocessing.model_dump(),
            "data": [self.digest(path) for path in files],
            "layers": [n.output[0] for n in self.reference.nodes if self.reference.is_weighted(n)],
            # These parsers number the tensors that have no name, each version in its own way.
            "parser": self.route.tensorrt.version if self.route.name == "native" else None,
        }
        return digest_of(content)[:24]

    @property
    def folder(self) -> Path:
        return self.store / self.key

    def scales_for(self, topology: Topology | None) -> Scales | None:
        """The known scales, fitted to an ONNX graph if one is given; `None` if there are none."""
        if self.user_cache:
            return read_covering_cache(self.user_cache, topology or self.reference)
        with suppress(InputError):  # A missing or damaged file is made again.
            scales = read_cache(self._path)
            if not topology:
                return scales or None
            if not missing_scales(fitted := fit_scales(scales, topology), topology):
                return fitted
        return None

    def keep(self, scales: Scales) -> None:
        write_atomically(self._path, format_cache(scales, self.route.tensorrt.version))

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.source}.cache"

    @property
    def _abort_path(self) -> Path:
        name = digest_of([self.route.tensorrt.version, self.route.decode])[:16]
        return self.folder / f"aborted-{name}"
