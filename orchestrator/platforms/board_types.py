"""A board type as a target: `xavier-nx`, `xavier-nx@5.1`, `orin-nx@6+p3767-0001`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked, InputError
from orchestrator.platforms.boards import Board, assumed_facts, boards, in_series
from orchestrator.platforms.environment import runtime_fingerprint
from orchestrator.platforms.facts import Facts, Target
from orchestrator.values import digest_of

_FORM = re.compile(r"[\w-]+(?:@(\d{1,3}(?:\.\d{1,3}){0,2})(?:-dp)?)?(?:\+([\w-]+))?", re.ASCII)


@dataclass(frozen=True)
class BoardType:
    text: str
    board: Board
    series: str | None
    module: str | None

    @classmethod
    def parse(cls, text: str) -> "BoardType | None":
        """Parse `text`, or return `None` unless it starts with a board's name."""
        if not (board := boards().get(re.split("[@+]", text)[0])):
            return None
        if not (form := _FORM.fullmatch(text)):
            raise InputError(
                f"{text!r} is not of the form BOARD@JETPACK.",
                f"Write {board.name}@{board.jetpacks[1]}, for example.",
            )
        series, module = form.groups()
        return cls(text, board, series, module and board.module(module).part)

    def covers(self, facts: Facts) -> bool:
        return (
            facts.board == self.board.name
            and in_series(facts.jetpack, self.series)
            and self.module in (None, facts.module)
        )

    def one_per_fingerprint(self, targets: Sequence[Target]) -> list[Target]:
        """Keep the first target of each fingerprint, named uniquely by board and JetPack."""
        distinct: dict[str, Target] = {}
        for target in targets:
            distinct.setdefault(_fingerprint_id(target), target)
        short = Counter(_short_name(target.facts) for target in distinct.values())
        long = Counter(_long_name(target.facts) for target in distinct.values())
        renamed = []
        for fingerprint, target in distinct.items():
            name = _short_name(target.facts)
            if short[name] > 1 or self.module:
                name = _long_name(target.facts)
                name += f"+{fingerprint[:6]}" if long[name] > 1 else ""
            renamed.append(target.model_copy(update={"name": name}))
        return sorted(renamed, key=lambda target: target.name)

    def assume(self, like: Host) -> Target:
        """A target made from the tables alone, with the image settings of `like`."""
        facts = assumed_facts(self.board.name, self.series, self.module)
        name = _long_name(facts) if self.module else _short_name(facts)
        docker = "Docker with the NVIDIA runtime" if facts.docker else "no Docker"
        note = (
            f"No {self.text} was probed, so this plan assumes module {facts.module} with JetPack "
            f"{facts.jetpack} (TensorRT {facts.tensorrt}) and {docker}."
        )
        host = Host(name=name, ssh=name, board=self.board.name, images=like.images)
        return Target(name=name, host=host, facts=facts, assumed=True, notes=(note,))

    def no_host(self, others: Sequence[Target]) -> Blocked:
        """The error for a type that no host matches. `others` are hosts with the same board."""
        self.board.jetpack_versions(self.series)  # A JetPack that the board never had is a typo.
        known = ", ".join(f"{other.name} is {_long_name(other.facts)}" for other in others)
        return Blocked(
            f"No host is a {self.text}{f' ({known})' if known else ''}, "
            "and an engine must be built on the kind of board that runs it.",
            "Add one, or see the plan with `orchestrate build --dry-run`:\n"
            f"  orchestrate targets add {self.board.name}-{len(others) + 1} ssh://USER@HOST",
        )


def _fingerprint_id(target: Target) -> str:
    try:
        return runtime_fingerprint(target).id
    except Blocked:  # Give it a group of its own, so that planning for it gives the reason.
        return digest_of(target.host.name)


def _short_name(facts: Facts) -> str:
    return f"{facts.board}@{facts.jetpack or f'l4t-{facts.l4t or 0}'}"


def _long_name(facts: Facts) -> str:
    return _short_name(facts) + (f"+{facts.module}" if facts.module else "")
