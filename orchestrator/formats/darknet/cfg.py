"""Reading a cfg file by darknet's own rules."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.text import read_text

MAX_CFG_BYTES = 4 << 20
MAX_LAYERS = 10_000
MAX_SOURCES = 32
_MAX_INTEGER = 2**31 - 1

_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}
# As C's atoi and atof do, a number ends at the first character that cannot be part of it.
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass
class Section:
    kind: str
    path: Path
    line: int
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def error(self, cause: str, remedy: str, key: str = "") -> InputError:
        line = self.lines.get(key, self.line)
        return InputError(f"{self.path}:{line}: [{self.kind}] {cause}.", remedy)

    def integer(self, key: str, default: int | None, minimum: int = 0) -> int:
        if key not in self.values and default is not None:
            return default
        value = int(self._number(key, self._required(key), _INTEGER))
        if value < minimum:
            raise self.error(f"{key}={value} is not supported", f"Use {minimum} or more.", key)
        if value > _MAX_INTEGER:
            raise self.error(f"{key}={value} is too large", "Correct it.", key)
        return value

    def real(self, key: str, default: float) -> float:
        return self._finite(key, self.values[key]) if key in self.values else default

    def reals(self, key: str) -> list[float]:
        return [self._finite(key, item) for item in self._items(key)]

    def integers(self, key: str) -> list[int]:
        return [int(self._number(key, item, _INTEGER)) for item in self._items(key)]

    def references(self, key: str) -> list[int]:
        """A list of layers, where darknet reads on past a `#` and takes a last comma for 0."""
        if len(self._items(key)) > MAX_SOURCES:
            raise self.error(f"{key} names more than {MAX_SOURCES} layers", "Check the file.", key)
        if len(self._items(key)) != self.values[key].count(",") + 1:
            raise self.error(
                f"{key}={self.values[key]} has a stray comma, which darknet takes for a layer",
                "Remove the comma, or move the comment to a line of its own.",
                key,
            )
        return self.integers(key)

    def _required(self, key: str) -> str:
        if key not in self.values:
            raise self.error(f"has no {key}", f"Add a line {key}=...")
        return self.values[key]

    def _items(self, key: str) -> list[str]:
        return re.split("[#;]", self._required(key))[0].rstrip(",").split(",")

    def _finite(self, key: str, text: str) -> float:
        value = float(self._number(key, text, _FLOAT))
        if not math.isfinite(value) or abs(value) > 1e30:
            raise self.error(f"{key} holds {text:.40}, which is too large", "Correct it.", key)
        return value

    def _number(self, key: str, text: str, pattern: re.Pattern[str]) -> str:
        if not (match := pattern.match(text)):
            raise self.error(f"{key} holds {text!r:.40}, which is not a number", "Correct it.", key)
        return match[0]


def read_sections(path: Path) -> list[Section]:
    """The sections of a cfg; the first is always `[net]`."""
    sections: list[Section] = []
    for number, raw in enumerate(read_text(path, MAX_CFG_BYTES).split("\n"), 1):
        line = "".join(raw.split())
        if not line or line[0] in "#;":
            continue
        if line[0] == "[":
            if len(sections) > MAX_LAYERS:
                raise InputError(f"{path} has more than {MAX_LAYERS:,} layers.", "Check the file.")
            kind = line[1:].partition("]")[0][:40]
            sections.append(Section(_ALIASES.get(kind, kind), path, number))
        elif not sections:
            raise InputError(
                f"{path}:{number}: {raw.strip()!r:.40} comes before the [net] section.",
                "Check that this is a darknet cfg. A comment starts with #.",
            )
        else:
            key, _, value = line.partition("=")
            if value and key not in sections[-1].values:  # The first of two keys wins.
                sections[-1].values[key] = value
                sections[-1].lines[key] = number
    if not sections or sections[0].kind != "net":
        raise InputError(
            f"{path} does not start with a [net] section.", "Check that this is a darknet cfg."
        )
    return sections
