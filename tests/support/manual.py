"""The commands on a page of the manual, and the output that the page shows for them."""

import re
from dataclasses import dataclass

_PROGRESS = re.compile(r"(?m)^\[\d\d:\d\d\] .*\n")
# Sizes, durations and hashes, which differ between runs and with the test's small models.
_UNSTABLE = re.compile(r"[\d.]+ (?:[KMG]iB|s)\b|\b[0-9a-f]{12,}\b")


@dataclass(frozen=True)
class Example:
    command: str
    shown: str | None = None
    """The output under a `console` command, in which `...` stands for any text or lines."""

    def check(self, stdout, stderr):
        """Assert that the page shows this output, less progress lines and unstable values."""
        if self.shown is None:
            return
        printed = stdout + _PROGRESS.sub("", stderr)
        pattern = "".join(
            r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
            for line in _stable(self.shown).splitlines()
        )
        assert re.fullmatch(pattern, _stable(printed)), (
            f"$ {self.command}\nThe page shows:\n{self.shown}\nIt printed:\n{printed}"
        )


def examples(text):
    """Each `console` command and each whole `sh` block, in the page's order."""
    found = []
    for language, block in re.findall(r"(?s)```(sh|console)\n(.*?)```", text):
        if language == "sh":
            found.append(Example(block))
        else:
            found += [Example(*part.split("\n", 1)) for part in re.split(r"(?m)^\$ ", block)[1:]]
    return found


def _stable(text):
    return re.sub(" +", " ", _UNSTABLE.sub("#", text))
