"""`compare`: plan every variant, get each engine, then measure them one after another.

Engines stay in the store and are not published, so none can replace a file of the user's.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.building.context import Context, local_file_errors, one_target
from orchestrator.building.engine_io import EngineIO
from orchestrator.building.request import BuildRequest
from orchestrator.building.sources import get_or_build, sources_for
from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.formats.lookup import ModelSet, overlay
from orchestrator.options import Options, Precision, Size
from orchestrator.store.engines import Entry
from orchestrator.tuning.power import PowerState, contention_notes
from orchestrator.tuning.predictions import predictions
from orchestrator.tuning.results import CompareResult, VariantResult
from orchestrator.tuning.scoring import Scorer
from orchestrator.tuning.validation import ValidationSet, read_validation_set
from orchestrator.tuning.variants import Variant, list_variants, load_variants, plan_variant


def compare_variants(
    model: str | Path,
    target_name: str,
    options: Options,
    context: Context,
    *,
    precisions: Sequence[Precision],
    sizes: Sequence[Size | None],
    cores: Sequence[int | None],
    folders: Sequence[Path],
) -> CompareResult:
    usual = overlay(context.config.models.get(str(model)) or Options(), options)
    variants = list_variants(precisions, sizes, cores, usual)
    loaded = load_variants(model, variants, options, context, folders)
    name = next(each for each in loaded.values() if isinstance(each, ModelSet)).models[0].name
    target = one_target(target_name, "--target", context)
    for note in target.notes:
        context.reporter.note(note)
    planned = {variant: plan_variant(loaded[variant], target, context) for variant in variants}

    run = _CompareRun(name, planned, context)
    try:
        run.prepare()
        if run.build() and target.facts.is_jetson:  # Builds take hours, and settings change.
            target = one_target(target_name, "--target", context)
        run.measure()
    except KeyboardInterrupt:
        raise KeyboardInterrupt(context.left_running()) from None
    facts = target.facts
    is_timed = any(row.latency_ms is not None for row in run.rows.values())
    return CompareResult(
        model=name,
        target=target.name,
        gpu=facts.gpu if is_timed else None,
        power=PowerState.of(facts) if is_timed else None,
        variants=tuple(run.rows[variant] for variant in variants),
        notes=(*run.notes, *(contention_notes(facts) if is_timed else ())),
    )


class _CompareRun:
    def __init__(
        self,
        model: str,
        planned: dict[Variant, BuildRequest | OrchestrateError],
        context: Context,
    ) -> None:
        self._model, self._context = model, context
        self._requests = {v: r for v, r in planned.items() if isinstance(r, BuildRequest)}
        self._runnable = {
            variant: EngineIO(request.plan)
            for variant, request in self._requests.items()
            if request.plan.environment.has_gpu
        }
        self._entries: dict[Variant, Entry] = {}
        self._data: ValidationSet | None = None
        self.rows = {
            v: _stopped(v, e) for v, e in planned.items() if isinstance(e, OrchestrateError)
        }
        self.notes: list[str] = []

    def prepare(self) -> None:
        if not self._runnable:
            if self._requests:
                self.notes.append("Nothing was measured: this target builds with no GPU.")
            return
        context = self._context.about(self._model)
        try:
            with next(iter(self._requests.values())).model_set.naming_keys():
                data = read_validation_set(list(self._runnable.values()), context)
        finally:
            context.reporter.done()
        if isinstance(data, str):
            self.notes.append(f"Accuracy was not measured: {data}.")
        else:
            self._data = data

    def build(self) -> bool:
        """Get every engine into the store, and say whether any was not there yet."""
        was_stored = []
        for variant, request in self._requests.items():
            context = self._about(variant)
            try:
                found = get_or_build(request, sources_for(request, context), context)
            finally:
                context.reporter.done()
            was_stored.append(found.existed)
            if found.error:
                self.rows[variant] = _stopped(variant, found.error)
                continue
            assert found.entry
            self._entries[variant] = found.entry
            manifest = request.completed(found.entry.manifest)
            notes = [request.recipe_note(manifest)]
            if (precision := manifest.build.precision) != variant.precision:
                notes.append(f"the model has Q/DQ nodes, so it is built as {precision}")
            self.rows[variant] = VariantResult(
                variant,
                "cached" if found.existed else "built",
                manifest=manifest,
                notes=tuple(filter(None, notes)),
            )
        return not all(was_stored)

    def measure(self) -> None:
        """A manifest's figures may be from another board or power mode, so none is used."""
        scorer = Scorer(self._data) if self._data else None
        for variant in (each for each in self._entries if each in self._runnable):
            context, row = self._about(variant), self.rows[variant]
            try:
                with local_file_errors(context.store.root), context.store.scratch() as scratch:
                    self.rows[variant] = self._measure(row, scorer, context, scratch)
            except OrchestrateError as error:
                self.rows[variant] = replace(_stopped(variant, error), manifest=row.manifest)
            finally:
                context.reporter.done()

    def _measure(
        self, row: VariantResult, scorer: Scorer | None, context: Context, scratch: Path
    ) -> VariantResult:
        io, entry = self._runnable[row.variant], self._entries[row.variant]
        images = self._data.images if self._data else ()
        context.reporter.stage("preparing its inputs")
        done = io.run(entry, images, context, scratch)
        latency = done.result.latency_ms
        row = replace(
            row,
            latency_ms=latency.median if latency else None,
            p95_ms=latency.p95 if latency else None,
            images_per_second=done.result.images_per_second,
            device_memory_mib=done.result.device_memory_mib,
        )
        if not scorer:
            return row
        context.reporter.stage("scoring")
        with io.plan.model.files.unchanged():
            score = scorer.score(predictions(io, images, io.engine_outputs(images, done.folder)))
        if isinstance(score, str):
            return replace(row, notes=(*row.notes, f"accuracy was not measured: {score}"))
        return replace(row, accuracy=score)

    def _about(self, variant: Variant) -> Context:
        return self._context.about(f"{self._model} ({variant.name})")


def _stopped(variant: Variant, error: OrchestrateError) -> VariantResult:
    return VariantResult(variant, "blocked" if isinstance(error, Blocked) else "failed", error)
