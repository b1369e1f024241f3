"""Plans, results and manifests as lines for people."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.building.results import BuildResult
from orchestrator.dla.approximation import Approximation
from orchestrator.heads import head_for
from orchestrator.quantisation.gate import gate_warnings
from orchestrator.store.manifest import EndToEndRecord, Manifest
from orchestrator.store.search import SHORT_KEY
from orchestrator.text import first_few, format_bytes, format_duration
from orchestrator.values import Check

_CHECK_FIGURES = {
    "accuracy": "{measure} {error:.2g}, limit {tolerance:g}",
    "detections": "{detections} in {pictures} pictures, scores within {score_error:.2g}",
    "latency": "median {median_ms:.3g} ms",
    "performance": "median {median_ms:.3g} ms, {images_per_second:,.0f} images a second, "
    "{device_memory_mib:,.0f} MiB",
}


def fields(rows: Mapping[str, object]) -> Iterator[str]:
    for name, value in rows.items():
        if value not in (None, ""):
            line = f"  {name:<13} {value}"
            is_for_pasting = name == "command" or "`" in line
            yield from _wrapped(line) if sys.stdout.isatty() and not is_for_pasting else [line]


def _wrapped(line: str) -> list[str]:
    """Wrap between words, since a terminal would break a long line in the middle of one."""
    return textwrap.wrap(
        line,
        shutil.get_terminal_size().columns,
        subsequent_indent=" " * 16,
        break_long_words=False,
        break_on_hyphens=False,
    )


def describe_builds(results: Sequence[BuildResult]) -> Iterator[str]:
    for result in results:
        yield f"{result.model} for {result.target}: {result.status}"
        for note in result.plan.model.notes if result.plan else ():
            yield from fields({"model": note})
        if result.status == "planned" and result.plan:
            yield from describe_plan(result.plan.summary())
            yield from fields({"store": result.reason})
        elif result.status == "running":
            yield from fields({"as": result.reason, "collect": "run this again without --detach"})
        elif not result.error:
            yield from fields({"because" if result.status == "built" else "note": result.reason})
        if result.engine and result.manifest:
            yield from _describe_engine(result.manifest, result.engine)
            for warning in gate_warnings(result.manifest.check("int8")):
                yield from fields({"warning": warning})


def describe_plan(plan: Mapping[str, Any]) -> Iterator[str]:
    device, l4t = plan["fingerprint"]["device"], plan["fingerprint"]["l4t"]
    traits = [
        plan["precision"],
        plan["dla"] is not None and f"DLA core {plan['dla']}",
        plan["end_to_end"] and "end to end",
        f"{plan['route']} route",
        plan["decode"] and f"{plan['decode']} decode",
        f"{plan['workspace_mib']} MiB workspace",
    ]
    yield from fields(
        {
            "engine": plan["engine_name"],
            "device": f"{device}, L4T {l4t}" if l4t else device,
            "build": ", ".join(trait for trait in traits if trait),
            "generation": plan["generation"],
            "why": plan["why"],
            "runner": " in ".join(filter(None, (plan["runner"], plan["image"]))),
        }
    )
    if plan["approximation"]:
        yield from describe_approximation(plan["approximation"])
    for kind in ("note", "warning"):
        for text in plan[f"{kind}s"]:
            yield from fields({kind: text})


def describe_approximation(record: Mapping[str, Any]) -> Iterator[str]:
    return fields({"approximates": Approximation.model_validate(record).summary})


def _describe_engine(manifest: Manifest, path: Path) -> Iterator[str]:
    engine, total = manifest.engine, manifest.timings.get("total")
    details = [format_bytes(engine.size), f"sha256 {engine.sha256[:12]}"]
    details += [f"built in {format_duration(total)}"] if total else []
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    yield from fields(
        {
            "engine": f"{shown} ({', '.join(details)})",
            "plugin": ", ".join(plugin.file for plugin in manifest.plugins),
            "runs on": _runs_on(manifest),
            "end to end": manifest.end_to_end and _end_to_end(manifest.end_to_end),
            "approximates": manifest.build.approximation and manifest.build.approximation.summary,
        }
    )
    for reason, layers in manifest.build.fp32_layers.items():
        yield from fields({"kept in FP32": f"{first_few(layers, 3)} ({reason})"})
    checks, loaded = manifest.checks, manifest.check("deserialised")
    if loaded.status == "not_run":
        yield from fields({"not verified": f"this engine has not been run, as {loaded.reason}"})
    # Of the checks that did not run, show those that the user could have expected.
    expected = {"int8", "application"} & set(checks)
    if loaded.status == "passed":
        expected.add("accuracy")
        if head_for(manifest.model.layout).is_detector and "int8" not in checks:
            expected.add("detections")
    if manifest.build.dla_core is not None:
        expected.add("dla_placement")
    yield from describe_checks(
        {n: c for n, c in checks.items() if c.status != "not_run" or n in expected}
    )


def describe_manifest(manifest: Manifest, path: Path) -> Iterator[str]:
    build = manifest.build
    precision = build.precision + ("" if build.dla_core is None else f", DLA core {build.dla_core}")
    yield f"{manifest.model.name} for {manifest.target.name}"
    yield from fields({"key": manifest.key, "created": f"{manifest.created:%Y-%m-%d %H:%M %Z}"})
    if reused := manifest.reused:
        origin = f"the engine of {reused.key[:SHORT_KEY]}, built {reused.built:%Y-%m-%d %H:%M %Z}"
        again = f", and checked again on {reused.checked_on}" if reused.checked_on else ""
        yield from fields({"reused": origin + again})
    for role, file in manifest.model.files.items():
        yield from fields({role: f"{file.path} (sha256 {file.sha256[:12]})"})
    yield from fields(
        {
            "command": shlex.join(manifest.command.argv),
            "build": f"{precision}, {build.route} route, {build.generation}, {build.runner}",
            "image": build.image and build.image.reference,
        }
    )
    for tensor in manifest.engine.tensors:
        shape = "x".join(map(str, tensor.shape))
        yield from fields({tensor.direction: f"{tensor.name} {shape} {tensor.dtype}"})
    yield from _describe_engine(manifest, path)
    if (latency := manifest.check("latency")).status == "not_run":
        yield from describe_checks({"latency": latency})
    for warning in dict.fromkeys([*manifest.warnings, *gate_warnings(manifest.check("int8"))]):
        yield from fields({"warning": warning})


def describe_checks(checks: Mapping[str, Check]) -> Iterator[str]:
    for name, check in checks.items():
        details = check.reason or check.figures.get("summary") or _figures(name, check)
        verdict = check.status.replace("_", " ")
        yield from fields({name.replace("_", " "): f"{verdict}: {details}" if details else verdict})


def _end_to_end(record: EndToEndRecord) -> str:
    frames = "frames of {}x{}".format(*record.frame) if record.frame else "resized frames"
    nms = f", {record.nms} at IoU {record.iou_threshold:g}" if record.iou_threshold else ""
    return f"{frames} to {record.max_detections} boxes, scores from {record.score_threshold:g}{nms}"


def _runs_on(manifest: Manifest) -> str:
    fingerprint = manifest.fingerprint
    if capabilities := manifest.engine.compute_capabilities:
        return (
            f"RTX GPUs of compute capability {', '.join(capabilities)}, with TensorRT-RTX "
            f"{manifest.build.tensorrt}; not Jetsons, and not plain TensorRT"
        )
    device = manifest.target.facts.gpu or fingerprint.device
    l4t = f", L4T {fingerprint.l4t}" if fingerprint.l4t else ""
    return f"{device} with TensorRT {fingerprint.tensorrt}{l4t}"


def _figures(name: str, check: Check) -> str:
    if "score_error" in check.figures:  # An SSD's accuracy is that of its detections.
        name = "detections"
    elif "images_per_second" in check.figures:
        name = "performance"
    try:
        return _CHECK_FIGURES.get(name, "").format(**check.figures)
    except (KeyError, ValueError, TypeError, OverflowError):  # It may have come from a device.
        return ""
