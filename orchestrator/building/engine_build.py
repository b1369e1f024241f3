"""One engine, from its plan to its place in the store."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.building import checks
from orchestrator.building.build_jobs import BuildJobs
from orchestrator.building.build_log import BuildLog
from orchestrator.building.context import Context
from orchestrator.building.conversion import ConvertedModel, fitted_graph, onnx_source
from orchestrator.building.jobs import JobResult
from orchestrator.building.native_route import native_source
from orchestrator.building.record import make_manifest, model_record
from orchestrator.building.request import BuildRequest
from orchestrator.checks import Check
from orchestrator.errors import BuildFailed
from orchestrator.graph.graph import Graph
from orchestrator.platforms.environment import application_environment
from orchestrator.store.engines import Entry
from orchestrator.store.manifest import PLUGIN_NAME
from orchestrator.verification.verifier import Verifier


def build_engine(request: BuildRequest, context: Context) -> Entry:
    with context.store.scratch() as scratch:
        return _EngineBuild(request, context, scratch).run()


class _EngineBuild:
    def __init__(self, request: BuildRequest, context: Context, scratch: Path) -> None:
        self._request, self._plan = request, request.plan
        self._context, self._scratch = context, scratch
        self._is_int8 = self._plan.options.precision == "int8"
        self._log = BuildLog(context.reporter, self._plan.warnings)
        self._jobs = BuildJobs(request, context, scratch, self._log)
        self._graph: Graph | None = None
        """What is built, on the ONNX route."""
        self._verifier: Verifier | None = None
        """What the engine is run on, where there is a GPU."""

    def run(self) -> Entry:
        model = model_record(self._request)  # The files may be gone in half an hour.
        source = self._convert()
        if source and not self._is_int8:
            finished, verdicts = self._build(source), {}
        else:
            finished, gate = self._build_within_budget(source)
            verdicts = {"int8": gate}
        with self._jobs.validation():
            files = _delivered_files(finished, self._plan.route.plugins)
        verdicts = self._verify(finished, files) | verdicts

        self._context.reporter.stage("storing")
        manifest = make_manifest(
            self._request, self._context, model, finished, files, verdicts, self._log
        )
        names = (file.file for file in manifest.delivered)
        entry = self._context.store.add(manifest, dict(zip(names, files, strict=True)))
        self._jobs.release()
        return entry

    def _convert(self) -> ConvertedModel | None:
        """`None` for INT8 on the ONNX route, where each attempt has a graph of its own."""
        plan = self._plan
        source: ConvertedModel | None
        with self._log.stage("converting"):
            if plan.route.name == "native":
                source = native_source(plan, self._context, self._scratch)
            else:
                self._graph = fitted_graph(plan.model, plan.route)
                source = None if self._is_int8 else self._source_of(self._graph)
            if plan.environment.has_gpu:
                # The INT8 gate reads the samples itself, and is lenient with unreadable ones.
                samples = None if self._is_int8 else plan.options.samples
                self._verifier = Verifier(plan.model, samples, source.outputs if source else None)
        return source

    def _source_of(self, graph: Graph) -> ConvertedModel:
        plan = self._plan
        return onnx_source(plan.model, graph, plan.route, plan.options.precision, self._scratch)

    def _build(
        self, source: ConvertedModel, validation: Sequence[Path] = (), variant: str = ""
    ) -> JobResult:
        verifier = self._verifier
        feeds = [*verifier.write_feeds(self._scratch), *validation] if verifier else []
        return self._jobs.run(
            source, feeds, variant, meanwhile=lambda: verifier and verifier.expected
        )

    def _build_within_budget(self, native: ConvertedModel | None) -> tuple[JobResult, Check]:
        """Build in INT8, and once more with further layers in FP16 if that loses too much."""
        from orchestrator.quantisation.attempts import Int8Build

        plan, store, verifier = self._plan, self._context.store, self._verifier
        with self._log.stage("preparing INT8"):
            int8 = Int8Build(
                plan.model,
                plan.route,
                plan.options,
                self._graph,
                folder=store.calibrations,
                scratch=self._scratch,
                digest=store.digests.of,
                reporter=self._context.reporter,
            )
            self._log.warn(*int8.warnings)
            attempt = int8.first_attempt()
        while True:
            source = self._source_of(attempt.graph) if attempt.graph else native
            assert source
            source = replace(
                source, spec=source.spec | attempt.spec, files=source.files | attempt.inputs
            )
            validation = int8.feeds() if verifier else []
            finished = self._build(source, validation, attempt.id)
            with self._jobs.validation(), self._log.stage("verifying"):
                outputs = (
                    checks.judging_outputs(finished, verifier, len(validation))
                    if verifier
                    else None
                )
                report = int8.judge(attempt, finished.folder, outputs, finished.result.layers)
            if report.status != "failed":
                return finished, checks.of_int8(report)
            with self._jobs.validation(), self._log.stage("preparing INT8"):
                attempt = int8.retry(attempt, report)

    def _verify(self, finished: JobResult, files: list[Path]) -> dict[str, Check]:
        options, verifier = self._plan.options, self._verifier
        with self._log.stage("verifying"):
            with self._jobs.validation():
                if verifier:
                    verdicts = checks.judge(finished, verifier, options.precision)
                else:
                    verdicts = checks.not_run("it was built with no GPU")
                verdicts["dla_placement"] = checks.of_dla(finished, self._graph, options.dla)
            if verifier and self._plan.target.host.app_image:
                verdicts["application"] = self._load_in_application(files)
        with self._jobs.validation():
            checks.require_passed(verdicts, options.precision)
        if verifier and verdicts["accuracy"].status == "not_run":
            self._log.warn(f"Its accuracy was not checked: {verdicts['accuracy'].reason}")
        self._log.warn(*verdicts["dla_placement"].figures.get("warnings", ()))
        return verdicts

    def _load_in_application(self, files: list[Path]) -> Check:
        target, dla_core = self._plan.target, self._plan.options.dla
        environment = application_environment(target)
        finished = checks.run_engine(
            files, dla_core, [], target, environment, self._context, self._scratch
        )
        return Check.judged(checks.load_failure(finished), image=environment.image)


def _delivered_files(finished: JobResult, plugins: Sequence[str]) -> list[Path]:
    """The engine, then a library for each of its plugins."""
    files = sorted(p for p in finished.folder.iterdir() if p.is_file() and p.stat().st_size)
    engine = finished.folder / "engine"
    libraries = [path for path in files if re.fullmatch(PLUGIN_NAME, path.name)]
    if engine not in files:
        problem = "no engine"
    elif len(libraries) != len(plugins):
        problem = f"{len(libraries)} plugin libraries, not {len(plugins)}"
    else:
        return [engine, *libraries]
    raise BuildFailed(f"The builder left {problem}.", "Run it again with --verbose.")
