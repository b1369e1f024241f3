"""One build from top to bottom: convert, run the job, verify, and store with a manifest."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from orchestrator.building.advice import advice_for
from orchestrator.building.application import check_application
from orchestrator.building.context import Context
from orchestrator.building.copies import InputCopies, input_copies
from orchestrator.building.job_inputs import ConvertedModel, convert_natively, convert_to_onnx
from orchestrator.building.jobs import JobResult, mark_collected, run_job
from orchestrator.building.pinning import asked_layers
from orchestrator.building.preparation import prepare_graph
from orchestrator.building.request import BuildRequest, model_record
from orchestrator.building.verifiers import verifier_for
from orchestrator.dla.prediction import chip_of, predict_placement
from orchestrator.end_to_end.interface import end_to_end_of
from orchestrator.errors import BuildFailed
from orchestrator.events import BuildLog
from orchestrator.files import sha256_of
from orchestrator.graph.graph import Graph
from orchestrator.job_format import BuildSpec, Dla
from orchestrator.planning.plan import Plan
from orchestrator.platforms.facts import Facts
from orchestrator.remote.jobs.job import Job
from orchestrator.store.engines import Entry
from orchestrator.store.manifest import (
    PLUGIN_NAME,
    BuildRecord,
    EndToEndRecord,
    EngineFile,
    ImageRecord,
    Manifest,
    ModelRecord,
    PluginFile,
    TargetRecord,
)
from orchestrator.strategies.base import Accepted, Attempt
from orchestrator.values import Check, digest_of
from orchestrator.verification.verifier import (
    BaseVerifier,
    accuracy_warnings,
    check_placement,
    gpu_checks_not_run,
    require_passed,
)


def build_engine(request: BuildRequest, context: Context) -> Entry:
    store = context.store
    with store.scratch() as scratch, input_copies(scratch, store.digests) as copies:
        return _EngineBuild(request, context, scratch, copies).run()


class _EngineBuild:
    """A job that succeeded stays on its target until its engine is stored or rejected.

    So after a crash, a lost link or a full disk, the next run collects it and builds nothing.
    """

    def __init__(
        self, request: BuildRequest, context: Context, scratch: Path, copies: InputCopies
    ) -> None:
        self._request, self._copies = request, copies
        self._plan = request.plan
        """Once prepared, its model and options name the copies. The request's never do."""
        self._context, self._store, self._scratch = context, context.store, scratch
        self._log = BuildLog(context.reporter, self._plan.warnings)
        self._succeeded: list[Job] = []
        self._graph: Graph | None = None
        self._fp32_layers: dict[str, tuple[str, ...]] = {}
        self._native: ConvertedModel | None = None
        self._verifier: BaseVerifier | None = None

    def run(self) -> Entry:
        model = self._prepare()
        built, accepted = self._build()
        with self._rejecting_on_failure():
            files = _delivered_files(built, self._plan.route.plugins)
        files += self._plan.options.plugin_library
        checks = self._verify(built, files) | accepted.checks

        self._context.reporter.stage("storing")
        manifest = self._manifest(model, built, files, checks, accepted)
        names = (file.file for file in manifest.delivered)
        entry = self._store.add(manifest, dict(zip(names, files, strict=True)))
        self._allow_pruning()
        return entry

    def _prepare(self) -> ModelRecord:
        """Copy the inputs. Make a graph or a native parser's files, and with a GPU a verifier."""
        request = self._request
        with self._log.stage("converting"):
            self._plan = plan = self._copies.of_plan(request.plan)
            names = plan.model.class_names(plan.options)
            if plan.route.name == "native":
                asked_layers(plan.model, plan.options, None)  # It refuses --keep-fp32 here.
                self._native = convert_natively(plan, self._context, self._scratch)
            else:
                prepared = prepare_graph(plan.model, plan.options, plan.route, self._log)
                self._graph, self._fp32_layers = prepared.graph, prepared.fp32_layers
                self._plan = replace(plan, approximation=prepared.approximation)
            if plan.environment.has_gpu:
                renamed = self._native.outputs if self._native else None
                self._verifier = verifier_for(
                    plan.model, plan.strategy, plan.route.tensorrt, renamed, plan.strategy.samples
                )
        return model_record(request.model_set, request.plan.model, names, self._store.digests)

    def _build(self) -> tuple[JobResult, Accepted]:
        """Run the strategy's attempts until it accepts an engine."""
        plan, verifier, scratch = self._plan, self._verifier, self._scratch
        root, copies = self._store.root, self._copies
        inputs = copies.build_inputs(plan.model, plan.route, self._graph, root, self._log)
        attempts = plan.strategy.start(replace(inputs, shared=self._context.shared))
        attempt = attempts.first()
        while True:
            extra_feeds = attempts.feeds() if verifier else []
            feeds = [*verifier.write_feeds(scratch), *extra_feeds] if verifier else []
            built = self._run_job(attempt, feeds)
            if built.failure:
                if built.status.cancelled:
                    raise built.failure
                attempt = attempts.recover(built.failure, built.status.log_tail)
                continue
            outputs = verifier.extra_outputs(built.folder, len(extra_feeds)) if verifier else None
            with self._rejecting_on_failure():
                verdict = attempts.review(built.folder, built.result, outputs)
            if isinstance(verdict, Accepted):
                return built, verdict
            attempt = verdict

    def _run_job(self, attempt: Attempt, feeds: Sequence[Path]) -> JobResult:
        plan, request, verifier = self._plan, self._request, self._verifier
        converted = self._convert(attempt.graph)
        caches, fingerprint = self._store.timing_caches, plan.environment.fingerprint
        shared, reporter = self._context.shared, self._context.reporter
        if shared:
            shared.pull_timings(fingerprint, caches, reporter)
        timing_files = caches.copy_to(fingerprint, self._scratch)
        others = (*timing_files, *feeds, *plan.options.plugin_library)
        # So that a job from another version, of this tool or TensorRT, is not taken for this one.
        versions = [request.recipe, plan.environment.tensorrt]
        job = Job(
            id=f"build-{digest_of([request.key, versions, attempt.id])[:16]}",
            title=f"{plan.model.name} ({plan.strategy.precision}) for {plan.target.name}",
            spec=attempt.spec(_build_spec(plan, attempt.graph, converted, feeds, timing_files)),
            inputs=converted.files | attempt.inputs | {p.name: p for p in others},
            ticket={"collect_with": self._context.collect_with},
        )
        # The host computes the reference's outputs while the target builds.
        built = run_job(
            job, plan.runner, self._context, self._scratch, lambda: verifier and verifier.expected
        )
        for stage, seconds in built.result.timings.items():
            self._log.spent(f"builder {stage}", seconds)
        # The builder says which it read, since another client may have started the job.
        merged, read = built.folder / "timing.cache", built.result.timing_caches
        if caches.store_merged(fingerprint, merged, read) and shared:
            shared.push_timings(fingerprint, merged, read, reporter)
        if built.failure:
            mark_collected(job, plan.runner, self._context)
        else:
            self._succeeded.append(job)
        return built

    def _convert(self, graph: Graph | None) -> ConvertedModel:
        if self._native:
            return self._native
        assert graph
        with self._log.timing("converting"):
            return convert_to_onnx(self._plan, graph, self._scratch)

    def _verify(self, built: JobResult, files: list[Path]) -> dict[str, Check]:
        options, verifier = self._plan.options, self._verifier
        precision = self._plan.strategy.precision
        with self._log.stage("verifying"):
            with self._rejecting_on_failure():
                if verifier:
                    checks = verifier.judge(built.folder, built.result, precision)
                else:
                    checks = gpu_checks_not_run("it was built with no GPU")
                checks["dla_placement"] = check_placement(built.result, self._graph, options.dla)
            if verifier and self._plan.target.host.app_image:
                checks["application"] = check_application(
                    files, options.dla, self._plan.target, self._context, self._scratch
                )
            advice = advice_for(checks, self._plan, self._graph, verifier) if verifier else None
        with self._rejecting_on_failure():
            require_passed(checks, options.precision, advice)
        if verifier:
            self._log.warn(*accuracy_warnings(checks))
        self._log.warn(*checks["dla_placement"].figures.get("warnings", ()))
        return checks

    def _manifest(
        self,
        model: ModelRecord,
        built: JobResult,
        files: Sequence[Path],
        checks: dict[str, Check],
        accepted: Accepted,
    ) -> Manifest:
        request, plan, result = self._request, self._request.plan, built.result
        return Manifest(
            key=request.key,
            identity=request.identity,
            created=datetime.now(timezone.utc),
            model=model,
            options=plan.options.model_dump(mode="json", exclude_unset=True),
            command=self._context.command,
            target=TargetRecord(
                name=plan.target.name,
                host=plan.target.host.name,
                facts=_publishable(plan.target.facts),
            ),
            fingerprint=plan.environment.fingerprint,
            build=BuildRecord(
                runner=plan.environment.runner,
                generation=plan.environment.generation,
                tensorrt=result.tensorrt or plan.environment.tensorrt,
                route=plan.route.name,
                decode=plan.route.decode,
                precision=plan.strategy.precision,
                fp32_layers=self._fp32_layers,
                dla_core=plan.options.dla,
                approximation=self._plan.approximation,
                workspace_mib=plan.workspace_mib,
                image=ImageRecord(**built.image.model_dump()) if built.image else None,
                recipe=request.recipe,
            ),
            engine=EngineFile(
                file=plan.engine_name,
                **_content_of(files[0]),
                tensors=result.tensors,
                implicit_batch=result.implicit_batch,
                compute_capabilities=result.compute_capabilities or (),
            ),
            end_to_end=_end_to_end_record(self._plan),
            plugins=tuple(PluginFile(file=path.name, **_content_of(path)) for path in files[1:]),
            calibration=accepted.calibration,
            checks=checks,
            warnings=tuple(dict.fromkeys([*self._log.warnings, *result.warnings])),
            timings=self._log.timings,
        )

    @contextmanager
    def _rejecting_on_failure(self) -> Iterator[None]:
        """A failure in this block is the engine's, so the next run must build another."""
        try:
            yield
        except BuildFailed:
            self._allow_pruning()
            raise

    def _allow_pruning(self) -> None:
        for job in self._succeeded:
            mark_collected(job, self._plan.runner, self._context)


def _build_spec(
    plan: Plan,
    graph: Graph | None,
    converted: ConvertedModel,
    feeds: Sequence[Path],
    timing_caches: Sequence[Path],
) -> BuildSpec:
    options = plan.options
    return BuildSpec(
        generation=plan.environment.generation,
        tensorrt=plan.environment.tensorrt,
        has_gpu=plan.environment.has_gpu,
        source=converted.source,
        options=options,
        profile={name: shapes._asdict() for name, shapes in converted.profile.items()},
        fp32_tensors=converted.fp32_tensors,
        workspace_mib=plan.workspace_mib,
        dla=_dla_spec(plan, graph),
        plugins=plan.route.plugins,
        libraries=[f"in/{path.name}" for path in options.plugin_library],
        timing_caches=[f"in/{path.name}" for path in timing_caches],
        fingerprint=plan.environment.fingerprint.id,
        feeds=[f"in/{path.name}" for path in feeds],
    )


def _end_to_end_record(plan: Plan) -> EndToEndRecord | None:
    engine = end_to_end_of(plan.model, plan.options, plan.route.tensorrt)
    return EndToEndRecord.model_validate(engine.record()) if engine else None


def _dla_spec(plan: Plan, graph: Graph | None) -> Dla | None:
    if plan.options.dla is None:
        return None
    dla: Dla = {"core": plan.options.dla, "strict": plan.options.dla_strict}
    # Orin's default is half of the core's SRAM, which leaves room for a second subgraph.
    if graph and chip_of(plan.target.facts.compute_capability) == "orin":
        placement = predict_placement(graph, "orin", plan.route.tensorrt)
        return dla | {"whole_sram": True} if len(placement.subgraphs) == 1 else dla
    return dla


def _delivered_files(built: JobResult, plugins: Sequence[str]) -> list[Path]:
    """The engine, then a library for each of its plugins."""
    files = sorted(p for p in built.folder.iterdir() if p.is_file() and p.stat().st_size)
    engine = built.folder / "engine"
    libraries = [path for path in files if re.fullmatch(PLUGIN_NAME, path.name)]
    if engine not in files:
        problem = "no engine"
    elif len(libraries) != len(plugins):
        problem = f"{len(libraries)} plugin libraries, not {len(plugins)}"
    else:
        return [engine, *libraries]
    raise BuildFailed(f"The builder left {problem}.", "Run it again with --verbose.")


def _content_of(path: Path) -> dict[str, Any]:
    return {"sha256": sha256_of(path), "size": path.stat().st_size}


def _publishable(facts: Facts) -> Facts:
    """Leave out the host's other images, and Docker's errors, which may quote its settings."""
    docker = facts.docker and facts.docker.model_copy(update={"images": (), "problem": None})
    return facts.model_copy(update={"docker": docker})
