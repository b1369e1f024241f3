"""The figures of `compare` as text, which the terminal and the page share."""

from orchestrator.store.search import SHORT_KEY
from orchestrator.text import format_bytes
from orchestrator.tuning.results import CompareResult, VariantResult


def headings(result: CompareResult) -> list[str]:
    score = result.score
    measures = [score.measure, *score.figures] if score else ["accuracy"]
    return ["latency", "p95", "images/s", "memory", *measures, "file", "key"]


def cells(result: CompareResult, row: VariantResult) -> list[str | None]:
    """A cell for each of `headings`. One that was not measured is `None`."""
    score, own, manifest = result.score, row.accuracy, row.manifest
    others = [own.figures.get(name) if own else None for name in (score.figures if score else ())]
    return [
        _written(row.latency_ms, "{:.3f} ms"),
        _written(row.p95_ms, "{:.3f} ms"),
        _written(row.images_per_second, "{:.1f}"),
        _written(row.device_memory_mib, "{:.1f} MiB"),
        *(_written(value, "{:.1f}") for value in (own.value if own else None, *others)),
        format_bytes(manifest.engine.size) if manifest else None,
        manifest.key[:SHORT_KEY] if manifest else None,
    ]


def footnotes(result: CompareResult) -> list[str]:
    """How the figures were measured."""
    return [*(each.summary for each in (result.score, result.power) if each), *result.notes]


def _written(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)
