"""What each TensorRT version supports: its opsets, and whether it is strongly typed."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from orchestrator.errors import Blocked
from orchestrator.locations import bundled
from orchestrator.options import Generation
from orchestrator.text import read_toml
from orchestrator.values import Version, parse_version


@dataclass(frozen=True)
class TensorRTCapabilities:
    generation: Generation
    version: Version
    min_opset: int
    max_opset: int
    opset: int
    """The opset that converters write."""

    @property
    def strongly_typed(self) -> bool:
        """Whether precision comes from the graph, and not from builder flags."""
        return self.generation in ("trt11", "rtx")

    def at_least(self, *version: int) -> bool:
        """Compare with a TensorRT version. TensorRT-RTX has the API of TensorRT 11."""
        return ((11,) if self.generation == "rtx" else self.version) >= version

    def __str__(self) -> str:
        product = "TensorRT-RTX" if self.generation == "rtx" else "TensorRT"
        return f"{product} {'.'.join(map(str, self.version))}"


@cache
def _table() -> dict[str, Any]:
    return read_toml(bundled("targets") / "tensorrt.toml")


def _from_row(row: dict[str, Any], version: Version) -> TensorRTCapabilities:
    return TensorRTCapabilities(
        row["generation"], version, row["min_opset"], row["max_opset"], row["opset"]
    )


def capabilities_of(tensorrt: str, *, rtx: bool = False) -> TensorRTCapabilities:
    """The capabilities of an exact version, such as `8.2.1`."""
    version = parse_version(tensorrt)
    if rtx:
        return _from_row(_table()["rtx"], version)
    padded = (*version, 0, 0)
    rows = [row for row in _table()["versions"] if parse_version(row["since"]) <= padded]
    if not rows or parse_version(rows[-1]["since"])[0] != version[0]:
        raise Blocked(
            f"TensorRT {tensorrt} is not supported.", "Use TensorRT 5, 6, 7, 8, 10 or 11."
        )
    return _from_row(rows[-1], version)


def oldest_capabilities(generation: Generation) -> TensorRTCapabilities:
    """The capabilities of a generation's first version, which its later versions share."""
    rows = [*_table()["versions"], _table()["rtx"]]
    row = next(row for row in rows if row["generation"] == generation)
    return _from_row(row, parse_version(row["since"]))


def first_jetpack_with(tensorrt: TensorRTCapabilities) -> str | None:
    """The first JetPack that ships that version or a later one, apart from previews."""
    names = (
        row["name"]
        for row in read_toml(bundled("targets") / "jetpacks.toml")["releases"]
        if parse_version(row["tensorrt"]) >= tensorrt.version[:2]
        and not row["name"].endswith("-dp")
    )
    return next(names, None)


def boards_left_behind(tensorrt: TensorRTCapabilities, jetpack: str) -> list[str]:
    """The boards that can run that TensorRT, but cannot be upgraded to that JetPack."""
    current = parse_version(first_jetpack_with(tensorrt) or jetpack)[:2]
    wanted = parse_version(jetpack)[:2]
    return [
        board["title"]
        for board in read_toml(bundled("targets") / "boards.toml").values()
        if current <= parse_version(board["jetpacks"][1]) < wanted
        and parse_version(board["jetpacks"][0])[:2] <= current
    ]
