"""Private copies of a model's files and data, which are proved to be the bytes that were hashed.

Conversion, calibration and the reference read only these, so the originals are then free to change.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.data.files import DataSource
from orchestrator.data.inputs import InputChanged, InputFiles
from orchestrator.data.plugin_libraries import delivered_name, library_role
from orchestrator.errors import InputError, OrchestrateError
from orchestrator.events import BuildLog
from orchestrator.files import copy_and_hash
from orchestrator.formats.base import Model, Route
from orchestrator.options import Options
from orchestrator.planning.plan import Plan
from orchestrator.store.digests import Digests
from orchestrator.store.identity import data_digests, data_sources, file_digests
from orchestrator.strategies.base import BuildInputs

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph


class InputCopies:
    def __init__(self, scratch: Path, digests: Digests) -> None:
        self._scratch, self._digests = scratch, digests
        self._originals: dict[Path, Path] = {}
        self._hashes: dict[Path, str] = {}

    def of_plan(self, plan: Plan) -> Plan:
        model = self.of_model(plan.model)
        return replace(plan, model=model, options=self.of_data(plan.model, plan.options))

    def of_model(self, model: Model) -> Model:
        """The same model, which reads its weights from copies."""
        sources = {role: DataSource(path) for role, path in model.files.items()}
        paths = self._copy_all(sources, file_digests(model, self._digests))
        return model.reading_from(InputFiles(paths))

    def of_data(self, model: Model, options: Options, only: str | None = None) -> Options:
        """The same options, which name copies of their data, or of `only` that option's."""
        hashes, sources = data_digests(model, options, self._digests), data_sources(options)
        if only:
            hashes = {only: hashes[only]} if only in hashes else {}
            sources = {only: sources[only]} if only in sources else {}
        copies = self._copy_all(sources, hashes)
        # A library's copy takes the name that it is delivered under.
        libraries = [
            copy.replace(copy.with_name(name))
            for name in map(delivered_name, options.plugin_library)
            if (copy := copies.pop(library_role(name), None))
        ]
        return options.model_copy(update={**copies, "plugin_library": tuple(libraries)})

    def build_inputs(
        self, model: Model, route: Route, graph: "Graph | None", store: Path, log: BuildLog
    ) -> BuildInputs:
        """What a strategy needs to work on the copies."""
        digest, shown = self._hashes.__getitem__, self.with_original_paths
        return BuildInputs(model, route, graph, self._scratch, store, digest, log, shown)

    def with_original_paths(self, text: str) -> str:
        for copy, original in self._originals.items():
            text = text.replace(str(copy), str(original))
        return text

    def _copy_all(
        self, sources: Mapping[str, DataSource], hashes: Mapping[str, str]
    ) -> dict[str, Path]:
        paths, found = {}, {}
        for role, source in sources.items():
            # The whole path is kept, since labels are matched to images by their folders too.
            inner = os.path.abspath(source.path).lstrip("/")
            paths[role] = self._scratch / "inputs" / str(len(self._originals)) / inner
            self._originals[paths[role]] = source.path
            try:
                found[role] = self._copy(source, paths[role])
            except InputError:  # It was there when it was hashed.
                raise InputChanged.of([role]) from None
        if changed := [role for role in {**hashes, **found} if hashes.get(role) != found.get(role)]:
            raise InputChanged.of(changed)
        return paths

    def _copy(self, source: DataSource, destination: Path) -> str:
        """Copy the files that will be read, and return the source's hash with their hashes."""
        files = [source.path]
        if source.path.is_dir():
            files = source.listing(source.path)
            destination.mkdir(parents=True)
        copies = {file: destination / file.relative_to(source.path) for file in source.used(files)}
        for file, copy in copies.items():
            if digest := copy_and_hash(file, copy):
                self._hashes[copy] = digest
            else:  # An unreadable image stays one, so that it is reported.
                copy.symlink_to(copy.with_name(".unreadable"))

        def digest_of_copy(file: Path) -> str:
            if file not in copies:
                return self._digests.of(file)
            if copies[file] not in self._hashes:
                raise InputError(f"{file} cannot be read.")
            return self._hashes[copies[file]]

        return replace(source, listing=lambda _: files).digest(digest_of_copy)


@contextmanager
def input_copies(scratch: Path, digests: Digests) -> Iterator[InputCopies]:
    """Make copies in `scratch`. An error in the block names the user's files instead of them."""
    copies = InputCopies(scratch, digests)
    try:
        yield copies
    except OrchestrateError as error:
        error.cause = copies.with_original_paths(error.cause)
        error.remedy = error.remedy and copies.with_original_paths(error.remedy)
        raise
