"""Choosing how an engine is verified."""

from collections.abc import Mapping
from pathlib import Path

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.end_to_end.interface import end_to_end_of
from orchestrator.formats.base import Model
from orchestrator.strategies.base import Strategy
from orchestrator.verification.end_to_end import EndToEndVerifier
from orchestrator.verification.verifier import BaseVerifier, Verifier


def verifier_for(
    model: Model,
    strategy: Strategy,
    tensorrt: TensorRTCapabilities,
    renamed: Mapping[str, str] | None,
    samples: Path | None,
) -> BaseVerifier:
    """`renamed` has the reference's name for each output, where a native parser gives another."""
    if engine := end_to_end_of(model, strategy.options, tensorrt):
        return EndToEndVerifier(engine, samples, strategy.tolerance)
    return Verifier(model, samples, renamed, strategy.tolerance)
