"""The variants of a model that `compare` is asked for, and the plan of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.request import BuildRequest
from orchestrator.errors import InputError, OrchestrateError
from orchestrator.formats.lookup import ModelSet, find_models
from orchestrator.options import Options, Precision, Size
from orchestrator.planning.plan import make_plan
from orchestrator.platforms.facts import Target


@dataclass(frozen=True)
class Variant:
    precision: Precision
    size: Size | None
    """`None` is the model's own."""
    dla: int | None

    @property
    def name(self) -> str:
        marks = (self.precision, self.dla is not None and f"dla{self.dla}", self.size)
        return "-".join(str(mark) for mark in marks if mark)


def list_variants(
    precisions: Sequence[Precision],
    sizes: Sequence[Size | None],
    cores: Sequence[int | None],
    usual: Options,
) -> list[Variant]:
    """Every combination. A list that is empty is filled in from the `usual` options."""
    if not precisions:
        precisions = ("fp32", "fp16", "int8") if usual.calib else ("fp32", "fp16")
    combinations = product(sizes or [usual.size], cores or [usual.dla], precisions)
    return list(dict.fromkeys(Variant(p, size, core) for size, core, p in combinations))


def load_variants(
    model: str | Path,
    variants: Sequence[Variant],
    options: Options,
    context: Context,
    folders: Sequence[Path],
) -> dict[Variant, ModelSet | OrchestrateError]:
    """Each variant's model, or why it has none. If none has one, the fault is raised."""
    has_dla = any(variant.dla is not None for variant in variants)
    loaded: dict[Variant, ModelSet | OrchestrateError] = {}
    for variant in variants:
        own: dict[str, object] = {"precision": variant.precision, "dla": variant.dla}
        if variant.size:
            own["size"] = variant.size
        for name in ("dla_strict", "dla_exact") if variant.dla is None else ():
            # It is meant for the other variants, or for the core in orchestrate.toml.
            if has_dla or not getattr(options, name):
                own[name] = False
        try:
            found = find_models(model, options.model_copy(update=own), context.config, folders)
        except OrchestrateError as error:
            loaded[variant] = error
            continue
        if len(found.models) > 1:
            raise InputError(f"{model} is several networks.", "Give --model the file of one.")
        loaded[variant] = found
    errors = [each for each in loaded.values() if isinstance(each, OrchestrateError)]
    if len(errors) == len(loaded):
        raise errors[0]
    return loaded


def plan_variant(
    model_set: ModelSet | OrchestrateError, target: Target, context: Context
) -> BuildRequest | OrchestrateError:
    if isinstance(model_set, OrchestrateError):
        return model_set
    try:
        with model_set.naming_keys():
            plan = make_plan(model_set.models[0], model_set.options, target)
            return BuildRequest.of(model_set, plan, context.store.digests)
    except OrchestrateError as error:
        return error
