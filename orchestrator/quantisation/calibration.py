"""Where a build's scales come from, and keeping them so that a fleet calibrates once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.files import Digest, write_atomically
from orchestrator.formats.base import Model, Route
from orchestrator.graph.topology import Topology
from orchestrator.quantisation.cache import (
    Scales,
    fit_scales,
    format_cache,
    missing_scales,
    read_cache,
    read_covering_cache,
)
from orchestrator.quantisation.report import CalibrationSource
from orchestrator.values import digest_of

METHOD = 1
"""Raise it when scales that were stored earlier should no longer be used."""


@dataclass(frozen=True)
class Calibration:
    model: Model
    route: Route
    reference: Topology
    images: Sequence[Path]
    user_cache: Path | None
    store: Path
    digest: Digest

    @property
    def source(self) -> CalibrationSource:
        if self.user_cache:
            return "cache"
        return "host" if self.route.tensorrt.strongly_typed else "tensorrt"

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
            # These parsers number the tensors that have no name, each release in its own way.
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
