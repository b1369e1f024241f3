"""Running an engine that exists on a target, and judging it as a build would."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.building.advice import advice_for_reused
from orchestrator.building.context import Context
from orchestrator.building.copies import InputCopies
from orchestrator.building.jobs import JobResult, run_engine
from orchestrator.building.verifiers import verifier_for
from orchestrator.events import BuildLog
from orchestrator.options import Precision
from orchestrator.planning.plan import Plan
from orchestrator.store.manifest import Manifest
from orchestrator.values import Check, check_warnings
from orchestrator.verification.verifier import (
    BaseVerifier,
    accuracy_warnings,
    gpu_checks_not_run,
    require_passed,
)


def recheck(
    manifest: Manifest,
    earlier: Manifest,
    files: Sequence[Path],
    plan: Plan,
    copies: InputCopies,
    context: Context,
    scratch: Path,
) -> Manifest:
    """The manifest of a reused engine, with new checks. Raises `BuildFailed` or `NotReusable`."""
    log = BuildLog(context.reporter)
    context.reporter.stage("preparing the checks")
    plan = copies.of_plan(plan)
    model, options, renamed = plan.model, plan.options, None
    if plan.route.name == "native":
        renamed = model.native_source(plan.route, scratch).outputs
    verifier = verifier_for(
        model, plan.strategy, plan.route.tensorrt, renamed, plan.strategy.samples
    )
    inputs = copies.build_inputs(model, plan.route, None, context.store.root, log)
    # An ONNX file's metadata may have changed since, and with it the hash that was recorded.
    hashes = {path: earlier.identity["files"][role] for role, path in model.files.items()}
    gate = plan.strategy.start(replace(inputs, digest=lambda p: hashes.get(p) or inputs.digest(p)))
    gate.require_same_engine(earlier.calibration)
    extra_feeds = gate.feeds()

    feeds = [*verifier.write_feeds(scratch), *extra_feeds]
    done = run_engine(files, options.dla, feeds, plan.runner, context, scratch)
    context.reporter.stage("verifying")
    checks = judge_run(done, verifier, plan.strategy.precision)
    if done.result.loaded and not done.failure:
        outputs = verifier.extra_outputs(done.folder, len(extra_feeds))
        checks |= gate.judge_again(manifest.checks, outputs)
    advice = None if done.failure else advice_for_reused(checks, plan, earlier, verifier)
    require_passed(checks, options.precision, advice)
    log.warn(*accuracy_warnings(checks))

    assert manifest.reused
    lasting = _lasting_warnings(earlier, checks)
    repeated = {"checks_repeated": tuple(checks), "checked_on": plan.target.name}
    return manifest.model_copy(
        update={
            "checks": manifest.checks | checks,
            "warnings": tuple(dict.fromkeys([*lasting, *log.warnings])),
            "reused": manifest.reused.model_copy(update=repeated),
        }
    )


def judge_run(
    done: JobResult, verifier: BaseVerifier | str, precision: Precision
) -> dict[str, Check]:
    """The GPU checks after `run_engine`. `verifier` may be the reason why there is none."""
    loaded = {"deserialised": Check.judged(done.load_failure)}
    if not done.result.loaded:
        return gpu_checks_not_run("the engine does not load") | loaded
    if done.failure:
        failed = {"accuracy": Check.judged(done.failure.cause)}
        return gpu_checks_not_run("the engine does not run") | loaded | failed
    if isinstance(verifier, str):
        return gpu_checks_not_run(verifier) | loaded
    return verifier.judge(done.folder, done.result, precision)


def _lasting_warnings(earlier: Manifest, repeated: dict[str, Check]) -> list[str]:
    """All but those of the repeated checks, and about the samples and labels that they read."""
    outdated = check_warnings({name: earlier.check(name) for name in repeated})
    kept = [text for text in earlier.warnings if text not in outdated]
    paths = [str(path) for name in ("samples", "labels") if (path := earlier.options.get(name))]
    return [text for text in kept if not any(path in text for path in paths)]
