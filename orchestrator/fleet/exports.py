"""The files that `export` adds to a release. They name the release's engine, and hold no copy."""

import posixpath
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.config.deploy import ExportKind
from orchestrator.export.deepstream import deepstream_folder
from orchestrator.export.deepstream_parser import PARSER_LIBRARY
from orchestrator.export.engine import ExportedEngine
from orchestrator.export.folder import FileCopy
from orchestrator.export.python import runtime_texts
from orchestrator.export.triton import triton_folder
from orchestrator.store.manifest import Manifest


@dataclass(frozen=True)
class ReleaseExport:
    """Paths are relative to the release's folder."""

    texts: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    parsers: tuple[str, ...] = ()
    """Libraries for the device to compile."""
    warnings: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.texts, *self.links, *self.parsers)


def release_export(kind: ExportKind, manifest: Manifest, root: str) -> ReleaseExport:
    """`manifest` has the names that its files have in the release, in the deployment at `root`."""
    if kind == "python":  # It reads the release's own engine and manifest, and serves every model.
        return ReleaseExport({f"{kind}/{name}": text for name, text in runtime_texts().items()})
    engine = ExportedEngine(manifest, Path(manifest.engine.file))
    place = f"{kind}/{engine.name}"
    if kind == "deepstream":
        current = f"{root}/current"
        folder = deepstream_folder([engine], installed_in=f"{current}/{place}")
    else:
        folder = triton_folder([engine])
    texts, links = {}, {}
    for name, content in folder.files.items():
        path = f"{place}/{name}"
        if isinstance(content, FileCopy):
            links[path] = posixpath.relpath(f"/{content.path}", f"/{posixpath.dirname(path)}")
        elif not name.endswith(".json"):  # The release has the manifest already.
            texts[path] = content
    parsers = (f"{place}/{PARSER_LIBRARY}",) if "Makefile" in folder.files else ()
    return ReleaseExport(texts, links, parsers, folder.warnings)
