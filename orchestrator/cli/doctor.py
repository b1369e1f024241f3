"""`orchestrate doctor`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import command
from orchestrator.cli.console import Console
from orchestrator.errors import Blocked

if TYPE_CHECKING:
    from orchestrator.doctor import Finding


@command
def doctor(
    console: Console,
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help="A host, group, board type or ssh:// address."),
    ] = None,
) -> int:
    """Say whether a target can build, and how to fix what is amiss. Changes nothing.

    \b
    Examples:
      orchestrate doctor
      orchestrate doctor --target gate-1
    """
    from orchestrator.doctor import can_build, examine, failure
    from orchestrator.remote.targets import UnavailableTarget, resolve_targets

    targets = resolve_targets(
        target or [], console.config, console.connections, reporter=console.reporter
    )
    documents, lines, code = [], [], 0
    for each in targets:
        if isinstance(each, UnavailableTarget):
            findings, notes = [failure("target", each.error)], []
            code = max(code, each.error.exit_code)
        else:
            findings, notes = examine(each), list(each.notes)
        able = can_build(findings)
        code = max(code, 0 if able else Blocked.exit_code)
        rows = [asdict(finding) for finding in findings]
        documents.append({"name": each.name, "can_build": able, "notes": notes, "findings": rows})
        lines += ["", *notes, f"{each.name} {'can' if able else 'cannot'} build."]
        lines += [line for finding in findings for line in _lines(finding)]
    console.show({"targets": documents}, lines[1:])
    return code


def _lines(finding: Finding) -> Iterator[str]:
    yield f"  {finding.level:<8} {finding.topic:<9} {finding.text}"
    for number, line in enumerate((finding.fix or "").splitlines()):
        yield f"  {'':<8} {'' if number else 'fix':<9} {line}"
