"""Checking an engine again, long after it was built."""

from functools import partial
from pathlib import Path

from orchestrator.building.application import check_application, found_bindings
from orchestrator.building.context import Context, one_target
from orchestrator.building.copies import input_copies
from orchestrator.building.jobs import run_engine
from orchestrator.building.recheck import judge_run
from orchestrator.building.verifiers import verifier_for
from orchestrator.capabilities import capabilities_of
from orchestrator.config.load import Config
from orchestrator.config.validation import validate
from orchestrator.data.inputs import InputChanged
from orchestrator.errors import Blocked, InputError
from orchestrator.files import copy_and_hash
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import find_models
from orchestrator.options import Options
from orchestrator.platforms.application import build_mismatch
from orchestrator.platforms.environment import application_environment, choose_environment
from orchestrator.platforms.facts import Environment, Target
from orchestrator.remote.runners import runner_for
from orchestrator.remote.runners.base import Runner
from orchestrator.store.identity import differences, file_digests
from orchestrator.store.manifest import Manifest
from orchestrator.strategies import strategy_for
from orchestrator.strategies.base import Strategy
from orchestrator.values import Check
from orchestrator.verification.verifier import BaseVerifier, gpu_checks_not_run

_BUILD_FOR_IT = "Name a device of the engine's fingerprint, or build it again for this one."


def reverify(
    manifest: Manifest, engine: Path, target: str | None, samples: Path | None, context: Context
) -> dict[str, Check]:
    """Hash the files, then run the engine on `target`, or where it was built if that is known."""
    with context.store.scratch() as scratch:
        return _reverify(manifest, engine, target, samples, context, scratch)


def _reverify(
    manifest: Manifest,
    engine: Path,
    target: str | None,
    samples: Path | None,
    context: Context,
    scratch: Path,
) -> dict[str, Check]:
    files, altered = copy_delivered(manifest, engine, scratch)
    if altered:
        failure = f"{', '.join(path.name for path in altered)} does not match the manifest"
        return {"integrity": Check.judged(failure), **gpu_checks_not_run("the files are damaged")}
    checks = {"integrity": Check.judged(None, files=len(files))}
    options = recorded_options(manifest)
    try:
        runner = find_runner(manifest, options, target, context)
    except Blocked as obstacle:
        if target:
            raise
        return checks | gpu_checks_not_run(f"{obstacle.cause} Name a device with --target.")

    if mismatch := build_mismatch(manifest.build.tensorrt, runner.environment.tensorrt):
        refused = {"deserialised": Check.judged(f"it was {mismatch}")}
        return checks | gpu_checks_not_run("the engine would not load") | refused

    run = partial(_run, manifest, options, files, samples, context, scratch)
    if not (device := runner.target).host.app_image:
        checks |= run(runner)
    else:
        application = check_application(files, options.dla, device, context, scratch)
        able = runner if found_bindings(application) else builder_or_why(manifest, options, device)
        checks |= gpu_checks_not_run(able) if isinstance(able, str) else run(able)
        checks["application"] = application
    for gate in strategy_for(options).gates:
        checks[gate] = Check.not_run("the gate runs only in a build; see the manifest")
    return checks


def _run(
    manifest: Manifest,
    options: Options,
    files: list[Path],
    samples: Path | None,
    context: Context,
    scratch: Path,
    runner: Runner,
) -> dict[str, Check]:
    with input_copies(scratch, context.store.digests) as copies:
        verifier: BaseVerifier | str
        if isinstance(model := _model_of(manifest, options, context), str):
            strategy, verifier = strategy_for(options), model
        else:
            strategy = strategy_for(options, model)
            verifier = _verifier_for(manifest, copies.of_model(model), strategy, samples, scratch)
        feeds = verifier.write_feeds(scratch) if isinstance(verifier, BaseVerifier) else []
        done = run_engine(files, options.dla, feeds, runner, context, scratch)
        return judge_run(done, verifier, strategy.precision)


def copy_delivered(
    manifest: Manifest, engine: Path, scratch: Path
) -> tuple[list[Path], list[Path]]:
    """Copies of the engine and its plugins, and the originals that do not match the manifest.

    The copies that are hashed are what runs, whatever a build publishes meanwhile.
    """
    originals = manifest.delivered_paths(engine)
    copies = [scratch / "delivered" / path.name for path in originals]
    altered = [
        path
        for path, copy, file in zip(originals, copies, manifest.delivered, strict=True)
        if copy_and_hash(path, copy) != file.sha256
    ]
    return copies, altered


def recorded_options(manifest: Manifest) -> Options:
    return validate(Options, manifest.options, lambda key: f"In the manifest, options.{key}")


def find_runner(manifest: Manifest, options: Options, name: str | None, context: Context) -> Runner:
    if name is None:
        name = manifest.target.host if manifest.target.host in context.config.hosts else "local"
    target = one_target(name, "--target", context)
    if target.host.app_image:
        return _suitable_runner(manifest, target, application_environment(target))
    return _builder(manifest, options, target)


def _builder(manifest: Manifest, options: Options, target: Target) -> Runner:
    keys = {"generation": manifest.build.generation, "image": options.image}
    chosen = validate(Options, keys, lambda key: f"In the manifest, {key}")
    try:
        environment = choose_environment(target, chosen, "trt10")
    except Blocked as obstacle:
        if "--generation" not in (obstacle.remedy or ""):
            raise
        raise Blocked(obstacle.cause, _BUILD_FOR_IT) from None  # The manifest chose it, not a flag.
    return _suitable_runner(manifest, target, environment)


def builder_or_why(manifest: Manifest, options: Options, target: Target) -> Runner | str:
    try:
        return _builder(manifest, options, target)
    except Blocked as obstacle:
        return obstacle.cause


def _suitable_runner(manifest: Manifest, target: Target, environment: Environment) -> Runner:
    if not environment.has_gpu:
        raise Blocked(f"{target.name} has no GPU to run the engine on.", "Name a device that has.")
    wanted, found = manifest.fingerprint, environment.fingerprint
    if wanted != found and not manifest.engine.compute_capabilities:
        changes = differences({"": wanted.model_dump()}, {"": found.model_dump()})
        raise Blocked(
            f"The engine was not built for {target.name}: {', '.join(changes)}.",
            _BUILD_FOR_IT,
        )
    return runner_for(target, environment)


def _model_of(manifest: Manifest, options: Options, context: Context) -> Model | str:
    """The model, or why there is none: its files must be those of the build."""
    record = manifest.model
    hashes = {role: file.sha256 for role, file in record.files.items()}
    try:
        folders = [Path(folder) for folder in record.folders]
        model_set = find_models(record.source, options, Config(), folders, stored=True)
        for model in model_set.models:
            if file_digests(model, context.store.digests) == hashes:
                return model
    except InputChanged:
        raise
    except InputError as error:
        return f"the model cannot be read: {error.cause}"
    return "the model's files have changed since the build"


def _verifier_for(
    manifest: Manifest, model: Model, strategy: Strategy, samples: Path | None, scratch: Path
) -> BaseVerifier:
    outputs = None
    tensorrt = capabilities_of(manifest.build.tensorrt, rtx=manifest.build.generation == "rtx")
    if manifest.build.route == "native":
        route = model.route(tensorrt, strategy.options)
        outputs = model.native_source(route, scratch).outputs
    if (original := strategy.samples) and original.is_dir():
        samples = samples or original
    return verifier_for(model, strategy, tensorrt, outputs, samples)
