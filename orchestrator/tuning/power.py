"""The settings of a Jetson that decide its speed."""

from dataclasses import dataclass

from orchestrator.platforms.facts import Facts


@dataclass(frozen=True)
class PowerState:
    mode: str | None
    clocks_fixed: bool | None

    @classmethod
    def of(cls, facts: Facts) -> "PowerState | None":
        return cls(facts.power_mode, facts.clocks_fixed) if facts.is_jetson else None

    @property
    def summary(self) -> str:
        clocks = {
            True: "the GPU's clock was fixed",
            False: "the GPU's clock was not fixed, so timings vary. `sudo jetson_clocks` fixes it",
            None: "it is unknown whether the GPU's clock was fixed",
        }
        return f"Power mode {self.mode or 'unknown'}; {clocks[self.clocks_fixed]}."


def contention_notes(facts: Facts) -> list[str]:
    return ["A build was running there, which slows the engines down."] if facts.building else []
