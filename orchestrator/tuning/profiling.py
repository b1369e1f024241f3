"""`profile`: run an engine under TensorRT's profiler. It needs the manifest, but not the model."""

from pathlib import Path

import numpy as np

from orchestrator.arrays import Tensors
from orchestrator.building.context import Context
from orchestrator.building.jobs import run_engine
from orchestrator.building.reverify import (
    builder_or_why,
    copy_delivered,
    find_runner,
    recorded_options,
)
from orchestrator.data.npz import write_tensors
from orchestrator.errors import Blocked, BuildFailed, InputError
from orchestrator.platforms.application import build_mismatch
from orchestrator.remote.runners.base import Runner
from orchestrator.store.manifest import Manifest
from orchestrator.tuning.layers import profile_layers
from orchestrator.tuning.power import PowerState, contention_notes
from orchestrator.tuning.results import ProfileResult
from orchestrator.values import Tensor
from orchestrator.verification.feeds import noise


def profile_engine(
    manifest: Manifest, engine: Path, target: str | None, context: Context
) -> ProfileResult:
    with context.store.scratch() as scratch:
        files, altered = copy_delivered(manifest, engine, scratch)
        if altered:
            raise InputError(
                f"{altered[0]} is missing, or does not match its manifest.",
                "Build the engine again.",
            )
        runner = _runner(manifest, target, context)
        write_tensors(feed := scratch / "feed.npz", generated_inputs(manifest))
        core = manifest.build.dla_core
        done = run_engine(files, core, [feed], runner, context, scratch, time_layers=True)
    if done.failure:
        raise done.failure
    result, facts = done.result, runner.target.facts
    if not result.layer_times:
        raise BuildFailed(
            "TensorRT's profiler reported no layers.", "Run it again with --verbose for its log."
        )
    layers = profile_layers(result.layer_times, result.layers, _dla_subgraphs(manifest))
    notes = contention_notes(facts)
    if result.layers is None:
        notes.append(
            "Precisions are unknown: they come from the inspector of TensorRT 8.2 or later."
        )
    if core is not None:
        notes.append(
            "A DLA subgraph is timed as a whole, and the wait for it may be charged to the "
            "reformat that follows."
        )
    return ProfileResult(
        model=manifest.model.name,
        key=manifest.key,
        target=runner.target.name,
        gpu=facts.gpu,
        power=PowerState.of(facts),
        latency_ms=result.latency_ms.median if result.latency_ms else None,
        layers=layers,
        notes=tuple(notes),
    )


def generated_inputs(manifest: Manifest) -> Tensors:
    """Noise for each input, or the constants that the manifest records."""
    random, feed = np.random.default_rng(0), {}
    for tensor in (each for each in manifest.engine.tensors if each.direction == "input"):
        shape = _profiled_shape(tensor, manifest)
        if values := manifest.model.constants.get(tensor.name):
            feed[tensor.name] = np.resize(np.array(values).astype(tensor.dtype), shape)
        else:
            feed[tensor.name] = noise(shape, tensor.dtype, random)
    return feed


def _profiled_shape(tensor: Tensor, manifest: Manifest) -> tuple[int, ...]:
    """A whole `--batch`, or the middle of a `--shape` range. The runtime starts from one frame."""
    if batch := manifest.engine.implicit_batch:
        return (batch, *tensor.shape)
    settings = manifest.model.settings
    if -1 in tensor.shape and (ends := settings.get("shape", {}).get(tensor.name)):
        return tuple(ends[1])
    return tuple(settings.get("batch", 1) if side == -1 else side for side in tensor.shape)


def _runner(manifest: Manifest, target: str | None, context: Context) -> Runner:
    options = recorded_options(manifest)
    try:
        runner = find_runner(manifest, options, target, context)
    except Blocked as obstacle:
        if target:
            raise
        raise Blocked(obstacle.cause, "Name a device with --target.") from obstacle
    if runner.target.host.app_image:  # Such an image need not have TensorRT's Python bindings.
        builder = builder_or_why(manifest, options, runner.target)
        runner = runner if isinstance(builder, str) else builder
    if mismatch := build_mismatch(manifest.build.tensorrt, runner.environment.tensorrt):
        raise Blocked(
            f"The engine would not load on {runner.target.name}: it was {mismatch}.",
            "Build it again for this device.",
        )
    return runner


def _dla_subgraphs(manifest: Manifest) -> list[str] | None:
    if manifest.build.dla_core is None:
        return []
    spans = manifest.check("dla_placement").figures.get("subgraphs")
    return [str(span) for span in spans] if isinstance(spans, list | tuple) else None
