"""The files of one device's next release, and which of them must be sent."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.sources import ResolvedEngine
from orchestrator.files import write_atomically
from orchestrator.fleet.desired import DesiredEngine, release_id
from orchestrator.fleet.drift import Assessment
from orchestrator.fleet.snapshot import ReleasedEngine
from orchestrator.fleet.steps import Change, load_checks
from orchestrator.job_format import Tensor
from orchestrator.store.manifest import DeliveredFile, Manifest, PluginFile


@dataclass(frozen=True)
class _File:
    sha256: str
    size: int
    content: Path | bytes | None
    """`None` if the device has it already, or if this is only a dry run."""


class ReleaseBundle:
    """An engine that the device has sound stays as it is, even if the store has another build."""

    def __init__(self, assessment: Assessment, resolved: Mapping[str, ResolvedEngine]) -> None:
        self.assessment = assessment
        self.device = assessment.device
        self.id = release_id(assessment.wanted)
        self._kept = dict(self.device.snapshot.kept_files())
        self._files: dict[str, _File] = {}
        self._engines: dict[str, ReleasedEngine] = {}
        self.unbuilt_bytes = 0
        parts = []
        for wanted in assessment.wanted:
            own = self.device.snapshot.intact(wanted.file, wanted.key)
            entry = None if own else resolved[wanted.key].entry
            if manifest := own or resolved[wanted.key].manifest:
                parts.append((wanted, manifest, entry.folder if entry else None))
            else:
                self.unbuilt_bytes += wanted.model_bytes
        # Engines that need one plugin each come with their own copy. The newest serves them all.
        for _, manifest, folder in sorted(parts, key=lambda part: part[1].created.timestamp()):
            self._files |= {plugin.file: _stored(plugin, folder) for plugin in manifest.plugins}
        for wanted, manifest, folder in parts:
            self._files[wanted.file] = _stored(manifest.engine, folder)
            self._add_manifest(manifest, wanted)

    @property
    def bytes_to_send(self) -> int:
        return self.unbuilt_bytes + sum(file.size for file in self._missing().values())

    def change(self, context: Context) -> Change:
        """What the device's install step is told."""
        engines = {file: engine.model_dump(mode="json") for file, engine in self._engines.items()}
        holds, largest = self.device.snapshot.holds, max(f.size for f in self._files.values())
        return Change(
            detail=self.assessment.changes,
            lifts=[hold.id for hold in holds if hold.covers(self.assessment.wanted)],
            load_checks=load_checks(self.device, self._engines, largest, context),
            release={"id": self.id, "engines": engines},
            files={
                name: {
                    "sha256": file.sha256,
                    "size": file.size,
                    "kept": self._kept.get(file.sha256),
                }
                for name, file in self._files.items()
            },
        )

    def inputs(self, scratch: Path) -> dict[str, Path]:
        paths = {}
        for name, file in self._missing().items():
            assert file.content is not None
            paths[name] = file.content if isinstance(file.content, Path) else scratch / file.sha256
            if isinstance(file.content, bytes) and not paths[name].exists():
                write_atomically(paths[name], file.content)
        return paths

    def interface_changes(self) -> Iterator[str]:
        """How the application would find its engines' tensors changed."""
        live = self.device.snapshot.live
        for file, old in live.engines.items() if live else ():
            namesake = next((e for e in self._engines.values() if e.model == old.model), None)
            new = self._engines.get(file) or namesake
            if new and _interface(old) != _interface(new):
                yield f"{new.model} had {_interface(old)} and would have {_interface(new)}"

    def _missing(self) -> dict[str, _File]:
        return {name: file for name, file in self._files.items() if file.sha256 not in self._kept}

    def _add_manifest(self, stored: Manifest, wanted: DesiredEngine) -> None:
        """Under the names, and with the plugins, that this release has."""
        model, file = wanted.model.name, wanted.file
        shared = {plugin.file: self._files[plugin.file] for plugin in stored.plugins}
        plugins = [
            PluginFile(file=name, sha256=f.sha256, size=f.size) for name, f in shared.items()
        ]
        text = stored.delivered_as(file, model, plugins).to_json().encode()
        self._files[f"{file}.json"] = _File(hashlib.sha256(text).hexdigest(), len(text), text)
        self._engines[file] = ReleasedEngine(
            model=model,
            key=wanted.key,
            source=wanted.source,
            plugins=tuple(shared),
            dla_core=stored.build.dla_core,
            tensors=stored.engine.tensors,
            implicit_batch=stored.engine.implicit_batch,
        )


def _stored(file: DeliveredFile, folder: Path | None) -> _File:
    return _File(file.sha256, file.size, folder and folder / file.file)


def _interface(engine: ReleasedEngine) -> str:
    batch = f" in batches of up to {engine.implicit_batch}" if engine.implicit_batch else ""
    return f"({', '.join(map(_describe, engine.tensors))}){batch}"


def _describe(tensor: Tensor) -> str:
    return f"{tensor.direction} {tensor.name} {tensor.dtype} {'x'.join(map(str, tensor.shape))}"
